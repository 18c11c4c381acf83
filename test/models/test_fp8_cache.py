"""On the CPU, --kv-cache-dtype fp8 matches a transformers that rounds keys and values alike, and keeps every promise of
identical output."""

import json
import re

import pytest

from harness import TEST_MODEL, Daemon, run_deltad
from hits import again, around_edges, cache_flags, from_the_host
from runs import TOP_LOGPROBS, all_at_once, chosen, complete
from seeded import TOLERANCE, load_expected, random_tokens

FP8 = ("--kv-cache-dtype", "fp8")
NO_CACHE = "--no-enable-prefix-caching"


@pytest.fixture(scope="module")
def uncached(seeded_model):
    with Daemon(seeded_model, *FP8, NO_CACHE) as daemon:
        yield daemon


def largest_error(daemon):
    expected = load_expected("fp8_cache")
    tokens = expected.prompt + expected.output
    ours = chosen(complete(daemon, tokens, 1, prompt_logprobs=0).prompt_scores, tokens[1:])
    return max(abs(a - b) for a, b in zip(ours, expected.prompt_logprobs + expected.output_logprobs, strict=True))


def test_it_matches_transformers_where_an_exact_cache_does_not(seeded_model, uncached):
    assert largest_error(uncached) < TOLERANCE
    with Daemon(seeded_model, "--kv-cache-dtype", "bfloat16") as exact:
        assert largest_error(exact) > 5 * TOLERANCE


def test_two_ranks_match_transformers(seeded_model):
    with Daemon(seeded_model, *FP8, "-tp", 2) as daemon:
        assert largest_error(daemon) < TOLERANCE


def test_decoding_equals_a_prefill_of_the_same_tokens(uncached):
    decoded = complete(uncached, random_tokens(5, seed=1), 140, temperature=1, seed=1)
    prefilled = complete(uncached, decoded.tokens, 1, prompt_logprobs=TOP_LOGPROBS)
    assert prefilled.prompt_scores[-140:] == decoded.output_scores


def test_batching_and_chunking_change_nothing(seeded_model, uncached):
    prompts = [random_tokens(length, seed=length) for length in (1, 37, 63, 64, 65, 150)]
    with Daemon(seeded_model, *FP8, NO_CACHE, "--max-num-batched-tokens", 37) as daemon:
        runs = all_at_once(lambda prompt: complete(daemon, prompt, 6), prompts)
    assert runs == [again(uncached, run) for run in runs]


@pytest.mark.parametrize(("scenario", "blocks", "host_gibibytes"), [(around_edges, 2000, 0), (from_the_host, 32, 0.25)])
@pytest.mark.lengthy
def test_a_hit_is_identical_to_a_cold_run(seeded_model, uncached, scenario, blocks, host_gibibytes):
    with Daemon(seeded_model, *FP8, *cache_flags("cpu", blocks, host_gibibytes)) as daemon:
        runs = scenario(daemon)
    assert runs == [again(uncached, run) for run in runs]


def test_the_plan_counts_smaller_blocks():
    def blocks(dtype, ending):
        plan = run_deltad(
            "plan", TEST_MODEL, "--device", "cpu", "--kv-cache-dtype", dtype, "--speculative-config", "off"
        ).stdout
        return int(re.search(rf"in (\d+) blocks; a block holds 64 tokens{ending},", plan)[1])

    assert blocks("fp8_e4m3", " in FP8") // 2 == blocks("auto", "")


def test_the_limit_counts_codes_and_scales():
    done = run_deltad("bench", TEST_MODEL, "--device", "cpu", *FP8, "--decode", "1x8", "--output-len", 5, "--json")
    assert json.loads(done.stdout)[0]["kv_bytes_per_token"] == 2 * 2 * (256 + 4)
