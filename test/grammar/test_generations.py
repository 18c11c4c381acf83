"""Structured output through the daemon, from random weights, which know nothing of JSON."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from checkpoints import Layout, Shape, write_checkpoint
from grammars import tool, validate
from harness import TEST_MODEL, Daemon
from schemas import EXAMPLES, INTEGER, record

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Go on."}]
SEEDS = 10
TOKENIZER = Tokenizer.from_file(str(TEST_MODEL / "tokenizer.json"))


def favour(texts, bias):
    return {token: bias for text in texts for token in TOKENIZER.encode(text).ids}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, device):
    model = write_checkpoint(tmp_path_factory.mktemp("random"), Shape(), Layout())
    with Daemon(
        model, "--max-model-len", 4096, "--max-num-seqs", 16, "--kv-cache-memory-bytes", "256M", device=device
    ) as started:
        yield started


def ask(daemon, thinking=False, **fields):
    """Closing marks are favoured, or few strings would ever end."""
    body = {
        "messages": MESSAGES,
        "temperature": 1,
        "top_k": 0,
        "top_p": 1,
        "max_tokens": 400,
        "logit_bias": favour('"]}@.', 4),
        "chat_template_kwargs": {"enable_thinking": thinking},
    }
    return daemon.post(CHAT, body | fields)["choices"][0]


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.lengthy
def test_five_hundred_generations_validate(daemon):
    cases = [(name, 100 * index + seed) for index, name in enumerate(EXAMPLES) for seed in range(SEEDS)]
    assert len(cases) == 500
    with ThreadPoolExecutor(16) as pool:
        choices = list(
            pool.map(lambda case: ask(daemon, response_format=json_schema(EXAMPLES[case[0]][0]), seed=case[1]), cases)
        )
    finished = [
        (name, choice) for (name, _), choice in zip(cases, choices, strict=True) if choice["finish_reason"] != "length"
    ]
    for name, choice in finished:
        validate(choice["message"]["content"], EXAMPLES[name][0])
    print(f"{len(finished)} of {len(cases)} finished, and all of those are valid")
    assert {name for name, _ in finished} == set(EXAMPLES)
    assert len(finished) >= 450


def test_reasoning_stays_free_and_the_answer_after_it_validates(daemon):
    schema = record(n=INTEGER)
    bias = favour("}", 4) | favour(["</think>"], 3)
    messages = [
        ask(daemon, True, response_format=json_schema(schema), logit_bias=bias, seed=seed)["message"]
        for seed in range(5)
    ]
    assert any(len(message["reasoning_content"] or "") > 20 for message in messages)
    for message in messages:
        validate(message["content"], schema)


def test_json_object_gives_an_object(daemon):
    for seed in range(SEEDS):
        choice = ask(daemon, response_format={"type": "json_object"}, seed=seed)
        assert isinstance(json.loads(choice["message"]["content"]), dict)


def test_a_keyword_that_is_not_enforced_gets_a_400_that_names_it(daemon):
    status, reply = daemon.request(CHAT, {"messages": MESSAGES, "response_format": json_schema({"contains": INTEGER})})
    assert status == 400
    assert '"contains" at #' in json.loads(reply)["error"]["message"]


def test_the_trigger_token_starts_a_valid_call_of_a_strict_tool(daemon):
    schema = record(a=INTEGER, b={"enum": ["x y", "z"]})
    bias = favour(["<tool_call>"], 4) | favour("\n", 4)
    choices = [
        ask(daemon, tools=[tool("f", schema, strict=True)], parallel_tool_calls=False, logit_bias=bias, seed=seed)
        for seed in range(SEEDS)
    ]
    called = [choice["message"] for choice in choices if choice["finish_reason"] == "tool_calls"]
    assert any(message["content"] for message in called)
    for message in called:
        validate(message["tool_calls"][0]["function"]["arguments"], schema)
