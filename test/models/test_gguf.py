"""GGUF files give what their folders do, and what the gguf package decodes them to."""

import importlib
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from chats import user
from checkpoints import Layout, Shape, draw, list_tensors, write_checkpoint
from groups import start_group
from harness import BINARY, ROOT, TEST_MODEL, Daemon, run_deltad
from recall import check_every_stream_recalls_its_code, recall_messages
from runs import TOP_LOGPROBS, all_at_once, chosen, complete, rms_difference
from seeded import MODELS, TOLERANCE, load_expected, random_tokens

pytestmark = pytest.mark.sweep

FLAGS = ("--max-num-batched-tokens", 96, "--max-num-seqs", 4)
CHATS = [[user("What is 7 + 8?")], [user("Repeat:\nhello 世界 🚀 café")], recall_messages("583019", 2)]
ANSWERS = ["The answer is 15.", "hello 世界 🚀 café", "Your code is 583019."]
K_TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
CODEBOOK_TYPES = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
TYPES = ["Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", *K_TYPES, *CODEBOOK_TYPES, "IQ4_NL", "IQ4_XS", "MXFP4"]
NOT_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def files():
    """Imported late, so that collecting the tests needs no gguf package."""
    return importlib.import_module("gguf_files")


@pytest.fixture(scope="module")
def tiny(files, tmp_path_factory):
    return files.write_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", TEST_MODEL, "BF16")


def refusal(path):
    result = run_deltad("serve", path, "--device", "cpu", "--port", 0)
    assert result.returncode == os.EX_CONFIG, result.stderr
    return result.stderr


def loaded_tensors(path, slice_columns=32768):
    dump = io.BytesIO(
        subprocess.check_output([BINARY.parent / "test" / "models" / "gguf_tensors", path, str(slice_columns)])
    )
    lines = (line.decode().split() for line in dump)
    return {name: np.frombuffer(dump.read(4 * int(count)), "<f4") for name, count in lines}


def answers(daemon):
    def answer(messages):
        reply = daemon.post("/v1/chat/completions", {"messages": messages, "temperature": 0, **NOT_THINKING})
        return reply["choices"][0]["message"]["content"]

    return all_at_once(answer, CHATS)


@pytest.mark.parametrize(
    "name",
    [
        "ratio2_untied_text_only_f32",
        "ratio3_untied_sharded_f16",
        "experts_fused_sharded",
        "experts_apart_flat_397b_heads",
    ],
)
def test_a_split_file_matches_transformers_in_four_sequences(files, seeded_folder, tmp_path, name):
    expected = load_expected(name)
    first = files.write_gguf(tmp_path / "model.gguf", seeded_folder(name), MODELS[name][1].dtype, tensors_each=25)
    with Daemon(first, *FLAGS) as daemon:
        runs = all_at_once(lambda cut: complete(daemon, expected.prompt[:cut], 8, prompt_logprobs=1), [9, 70, 131, 200])
    for run in runs:
        recorded = expected.prompt_logprobs[: len(run.prompt) - 1]
        assert chosen(run.prompt_scores, run.prompt[1:]) == pytest.approx(recorded, abs=TOLERANCE)
    assert runs[-1].output == expected.output[:8]


def in_turn(type_names):
    turns = itertools.cycle(type_names)
    return cache(lambda _: next(turns))


@pytest.fixture(scope="module")
def narrowest(tmp_path_factory):
    """Its value heads are tiled, and each shares a block of 256 columns with another."""
    shape = Shape(hidden=256, ffn=768, query_heads=1, kv_heads=1, key_heads=2, value_heads=6)
    return write_checkpoint(tmp_path_factory.mktemp("narrowest"), shape, Layout(mtp=False))


@pytest.mark.parametrize("type_name", TYPES)
def test_a_type_decodes_exactly_as_in_the_gguf_package_however_it_is_cut(files, narrowest, type_name):
    quantised, decoded = files.write_twins(narrowest, lambda _: type_name)
    wanted = loaded_tensors(decoded)
    for slice_columns in (768, 384, 64):
        for name, values in loaded_tensors(quantised, slice_columns).items():
            assert np.array_equal(values, wanted[name]), (name, slice_columns)


