"""qwen4_exp from GGUF files, well past its sparse budget. test_mtp_head.py has its draft head."""

import os
import re

import numpy as np
import pytest

from checkpoints import Layout, Shape, write_checkpoint
from gguf_files import random_blocks, write_gguf, write_twins
from groups import start_group
from harness import Daemon, run_deltad
from parts import Parts
from runs import TOP_LOGPROBS, chosen, complete, rms_difference
from seeded import FLASH_MODEL, MODELS, TOLERANCE, load_expected, random_tokens

FLAGS = ("--max-num-batched-tokens", 96, "--max-num-seqs", 2)
OTHER_SIZES = "flash_next_other_sizes"
TABLE = "per_layer_token_embd.weight"
PROMPT = random_tokens(60, 0)
# Much as in a published low-bit file, by the start of a name after its layer. All else is Q8_0.
MIX = {
    "ffn_gate_exps": "IQ2_XXS",
    "ffn_up_exps": "IQ3_XXS",
    "ffn_down_exps": "Q2_0",
    "attn_q.": "IQ2_S",
    "attn_qkv": "IQ3_S",
    "indexer.k_proj": "Q6_K",
    "hc_attn_down": "Q4_K",
    "hc_ffn_up": "Q5_0",
    "ple_key": "IQ2_XS",
    "per_layer": "IQ4_NL",
}


@pytest.mark.parametrize(("name", "merged"), [(FLASH_MODEL, False), (OTHER_SIZES, True)])
def test_a_split_file_matches_transformers(seeded_folder, tmp_path, name, merged):
    expected = load_expected(name)
    dtype = MODELS[name][1].dtype
    first = write_gguf(tmp_path / "model.gguf", seeded_folder(name), dtype, tensors_each=60, merged=merged)
    with Daemon(first, *FLAGS) as daemon:
        run = complete(daemon, expected.prompt, len(expected.output), prompt_logprobs=1)
    assert chosen(run.prompt_scores, run.prompt[1:]) == pytest.approx(expected.prompt_logprobs, abs=TOLERANCE)
    assert run.output == expected.output
    assert chosen(run.output_scores, run.output) == pytest.approx(expected.output_logprobs, abs=TOLERANCE)


def write_small(folder, hidden, parts):
    """All experts are chosen, whatever the rounding."""
    shape = Shape(
        hidden=hidden, ffn=64, query_heads=2, key_heads=2, value_heads=4, experts=2, chosen_experts=2, parts=parts
    )
    return write_checkpoint(folder, shape, Layout(mtp=False, fused_experts=False))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("small"), 32, Parts(heads_per_ngram=2, ngram_width=640))


def write_mix(folder, parts):
    def type_of(name):
        return next((MIX[start] for start in MIX if f".{start}" in f".{name}"), "Q8_0")

    return write_twins(write_small(folder, 256, parts), type_of)


def run_on(path):
    with Daemon(path, *FLAGS) as daemon:
        return complete(daemon, PROMPT, 4, prompt_logprobs=1)


