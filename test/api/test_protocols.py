"""What is particular to /v1/responses and /v1/messages, and the errors, names and keep-alives of every API."""

import http.client
import json
import re
from contextlib import ExitStack

import anthropic
import openai
import pytest

from api_helpers import (
    ANTHROPIC,
    CHAT,
    COMPLETIONS,
    CONTEXT,
    ENDLESS,
    MESSAGES,
    NO_THINKING,
    RESPONSES,
    SMALL_CACHE,
    send_without_reading,
    tokenize,
)
from apis import Messages, anthropic_client, user
from harness import TEST_MODEL, Daemon, wait_until

BODIES = {CHAT: {"messages": MESSAGES}, RESPONSES: {"input": "Hello"}, ANTHROPIC: {"messages": MESSAGES}}
JSON_MODE = {"type": "json_object"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


def custom_tool(syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "pick", "format": grammar}


LARK_TOOL = custom_tool("lark", 'start: "red"')


@pytest.fixture
def claude(daemon):
    with anthropic_client(daemon) as client:
        yield client


def named_events(daemon, path, body):
    status, reply = daemon.request(path, {**body, "stream": True})
    assert status == 200, reply
    events = []
    for block in reply.decode().removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def kinds(events):
    """The events' types, with a run of one type as one."""
    types = [event["type"] for event in events]
    return [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before]


def test_a_response_s_events_come_in_their_order(daemon):
    def item(text):
        return [
            "output_item.added",
            "content_part.added",
            f"{text}.delta",
            f"{text}.done",
            "content_part.done",
            "output_item.done",
        ]

    events = named_events(daemon, RESPONSES, {"input": "Hello", "temperature": 0})
    expected = ["created", "in_progress", *item("reasoning_text"), *item("output_text"), "completed"]
    assert kinds(events) == [f"response.{kind}" for kind in expected]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"] == done


def test_a_message_s_events_come_in_their_order(daemon):
    events = named_events(daemon, ANTHROPIC + "?beta=true", {"messages": MESSAGES, "thinking": True, "temperature": 0})
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(events) == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_responses_count_tokens_as_chat_does(daemon):
    request = {"model": "tiny", "input": "Hello"}
    daemon.client.responses.create(**request, max_output_tokens=1)
    usage = daemon.client.responses.create(**request, temperature=0).usage
    expected = daemon.post(CHAT, {"messages": MESSAGES, "temperature": 0})["usage"]
    assert usage.input_tokens == daemon.client.responses.input_tokens.count(**request).input_tokens
    assert (usage.input_tokens, usage.total_tokens) == (expected["prompt_tokens"], expected["total_tokens"])
    assert usage.input_tokens_details.cached_tokens == expected["prompt_tokens_details"]["cached_tokens"] > 0
    assert usage.output_tokens_details.reasoning_tokens == expected["completion_tokens_details"]["reasoning_tokens"]


@pytest.mark.parametrize("streams", [False, True])
def test_messages_count_cached_tokens_apart_from_the_rest(daemon, claude, streams):
    count = claude.messages.count_tokens(model="tiny", messages=MESSAGES).input_tokens
    assert count == len(tokenize(daemon, messages=MESSAGES, **NO_THINKING))
    Messages(daemon, streams).ask(MESSAGES, max_tokens=0)
    usage = Messages(daemon, streams).ask(MESSAGES, max_tokens=3).raw.usage
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (count, 3)
    assert usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("streams", [False, True])
def test_a_message_names_its_stop_sequence(daemon, streams):
    message = Messages(daemon, streams).ask("Hello", stop_sequences=["test"]).raw
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "test")


def test_requests_in_the_shapes_of_coding_agents_are_served(daemon):
    shell = {"type": "object", "properties": {"command": {"type": "array", "items": {"type": "string"}}}}
    codex = {
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}],
        "tools": [
            {"type": "function", "name": "shell", "strict": False, "parameters": shell},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "max_output_tokens": 5,
    }
    assert daemon.post(RESPONSES, codex)["tools"] == codex["tools"][:1]
    claude_code = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": MESSAGES,
        "tools": [{"name": "shell", "input_schema": {**shell, "$schema": "draft", "uniqueItems": True}}],
        "metadata": {"user_id": "a"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "max_tokens": 5,
    }
    assert daemon.post(ANTHROPIC, claude_code)["content"][0]["type"] == "thinking"


def test_a_custom_tool_keeps_to_its_regular_expression(daemon):
    tool = custom_tool("regex", r"(red|blue)-\d{2}|green")
    request = {"input": "Hello", "tools": [tool], "tool_choice": {"type": "custom", "name": "pick"}, "temperature": 5}
    for seed in range(5):
        reply = daemon.post(RESPONSES, {**request, **NO_THINKING, "seed": seed})
        assert re.fullmatch(tool["format"]["definition"], reply["output"][0]["input"])
        assert reply["tools"] == [tool]