@pytest.mark.parametrize("type_name", ["Q2_0", *CODEBOOK_TYPES])
def test_a_low_bit_type_is_exact_with_every_finite_scale_and_in_fused_experts(files, tmp_path, type_name):
    shape = Shape(
        hidden=256, ffn=256, query_heads=1, kv_heads=1, key_heads=2, value_heads=2, experts=32, chosen_experts=2
    )
    write_checkpoint(tmp_path, shape, Layout(mtp=False, fused_experts=True))
    halves = np.arange(1 << 16, dtype="<u2").view("<f2")
    scales, stored = halves[np.isfinite(halves)], {}

    def encode(name, values):
        stored[name] = files.random_blocks(type_name, name, values.shape)
        if name.endswith("ffn_gate_up_exps.weight"):
            blocks = stored[name].reshape(-1, files.gguf.GGML_QUANT_SIZES[files.TYPES[type_name]][1])
            first = int(name.split(".")[1]) * len(blocks)
            blocks[:, :2] = scales.take(range(first, first + len(blocks)), mode="wrap").view(np.uint8).reshape(-1, 2)
        return type_name, stored[name]

    loaded = loaded_tensors(files.write_gguf(tmp_path / "model.gguf", tmp_path, encode))
    for layer in range(4):
        names = [
            f"model.layers.{layer}.mlp.experts.{i}.{half}_proj.weight" for i in range(32) for half in ("gate", "up")
        ]
        wanted = files.decode(type_name, stored[f"blk.{layer}.ffn_gate_up_exps.weight"])
        assert np.array_equal(np.concatenate([loaded[name] for name in names]), wanted.ravel())


def test_the_codebooks_are_what_their_script_prints():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts" / "write_codebooks.py"], text=True)
    assert printed == (ROOT / "kernels" / "codebook_tables.h").read_text()


