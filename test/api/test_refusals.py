"""A bad request gets an error that names its cause, and harms nothing."""

import http.client
import json

import openai
import pytest

from api_helpers import CHAT, COMPLETIONS, CONTEXT, FIXED, MESSAGES, PROMPT, TOOLS, VOCAB_SIZE, complete, connect

MAX_BODY_BYTES = 16 << 20
VALID = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": PROMPT}, "/tokenize": {}, "/detokenize": {}}

UNSUPPORTED = {
    "best_of": 2,
    "top_a": 0.5,
    "moderation": {"model": "m"},
    "stop_regex": "a+",
    "dry_multiplier": 0.8,
    "structured_outputs": {"regex": "a"},
    "truncate_prompt_tokens": 2,
}
OUT_OF_RANGE = {
    "temperature": [-0.1, 1e300, "1"],
    "top_p": [0, 1.1],
    "top_k": [-2, 1.5],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0],
    "max_tokens": [-1, 1.5, 2**40, True],
    "max_new_tokens": [-1],
    "max_output_tokens": ["5"],
    "n_predict": [-2],
    "min_tokens": [-1],
    "stop_sequences": [5],
    "stop_token_ids": [5, [5] * 257],
    "logit_bias": [[], {"a": 1}, {"": 1}, {str(VOCAB_SIZE): 1}, {"5": 101}, {"5": "1"}],
    "response_format": ["json"],
    "prompt_logprobs": [-1, 21],
    "seed": [2**63, "1"],
    "stop": [5, [5], ["a"] * 65, "a" * 1025],
    "stream": ["true"],
    "stream_options": [True],
    "model": [5],
}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def calling(function):
    return {"messages": [*MESSAGES, {"role": "assistant", "tool_calls": [{"function": function}]}]}


