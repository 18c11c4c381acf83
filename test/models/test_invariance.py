"""On the CPU, a request's output is the same to the bit whatever else the daemon is doing or has done."""

import pytest

from harness import PAGE_TOKENS, Daemon
from hits import SCENARIOS, again, cache_flags
from runs import TOP_LOGPROBS, all_at_once, complete
from seeded import DEFAULT_MODEL, TOLERANCE, edge_lengths, load_expected, random_tokens

pytestmark = pytest.mark.sweep

CHUNK_TOKENS = 128
LONG_LIST = {
    "type": "json_schema",
    "json_schema": {"name": "list", "schema": {"type": "array", "items": {"enum": ["a", "b", 1]}, "minItems": 200}},
}


@pytest.fixture(scope="module")
def roomy(seeded_model):
    with Daemon(seeded_model, "--max-num-batched-tokens", 1024) as daemon:
        yield daemon


@pytest.mark.parametrize("flags", [[], ["--enforce-eager"]], ids=["default", "eager"])
def test_no_prompt_length_is_special(seeded_model, roomy, flags):
    expected = load_expected(DEFAULT_MODEL)
    prompts = [expected.prompt[:length] for length in edge_lengths(PAGE_TOKENS, CHUNK_TOKENS)]
    with Daemon(
        seeded_model,
        "--max-num-batched-tokens",
        CHUNK_TOKENS,
        "--max-num-seqs",
        8,
        *flags,
        "--no-enable-prefix-caching",
    ) as daemon:
        alone = [complete(daemon, prompt, 4) for prompt in prompts]
        together = all_at_once(lambda prompt: complete(daemon, prompt, 4), prompts)

    assert together == alone
    for run in alone:
        assert run == complete(roomy, run.prompt, 4), f"a prompt of {len(run.prompt)} tokens"
        recorded = expected.likeliest_logprobs[len(run.prompt) - 1]
        assert run.output_scores[0][run.output[0]] == pytest.approx(recorded, abs=TOLERANCE)


def test_decoding_equals_a_prefill_of_the_same_tokens(roomy):
    decoded = complete(roomy, random_tokens(5, seed=1), 150, temperature=1, seed=1)
    prefilled = complete(roomy, decoded.tokens, 1, prompt_logprobs=TOP_LOGPROBS)
    assert prefilled.prompt_scores[-150:] == decoded.output_scores


@pytest.mark.parametrize("length", [1, 100])
def test_a_slot_keeps_nothing_of_its_last_occupant(seeded_model, length):
    prompt = random_tokens(length, seed=2)
    with Daemon(seeded_model, "--max-num-seqs", 1) as fresh:
        first = complete(fresh, prompt, 20)
    with Daemon(seeded_model, "--max-num-seqs", 1) as used:
        complete(used, random_tokens(150, seed=3), 21)
        assert complete(used, prompt, 20) == first


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1, "seed": 7, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
        {"temperature": 1, "seed": 7, "logit_bias": {"64": 3}, "response_format": LONG_LIST},
    ],
    ids=["greedy", "sampled_with_penalties", "steered"],
)
def test_preemption_changes_nothing(seeded_model, roomy, sampling):
    def generate(daemon, seed):
        return complete(daemon, random_tokens(30 + seed, seed), 250, prompt_logprobs=1, **sampling)

    seeds = range(4)
    with Daemon(seeded_model, "--max-num-seqs", len(seeds), "--kv-cache-memory-bytes", "9M") as cramped:
        runs = all_at_once(lambda seed: generate(cramped, seed), seeds)
        assert cramped.metric("vllm:num_preemptions_total") > 0
    assert runs == [generate(roomy, seed) for seed in seeds]


@pytest.fixture(scope="module")
def uncached(seeded_model):
    with Daemon(seeded_model, "--no-enable-prefix-caching") as daemon:
        yield daemon


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_hit_is_identical_to_a_cold_run(seeded_model, uncached, name):
    scenario, blocks, host_gibibytes = SCENARIOS[name]
    with Daemon(seeded_model, *cache_flags("cpu", blocks, host_gibibytes)) as daemon:
        runs = scenario(daemon)
    assert runs == [again(uncached, run) for run in runs]


def test_a_seeded_request_is_the_same_alone_in_a_crowd_cold_and_warm(roomy, uncached):
    def generate(daemon, seed):
        return complete(daemon, random_tokens(90, 5) + random_tokens(40, seed), 20, temperature=1, seed=seed)

    alone = generate(uncached, 0)
    assert all_at_once(lambda seed: generate(roomy, seed), range(24))[0] == alone
    warm = generate(roomy, 0)
    assert warm == alone
    assert warm.cached_tokens == 129


def test_a_warm_prompt_is_scored_at_every_position(roomy, uncached):
    prompt = random_tokens(200, seed=6)
    complete(roomy, prompt, 1)
    warm = complete(roomy, prompt, 1, prompt_logprobs=2)
    assert len(warm.prompt_scores) == 199
    assert warm == complete(uncached, prompt, 1, prompt_logprobs=2)
