"""Tool calls by the test model, on every API and through the official clients."""

import anthropic
import openai
import pydantic
import pytest

from apis import Reply, anthropic_client, user

WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
ADD = {
    "name": "add",
    "description": "Add two numbers",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
}
PICK = {"name": "pick", "parameters": {"properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}}
TWO_CITIES = "What is the weather in Oslo and Lima?"


@pytest.fixture
def api(way, daemon):
    return way(daemon)


@pytest.mark.parametrize("thinking", [False, True])
def test_a_round_trip(api, thinking):
    history = [user("Add 12 and 345.")]
    reply = api.ask(history, [ADD], thinking)
    assert reply == Reply("I will call add." * thinking, "", [("add", {"a": 12, "b": 345})], "calls")

    history += reply.history + api.results(reply, "357")
    assert api.ask(history, [ADD], thinking) == Reply("The tool has answered." * thinking, "The tool says: 357")


def test_parallel_calls_have_their_own_ids_and_results(api):
    reply = api.ask(TWO_CITIES, [WEATHER])
    assert reply.calls == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})]
    assert len(set(reply.call_ids)) == 2

    history = [user(TWO_CITIES), *reply.history, *api.results(reply, "cold", "warm")]
    assert api.ask(history, [WEATHER]).text == "The tool says: cold; warm"


def test_parallel_calls_can_be_turned_off(api):
    reply = api.ask(TWO_CITIES, [WEATHER], **api.single_call())
    assert reply == Reply(calls=[("get_weather", {"city": "Oslo"})], finish="calls")


def test_with_no_choice_of_tool_a_call_is_plain_text(api):
    reply = api.ask("Add 1 and 2.", [ADD], tool_choice=api.choice("none"))
    assert (reply.text[:26], reply.calls, reply.finish) == ("<tool_call>\n<function=add>", [], "stop")


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(("choice", "tools"), [("required", [PICK]), ("pick", [ADD, PICK])], ids=["required", "named"])
def test_a_forced_call_is_made_and_fits_its_schema(api, choice, tools, thinking):
    closed = [{**tool, "parameters": {**tool["parameters"], "additionalProperties": False}} for tool in tools]
    reply = api.ask("Hello", closed, thinking, tool_choice=api.choice(choice))
    assert (bool(reply.reasoning), reply.text, reply.finish) == (thinking, "", "calls")
    assert reply.calls[0] in [("pick", {"colour": "red"}), ("pick", {"colour": "blue"})]


def test_a_tool_that_is_not_strict_is_forced_whatever_its_schema(api):
    schema = {**WEATHER["parameters"], "not": {"required": ["town"]}}
    request = {"history": "What is the weather in Oslo?", "tool_choice": api.choice("required")}
    with pytest.raises(api.bad_request, match=r"\Wnot\W"):
        api.ask(tools=[{**WEATHER, "parameters": schema}], **request)
    assert api.ask(tools=[{**WEATHER, "parameters": schema, "strict": False}], **request).finish == "calls"


def test_a_strict_tool_bounds_the_arguments_and_forces_no_call(api):
    schema = {**WEATHER["parameters"], "properties": {"city": {"enum": ["Rome"]}}, "additionalProperties": False}
    strict = {**WEATHER, "parameters": schema, "strict": True}
    assert api.ask("What is the weather in Oslo?", [strict]).calls == [("get_weather", {"city": "Rome"})]
    assert api.ask("Hello", [strict]) == Reply(text="Hello! I am a test model.")


class Sum(pydantic.BaseModel):
    a: int
    b: int


ADD_QUERY = user("Add 12 and 345.")
ADD_FROM_MODEL = openai.pydantic_function_tool(Sum, name="add", description="Add two numbers")


@pytest.mark.parametrize("stream", [False, True])
def test_the_chat_helpers_parse_a_call_and_go_round(daemon, stream):
    def ask(*messages):
        request = {"model": "tiny", "messages": messages, "tools": [ADD_FROM_MODEL], "temperature": 0}
        if not stream:
            return daemon.client.chat.completions.parse(**request).choices[0].message
        with daemon.client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message

    message = ask(ADD_QUERY)
    [call] = message.tool_calls
    assert call.function.parsed_arguments == Sum(a=12, b=345)
    result = {"role": "tool", "tool_call_id": call.id, "content": "357"}
    assert ask(ADD_QUERY, message, result).content == "The tool says: 357"


@pytest.mark.parametrize("stream", [False, True])
def test_the_responses_helpers_parse_a_call_and_go_round(daemon, stream):
    def ask(*items):
        request = {"model": "tiny", "input": list(items), "tools": [ADD_FROM_MODEL], "temperature": 0}
        if not stream:
            return daemon.client.responses.parse(**request)
        with daemon.client.responses.stream(**request) as events:
            return events.get_final_response()

    output = ask(ADD_QUERY).output
    assert output[-1].parsed_arguments == Sum(a=12, b=345)
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "357"}
    assert ask(ADD_QUERY, *output, result).output_text == "The tool says: 357"


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_tool_runner_goes_round(daemon, stream):
    def add(a: int, b: int) -> str:
        """Add two numbers"""
        return str(a + b)

    with anthropic_client(daemon) as client:
        runner = client.beta.messages.tool_runner(
            model="tiny",
            max_tokens=200,
            messages=[ADD_QUERY],
            tools=[anthropic.beta_tool(add)],
            stream=stream,
            max_iterations=2,
            extra_body={"temperature": 0},
        )
        assert runner.until_done().content[0].text == "The tool says: 357"
