"""The grammar of tool calls."""

import pytest

from grammars import CALL_ENDINGS, call, pieces, tool, validate
from schemas import BOOLEAN, CODE, INTEGER, NULL, PARAMETERS, STRING, array, record, string

ADD = tool("add", record(a=INTEGER, b=INTEGER), strict=True)
NOTE = tool("note", {"if": {}}, strict=False)
SUM, WRONG_SUM, ANY_NOTE = call("add", a="1", b="2"), call("add", a="1"), call("note", z="x", y="[")


def assert_verdicts(driver, allowed, refused, **form):
    expected = dict.fromkeys(allowed, True) | dict.fromkeys(refused, False)
    assert driver.matches(list(expected), **form) == expected


@pytest.mark.parametrize(
    ("form", "allowed", "refused"),
    [
        ({}, ["", "No <function=x>.", "Adding.\n\n" + SUM, ANY_NOTE + "\n" + SUM], [WRONG_SUM, call("sub"), SUM + "!"]),
        ({"single_call": True}, ["Hi", SUM], [SUM + "\n" + SUM]),
        ({"call_required": True}, ["\n\n" + SUM, SUM + "\n" + ANY_NOTE], ["", "Hi", "Hi\n" + SUM, "\n\n\n" + SUM]),
        ({"called_tool": "add"}, [SUM], [ANY_NOTE, WRONG_SUM, SUM + "\n" + SUM]),
        ({"json": True, "schema": NULL}, ["null", "\n\n" + SUM], ["Hi", "null" + SUM]),
        ({"json": True, "schema": NULL, "call_required": True}, [SUM], ["null"]),
    ],
    ids=["auto", "single", "required", "named", "or json", "required over json"],
)
def test_each_form_of_reply(driver, form, allowed, refused):
    assert_verdicts(driver, allowed, refused, tools=[ADD, NOTE], **form)


@pytest.mark.parametrize("name", PARAMETERS)
def test_random_calls_are_read_back_as_valid_arguments(driver, name):
    """Tags and the spellings of other types are slipped into the values."""
    traps = ["</parameter>", "<parameter=a>", "</function>", "\n", "None", "7", "[", "{", "@a.bc"]
    answer = driver.run(tools=[tool("f", PARAMETERS[name])], call_required=True, walks=30, endings=CALL_ENDINGS + traps)
    arguments = pieces(answer, "arguments")
    assert len(arguments) >= 10
    for text in arguments:
        validate(text, PARAMETERS[name])


def test_tools_that_are_not_strict_need_no_grammar(driver):
    assert not driver.run(tools=[NOTE, tool("add", record(a=INTEGER))])["needed"]


def test_a_forced_call_keeps_to_its_schema_unless_the_tool_opts_out(driver):
    assert_verdicts(driver, [SUM], [WRONG_SUM], tools=[tool("add", record(a=INTEGER, b=INTEGER))], call_required=True)
    assert driver.ask(tools=[tool("f", {"if": {}})], call_required=True)["error"] == (
        'the schema of tool \'f\' (enforced unless "strict" is false): "if" at #: this keyword is not supported'
    )


@pytest.mark.parametrize("parameters", [None, {"type": "object", "properties": {}}])
def test_a_tool_without_parameters_gets_no_arguments(driver, parameters):
    assert_verdicts(driver, [call("f")], [call("f", a="1")], tools=[tool("f", parameters)], called_tool="f")


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (STRING, ["", "007", "null", CODE, "\t x\n\n", 'a<b "</parameter>" c'], ["a\n</parameter>b", "<parameter=b>"]),
        (string(maxLength=3), ["a\nb"], ["abc\n"]),
        (string(enum=["a b", 'q"']), ["a b", 'q"'], ['"a b"']),
        (BOOLEAN, ["true", "False"], ["1", " true"]),
        (array(BOOLEAN), ["[true, false]"], ["[True]"]),
        ({"type": ["string", "null"], "minLength": 5}, ["None", "null", "nulls"], [" null ", "abc"]),
        ({"type": ["string", "integer"], "minimum": 10}, ["10", "007", "1.5", "true"], ["7", "7\n"]),
        ({"anyOf": [STRING, array(INTEGER)]}, ["[1]", "[draft] one"], ['["a"]']),
    ],
)
def test_a_value_is_written_as_its_reader_takes_it(driver, schema, allowed, refused):
    allowed, refused = ([call("f", a=text) for text in texts] for texts in (allowed, refused))
    assert_verdicts(driver, allowed, refused, tools=[tool("f", record(a=schema))], called_tool="f")


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"tools": [ADD], "called_tool": "sub"}, "names 'sub', which is not among the tools"),
        ({"call_required": True}, "there are no tools"),
        ({"tools": [tool("f", record(**{"a>b": NULL}), strict=True)]}, 'a call cannot carry the name "a>b"'),
        ({"tools": [ADD, tool("f", STRING, strict=True)]}, "the schema of tool 'f' is unsatisfiable"),
        ({"tools": [tool("f", {"properties": {str(n): NULL for n in range(20_000)}}, strict=True)]}, "too complex"),
        ({"tools": [tool("f", {"const": None}, strict=True)]}, '"const" at #: it is supported for one argument'),
    ],
)
def test_refusals_say_why(driver, form, words):
    assert words in driver.ask(**form)["error"]


def test_hundreds_of_strict_tools_fit_the_limits(driver):
    tools = [tool(f"tool_{n}", schema, strict=True) for n, schema in enumerate([*PARAMETERS.values()] * 20)]
    assert_verdicts(driver, [SUM], [WRONG_SUM], tools=[*tools, ADD])


def test_a_schema_that_names_nothing_takes_any_arguments(driver):
    tools = [tool("f", {"type": "object"})]
    assert_verdicts(driver, [call("f"), call("f", a="1", b="text")], [call("g")], tools=tools, called_tool="f")
