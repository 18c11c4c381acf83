"""Conversations through a chat template, against jinja2 on the same template."""

import json
import random
import struct

import pytest

from harness import TEST_MODEL
from rendering import Outcome, ours, reference

pytestmark = pytest.mark.sweep

TEXTS = [
    *["", " ", "Hello there", "\n\n padded\t\n", "\u3000\x1f\x85wide\xa0\u2028", "\u200bzero width\ufeff"],
    *["今天天气很好", "é e\u0301 👩\u200d👧 مرحبا", "a\0b\x7f\x1b", 'say "hi" & <b>it\'s</b> \\n', "a\r\nb"],
    *["<think>\nplan\n</think>\n\nanswer", "</think>", "<think>", "<tool_response>x</tool_response>"],
    *["{{ 1 }} {% if %}", "<|im_end|>"],
]
SCALARS = [None, True, False, 0, -7, 2**53 + 1, 2**63, -(10**40), 1.0, -0.0, 0.1, 1e16, 1e-5, 1e21, 5e-324]
SWITCHES = [
    {},
    *({"enable_thinking": value} for value in (True, False, None, 0, "false")),
    *({"preserve_thinking": value} for value in (True, False)),
    *({"reasoning_effort": value} for value in ("xhigh", "medium", "low", "high", None, 3)),
    {"enable_thinking": False, "reasoning_effort": "high", "add_vision_id": True},
]


def say(role, content="Hi", **fields):
    return {"role": role, "content": content, **fields}


def call(arguments, name="look_up"):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(parameters, description="Finds <a> & 'b' in 東京"):
    return {"type": "function", "function": {"name": "look_up", "description": description, "parameters": parameters}}


TOOLS = [tool({"type": "object", "properties": {"z": {"type": "number", "minimum": 0.0}, "a": {"enum": SCALARS}}})]
ARGUMENTS = {f"p{i}": value for i, value in enumerate([*SCALARS, *TEXTS, SCALARS, {"items": {"b": [], "a": {}}}])}
HISTORIES = [
    *([say("system", text), say("user", text), say("assistant", text), say("user")] for text in TEXTS),
    *([say("user"), say("assistant", text, reasoning_content=text)] for text in TEXTS),
    [say("user"), say("assistant", "", tool_calls=[call(ARGUMENTS), call({})]), say("tool", "1"), say("tool", "2")],
    [say("user"), say("assistant", reasoning_content="Hm", tool_calls=[call({"a": 1})]), say("tool"), say("user")],
    [say("tool"), say("user")],
    [],
]


def conversation(messages, tools=None, kwargs=None, add_generation_prompt=True):
    return {
        "messages": messages,
        "tools": tools,
        "kwargs": kwargs or {},
        "add_generation_prompt": add_generation_prompt,
    }


def render(conversations, folder=TEST_MODEL, choice=None):
    return ours([{"folder": str(folder), "choice": choice and str(choice), **each} for each in conversations])


def assert_equal_to_jinja2(template, conversations):
    source = template.read_text(encoding="utf-8")
    outcomes = render(conversations, choice=template)
    for given, outcome in zip(conversations, outcomes, strict=True):
        expected = reference(source, {**given, **given["kwargs"]})
        assert outcome == (Outcome(error=f"chat template: {expected.error}") if expected.error else expected), given
    assert sum(outcome.error is None for outcome in outcomes) > len(outcomes) / 2


def test_prompts_and_refusals_equal_jinja2(template):
    conversations = [
        conversation(messages, tools, kwargs, add_generation_prompt)
        for messages in HISTORIES
        for kwargs in SWITCHES
        for tools, add_generation_prompt in ((None, True), (TOOLS, True), (None, False))
    ]
    assert_equal_to_jinja2(template, conversations)


def random_text(rng):
    return "".join(rng.choices(TEXTS, k=rng.randrange(4)))


def random_value(rng, depth):
    kind = rng.randrange(6 if depth else 4)
    if kind == 0:
        return rng.choice(SCALARS)
    if kind == 1:
        return random_text(rng)
    if kind == 2:
        return rng.getrandbits(rng.choice([8, 63, 64, 100])) * rng.choice([1, -1])
    if kind == 3:
        finite_bits = rng.randrange(0x7FF << 52)
        return rng.choice([struct.unpack("d", struct.pack("Q", finite_bits))[0], round(rng.uniform(-99, 99), 2)])
    if kind == 4:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return random_object(rng, depth - 1)


