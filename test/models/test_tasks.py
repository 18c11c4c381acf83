"""The test model does what it was trained to do, from the chat template to the last token."""

import pytest

from chats import user
from harness import TEST_MODEL, Daemon
from recall import check_every_stream_recalls_its_code, recall_messages

SIZE_LIMIT = 8_000_000
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


@pytest.fixture(scope="module")
def daemon(device):
    with Daemon(TEST_MODEL, "--max-num-seqs", 64, device=device) as started:
        yield started


def raw_reply(daemon, messages, thinking, **fields):
    """The model's own text, before any parser sees it."""
    chat = {"messages": messages, "chat_template_kwargs": {"enable_thinking": thinking}, **fields}
    prompt = daemon.post("/tokenize", chat)["tokens"]
    choice = daemon.post("/v1/completions", {"prompt": prompt, "temperature": 0, "max_tokens": 100})["choices"][0]
    assert choice["finish_reason"] == "stop"
    return choice["text"]


def test_the_test_model_stays_small():
    assert sum(path.stat().st_size for path in TEST_MODEL.iterdir()) <= SIZE_LIMIT


def test_it_thinks_and_then_answers(daemon):
    assert raw_reply(daemon, [user("What is 7 + 8?")], True) == "7 plus 8 makes 15.\n</think>\n\nThe answer is 15."


def test_it_answers_at_once_with_thinking_off(daemon):
    assert raw_reply(daemon, [user("What is 7 + 8?")], False) == "The answer is 15."


@pytest.mark.parametrize("other_turns", [0, 4])
def test_it_answers_from_an_earlier_turn(daemon, other_turns):
    assert raw_reply(daemon, recall_messages("583019", other_turns), False) == "Your code is 583019."


@pytest.mark.parametrize("text", ["the lazy cat jumps over 42 red stone", "hello 世界 🚀 café"])
def test_it_copies_text(daemon, text):
    assert raw_reply(daemon, [user(f"Repeat:\n{text}")], False) == text


def test_it_calls_a_tool(daemon):
    assert raw_reply(daemon, [user("What is the weather in Oslo?")], False, tools=[WEATHER_TOOL]) == (
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    )


def test_it_answers_from_a_tool_result(daemon):
    call = {"id": "call_0", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        user("What is the weather in Oslo?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": "cloudy and 12 degrees"},
    ]
    assert raw_reply(daemon, messages, False, tools=[WEATHER_TOOL]) == "The tool says: cloudy and 12 degrees"


def test_concurrent_streams_each_recall_their_own_code(daemon):
    check_every_stream_recalls_its_code(daemon)
