"""Through HTTP, the test model answers with speculation as it does without: to the bit on the CPU, and on a GPU
wherever it is sure of its answer."""

import math
import re
from collections import Counter
from contextlib import ExitStack

import pytest

from chats import user
from drafting import OFF, always_drafting, complete_hot, has_accepted_every_count, speculation
from harness import TEST_MODEL, Daemon, run_deltad
from hits import SLOT_BYTES
from recall import check_every_stream_recalls_its_code
from runs import all_at_once, complete
from seeded import DEFAULT_MODEL, EXPERTS_MODEL, random_tokens

pytestmark = pytest.mark.sweep

TEXT = "the lazy cat jumps over 42 red stone"
WAYS = {
    "mtp": ({"method": "mtp"}, 1),
    "mtp, always 6": ({"method": "qwen3_next_mtp", "num_speculative_tokens": 6, "adaptive": False}, 1),
    "ngram": ({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}, 1),
    "mtp on 2 ranks": ({"method": "mtp", "adaptive": False}, 2),
}
ANSWER = {
    "type": "object",
    "properties": {"sum": {"type": "integer"}},
    "required": ["sum"],
    "additionalProperties": False,
}
SEEDED = {"temperature": 2, "seed": 5}
SURE = {
    "greedy": {},
    "a stop string": {"stop": "over"},
    "max_tokens": {"max_tokens": 7},
    "a thinking budget": {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 2},
}
UNSURE = {
    "seeded": SEEDED | {"top_k": 0, "top_p": 1},
    "top-p alone": SEEDED | {"top_k": 0, "top_p": 0.9},
    "penalties": SEEDED | {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.5},
    "three choices": SEEDED | {"n": 3},
    "min_tokens": {"min_tokens": 30},
    "a bias": {"logit_bias": {"64": 8}},
    "a schema after reasoning": {
        "chat_template_kwargs": {"enable_thinking": True},
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}},
    },
}


def accepted(daemon):
    return daemon.metric("vllm:spec_decode_num_accepted_tokens_total")


@pytest.fixture(scope="module", params=WAYS)
def daemons(request, device):
    config, ranks = WAYS[request.param]
    if device != "cpu" and ranks > 1:
        pytest.skip("needs two GPUs")
    flags = ("--max-num-seqs", 16, "--max-num-batched-tokens", 128, "-tp", ranks, "--kv-cache-memory-bytes", "200M")
    with ExitStack() as stack:
        yield [
            stack.enter_context(Daemon(TEST_MODEL, *flags, *way, device=device)) for way in (OFF, speculation(config))
        ]


def chat(daemon, fields, **more):
    request = {
        "messages": [user(f"Repeat:\n{TEXT} {TEXT}")],
        "temperature": 0,
        "max_tokens": 60,
        "return_token_ids": True,
    }
    reply = daemon.post(
        "/v1/chat/completions", request | {"chat_template_kwargs": {"enable_thinking": False}} | fields | more
    )
    return reply["choices"], reply["usage"]["completion_tokens"]


def test_sure_answers_are_the_same_alone_and_together(daemons):
    plain, drafting = daemons
    expected = [chat(plain, fields) for fields in SURE.values()]
    assert expected[0][0][0]["message"]["content"] == f"{TEXT} {TEXT}"
    before = accepted(drafting)
    assert [chat(drafting, fields) for fields in SURE.values()] == expected
    assert accepted(drafting) > before
    assert all_at_once(lambda fields: chat(drafting, fields), SURE.values()) == expected


@pytest.mark.parametrize("scores", [{}, {"logprobs": True, "top_logprobs": 5}], ids=["unscored", "scored"])
def test_on_the_cpu_every_draw_and_score_is_the_same(daemons, device, scores):
    if device != "cpu":
        pytest.skip("a GPU's runs agree only within rounding")
    requests = [*SURE.values(), *UNSURE.values()]
    plain, drafting = (all_at_once(lambda fields, d=daemon: chat(d, fields, **scores), requests) for daemon in daemons)
    assert drafting == plain


