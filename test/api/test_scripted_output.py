"""What every API makes of output that is awkward, broken or cut off."""

import json

import pytest

from api_helpers import CHAT, NO_THINKING, SCRIPTED, SMALL_CACHE, script, stream, tokenize
from apis import Chat, Messages, Reply, Responses, user
from harness import TEST_MODEL, Daemon

pytestmark = pytest.mark.sweep

PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}}
EDIT = {"name": "edit", "parameters": {"type": "object", "properties": PROPERTIES}}


def call(name="edit", **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@pytest.fixture
def api(way, scripted):
    return way(scripted)


@pytest.mark.parametrize("bytewise", [False, True])
def test_a_reply_is_the_same_however_it_is_cut(api, bytewise):
    first = {"text": '\t  a<b && "語😀" </parameter> c\n\n', "count": 9007199254740993}
    said = f"思う\n</think>\n\nNow é.\n\n{call(**first)}\n{call(text='007')}"
    expected = Reply("思う", "Now é.", [("edit", first), ("edit", {"text": "007"})], "calls")
    assert api.ask(script(said, bytewise), [EDIT], thinking=True) == expected


@pytest.fixture(scope="module")
def copying():
    """It looks its drafts up in the prompt, where the script is, and so says up to seven tokens at a time."""
    config = {"method": "ngram", "num_speculative_tokens": 6, "adaptive": False}
    with Daemon(TEST_MODEL, *SMALL_CACHE, "--speculative-config", json.dumps(config), binary=SCRIPTED) as started:
        yield started


def test_calls_that_come_several_tokens_at_a_time_keep_their_arguments(way, copying):
    before = copying.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="5")
    said = f"I plan to edit.\n</think>\n\n{call(count=1)}\n{call(text='007')}"
    expected = Reply("I plan to edit.", "", [("edit", {"count": 1}), ("edit", {"text": "007"})], "calls")
    assert way(copying).ask(script(said), [EDIT], thinking=True) == expected
    assert copying.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="5") > before


def test_a_stop_string_anywhere_in_a_round_cuts_the_text_the_scores_and_the_usage(scripted, copying):
    def streamed(daemon, stop):
        body = {"messages": [user(script("a b c d e f g h i j k l m n o p"))], "stop": stop, "temperature": 0}
        body |= {"logprobs": True, "stream_options": {"include_usage": True}}
        *chunks, last = stream(daemon, CHAT, body | NO_THINKING)
        choices = [chunk["choices"][0] for chunk in chunks]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        scores = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or []]
        return text, scores, last["usage"]["completion_tokens"]

    before = copying.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="5")
    for stop in "ghijklmn":
        text, scores, tokens = streamed(copying, stop)
        assert text.split()[-1] == chr(ord(stop) - 1)
        assert (text, scores, tokens) == streamed(scripted, stop)
        assert len(scores) == tokens
    assert copying.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="5") > before


@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_at_the_end_of_the_reasoning_is_made_and_counted(api, scripted, ending):
    before = scripted.metric("deltad:repaired_tool_calls_total")
    reply = api.ask(script(f"I plan.\n{call(count=1)}{ending}"), [EDIT], thinking=True)
    assert reply == Reply("I plan.", "", [("edit", {"count": 1})], "calls")
    assert scripted.metric("deltad:repaired_tool_calls_total") == before + 1


STRICT_EDIT = {**EDIT, "parameters": {**EDIT["parameters"], "required": ["count"]}, "strict": True}


@pytest.mark.parametrize("bytewise", [False, True])
def test_a_valid_call_of_a_strict_tool_at_the_end_of_the_reasoning_is_made(api, bytewise):
    said = f"I plan.\n{call(text='é', count=1)}\n{call(count=2)}\n</think>\n\n"
    expected = Reply("I plan.", "", [("edit", {"text": "é", "count": 1}), ("edit", {"count": 2})], "calls")
    assert api.ask(script(said, bytewise), [STRICT_EDIT], thinking=True) == expected


@pytest.mark.parametrize(
    "reasoning",
    [
        call(count="soon"),
        call(text="a"),
        "<tool_call>\n<function=edit>",
        call(count=1) + call(count="soon"),
        call(count=1) + call(text="a").removesuffix("\n</tool_call>"),
    ],
    ids=["type", "required", "unclosed", "second", "second unclosed"],
)
def test_an_invalid_call_of_a_strict_tool_stays_reasoning(scripted, reasoning):
    api = Chat(scripted, streams=False)
    reply = api.ask(script(f"{reasoning}\n</think>\n\n"), [STRICT_EDIT], thinking=True)
    assert (reply, is_flagged(api, reply)) == (Reply(reasoning), True)


def test_a_strict_call_that_is_repeated_after_the_reasoning_is_made_once(api):
    reply = api.ask(script(f"{call(count=1)}\n</think>\n\n{call(count=1)}"), [STRICT_EDIT], thinking=True)
    assert reply == Reply(call(count=1), "", [("edit", {"count": 1})], "calls")


def test_naming_the_end_of_the_turn_as_a_stop_token_changes_nothing(scripted):
    stops = tokenize(scripted, prompt="<|im_end|>")
    reply = Chat(scripted, streams=False).ask(script(call(count=1)), [EDIT], thinking=True, stop_token_ids=stops)
    assert reply == Reply(calls=[("edit", {"count": 1})], finish="calls")


