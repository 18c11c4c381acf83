"""/v1/completions: prompts, sampling, stops, echo and log-probabilities."""

import json
import math
from decimal import Decimal

import pytest

from api_helpers import COMPLETIONS, CONTEXT, FIXED, PROMPT, VARIED, VOCAB_SIZE, complete, detokenize, stream, tokenize


def test_the_official_client_reads_a_completion(daemon):
    reply = daemon.client.completions.create(model="alias", prompt=PROMPT, logprobs=2, extra_body={"ignore_eos": True})
    prompt_tokens = len(tokenize(daemon, prompt=PROMPT))
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "tiny", "cmpl-")
    assert reply.choices[0].finish_reason == "length"
    assert len(reply.choices[0].logprobs.tokens) == 16
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 16)
    assert reply.usage.total_tokens == prompt_tokens + 16


def test_every_spelling_of_one_prompt_gives_the_same_choice(daemon):
    ids = tokenize(daemon, prompt=PROMPT)
    expected = complete(daemon, echo=True)
    assert expected["prompt_token_ids"] == ids
    for prompt in ([PROMPT], ids, [ids]):
        assert complete(daemon, prompt=prompt, echo=True) == expected


def test_text_is_the_decoded_tokens(daemon):
    choice = complete(daemon, **VARIED | {"max_tokens": 300}, skip_special_tokens=False)
    assert choice["text"] == detokenize(daemon, choice["token_ids"])
    special = tokenize(daemon, prompt="<|endoftext|>")[0], tokenize(daemon, prompt="<|video_pad|>")[0]
    plain = [token for token in choice["token_ids"] if not special[0] <= token <= special[1]]
    assert len(plain) < len(choice["token_ids"])
    assert complete(daemon, **VARIED | {"max_tokens": 300})["text"] == detokenize(daemon, plain)


@pytest.mark.parametrize("fields", [{}, {"echo": True, "logprobs": 3, "prompt_logprobs": 1}], ids=["plain", "scored"])
def test_a_stream_adds_up_to_the_whole_reply(daemon, fields):
    body = {"prompt": PROMPT, **FIXED, **VARIED, **fields, "stream_options": {"include_usage": True}}
    whole = daemon.post(COMPLETIONS, body)
    *chunks, last = stream(daemon, COMPLETIONS, body)
    choices, expected = [chunk["choices"][0] for chunk in chunks], whole["choices"][0]

    assert "".join(choice["text"] for choice in choices) == expected["text"]
    assert [token for choice in choices for token in choice["token_ids"]] == expected["token_ids"]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert choices[0]["prompt_token_ids"] == expected["prompt_token_ids"]
    assert choices[0].get("prompt_logprobs") == expected.get("prompt_logprobs")
    for key, values in (expected["logprobs"] or {}).items():
        assert [value for choice in choices for value in choice["logprobs"][key]] == values
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(last["id"], "text_completion")}


def test_the_official_client_reads_a_stream(daemon):
    # The client's own model forbids the null finish_reason that OpenAI sends in mid-stream, so it cannot be strict.
    client = daemon.client.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = client.completions.create(model="tiny", prompt=PROMPT, stream=True, extra_body=FIXED)
    assert "".join(chunk.choices[0].text for chunk in chunks) == complete(daemon)["text"]


def test_a_seed_fixes_the_output_and_no_seed_does_not(daemon):
    def draw(seed):
        return tuple(complete(daemon, **VARIED | {"seed": seed})["token_ids"])

    assert draw(7) == draw(7)
    seeds = (7, 2**63 - 1, 2**63 - 2, -(2**63), None, None, -1, -1)
    assert len({draw(seed) for seed in seeds}) == len(seeds)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-9}])
def test_the_narrowest_filter_is_greedy(daemon, narrowing):
    greedy = complete(daemon, max_tokens=4)["token_ids"]
    assert complete(daemon, **VARIED | {"max_tokens": 4})["token_ids"] != greedy
    assert complete(daemon, **VARIED | {"max_tokens": 4} | narrowing)["token_ids"] == greedy


