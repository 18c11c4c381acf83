"""qwen4_exp on the CPU, well past its sparse budget: its state through the cache, preemption, speculation and ranks,
its quantised checkpoints, and what is refused. test_accuracy.py and test_mtp_head.py compare it with transformers."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from checkpoints import END_OF_TEXT, Layout, config, write_json
from drafting import OFF, always_drafting, complete_hot, has_accepted_every_count, speculation
from groups import start_group
from harness import Daemon, run_deltad
from hits import again, from_the_host
from parts import TABLE
from quantised import FLASH_RECIPES, draw_flash_tensors, widen_tensors, write_quantised
from runs import all_at_once, chosen, complete
from seeded import FLASH_MODEL, MODELS, TOLERANCE, load_expected, random_tokens

pytestmark = pytest.mark.sweep

SHAPE, LAYOUT = MODELS[FLASH_MODEL]
OTHER_SIZES = "flash_next_other_sizes"
NO_CACHE = "--no-enable-prefix-caching"
SCOPE = f"{LAYOUT.prefix}layers.1.{TABLE}"
SHARD = SCOPE + "ngram_embedding.shard_{}.weight"
SCALE = SCOPE + "ngram_embedding.weight_scale"


@pytest.fixture(scope="module")
def folder(seeded_folder):
    return seeded_folder(FLASH_MODEL)


@pytest.fixture(scope="module")
def plain(folder):
    with Daemon(folder, NO_CACHE, *OFF) as daemon:
        yield daemon


def test_a_crowd_in_small_chunks_is_as_each_alone(folder, plain):
    prompts = [random_tokens(length, length) for length in (1, 2, 9, 10, 33, 36, 65, 130)]
    with Daemon(folder, "--max-num-seqs", 4, "--max-num-batched-tokens", 37, NO_CACHE, *OFF) as daemon:
        runs = all_at_once(lambda prompt: complete(daemon, prompt, 40, prompt_logprobs=0), prompts)
    assert runs == [again(plain, run) for run in runs]


@pytest.mark.parametrize("way", [OFF, always_drafting(6)], ids=["plain", "drafting"])
def test_a_hit_on_every_kind_of_snapshot_is_identical_to_a_cold_run(folder, plain, way):
    """The positions lie within the convolution's window, inside a group of tokens, and beside a page's edge."""
    with Daemon(folder, *way) as daemon:

        def check_hit(tokens, cached):
            run = complete(daemon, tokens, 12)
            assert (run, run.cached_tokens) == (again(plain, run), cached)

        for position in (8, 42, 63, 64, 65):
            prompt = random_tokens(position + 1, seed=position)
            prompt[position - 1 - position % 2] = END_OF_TEXT
            complete(daemon, prompt, 1)
            check_hit(prompt, position)

        for position in (42, 63, 64, 65):
            ended = complete_hot(daemon, random_tokens(position - 19, seed=100 + position), 20)
            check_hit([*ended.tokens, 1], position)

            common = random_tokens(position, seed=200 + position)
            for token in (1, 2):
                complete(daemon, common + [token] * 40, 1)
            check_hit([*common, 3], position)


@pytest.mark.parametrize("flags", [[NO_CACHE], ["--kv-offloading-size", 0.25]], ids=["recomputed", "from_the_host"])
def test_preemption_changes_nothing(folder, plain, flags):
    with Daemon(folder, "--max-num-seqs", 3, "--kv-cache-memory-bytes", "18M", *flags) as daemon:
        runs = all_at_once(lambda seed: complete(daemon, random_tokens(100 + seed, seed), 100), range(3))
        assert daemon.metric("vllm:num_preemptions_total") > 0
    assert runs == [again(plain, run) for run in runs]


def test_a_hit_from_the_host_tier_is_identical_to_a_cold_run(folder, plain):
    with Daemon(folder, "--max-num-seqs", 1, "--kv-cache-memory-bytes", "18M", "--kv-offloading-size", 0.25) as daemon:
        runs = from_the_host(daemon)
    assert [replace(run, cached_tokens=0) for run in runs] == [again(plain, run) for run in runs]


def test_speculation_changes_nothing_however_many_drafts_are_taken_back(folder, plain):
    prompts = [random_tokens(length, length) for length in (1, 30, 59, 61)]
    with Daemon(folder, *always_drafting(4)) as daemon:
        runs = all_at_once(lambda prompt: complete_hot(daemon, prompt, 90), prompts)
        assert has_accepted_every_count(daemon, 4)
    assert runs == all_at_once(lambda prompt: complete_hot(plain, prompt, 90), prompts)


def test_drafts_from_the_prompt_change_nothing(folder, plain):
    prompt, few_tokens = [1, 2, 3, 2, 1, END_OF_TEXT] * 8, {"logit_bias": {"1": 40, "2": 40, str(END_OF_TEXT): 40}}
    with Daemon(folder, *speculation({"method": "ngram", "prompt_lookup_min": 1, "adaptive": False})) as daemon:
        run = complete_hot(daemon, prompt, 60, **few_tokens)
        drafted = daemon.metric("vllm:spec_decode_num_draft_tokens_total")
        assert 0 < daemon.metric("vllm:spec_decode_num_accepted_tokens_total") < drafted
    assert run == complete_hot(plain, prompt, 60, **few_tokens)


@pytest.mark.parametrize("name", [FLASH_MODEL, OTHER_SIZES])
def test_two_ranks_match_transformers_and_again_from_the_cache(seeded_folder, name):
    expected = load_expected(name)
    with start_group(seeded_folder(name), 2, "--max-num-seqs", 1) as group:
        run = complete(group.daemon, expected.prompt, len(expected.output), prompt_logprobs=1)
        warm = complete(group.daemon, expected.prompt, 12)
    assert chosen(run.prompt_scores, run.prompt[1:]) == pytest.approx(expected.prompt_logprobs, abs=TOLERANCE)
    assert run.output == expected.output
    assert chosen(run.output_scores, run.output) == pytest.approx(expected.output_logprobs, abs=TOLERANCE)
    assert (warm.cached_tokens, warm.output_scores) == (len(expected.prompt) - 1, run.output_scores[:12])


@pytest.mark.parametrize("name", FLASH_RECIPES)
def test_a_quantised_checkpoint_is_as_its_weights_in_fp32(tmp_path, name):
    recipe = FLASH_RECIPES[name]
    coded = draw_flash_tensors(recipe)
    runs = []
    for tensors, ranks in ((coded, 2), (widen_tensors(recipe, coded), 1)):
        with start_group(write_quantised(tmp_path / str(ranks), recipe, tensors), ranks) as group:
            runs.append(complete(group.daemon, random_tokens(100, seed=1), 1, prompt_logprobs=0))
            assert "ignored" not in group.daemon.log()
    ours, theirs = (chosen(run.prompt_scores, run.prompt[1:]) for run in runs)
    assert ours == pytest.approx(theirs, abs=TOLERANCE)


def refusal(folder, *flags):
    result = run_deltad("plan", folder, "--device", "cpu", *flags)
    assert result.returncode == os.EX_CONFIG, result.stderr
    return result.stderr


def integers(*values):
    return "I64", np.array(values, "<i8")


@pytest.fixture(scope="module")
def sound():
    return draw_flash_tensors(FLASH_RECIPES["nvfp4"])


@pytest.mark.parametrize(
    ("name", "part", "cause"),
    [
        (SHARD.format(0), None, "shard_0.weight is missing"),
        (SHARD.format(5), None, "is a shard missing?"),
        (SHARD.format(11), None, "is a shard missing?"),
        (SHARD.format(3), ("F8_E4M3", np.zeros((5, 32), np.uint8)), "shard_4.weight: it must hold whole rows"),
        (SHARD.format(3), ("BF16", np.zeros((5, 32), "<u2")), "shard_3.weight has dtype BF16"),
        (SHARD.format(0), ("U8", np.zeros((5, 16), np.uint8)), "shard_0.weight: its dtype is U8"),
        (SCALE, None, "weight_scale is missing"),
        (SCALE, ("F32", np.ones(2, "<f4")), "weight_scale: it must be one finite number"),
        (SCOPE + "layer_multipliers", ("F32", np.ones(3, "<f4")), "layer_multipliers: it must hold 3 integers"),
        (SCOPE + "layer_multipliers", integers(1, 2**62, 1), "layer_multipliers: entry 1 must be from 0"),
        (SCOPE + "ngram_heads_vocab_sizes", integers(*range(16)), "entry 0 must be from 1"),
        (SCOPE + "ngram_heads_offsets", integers(*[9000] * 16), "head 0 needs 9101"),
        (f"{LAYOUT.prefix}hyper_connection_mixer.hc_norm.weight", None, "mixer.hc_norm.weight is missing"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, sound, name, part, cause):
    tensors = {key: value for key, value in (sound | {name: part}).items() if value}
    assert cause in refusal(write_quantised(tmp_path, FLASH_RECIPES["nvfp4"], tensors))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hc_count", 1),
        ("hc_count", 9),
        ("hc_lowrank", 20),
        ("indexer_n_heads", None),
        ("indexer_kv_heads", 2),
        ("indexer_head_dim", 32),
        ("indexer_budget", 30),
        ("ple_layer_ids", [1, 2]),
        ("ple_layer_ids", [4]),
        ("ple_layer_ids", 2),
        ("ple_embed_dim", 24),
        ("ple_conv_kernel_size", 8),
        ("ngram_size", 5),
        ("eos_token_id", None),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_key(tmp_path, key, value):
    write_json(tmp_path / "config.json", config(SHAPE, Layout(nested_config=False)) | {key: value})
    assert key in refusal(tmp_path)


def test_the_plan_places_the_table_and_refuses_one_beyond_the_host(folder, tmp_path):
    assert "mapped from its files" in run_deltad("plan", folder, "--device", "cpu").stdout
    huge = {"ngram_vocab_size_base": 60_000_000, "ple_embed_dim": 8192}
    write_json(tmp_path / "config.json", config(SHAPE, Layout(nested_config=False)) | huge)
    assert "the n-gram table needs 915.53 GiB of host memory" in refusal(tmp_path, "--load-format", "dummy")
    assert "915.53 GiB  mapped from its files" in run_deltad("plan", tmp_path, "--device", "cpu").stdout


def test_seeded_weights_are_the_same_on_two_ranks(folder):
    runs = []
    for ranks in (1, 2):
        with start_group(folder, ranks, "--load-format", "dummy") as group:
            runs.append(complete(group.daemon, random_tokens(60, seed=1), 1, prompt_logprobs=0))
    one, two = (chosen(run.prompt_scores, run.prompt[1:]) for run in runs)
    assert two == pytest.approx(one, abs=TOLERANCE)


def test_the_bench_counts_only_the_tokens_that_are_attended_to(folder):
    done = run_deltad("bench", folder, "--decode", "1x200", "--prefill", 40, "--runs", 1, "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    (model,) = json.loads(done.stdout)
    result = model["results"][0]
    assert (model["attended_tokens"], model["index_bytes_per_token"]) == (SHAPE.parts.budget, 2 * 128)
    read = model["weight_bytes"] + result["mean_experts"] * model["bytes_per_expert"] + model["state_bytes_per_stream"]
    read += SHAPE.parts.budget * model["kv_bytes_per_token"] + result["mean_context"] * model["index_bytes_per_token"]
    assert result["limit"] == pytest.approx(model["read_bytes_per_second"] / read)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("Flash-Next:experts=9", "experts must be a whole number from 10 to 512"),
        ("Flash-Next:routed=NVFP4:ngram-rows=many", "ngram-rows must be a whole number"),
        ("Flash-Next:routed=FP3", "no format is called 'FP3'"),
        ("4B:experts=16", "this shape has no 'experts'"),
    ],
)
def test_a_shape_that_cannot_be_varied_so_is_refused(shape, cause):
    result = run_deltad("bench", shape, "--device", "cpu")
    assert result.returncode != 0
    assert cause in result.stderr