def test_the_reply_and_the_log_tell_that_a_lark_grammar_is_not_enforced(daemon):
    space = {"type": "namespace", "name": "paint", "tools": [LARK_TOOL]}
    reply = daemon.post(RESPONSES, {"input": "Hello", "tools": [LARK_TOOL, space], "max_output_tokens": 1})
    plain = {"type": "custom", "name": "pick"}
    assert reply["tools"] == [plain, {**space, "tools": [plain]}]
    assert daemon.log().count("shown to the model but not enforced") == 1


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"input": None}, "'input' must be"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'previous_response_id' is not supported"),
        (RESPONSES, {"background": True}, "'background'"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "input[0]: an 'item_reference'"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "images are not supported yet"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]: tools of type 'web_search'"),
        (RESPONSES, {"tools": [LARK_TOOL], "tool_choice": "required"}, "'lark' grammar is not enforced"),
        (RESPONSES, {"tools": [{**LARK_TOOL, "strict": True}]}, "'lark' grammar is not enforced"),
        (RESPONSES, {"tools": [custom_tool("gbnf", "a")]}, "tools[0]: format: 'syntax' must be one of"),
        (RESPONSES, {"tools": [custom_tool("regex", r"(a)\1")]}, "tool 'pick'"),
        (RESPONSES, {"text": {"format": JSON_MODE}, "response_format": JSON_MODE}, "give only one"),
        (RESPONSES, {"add_generation_prompt": False}, "'add_generation_prompt'"),
        (RESPONSES, {"top_logprobs": 2}, "'top_logprobs'"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "'include'"),
        (RESPONSES, {"reasoning": {"exclude": True}}, "reasoning: 'exclude'"),
        (RESPONSES, {"n": 2}, "'n'"),
        (ANTHROPIC, {"messages": []}, "'messages' must not be empty"),
        (ANTHROPIC, {"messages": [{"role": "tool"}]}, "messages[0]: 'role' must be one of"),
        (ANTHROPIC, {"messages": [user([IMAGE])]}, "images are not supported yet"),
        (ANTHROPIC, {"messages": [user([{"type": "tool_result", "content": [IMAGE]}])]}, "images are not supported"),
        (ANTHROPIC, {"messages": [user([{"type": "document"}])]}, "'document'"),
        (ANTHROPIC, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        (ANTHROPIC, {"tool_choice": {"type": "tool"}}, "tool_choice: 'name' is required"),
        (ANTHROPIC, {"mcp_servers": [{}]}, "'mcp_servers'"),
        (ANTHROPIC, {"thread": {"type": "create"}}, "'thread'"),
        (ANTHROPIC, {"top_a": 0.5}, "'top_a'"),
    ],
)
def test_what_cannot_be_served_is_named_in_the_api_s_own_shape(daemon, path, fields, cause):
    status, reply = daemon.request(path, {**BODIES[path], **fields, "stream": True})
    refusal = json.loads(reply)
    assert (status, refusal["error"]["type"]) == (400, "invalid_request_error")
    assert refusal.get("type") == ("error" if path == ANTHROPIC else None)
    assert cause in refusal["error"]["message"]


def test_an_overlong_prompt_is_refused_so_that_agents_compact(way, daemon):
    api, history = way(daemon), [user("1" * 9000)]
    length = len(tokenize(daemon, messages=history, **NO_THINKING))
    with pytest.raises(api.bad_request) as refusal:
        api.ask(history)
    if isinstance(api, Messages):
        assert refusal.value.body["error"]["message"] == f"prompt is too long: {length} tokens > {CONTEXT} maximum"
    else:
        assert refusal.value.code == "context_length_exceeded"
        assert f"{length} tokens but the context holds {CONTEXT}" in refusal.value.message


def test_max_tokens_beyond_the_context_is_cut_to_it(way, daemon):
    reply = way(daemon).ask("1" * (CONTEXT - 30), max_tokens=32000, ignore_eos=True)
    assert (reply.finish, bool(reply.text)) == ("length", True)


def test_an_unknown_model_is_not_found_unless_any_name_will_do(daemon, claude, device):
    with pytest.raises(anthropic.NotFoundError, match=r"other.*tiny.*alias") as refusal:
        claude.messages.create(model="other", messages=MESSAGES, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(openai.NotFoundError, match=r"other.*tiny.*alias"):
        daemon.client.models.retrieve("other")

    with Daemon(TEST_MODEL, *SMALL_CACHE, "--accept-any-model-name", device=device) as lenient:
        for path, body in BODIES.items():
            assert lenient.post(path, {**body, "model": "other", "max_tokens": 1})["model"] == str(TEST_MODEL)
        assert lenient.client.models.retrieve(str(TEST_MODEL)).id == str(TEST_MODEL)


def test_both_clients_list_and_retrieve_models(daemon, claude):
    assert daemon.client.models.retrieve("alias").max_model_len == CONTEXT
    assert claude.models.retrieve("alias").max_input_tokens == CONTEXT
    assert [model.id for model in claude.models.list()] == ["tiny", "alias"]


def test_queued_streams_are_kept_alive_and_then_fail_in_their_own_shapes(device):
    flags = ("--max-num-seqs", 1, "--max-model-len", "64K", "--kv-cache-memory-bytes", "512M", "--shutdown-timeout", 0)
    with Daemon(TEST_MODEL, *flags, device=device) as daemon, ExitStack() as stack:
        # Enough to hold the one slot on any device.
        for _ in range(8):
            stack.enter_context(send_without_reading(daemon, COMPLETIONS, ENDLESS))
        wait_until(lambda: daemon.metric("vllm:num_requests_waiting") == 7, "the queue to fill")
        replies = {}
        for path, body in BODIES.items():
            connection = stack.enter_context(send_without_reading(daemon, path, {**body, "stream": True}))
            replies[path] = stack.enter_context(http.client.HTTPResponse(connection))
            replies[path].begin()
        first_lines = [reply.readline() for reply in replies.values()]
        assert first_lines == [b": keep-alive\n", b": keep-alive\n", b"event: ping\n"]

        daemon.process.terminate()
        last = {path: json.loads(re.findall(rb"data: ({.*)", reply.read())[-1]) for path, reply in replies.items()}
        assert daemon.process.wait() == 0
    assert last[CHAT]["error"]["code"] == "unavailable"
    assert (
        openai.types.responses.ResponseFailedEvent.model_validate(last[RESPONSES]).response.error.code == "server_error"
    )
    assert anthropic.types.ErrorResponse.model_validate(last[ANTHROPIC]).error.type == "overloaded_error"
