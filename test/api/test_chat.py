"""/v1/chat/completions: histories, the split of reasoning from the answer, and streams."""

import pytest

from api_helpers import (
    CHAT,
    CONTEXT,
    FIXED,
    MESSAGES,
    NO_THINKING,
    TOOLS,
    VARIED,
    chat,
    complete,
    detokenize,
    stream,
    tokenize,
)


def prompt_of(daemon, **fields):
    return detokenize(daemon, chat(daemon, max_tokens=1, **fields)["prompt_token_ids"])


def test_the_official_client_reads_a_reply(daemon):
    reply = daemon.client.chat.completions.create(
        model="tiny", messages=MESSAGES, max_completion_tokens=3, max_tokens=99, extra_body={"ignore_eos": True}
    )
    assert (reply.object, reply.model, reply.id[:9]) == ("chat.completion", "tiny", "chatcmpl-")
    assert (reply.choices[0].message.role, reply.choices[0].finish_reason) == ("assistant", "length")
    assert reply.usage.prompt_tokens == len(tokenize(daemon, messages=MESSAGES))
    assert reply.usage.completion_tokens == 3


def test_reasoning_is_split_from_the_answer_at_its_closing_token(daemon):
    closing = tokenize(daemon, prompt="</think>")[0]
    replies = (
        chat(daemon, **VARIED | {"seed": seed, "max_tokens": 200}, skip_special_tokens=False) for seed in range(99)
    )
    reply = next(reply for reply in replies if closing in reply["choices"][0]["token_ids"][1:-9])
    tokens, message = reply["choices"][0]["token_ids"], reply["choices"][0]["message"]
    end = tokens.index(closing)
    assert message["reasoning"] == message["reasoning_content"] == detokenize(daemon, tokens[:end]).strip("\n")
    assert message["content"] == detokenize(daemon, tokens[end + 1 :]).lstrip("\n")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == end + 1


def test_a_reply_cut_off_while_reasoning_has_no_content(daemon):
    message = chat(daemon, max_tokens=2)["choices"][0]["message"]
    assert message["reasoning"]
    assert message["content"] is None


def test_with_thinking_off_all_is_content(daemon):
    message = chat(daemon, max_tokens=2, **NO_THINKING)["choices"][0]["message"]
    assert message["content"]
    assert message["reasoning"] is message["reasoning_content"] is None


@pytest.mark.parametrize("fields", [{}, NO_THINKING, VARIED], ids=["thinking", "not thinking", "sampled"])
def test_a_stream_adds_up_to_the_whole_reply(daemon, fields):
    request = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2}
    request["extra_body"] = {**FIXED, "max_tokens": 40, **fields}
    whole = daemon.client.chat.completions.create(**request)
    *chunks, last = daemon.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    choices, expected = [chunk.choices[0] for chunk in chunks], whole.choices[0]

    for name in ("content", "reasoning", "reasoning_content"):
        joined = "".join(getattr(choice.delta, name, None) or "" for choice in choices)
        assert joined == (getattr(expected.message, name) or "")
    assert [entry for choice in choices for entry in choice.logprobs.content] == expected.logprobs.content
    assert [token for choice in choices for token in choice.token_ids] == expected.token_ids
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_the_official_accumulator_reads_a_stream(daemon):
    body = {**FIXED, **VARIED, **NO_THINKING}
    body["stop"] = chat(daemon, **body)["choices"][0]["message"]["content"][20:25]
    with daemon.client.chat.completions.stream(model="tiny", messages=MESSAGES, extra_body=body) as events:
        choice = events.get_final_completion().choices[0]
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == chat(daemon, **body)["choices"][0]["message"]["content"]


def test_the_role_comes_once_and_with_the_first_token(daemon):
    choices = [chunk["choices"][0] for chunk in stream(daemon, CHAT, {"messages": MESSAGES, **FIXED})]
    assert choices[0]["token_ids"]
    assert [choice["delta"].get("role") for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)


def test_continuous_usage_counts_the_tokens_so_far(daemon):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = stream(daemon, CHAT, {"messages": MESSAGES, **FIXED, "stream_options": options})
    so_far = 0
    for chunk in chunks:
        so_far += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == so_far
    assert last["usage"]["completion_tokens"] == so_far == FIXED["max_tokens"]


def test_logprobs_carry_each_token_s_true_bytes(daemon):
    choice = chat(daemon, **VARIED, logprobs=True, top_logprobs=4)["choices"][0]
    entries = choice["logprobs"]["content"]
    spelled = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert spelled.decode(errors="replace") == detokenize(daemon, choice["token_ids"])
    for entry in entries:
        assert entry["token"] == bytes(entry["bytes"]).decode(errors="replace")
        assert len(entry["top_logprobs"]) == 4
        assert entry["logprob"] <= entry["top_logprobs"][0]["logprob"] <= 0


def test_prompt_logprobs_equal_those_of_the_same_raw_prompt(daemon):
    reply = chat(daemon, prompt_logprobs=1)
    raw = complete(daemon, prompt=reply["prompt_token_ids"], prompt_logprobs=1)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert reply["prompt_logprobs"] == raw["prompt_logprobs"]


def test_without_max_tokens_a_chat_runs_to_the_context_limit(daemon):
    messages = [{"role": "user", "content": "1" * (CONTEXT - 60)}]
    reply = chat(daemon, messages=messages, max_tokens=None)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (CONTEXT, "length")


def test_content_parts_and_the_developer_role_render_like_plain_messages(daemon):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    modern = [{"role": "developer", "content": "Be short."}, {"role": "user", "name": "me", "content": parts}]
    plain = [{"role": "system", "content": "Be short."}, *MESSAGES]
    assert prompt_of(daemon, messages=modern) == prompt_of(daemon, messages=plain)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_history_keeps_its_reasoning_calls_and_results(daemon, field):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1.0}'}}
    step = {"role": "assistant", "content": None, field: "I will add.", "tool_calls": [call]}
    history = [*MESSAGES, step, {"role": "tool", "tool_call_id": "1", "content": "two"}]
    prompt = prompt_of(daemon, messages=history, tools=TOOLS, tool_choice="none")
    assert '{"name": "add", "parameters"' in prompt
    assert "<think>\nI will add.\n</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n1.0\n" in prompt
    assert "<tool_response>\ntwo\n</tool_response>" in prompt


def test_echo_repeats_a_final_assistant_message(daemon):
    history = [*MESSAGES, {"role": "assistant", "content": "So far"}]

    def content(**fields):
        return chat(daemon, **NO_THINKING, **fields)["choices"][0]["message"]["content"]

    assert content(messages=history, echo=True) == "So far" + content(messages=history)
    assert content(echo=True) == content()