def test_a_low_bit_mix_gives_what_its_decoded_weights_do_on_one_rank_and_two(tmp_path):
    quantised, decoded = write_mix(tmp_path, Parts())
    ours = run_on(quantised)
    assert ours == run_on(decoded)
    with start_group(quantised, 2, *FLAGS) as two:
        cut = complete(two.daemon, PROMPT, 4, prompt_logprobs=1)
    assert chosen(cut.prompt_scores, PROMPT[1:]) == pytest.approx(chosen(ours.prompt_scores, PROMPT[1:]), abs=TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("step_tokens", [2, 24])
def test_on_the_gpu_a_mix_is_within_twice_the_error_of_its_weights_in_bf16(tmp_path, step_tokens):
    """The budget holds the whole prompt, so that no rounding changes what is attended to."""

    def scores(path, device):
        flags = ("--max-num-batched-tokens", step_tokens, "--max-num-seqs", 2, "--kv-cache-memory-bytes", "256M")
        with Daemon(path, *flags, device=device) as daemon:
            return complete(daemon, PROMPT[: step_tokens + 16], 1, prompt_logprobs=TOP_LOGPROBS).prompt_scores

    quantised, decoded = write_mix(tmp_path, Parts(budget=64))
    exact = scores(quantised, "cpu")
    assert rms_difference(scores(quantised, "cuda"), exact) <= 2 * rms_difference(scores(decoded, "cuda"), exact)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4"])
def test_a_table_is_read_as_the_gguf_package_decodes_it(small, type_name):
    quantised, decoded = write_twins(small, lambda name: type_name if name == TABLE else "F32")
    assert run_on(quantised) == run_on(decoded)


@pytest.mark.parametrize("type_name", ["F32", "Q8_0", "Q5_1", "IQ4_NL", "MXFP4"])
def test_a_seeded_table_has_the_type_of_the_file(tmp_path, type_name):
    """Its size must show in the plan's hundredths of a GiB."""

    def encode(name, values):
        return (type_name, random_blocks(type_name, name, values.shape)) if name == TABLE else ("F32", values)

    def planned(*flags):
        return re.search(r"N-gram table .* GiB", run_deltad("plan", path, "--device", "cpu", *flags).stdout)[0]

    write_small(tmp_path, 32, Parts(heads_per_ngram=2, ngram_width=640, head_rows=16000))
    path = write_gguf(tmp_path / "model.gguf", tmp_path, "F32" if type_name == "F32" else encode)
    assert planned("--load-format", "dummy") == planned()
    with Daemon(path, *FLAGS, "--load-format", "dummy") as daemon:
        alone = complete(daemon, PROMPT, 1, prompt_logprobs=1)
    with start_group(path, 2, *FLAGS, "--load-format", "dummy") as two:
        cut = complete(two.daemon, PROMPT, 1, prompt_logprobs=1)
    scores = [chosen(run.prompt_scores, PROMPT[1:]) for run in (alone, cut)]
    assert scores[0] == pytest.approx(scores[1], abs=TOLERANCE)


def dropping(key):
    return lambda writer: writer.kv_data[0].pop(f"qwen4exp.{key}")


def listing(key, values):
    return lambda writer: writer.add_array(f"qwen4exp.{key}", values)


def adding(name, *dims):
    return lambda writer: writer.add_tensor(name, np.ones(dims, "<f4"))


CHANGES = {
    "hyper_connection.low_rank is missing": dropping("hyper_connection.low_rank"),
    "ple.eos_token_id is missing": dropping("ple.eos_token_id"),
    "embedding_length_per_layer_input, times": dropping("embedding_length_per_layer_input"),
    "ple.head_offsets is missing": dropping("ple.head_offsets"),
    "ple.layer_multipliers is missing or not a list of integers": listing("ple.layer_multipliers", [1.0, 3.0, 5.0]),
    "layer_multipliers: it must hold 3 integers": listing("ple.layer_multipliers", [1, 3]),
    "but head 3 needs 1109": listing("ple.head_offsets", [0, 101, 204, 1000]),
    "ple.layers must list one layer": listing("ple.layers", [0, 1]),
    "tensor blk.1.ple_conv1d.weight is no part": dropping("ple.layers"),
    "tensor blk.2.ple_key.weight is no part": adding("blk.2.ple_key.weight", 128, 640),
    "tensor output_norm.weight is no part": adding("output_norm.weight", 128),
    "one ratio above 0, and does not for blk.3": listing("attention.compress_ratios", [0, 0, 0, 0]),
    "tensor blk.3.indexer.qk_proj.weight is no part": adding("blk.3.indexer.qk_proj.weight", 640, 32),
    "blk.0.hc_ffn_down_inject.weight has a shape": adding("blk.0.hc_ffn_down_inject.weight", 4, 128),
}


@pytest.mark.parametrize("words", CHANGES)
def test_what_would_be_run_wrongly_is_refused_by_name(small, words):
    path = write_gguf(small / "changed.gguf", small, "F32", change=CHANGES[words])
    result = run_deltad("serve", path, "--device", "cpu", "--port", 0)
    assert (result.returncode, words in result.stderr) == (os.EX_CONFIG, True), result.stderr