CONTEXT = 136
LIMITS = {
    "one slot": (DEFAULT_MODEL, 6, ["--max-num-seqs", 1, "--max-num-batched-tokens", 7]),
    "no spare row": (DEFAULT_MODEL, 3, ["--max-num-seqs", 6, "--max-num-batched-tokens", 6]),
    "few pages": (DEFAULT_MODEL, 3, ["--max-num-seqs", 4, "--kv-cache-memory-bytes", 4 * SLOT_BYTES + (5 << 19)]),
    "experts, FP8 KV, 2 ranks": (EXPERTS_MODEL, 3, ["--max-num-seqs", 4, "--kv-cache-dtype", "fp8", "-tp", 2]),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_on_the_cpu_no_limit_changes_a_bit_up_to_the_end_of_the_context(seeded_folder, limit):
    model, drafts, flags = LIMITS[limit]
    prompts = [random_tokens(length, length) for length in (20, 55, 57, 59, 61)]

    def fill_contexts(daemon):
        def fill(prompt):
            return complete_hot(daemon, prompt, CONTEXT - len(prompt), frequency_penalty=2)

        return [fill(prompts[0]), *all_at_once(fill, prompts[1:])]

    with Daemon(seeded_folder(model), "--max-model-len", CONTEXT, *flags, *OFF) as daemon:
        expected = fill_contexts(daemon)
    with Daemon(seeded_folder(model), "--max-model-len", CONTEXT, *flags, *always_drafting(drafts)) as daemon:
        assert fill_contexts(daemon) == expected
        assert has_accepted_every_count(daemon, drafts)
        assert (daemon.metric("vllm:num_preemptions_total") > 0) == (limit == "few pages")


@pytest.mark.lengthy
def test_streams_recall_their_own_codes_at_full_depth(device):
    with Daemon(TEST_MODEL, *speculation({"adaptive": False}), "--max-num-seqs", 8, device=device) as daemon:
        check_every_stream_recalls_its_code(daemon)
        assert accepted(daemon) > daemon.metric("vllm:spec_decode_num_drafts_total")


def test_the_metrics_add_up(daemons):
    drafting = daemons[1]
    chat(drafting, {})
    rounds = drafting.metric("vllm:spec_decode_num_drafts_total")
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert rounds >= drafting.metric(by_position, position="0") >= drafting.metric(by_position, position="1") > 0
    assert (
        drafting.metric(by_position) == accepted(drafting) < drafting.metric("vllm:spec_decode_num_draft_tokens_total")
    )


def test_sampled_frequencies_follow_the_model(device):
    """Over the 27 ways that three tokens can go, of which the third is often drawn in a draft's row."""
    temperature, top_k, choices, requests = 6, 3, 100, 20
    prompt = random_tokens(3, seed=1)

    def chances(daemon, tokens, left):
        if not left:
            return {(): 1.0}
        top = sorted(complete(daemon, tokens, 1).output_scores[0].items(), key=lambda item: -item[1])[:top_k]
        weights = {token: math.exp(logprob / temperature) for token, logprob in top}
        return {
            (token, *rest): weight / sum(weights.values()) * chance
            for token, weight in weights.items()
            for rest, chance in chances(daemon, [*tokens, token], left - 1).items()
        }

    with Daemon(
        TEST_MODEL, *speculation({"method": "mtp", "adaptive": False}), "--max-num-seqs", 8, device=device
    ) as daemon:
        expected = chances(daemon, prompt, 3)
        request = {
            "prompt": prompt,
            "max_tokens": 3,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": 1,
            "n": choices,
        }
        counts = Counter(
            tuple(choice["token_ids"])
            for seed in range(0, requests * choices, choices)
            for choice in daemon.post(
                "/v1/completions", request | {"seed": seed, "ignore_eos": True, "return_token_ids": True}
            )["choices"]
        )
        total = requests * choices
        assert total / 10 < accepted(daemon) < total * 9 / 10
    assert counts.keys() <= expected.keys()
    assert min(expected.values()) * total > 5
    chi_square = sum((counts[way] - total * chance) ** 2 / (total * chance) for way, chance in expected.items())
    assert chi_square < 54.05  # The 99.9th percentile, at 26 degrees of freedom.


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_head_gives_way_where_only_the_model_fits(ranks):
    flags = ("-tp", ranks, "--max-num-seqs", 1, "--kv-cache-memory-bytes")
    refusal = run_deltad("plan", TEST_MODEL, "--device", "cpu", *OFF, *flags, 1)
    least = re.search(r"--kv-cache-memory-bytes (\d+)", refusal.stderr)[1]
    asked = run_deltad("plan", TEST_MODEL, "--device", "cpu", *speculation({"method": "mtp"}), *flags, least)
    assert asked.returncode == 78
    with Daemon(TEST_MODEL, *flags, least) as daemon:
        assert "no memory for the MTP head" in daemon.log()
        reply = daemon.post("/v1/completions", {"prompt": TEXT, "max_tokens": 5, "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("on", "must be off or JSON"),
        ("[]", "must be a JSON object"),
        ('{"method": "eagle3"}', "method must be mtp or ngram"),
        ('{"model": "other/drafter"}', "the key 'model' is not supported"),
        ('{"num_speculative_tokens": 7}', "num_speculative_tokens must be a whole number from 1 to 6"),
        ('{"num_speculative_tokens": 0}', "num_speculative_tokens must be a whole number from 1 to 6"),
        ('{"num_speculative_tokens": "2"}', "num_speculative_tokens must be a whole number from 1 to 6"),
        ('{"adaptive": 1}', "adaptive must be true or false"),
        ('{"method": "mtp", "prompt_lookup_max": 4}', "need the method ngram"),
        ('{"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}', "is above prompt_lookup_max"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, cause):
    refusal = run_deltad("plan", TEST_MODEL, "--device", "cpu", "--speculative-config", config)
    assert refusal.returncode == 78
    assert "speculative-config" in refusal.stderr
    assert cause in refusal.stderr
