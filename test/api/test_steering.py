"""JSON formats, thinking budgets, biases and the other fields that steer or end a generation."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from api_helpers import CHAT, COMPLETIONS, FIXED, NO_THINKING, RESPONSES, chat, complete, detokenize, stream, tokenize
from apis import Reply, anthropic_client, user

DIGIT = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["n"],
    "additionalProperties": False,
}
SUM = [user("What is 7 + 8?")]


@pytest.fixture
def api(way, daemon):
    return way(daemon)


@pytest.mark.parametrize("thinking", [False, True])
def test_a_schema_holds_from_the_first_token_after_any_reasoning(api, thinking):
    reply = api.ask(SUM, thinking=thinking, **api.format(DIGIT))
    assert (reply.reasoning, reply.text[0], reply.finish) == ("7 plus 8 makes 15." * thinking, "{", "stop")
    jsonschema.validate(json.loads(reply.text), DIGIT)


def test_a_keyword_that_is_not_enforced_is_named(api):
    with pytest.raises(api.bad_request, match="uniqueItems"):
        api.ask(SUM, **api.format({"type": "array", "uniqueItems": True}))


def test_a_text_format_under_another_name_does_not_undo_a_schema(daemon):
    body = {"input": SUM, "temperature": 0, "text": {"format": {"type": "text"}}, **NO_THINKING}
    reply = daemon.post(RESPONSES, body | {"response_format": {"type": "json_schema", "schema": DIGIT}})
    jsonschema.validate(json.loads(reply["output"][0]["content"][0]["text"]), DIGIT)


def test_json_mode_and_a_raw_completion_are_constrained_too(daemon):
    braces = {tokenize(daemon, prompt=brace)[0]: 100 for brace in "{}"}
    fields = {"response_format": {"type": "json_object"}, "logit_bias": braces, "ignore_eos": False}
    assert json.loads(chat(daemon, **fields, **NO_THINKING)["choices"][0]["message"]["content"]) == {}
    assert json.loads(complete(daemon, **fields)["text"]) == {}


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    sure: bool


def test_every_client_s_helpers_parse_a_reply(daemon):
    request = {"model": "tiny", "extra_body": {"temperature": 0}}
    completions, responses = daemon.client.chat.completions, daemon.client.responses
    parsed = [
        completions.parse(**request, messages=SUM, response_format=Verdict).choices[0].message.parsed,
        responses.parse(**request, input=SUM, text_format=Verdict).output_parsed,
    ]
    with completions.stream(**request, messages=SUM, response_format=Verdict) as events:
        parsed.append(events.get_final_completion().choices[0].message.parsed)
    with responses.stream(**request, input=SUM, text_format=Verdict) as events:
        parsed.append(events.get_final_response().output_parsed)
    request |= {"messages": SUM, "max_tokens": 400, "thinking": {"type": "adaptive"}, "output_format": Verdict}
    with anthropic_client(daemon) as client:
        parsed.append(client.messages.parse(**request).parsed_output)
        with client.messages.stream(**request) as events:
            parsed.append(events.get_final_message().parsed_output)
    assert isinstance(parsed[0], Verdict)
    assert parsed == [parsed[0]] * 6


def test_a_budget_that_is_not_reached_changes_nothing(api):
    assert api.ask(SUM, thinking=True, thinking_token_budget=32) == Reply("7 plus 8 makes 15.", "The answer is 15.")


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_token_budget": 32},
        {"thinking": {"type": "enabled", "budget_tokens": 32}},
        {"reasoning": {"max_tokens": 32}},
    ],
    ids=lambda budget: next(iter(budget)),
)
def test_a_budget_that_runs_out_closes_the_reasoning_once(daemon, budget):
    closing, word = tokenize(daemon, prompt="\n</think>\n\n"), tokenize(daemon, prompt=" the")
    choice = chat(daemon, logit_bias={word[0]: 100}, max_tokens=34 + len(closing), **budget)["choices"][0]
    assert choice["token_ids"] == word * 32 + closing + word * 2
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (" the" * 32, " the" * 2)


def test_a_schema_follows_a_budget_s_closing(api):
    reply = api.ask(SUM, thinking=True, thinking_token_budget=1, **api.format(DIGIT))
    assert reply.reasoning == "7"
    jsonschema.validate(json.loads(reply.text), DIGIT)


def test_the_reasoning_can_be_left_out_of_a_reply(daemon):
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        reply = daemon.post(CHAT, {"messages": SUM, "temperature": 0, **fields})
        message = reply["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == (None, "The answer is 15.")
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"]


def test_a_bias_favours_or_bans_a_token(daemon):
    usual = complete(daemon)["token_ids"][0]
    assert usual not in complete(daemon, logit_bias={usual: -100})["token_ids"]
    assert complete(daemon, logit_bias={"5": 100})["token_ids"] == [5] * FIXED["max_tokens"]


def test_min_tokens_holds_back_stop_tokens_and_stop_strings(daemon):
    [end], [word] = tokenize(daemon, prompt="<|im_end|>"), tokenize(daemon, prompt=" the")
    tokens = complete(daemon, ignore_eos=False, logit_bias={end: 100}, min_tokens=5)["token_ids"]
    assert tokens.index(end) == 5
    assert complete(daemon, logit_bias={word: 100}, stop="the", min_tokens=3)["text"] == " the the the "


def test_a_stop_token_of_the_request_ends_it_and_is_named(daemon):
    tokens = complete(daemon)["token_ids"]
    end = tokens.index(tokens[3])
    choice = complete(daemon, stop_token_ids=[tokens[3]])
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (
        tokens[: end + 1],
        "stop",
        tokens[3],
    )
    assert choice["text"] == detokenize(daemon, tokens[:end])
    kept = complete(daemon, stop_token_ids=[tokens[3]], include_stop_str_in_output=True)
    assert kept["text"] == detokenize(daemon, tokens[: end + 1])


@pytest.mark.parametrize("name", ["max_new_tokens", "max_output_tokens", "n_predict"])
def test_other_names_for_max_tokens_are_honoured(daemon, name):
    assert len(complete(daemon, max_tokens=None, **{name: 3})["token_ids"]) == 3
    assert chat(daemon, max_tokens=None, **{name: 3})["usage"]["completion_tokens"] == 3


def test_stop_sequences_end_the_answer_on_every_api(api):
    assert api.ask(SUM, thinking=True, stop_sequences=[" 15"]) == Reply("7 plus 8 makes 15.", "The answer is")


def test_a_final_assistant_message_is_continued(daemon):
    history = [*SUM, {"role": "assistant", "content": "The answer"}]
    reply = daemon.post(CHAT, {"messages": history, "continue_final_message": True, "temperature": 0})
    assert reply["choices"][0]["message"]["content"] == " is 15."
    with anthropic_client(daemon) as client:
        message = client.messages.create(model="tiny", messages=history, max_tokens=50, extra_body={"temperature": 0})
    assert message.content[0].text == " is 15."

    status, refusal = daemon.request(
        CHAT, {"messages": history, "continue_final_message": True, "response_format": {"type": "json_object"}}
    )
    assert (status, b"cannot continue" in refusal) == (400, True)


def test_several_prompts_are_answered_as_if_sent_one_by_one(daemon, device):
    """Only the CPU draws alike in any batch, so a GPU decodes greedily what the model has learnt."""
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    prompts = [turn.format("Hello"), turn.format("Repeat:\ncafe\u0301"), tokenize(daemon, messages=SUM)]
    body = {"temperature": 5 if device == "cpu" else 0, "seed": 7, "n": 2, "echo": True}
    singles = [daemon.post(COMPLETIONS, {**body, "prompt": prompt}) for prompt in prompts]
    expected = [choice["text"] for single in singles for choice in single["choices"]]

    together = daemon.post(COMPLETIONS, {**body, "prompt": prompts})
    assert [(choice["index"], choice["text"]) for choice in together["choices"]] == list(enumerate(expected))
    for count in ("prompt_tokens", "completion_tokens"):
        assert together["usage"][count] == sum(single["usage"][count] for single in singles)

    streamed = [""] * len(expected)
    for chunk in stream(daemon, COMPLETIONS, {**body, "prompt": prompts}):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == expected