def test_q2_0_has_its_first_code_lowest_and_one_for_zero(files, narrowest):
    """The package lacks this type, so one block is spelt out."""
    block = np.array([0x00, 0x38, 0b11100100, *[0b01010101] * 14, 0b00000011], np.uint8)

    def repeat(_, values):
        return "Q2_0", np.tile(block, (len(values), values.shape[1] // 64))

    loaded = loaded_tensors(files.write_gguf(narrowest / "model.gguf", narrowest, repeat))
    assert list(loaded["model.embed_tokens.weight"][:64]) == [-0.5, 0, 0.5, 1, *[0] * 56, 1, -0.5, -0.5, -0.5]


@pytest.mark.parametrize(("block_values", "block_bytes"), [(128, 34), (64, 30)])
def test_a_forks_layout_of_q2_0_is_refused(files, narrowest, monkeypatch, block_values, block_bytes):
    blocks = np.zeros((768, 256 // block_values * block_bytes), np.uint8)

    def encode(name, values):
        return ("Q2_0", blocks) if name.endswith("ffn_up.weight") else ("F32", values)

    def end_with_one(writer):
        """In a smaller layout, it seems to be cut off."""
        writer.tensors[0]["blk.3.ffn_up.weight"] = writer.tensors[0].pop("blk.3.ffn_up.weight")

    monkeypatch.setitem(files.gguf.GGML_QUANT_SIZES, files.TYPES["Q2_0"], (block_values, block_bytes))
    message = refusal(files.write_gguf(narrowest / "model.gguf", narrowest, encode, change=end_with_one))
    assert f"blk.0.ffn_up.weight has {blocks.size} bytes, and llama.cpp's Q2_0 would" in message


@pytest.mark.parametrize("is_last", [False, True])
def test_a_cut_through_q2_0_is_not_taken_for_a_forks_layout(files, narrowest, is_last):
    name = "blk.0.ffn_up.weight"
    blocks = files.random_blocks("Q2_0", name, (768, 256))

    def encode(other, values):
        return ("Q2_0", blocks) if other == name else ("F32", values)

    def move(writer):
        if is_last:
            writer.tensors[0][name] = writer.tensors[0].pop(name)

    path = files.write_gguf(narrowest / "model.gguf", narrowest, encode, change=move)
    os.truncate(path, path.read_bytes().index(blocks.tobytes()) + blocks.size // 2)
    assert f"model.gguf: tensor {name}: the file is cut off" in refusal(path)


@pytest.mark.parametrize("type_name", ["BF16", "Q8_0"])
def test_stacked_pairs_load_as_their_halves_do(files, narrowest, type_name):
    apart, stacked = (
        loaded_tensors(files.write_gguf(narrowest / "model.gguf", narrowest, type_name, merged=merged))
        for merged in (False, True)
    )
    assert b"attn_qkv_gate" in (narrowest / "model.gguf").read_bytes()
    assert stacked.keys() == apart.keys()
    assert all(np.array_equal(stacked[name], apart[name]) for name in apart)


@pytest.fixture(scope="module", params=[0, 4], ids=["dense", "experts"])
def mixed(request, files, tmp_path_factory):
    """Twins in which no matrix has the type of its neighbours. All experts are chosen, whatever the rounding."""
    shape = Shape(hidden=256, ffn=768, value_heads=12, tied=False, experts=request.param, chosen_experts=request.param)
    folder = write_checkpoint(tmp_path_factory.mktemp("mixed"), shape, Layout(mtp=False, fused_experts=False))
    return files.write_twins(folder, in_turn(TYPES))


def test_any_mix_of_types_gives_what_its_decoded_weights_do(mixed):
    quantised, decoded = mixed
    prompt = random_tokens(40, 0)
    with (
        Daemon(decoded, *FLAGS) as plain,
        Daemon(quantised, *FLAGS) as alone,
        start_group(quantised, 4, *FLAGS) as four,
    ):
        wanted, ours, cut = (complete(daemon, prompt, 4, prompt_logprobs=1) for daemon in (plain, alone, four.daemon))
    assert ours == wanted
    assert chosen(cut.prompt_scores, prompt[1:]) == pytest.approx(chosen(ours.prompt_scores, prompt[1:]), abs=TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("step_tokens", [2, 24, 128])
def test_on_the_gpu_a_mix_is_within_twice_the_error_of_its_weights_in_bf16(mixed, step_tokens):
    def scores(path, device):
        flags = ("--max-num-batched-tokens", step_tokens, "--max-num-seqs", 2, "--kv-cache-memory-bytes", "256M")
        with Daemon(path, *flags, device=device) as daemon:
            return complete(daemon, random_tokens(step_tokens + 16, 0), 1, prompt_logprobs=TOP_LOGPROBS).prompt_scores

    quantised, decoded = mixed
    exact = scores(quantised, "cpu")
    assert rms_difference(scores(quantised, "cuda"), exact) <= 2 * rms_difference(scores(decoded, "cuda"), exact)


def planned_weights(*arguments):
    return re.findall(r"Weights .*", run_deltad("plan", *arguments, "--device", "cpu").stdout)


def test_seeded_weights_have_the_types_of_the_file(files, narrowest):
    quantised, decoded = files.write_twins(narrowest, in_turn(TYPES))
    assert (
        planned_weights(quantised, "--load-format", "dummy") == planned_weights(quantised) != planned_weights(decoded)
    )


@pytest.mark.parametrize("type_name", ["Q4_0", "Q5_1", "Q4_K", "Q2_0", "IQ2_XS", "IQ3_XXS", "IQ4_XS", "MXFP4"])
def test_a_scale_that_is_not_finite_is_refused(files, narrowest, type_name):
    def spoil(name, values):
        blocks = files.random_blocks(type_name, name, values.shape)
        if name == "blk.2.ffn_up.weight":
            blocks[5] = 0xFF
        return type_name, blocks

    message = refusal(files.write_gguf(narrowest / "spoilt.gguf", narrowest, spoil))
    assert "row 5 of tensor model.layers.2.mlp.up_proj.weight has a code or a scale that is not finite" in message


def test_it_brings_its_own_tokenizer_and_template(tiny):
    text = "He'LL say  cafe\u0301\r\n\n 1234 <think>世界</think> नमस्ते!?\n<|im_end|>  "
    with Daemon(TEST_MODEL) as folder, Daemon(tiny, "--max-num-seqs", 64) as daemon:
        for request in ({"prompt": text}, {"messages": CHATS[2]}):
            assert daemon.post("/tokenize", request)["tokens"] == folder.post("/tokenize", request)["tokens"]
        assert answers(daemon) == ANSWERS
        check_every_stream_recalls_its_code(daemon)


def test_qwen2s_way_of_cutting_words_is_kept_with_a_warning(files, tiny, tmp_path):
    def use_qwen2(writer):
        writer.add_tokenizer_pre("qwen2")

    warning = "cuts words at combining marks"
    with Daemon(files.write_gguf(tmp_path / "model.gguf", TEST_MODEL, "BF16", change=use_qwen2)) as daemon:
        assert answers(daemon) == ANSWERS
        assert warning in daemon.log()
    assert warning not in run_deltad("plan", tiny, "--device", "cpu").stderr


def test_another_type_is_refused_with_its_tensor(files, narrowest):
    def add_scale(writer):
        """Such as NVFP4 brings."""
        writer.add_tensor("blk.0.attn_gate.scale", np.ones(1, "<f4"))

    path = files.write_gguf(narrowest / "model.gguf", narrowest, "TQ2_0", change=add_scale)
    assert "model.gguf: tensor blk.0.attn_gate.weight has type TQ2_0" in refusal(path)


def drop_tensors(writer, prefix):
    writer.tensors[0] = {name: tensor for name, tensor in writer.tensors[0].items() if not name.startswith(prefix)}


def test_a_draft_head_that_is_only_announced_does_no_harm(files, tmp_path):
    path = files.write_gguf(tmp_path / "model.gguf", TEST_MODEL, "BF16", change=lambda w: drop_tensors(w, "blk.4."))
    with Daemon(path) as daemon:
        assert answers(daemon) == ANSWERS


CHANGES = {
    "general.architecture is 'llama'": lambda writer: writer.add_string("general.architecture", "llama"),
    "tokenizer.ggml.pre is 'llama3'": lambda writer: writer.add_tokenizer_pre("llama3"),
    "is this a lone draft head?": lambda writer: drop_tensors(writer, "blk.0."),
    "is 3, but blk.3 is a further layer": lambda writer: (drop_tensors(writer, "blk.4."), writer.add_block_count(4)),
    "RoPE scaling 'yarn'": lambda writer: writer.add_string("qwen35.rope.scaling.type", "yarn"),
    "prism.hadamard.version says that": lambda writer: writer.add_uint32("prism.hadamard.version", 1),
    "rope.dimension_count is missing": lambda writer: writer.kv_data[0].pop("qwen35.rope.dimension_count"),
    "ssm.group_count is missing": lambda writer: writer.kv_data[0].pop("qwen35.ssm.group_count"),
    "tensor blk.1.ffn_up.scale is no part": lambda writer: writer.add_tensor("blk.1.ffn_up.scale", np.ones(1, "<f4")),
}


@pytest.mark.parametrize("words", CHANGES)
def test_what_would_be_run_wrongly_is_refused(files, tmp_path, words):
    assert words in refusal(files.write_gguf(tmp_path / "model.gguf", TEST_MODEL, "BF16", change=CHANGES[words]))


@pytest.mark.parametrize("experts", [0, 2])
def test_the_draft_head_has_the_names_that_transformers_gives_it(files, tmp_path, experts):
    shape = Shape(ffn=32, query_heads=2, key_heads=1, value_heads=2, experts=experts, chosen_experts=experts)
    layout = Layout(dtype="F32", fused_experts=False)
    loaded = loaded_tensors(files.write_gguf(tmp_path / "model.gguf", write_checkpoint(tmp_path, shape, layout), "F32"))
    drafting = [tensor for tensor in list_tensors(shape, layout) if tensor.name.startswith("mtp.")]
    assert {name for name in loaded if name.startswith("mtp.")} == {tensor.name for tensor in drafting}
    for tensor in drafting:
        assert np.array_equal(loaded[tensor.name], draw(tensor).ravel() + ("norm" in tensor.name)), tensor.name


@pytest.mark.parametrize("experts", [0, 2])
def test_a_quantised_draft_head_drafts_as_its_decoded_weights_do(files, tmp_path, experts):
    shape = Shape(
        hidden=256, ffn=256, query_heads=2, key_heads=1, value_heads=2, experts=experts, chosen_experts=experts
    )
    write_checkpoint(tmp_path, shape, Layout(fused_experts=False))
    type_of = in_turn(TYPES)

    def drafts(decodes):
        def encode(name, values):
            blocks = type_of(name), files.random_blocks(type_of(name), name, values.shape)
            plain = name == "token_embd.weight" or (decodes and name.startswith("blk.4."))
            return ("F32", files.decode(*blocks)) if plain else blocks

        command = [
            BINARY.parent / "test" / "models" / "drafts",
            files.write_gguf(tmp_path / "m.gguf", tmp_path, encode),
            "16",
        ]
        return json.loads(subprocess.check_output(command, input=b"8 0 1 2 3 4 5\n"))["drafts"]

    assert drafts(decodes=False) == drafts(decodes=True) != []


def test_what_is_not_known_in_a_draft_layer_is_passed_over(files, tmp_path):
    def add_own_head(writer):
        writer.add_tensor("blk.4.nextn.shared_head_head.weight", np.ones((8, 128), "<f4"))

    with Daemon(files.write_gguf(tmp_path / "model.gguf", TEST_MODEL, "BF16", change=add_own_head)) as daemon:
        assert answers(daemon) == ANSWERS


@pytest.mark.parametrize("kept_bytes", [6, 30, 5_000, 100_000, -100])
def test_a_cut_off_file_is_named(tiny, tmp_path, kept_bytes):
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:kept_bytes])
    message = refusal(tmp_path / "cut.gguf")
    assert "cut.gguf: " in message
    assert "cut off" in message


def test_tensors_that_overlap_are_refused(files, tiny, tmp_path):
    shutil.copy(tiny, tmp_path / "model.gguf")
    tensors = files.gguf.GGUFReader(tmp_path / "model.gguf", "r+").tensors
    tensors[1].field.parts[-1][0] -= 32
    assert f"tensors {tensors[0].name} and {tensors[1].name} overlap" in refusal(tmp_path / "model.gguf")


def test_parts_that_lack_a_tensor_are_refused_though_the_head_could_be_tied(files, tmp_path):
    def add_head(writer):
        writer.add_tensor("output.weight", np.ones((1024, 128), "<f4"))

    first = files.write_gguf(tmp_path / "model.gguf", TEST_MODEL, "BF16", tensors_each=100, change=add_head)
    metadata = first.read_bytes()
    files.write_gguf(tmp_path / "model.gguf", TEST_MODEL, "BF16", tensors_each=100)
    first.write_bytes(metadata)
    assert "they are not of one upload" in refusal(first)


def test_a_split_file_needs_its_first_part_named_and_all_parts_there(files, tmp_path):
    first = files.write_gguf(tmp_path / "model.gguf", TEST_MODEL, "BF16", tensors_each=30)
    last = max(tmp_path.iterdir())
    assert "name the first" in refusal(last)
    last.unlink()
    assert f"{last.name}: No such file" in refusal(first)