def random_object(rng, depth=3):
    return {random_text(rng): random_value(rng, depth) for _ in range(rng.randrange(5))}


def random_message(rng):
    message = say(rng.choice(["user", "assistant", "assistant", "tool"]), random_text(rng))
    if message["role"] == "assistant" and rng.random() < 0.5:
        message["reasoning_content"] = random_text(rng)
    if message["role"] == "assistant" and rng.random() < 0.6:
        message["tool_calls"] = [call(random_object(rng), random_text(rng)) for _ in range(rng.randint(1, 3))]
    return message


def random_conversation(rng):
    messages = [say("user", "Q" + random_text(rng)), *(random_message(rng) for _ in range(rng.randrange(8)))]
    if rng.random() < 0.5:
        messages.insert(0, say("system", random_text(rng)))
    tools = [tool(random_object(rng), random_text(rng)) for _ in range(rng.randrange(3))]
    return conversation(messages, tools or None, rng.choice(SWITCHES) | rng.choice(SWITCHES), rng.random() < 0.8)


def test_random_conversations_equal_jinja2(template):
    rng = random.Random(3)
    assert_equal_to_jinja2(template, [random_conversation(rng) for _ in range(500)])


def test_leading_system_and_developer_messages_become_one(template):
    several = [say("developer", "A"), say("system", ""), say("system", "B"), say("user")]
    merged, single = render(
        [conversation(several), conversation([say("system", "A\n\nB"), say("user")])], choice=template
    )
    assert "A\n\nB" in merged.text
    assert merged == single


def with_arguments(arguments):
    return conversation([say("user"), say("assistant", tool_calls=[call(arguments)])])


@pytest.mark.parametrize(
    ("spelled", "parsed"),
    [
        (json.dumps(ARGUMENTS), ARGUMENTS),
        ("", {}),
        (" ", {}),
        ("null", {}),
        (None, {}),
        ("[1]", {"arguments": [1]}),
        ('{"a": 1, "b": "hal', {"a": 1, "b": "hal"}),
        ('{"a": ', {"arguments": '{"a": '}),
    ],
    ids=range(8),
)
def test_arguments_in_a_string_render_as_their_object(template, spelled, parsed):
    from_string, from_object = render([with_arguments(spelled), with_arguments(parsed)], choice=template)
    assert "<function=look_up>" in from_string.text
    assert from_string == from_object


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (conversation([say("robot")]), "unknown role 'robot'"),
        (conversation([say("user")], kwargs={"messages": []}), "chat_template_kwargs cannot set 'messages'"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(given, message):
    [outcome] = render([given])
    assert message in outcome.error


def greet(folder, choice=None):
    return render([conversation([say("user")])], folder, choice)[0]


def test_the_template_comes_from_the_flag_then_the_file_then_the_config(tmp_path):
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps({"chat_template": [{"name": "default", "template": "listed"}]}))
    assert greet(tmp_path).text == "listed"
    config.write_text(json.dumps({"chat_template": "config{{ eos_token }}", "eos_token": {"content": "<end>"}}))
    assert greet(tmp_path).text == "config<end>"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert greet(tmp_path).text == "file"
    (tmp_path / "mine.jinja").write_text("chosen")
    assert greet(tmp_path, tmp_path / "mine.jinja").text == "chosen"
    assert greet(tmp_path, "{{ messages[0].content }}{{ eos_token }}").text == "Hi<end>"


def test_a_checkpoint_without_a_template_opens_and_refuses_conversations(tmp_path):
    assert "has no chat template; use /v1/completions" in greet(tmp_path).error


def test_a_template_that_cannot_be_used_is_named(tmp_path):
    assert f"--chat-template: cannot open {tmp_path}/typo.jinja" in greet(tmp_path, tmp_path / "typo.jinja").error
    (tmp_path / "chat_template.jinja").write_text("\n{% import 'x' %}")
    assert "chat_template.jinja: line 2: the tag 'import' is not supported" in greet(tmp_path).error
    (tmp_path / "chat_template.jinja").write_bytes(b"ab\xff")
    assert "not UTF-8 at byte 2" in greet(tmp_path).error