def test_a_call_that_the_reasoning_only_quotes_is_not_made(api):
    reasoning = f"I could write {call(count=1)} but will not."
    assert api.ask(script(f"{reasoning}\n</think>\n\nDone"), [EDIT], thinking=True) == Reply(reasoning, "Done")


def test_a_call_that_lacks_its_last_closing_tag_is_recovered(api):
    said = call(text="hi").replace("</parameter>\n", "")
    assert api.ask(script(said), [EDIT]).calls == [("edit", {"text": "hi"})]


def test_without_tools_call_tags_are_text(api):
    for said in ("<tool_call>hi</tool_call>", call(count=1)):
        assert api.ask(script(said)) == Reply(text=said)
        assert api.ask(script(said), [EDIT], tool_choice=api.choice("none")) == Reply(text=said)


@pytest.mark.parametrize("by_the_model", [False, True])
def test_a_call_that_is_cut_off_says_so_and_can_be_sent_back(api, scripted, by_the_model):
    whole = call(count=1, text="hal and more")
    start = whole[: whole.index(" and")]
    max_tokens = 400 if by_the_model else len(tokenize(scripted, prompt=start))
    reply = api.ask(script(start if by_the_model else whole), [EDIT], max_tokens=max_tokens)
    fragment = {"count": 1} if isinstance(api, Messages) else '{"count": 1, "text": "hal'
    assert reply == Reply(calls=[("edit", fragment)], finish="length")

    history = [user(script("Sorry")), *reply.history, *api.results(reply, "cut off")]
    assert api.ask(history, [EDIT]).text == "Sorry"


def test_a_long_value_is_streamed_with_the_tokens_that_spell_it(scripted):
    value = "the quick brown fox jumps over the lazy dog\n" * 50
    body = {"messages": [user(script(call(text=value)))], "tools": [{"function": EDIT}], "return_token_ids": True}
    tokens, functions = 0, []
    for chunk in stream(scripted, CHAT, body | NO_THINKING):
        tokens += len(chunk["choices"][0]["token_ids"])
        functions += [entry["function"] for entry in chunk["choices"][0]["delta"].get("tool_calls", [])]
        sent = sum(len(function["arguments"]) for function in functions)
        assert sent >= tokens - len(tokenize(scripted, prompt=call(text="")))
    assert functions[0]["name"] == "edit"
    assert json.loads("".join(function["arguments"] for function in functions)) == {"text": value}


def is_flagged(api, reply):
    return getattr(reply.raw.choices[0] if type(api) is Chat else reply.raw, "unanswered", False)


@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_a_turn_of_reasoning_alone_is_flagged_and_counted(scripted, kind, ending):
    api, before = kind(scripted, streams=False), scripted.metric("deltad:unanswered_total")
    reply = api.ask(script(f"I plan.{ending}"), thinking=True)
    assert (reply, is_flagged(api, reply)) == (Reply("I plan."), True)
    assert not is_flagged(api, api.ask(script("I plan.</think>Done"), thinking=True))
    assert not is_flagged(api, api.ask(script("I plan.</think>Done"), thinking=True, stop="Done"))
    assert scripted.metric("deltad:unanswered_total") == before + 1


@pytest.fixture(scope="module")
def forcing():
    with Daemon(TEST_MODEL, *SMALL_CACHE, "--force-answer", binary=SCRIPTED) as started:
        yield started


def test_an_answer_can_be_forced(way, forcing):
    earlier = {"role": "assistant", "content": "Noted."}
    history = [user(script("The user greets me.")), earlier, user("Hello")]
    assert way(forcing).ask(history, thinking=True) == Reply("The user greets me.", "Hello! I am a test model.")


def test_a_forced_answer_keeps_to_max_tokens_in_every_choice(forcing):
    reasoning = tokenize(forcing, prompt="I plan.")
    body = {"messages": [user(script("I plan."))], "n": 3, "max_tokens": len(reasoning) + 2, "return_token_ids": True}
    for choice in forcing.post(CHAT, body)["choices"]:
        assert choice["token_ids"] == reasoning + tokenize(forcing, prompt="\n</think>")
        assert choice["finish_reason"] == "length"


@pytest.mark.parametrize("streams", [False, True])
def test_a_custom_tool_s_call_comes_back_as_raw_text(scripted, streams):
    patch = '*** Begin Patch\n+  x = "1"\n*** End Patch\n'
    tool = {"type": "custom", "name": "apply_patch"}
    [item] = Responses(scripted, streams).ask(script(call("apply_patch", input=patch)), [tool]).history
    assert (item.type, item.name, item.input) == ("custom_tool_call", "apply_patch", patch)


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_into_a_namespace_names_it(scripted, streams):
    space = {"type": "namespace", "name": "files", "description": "Files", "tools": [{"type": "function", **EDIT}]}
    reply = Responses(scripted, streams).ask(script(call("files.edit", text="1")), [space])
    assert (reply.history[0].namespace, reply.calls) == ("files", [("edit", {"text": "1"})])
