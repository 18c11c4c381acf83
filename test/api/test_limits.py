"""Ten times each limit is refused, and a heavy request within the limits holds up no other."""

import json
import select
from contextlib import ExitStack

import anthropic
import openai
import pytest

from api_helpers import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    MESSAGES,
    SMALL_CACHE,
    complete,
    copy_test_model,
    send_without_reading,
    tokenize,
)
from apis import anthropic_client
from harness import TEST_MODEL, Daemon, wait_until

MAX_BODY_BYTES = 16 << 20
STRING = {"type": "string", "maxLength": 20}
TOO_COMPLEX = "more than 12000000 steps"


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def tagged_objects(count):
    return [{"properties": {"kind": {"const": i}, "name": STRING}, "required": ["kind", "name"]} for i in range(count)]


def chain(length, wrap):
    links = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): STRING}}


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
    "properties": (with_schema({"properties": {f"property_{i}": STRING for i in range(50_000)}}), TOO_COMPLEX),
    "enum": (with_schema({"enum": [f"value number {i}" for i in range(500_000)]}), TOO_COMPLEX),
    "anyOf": (with_schema({"anyOf": tagged_objects(20_000)}), TOO_COMPLEX),
    "oneOf": (with_schema({"oneOf": tagged_objects(1000)}), TOO_COMPLEX),
    "compile steps": (with_schema({"minLength": 120_000_000}), TOO_COMPLEX),
    "pattern length": (with_schema({"pattern": "a" * 163_840}), "the limit is 16384"),
    "pattern depth": (with_schema({"pattern": "(" * 640 + "a" + ")" * 640}), "nested too deeply"),
    "pattern count": (with_schema({"pattern": "a{1000000}"}), "count is too large"),
    "references": (with_schema(chain(480, lambda link: link)), "more than 48 deep"),
    "reply depth": (with_schema(chain(1000, lambda link: {"items": link, "minItems": 1})), "100 levels"),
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
    ],
)
def test_too_many_prompts_are_refused(daemon, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        daemon.client.post("/completions", body=fields, cast_to=object)


# Each variable makes it do that much of one kind of work.
GREEDY_TEMPLATE = """
{% macro nest(n) %}{{ nest(n - 1) if n }}{% endmacro %}{{ nest(levels or 0) }}
{% set items = range(10000) %}{% for _ in range((steps or 0) // 10000) %}{{ -1 in items }}{% endfor %}
{% set mebibyte = 'x' * 1048576 %}{% for _ in range(written or 0) %}{{ mebibyte }}{% endfor %}
{% for _ in range(allocated or 0) %}{% set copy = mebibyte ~ 'x' %}{% endfor %}
"""


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Its context and its template let a request ask for ten times what is allowed."""
    model = copy_test_model(tmp_path_factory.mktemp("roomy"), None)
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 320 << 10
    (model / "config.json").write_text(json.dumps(config))
    flags = (
        "--max-num-seqs",
        1,
        "--kv-cache-memory-bytes",
        "2G",
        "--speculative-config",
        "off",
        "--chat-template",
        GREEDY_TEMPLATE,
    )
    with Daemon(model, *flags) as started:
        yield started


@pytest.mark.parametrize(("limit", "fields"), [(1 << 26, {}), (1 << 20, {"prompt_logprobs": 1})], ids=["all", "scored"])
@pytest.mark.lengthy
def test_ten_times_the_prompt_tokens_are_refused(roomy, limit, fields):
    body = {"prompt": [[5] * (10 * limit // 2048)] * 16, "n": 128, **fields}
    with pytest.raises(openai.BadRequestError, match=f"make {10 * limit}, but the limit is {limit}"):
        roomy.client.post("/completions", content=json.dumps(body, separators=",:").encode(), cast_to=object)


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ({"steps": 200_000_000}, "20000000 steps"),
        ({"levels": 5120}, "512 levels"),
        ({"written": 640}, "writes more than 64 MiB"),
        ({"allocated": 5120}, "512 MiB of memory"),
    ],
    ids=["steps", "levels", "written", "allocated"],
)
def test_ten_times_the_template_work_is_refused(roomy, work, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        roomy.client.chat.completions.create(model="", messages=MESSAGES, extra_body={"chat_template_kwargs": work})
    assert tokenize(roomy, messages=MESSAGES, chat_template_kwargs=dict.fromkeys(work, 1))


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
