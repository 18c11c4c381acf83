"""Ten times each limit is refused, and a heavy request within the limits holds up no other."""

import select
from contextlib import ExitStack

import anthropic
import openai
import pytest

from api_helpers import CHAT, COMPLETIONS, ENDLESS, MESSAGES, SMALL_CACHE, complete, send_without_reading
from apis import anthropic_client, user
from harness import TEST_MODEL, Daemon, wait_until

MAX_BODY_BYTES = 16 << 20


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


TENFOLD = {
    "stop strings": ({"stop": ["a"] * 640}, "at most 64 strings"),
    "stop string length": ({"stop": "a" * 10240}, "at most 1024 bytes"),
    "stop tokens": ({"stop_token_ids": [5] * 2560}, "at most 256"),
    "biases": ({"logit_bias": dict.fromkeys(map(str, range(10240)), 1)}, "at most 1024"),
    "choices": ({"n": 1280}, "from 1 to 128"),
    "top logprobs": ({"logprobs": True, "top_logprobs": 200}, "from 0 to 20"),
    "salt": ({"cache_salt": "a" * 10240}, "to 1024 bytes"),
    "tools": ({"tools": [{"function": {"name": f"f{i}"}} for i in range(20480)]}, "at most 2048"),
    "tool name": ({"tools": [{"function": {"name": "f" * 2560}}]}, "to 256 bytes"),
    "schema": (with_schema({"enum": [f"{i * 7919:030x}"[::-1] for i in range(400_000)]}), "schema"),
    "template work": ({"messages": [user("")] * 500_000}, "chat template"),
}


@pytest.mark.parametrize("limit", TENFOLD)
def test_far_past_a_limit_the_official_client_reads_the_cause(daemon, limit):
    fields, cause = TENFOLD[limit]
    with pytest.raises(openai.BadRequestError, match=cause):
        daemon.client.chat.completions.create(model="tiny", messages=MESSAGES, extra_body=fields)
    assert complete(daemon)["text"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (lambda: b" " * 10 * MAX_BODY_BYTES, 413, f"limit is {MAX_BODY_BYTES}"),
        (lambda: b"[" * 1280 + b"]" * 1280, 400, "nested too deeply"),
    ],
    ids=["size", "nesting"],
)
def test_both_clients_read_why_a_body_is_too_much(daemon, body, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        daemon.client.post("/responses", content=body(), cast_to=object)
    assert refusal.value.status_code == status
    with anthropic_client(daemon) as client, pytest.raises(anthropic.APIStatusError, match=cause) as refusal:
        client.post("/v1/messages", content=body(), cast_to=object)
    assert (refusal.value.status_code, refusal.value.body["type"]) == (status, "error")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ["a"] * 20480}, "at most 2048"),
        ({"prompt": ["a"] * 160, "n": 128}, "at most 2048"),
        ({"prompt": [[5] * 2000] * 16, "n": 128, "prompt_logprobs": 1}, "limit is 1048576"),
    ],
)
def test_too_many_prompts_are_refused(daemon, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        daemon.client.post("/completions", body=fields, cast_to=object)


@pytest.fixture(scope="module")
def four_slots():
    """On the CPU, where the heavy requests last long enough to be watched."""
    with Daemon(TEST_MODEL, *SMALL_CACHE) as started:
        yield started


def is_readable(connection):
    return bool(select.select([connection], [], [], 0)[0])


HEAVY = {
    "an endless word": ("/tokenize", lambda: {"prompt": "the" * 4_000_000}),
    "128 choices": (CHAT, lambda: {"messages": MESSAGES, "n": 128, "max_tokens": 200, "ignore_eos": True}),
    "a long prompt's logprobs": (COMPLETIONS, lambda: {"prompt": [5] * 16000, "prompt_logprobs": 20, "max_tokens": 0}),
}


@pytest.mark.parametrize("heavy", HEAVY)
def test_other_requests_flow_beside_a_heavy_one(four_slots, heavy):
    """A stream gains tokens, and a short request is answered, before the heavy one has its reply."""
    daemon, (path, make_body) = four_slots, HEAVY[heavy]
    with ExitStack() as stack:
        streaming = stack.enter_context(send_without_reading(daemon, COMPLETIONS, {**ENDLESS, "stream": True}))
        wait_until(lambda: daemon.metric("vllm:num_requests_running") == 1, "the stream to run")
        waiting = stack.enter_context(send_without_reading(daemon, path, make_body()))
        if path != "/tokenize":
            wait_until(lambda: daemon.metric("vllm:num_requests_running") > 1, "the heavy request to run")

        while is_readable(streaming):
            streaming.recv(1 << 20)
        assert b"data: " in streaming.recv(1 << 20)
        assert len(complete(daemon, max_tokens=2)["token_ids"]) == 2
        assert not is_readable(waiting)
    wait_until(lambda: daemon.metric("vllm:num_requests_running") == 0, "both to be cancelled")