@pytest.mark.parametrize(
    ("name", "toward", "against"),
    [("presence_penalty", -2, 2), ("frequency_penalty", -2, 2), ("repetition_penalty", 0.1, 10)],
)
def test_a_penalty_makes_repeats_rarer(daemon, name, toward, against):
    def distinct(penalty):
        return len(set(complete(daemon, max_tokens=100, **{name: penalty})["token_ids"]))

    assert distinct(against) > distinct(toward)


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_trims_text_and_usage(daemon, include):
    free = complete(daemon, **VARIED)
    stop = free["text"][20:27]
    end = free["text"].index(stop) + (len(stop) if include else 0)
    body = {"prompt": PROMPT, **FIXED, **VARIED, "max_tokens": 1000, "include_stop_str_in_output": include}

    whole = daemon.post(COMPLETIONS, {**body, "stop": ["never written", stop]})
    choice = whole["choices"][0]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (free["text"][:end], "stop", stop)
    assert whole["usage"]["completion_tokens"] == len(choice["token_ids"])
    assert stop in detokenize(daemon, choice["token_ids"])
    assert stop not in detokenize(daemon, choice["token_ids"][:-1])

    chunks = stream(daemon, COMPLETIONS, {**body, "stop": stop})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_output_is_cut_to_what_the_context_leaves(daemon):
    choice = complete(daemon, prompt=[5] * (CONTEXT - 3), max_tokens=32000)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (3, "length")


def test_logprobs_list_the_likeliest_tokens_and_the_chosen_one(daemon):
    choice = complete(daemon, **VARIED, logprobs=3, return_tokens_as_token_ids=True)
    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    for token, logprob, top in zip(
        logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
    ):
        assert top[token] == logprob
        assert len(top) in (3, 4)
        assert list(top.values()) == sorted(top.values(), reverse=True)
        assert 0 < sum(math.exp(value) for value in top.values()) < 1.0001


def test_tokens_that_share_a_label_appear_once(daemon):
    body = {"prompt": PROMPT, **FIXED, **VARIED, "max_tokens": 200, "logprobs": 20}

    def unique(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    reply = json.loads(daemon.request(COMPLETIONS, body)[1], object_pairs_hook=unique)
    assert "\ufffd" in reply["choices"][0]["logprobs"]["tokens"]


def test_echo_with_no_output_scores_the_prompt(daemon):
    prompt = "The café is über 🙂 good"
    reply = daemon.post(COMPLETIONS, {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 1})
    choice, ids = reply["choices"][0], tokenize(daemon, prompt=prompt)
    logprobs = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == (prompt, "length", 0)
    assert logprobs["tokens"] == [detokenize(daemon, [token]) for token in ids]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert "\ufffd" in token or prompt.startswith(token, offset)

    scored = complete(daemon, prompt=prompt, max_tokens=0, prompt_logprobs=0)["prompt_logprobs"]
    expected = [entry[str(token)]["logprob"] for token, entry in zip(ids[1:], scored[1:], strict=True)]
    assert logprobs["token_logprobs"][1:] == expected


def test_echo_puts_the_prompt_before_the_output(daemon):
    plain, echoed = complete(daemon, logprobs=0), complete(daemon, logprobs=0, echo=True)
    assert echoed["text"] == PROMPT + plain["text"]
    assert echoed["logprobs"]["tokens"][len(plain["prompt_token_ids"]) :] == plain["logprobs"]["tokens"]


def test_a_prompt_of_one_token_can_be_scored(daemon):
    choice = complete(daemon, prompt=[5], max_tokens=0, echo=True, logprobs=1, prompt_logprobs=1)
    assert choice["prompt_logprobs"] == choice["logprobs"]["token_logprobs"] == [None]


def test_prompt_logprobs_cover_ids_that_the_tokenizer_lacks(daemon):
    prompt = [5, VOCAB_SIZE - 1, 6, VOCAB_SIZE - 2]
    choice = complete(daemon, prompt=prompt, prompt_logprobs=2, logprobs=5, echo=True)
    assert choice["prompt_token_ids"] == prompt
    assert choice["prompt_logprobs"][0] is None
    for token, entry in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True):
        assert {candidate["rank"] for candidate in entry.values()} == {1, 2, entry[str(token)]["rank"]}
        assert len(entry) == (2 if entry[str(token)]["rank"] <= 2 else 3)
        for key, candidate in entry.items():
            assert candidate["decoded_token"] == detokenize(daemon, [int(key)])
            assert candidate["logprob"] <= 0
    assert choice["prompt_logprobs"][1][str(VOCAB_SIZE - 1)]["decoded_token"] == ""


def test_a_logprob_is_printed_with_the_digits_of_a_float(daemon):
    _, reply = daemon.request(COMPLETIONS, {"prompt": PROMPT, **FIXED, **VARIED, "logprobs": 0})
    spellings = json.loads(reply, parse_float=Decimal)["choices"][0]["logprobs"]["token_logprobs"]
    assert max(len(spelling.as_tuple().digits) for spelling in spellings) == 9