@pytest.fixture
def refused(daemon):
    """Gives the error for a request, once the next request has been answered exactly as before."""

    def send(path, body, status=400):
        before = complete(daemon, logprobs=2, max_tokens=3)
        actual, reply = daemon.request(path, body)
        assert actual == status, reply
        assert complete(daemon, logprobs=2, max_tokens=3) == before
        error = json.loads(reply)["error"]
        assert list(error) == ["message", "type", "param", "code"]
        assert error["type"] == "invalid_request_error"
        return error

    return send


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_field_is_named(refused, path, name):
    error = refused(path, {**VALID[path], name: UNSUPPORTED[name], "stream": True})
    assert (error["code"], error["message"].split()[0]) == ("unsupported_parameter", f"'{name}'")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_value_out_of_range_is_named(refused, path, name):
    for value in OUT_OF_RANGE[name]:
        error = refused(path, {**VALID[path], name: value})
        assert (error["code"], error["message"].split()[0]) == ("invalid_value", f"'{name}'")


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (COMPLETIONS, {"prompt": None}, "'prompt' is required"),
        (COMPLETIONS, {"prompt": ""}, "prompt is empty"),
        (COMPLETIONS, {"prompt": []}, "prompt is empty"),
        (COMPLETIONS, {"prompt": 5}, "'prompt' must be"),
        (COMPLETIONS, {"prompt": ["a", 5]}, "prompt[1]: 'prompt' must be"),
        (COMPLETIONS, {"prompt": [[1], []]}, "prompt is empty"),
        (COMPLETIONS, {"min_tokens": 17}, "'min_tokens' must be an integer from 0 to 16"),
        (COMPLETIONS, {"think": True}, "'think'"),
        (COMPLETIONS, {"prompt": [1, VOCAB_SIZE]}, f"'prompt[1]' must be a token id from 0 to {VOCAB_SIZE - 1}"),
        (COMPLETIONS, {"prompt": [-1]}, "'prompt[0]'"),
        (COMPLETIONS, {"suffix": "end"}, "'suffix'"),
        (COMPLETIONS, {"logprobs": 21}, "'logprobs'"),
        (COMPLETIONS, {"tools": TOOLS}, "'tools' is not supported"),
        (CHAT, {"messages": [*MESSAGES, {"role": "assistant", "content": "a", "partial": True}]}, "'partial'"),
        (CHAT, {"messages": None}, "'messages' is required"),
        (CHAT, {"messages": []}, "'messages' must not be empty"),
        (CHAT, {"messages": ["Hello"]}, "'messages[0]' must be an object"),
        (CHAT, {"messages": [*MESSAGES, {"content": "a"}]}, "messages[1]: 'role' is required"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        (CHAT, user(5), "'content' must be"),
        (CHAT, user([{"type": "text"}]), "messages[0]: content[0]: 'text' is required"),
        (CHAT, user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "images are not supported yet"),
        (CHAT, user([{"type": "input_audio"}]), "'input_audio' is not supported yet"),
        (CHAT, calling({"arguments": "{}"}), "tool_calls[0]: 'name' is required"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice: 'name' is required"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}}, "'absent'"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "not 'allowed_tools'"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tool_choice": "always"}, "'tool_choice' must be one of auto, none, required"),
        (CHAT, {"tools": [{"function": {"name": "a>b"}}]}, "tools[0]: 'name' must"),
        (CHAT, {"tools": [{"function": {"name": "a", "parameters": []}}]}, "'parameters' must be an object"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {}}},
            "response_format: 'schema' is required",
        ),
        (CHAT, {"response_format": {"type": "regex"}}, "not 'regex'"),
        (CHAT, {"enable_thinking": "false"}, "'enable_thinking' must be true or false"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "false"}}, "'enable_thinking' must be true or false"),
        (CHAT, {"thinking": {"type": "hard"}}, "thinking: 'type' must be one of"),
        (CHAT, {"thinking_token_budget": -2}, "'thinking_token_budget'"),
        (CHAT, {"continue_final_message": True}, "only a final assistant message"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        (CHAT, {"top_logprobs": 2}, "'top_logprobs' needs 'logprobs'"),
        (CHAT, {"max_tokens": 0}, "'max_tokens'"),
        ("/tokenize", {}, "either 'prompt' or 'messages'"),
        ("/tokenize", {"prompt": [1]}, "'prompt' must be a string"),
        ("/detokenize", {}, "'tokens' must be an array"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "'tokens[0]'"),
    ],
)
def test_a_malformed_request_names_its_cause(refused, path, fields, cause):
    assert cause in refused(path, {**VALID[path], **fields})["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"{} x", b'{"prompt": "\xff"}', b"[" * 5000], ids=lambda body: body[:9]
)
def test_a_body_that_is_no_json_object_is_refused(refused, body):
    assert "JSON" in refused(COMPLETIONS, body)["message"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("length", [CONTEXT, 9000])
def test_an_overlong_prompt_is_refused_with_both_numbers_before_any_stream(refused, streamed, length):
    error = refused(COMPLETIONS, {"prompt": [5] * length, "stream": streamed})
    assert error["code"] == "context_length_exceeded"
    assert f"{length} tokens" in error["message"]
    assert f"holds {CONTEXT}" in error["message"]


def test_the_official_client_reads_the_errors(daemon):
    with pytest.raises(openai.BadRequestError) as too_long:
        daemon.client.chat.completions.create(model="tiny", stream=True, **user("1" * CONTEXT))
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match=r"other.*tiny.*alias"):
        daemon.client.completions.create(model="other", prompt=PROMPT)
    with pytest.raises(openai.APIStatusError, match=str(MAX_BODY_BYTES)) as too_large:
        daemon.client.completions.create(model="tiny", prompt="a" * 2 * MAX_BODY_BYTES)
    assert too_large.value.status_code == 413


def test_an_unknown_route_or_method_is_named(refused):
    assert "/v1/nothing" in refused("/v1/nothing", None, 404)["message"]
    assert "takes POST" in refused(CHAT, None, 405)["message"]


def test_null_neutral_and_unknown_fields_change_nothing(daemon):
    nulls = dict.fromkeys(UNSUPPORTED.keys() | OUT_OF_RANGE.keys() - FIXED.keys() | {"logprobs", "echo", "suffix"})
    neutral = {"n": 1, "best_of": 1.0, "logit_bias": {}, "stop": [], "response_format": {"type": "text"}}
    unknown = {"user": "me", "metadata": {"a": 1}, "made_up": True}
    assert complete(daemon, **nulls) == complete(daemon, **neutral) == complete(daemon, **unknown) == complete(daemon)


def test_a_chunked_body_with_a_byte_order_mark_is_read_whatever_its_content_type(daemon):
    body = b"\xef\xbb\xbf" + json.dumps({"prompt": PROMPT, **FIXED}, indent=1).replace("\n", "\r\n").encode()
    connection = http.client.HTTPConnection("127.0.0.1", daemon.port)
    for _ in range(2):
        connection.request("POST", COMPLETIONS, (body[i : i + 7] for i in range(0, len(body), 7)))
        assert json.load(connection.getresponse())["choices"][0] == complete(daemon)
    connection.close()


@pytest.mark.parametrize(
    "sent", [b"\0\1\2 nonsense\r\n\r\n", b"POST /tokenize HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"]
)
def test_broken_http_harms_nothing(daemon, sent):
    before = complete(daemon)
    with connect(daemon) as connection:
        connection.sendall(sent)
    assert complete(daemon) == before
