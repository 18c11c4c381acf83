"""What a schema's grammar allows, against the `jsonschema` package."""

import datetime
import ipaddress
import itertools
import json
import random
import re

import jsonschema
import pydantic
import pytest

from grammars import CALL_ENDINGS, pieces, tool, validate
from schemas import BOOLEAN, EXAMPLES, INTEGER, NULL, NUMBER, STRING, array, record, string

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_is_allowed_in_each_usual_layout(driver, name):
    schema, value = EXAMPLES[name]
    layouts = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}]
    texts = [json.dumps(value, ensure_ascii=False, **layout) for layout in layouts]
    validate(texts[0], schema)
    assert driver.matches(texts, json=True, schema=schema) == dict.fromkeys(texts, True)


@pytest.mark.parametrize("name", EXAMPLES)
def test_random_replies_are_valid_and_their_masks_exact(driver, name):
    schema, _ = EXAMPLES[name]
    texts = driver.walks(schema, 40) + driver.walks(schema, 2, check=True)
    assert len(texts) >= 20
    for text in texts:
        validate(text, schema)


def random_schema(rng, depth=0):
    """Keywords in any mixture, over so few names and values that they collide."""
    if depth and rng.random() < 0.15:
        return rng.choice([True, False, {"$ref": "#"}, {"$ref": "#/$defs/shared"}])

    def inner():
        return random_schema(rng, depth + 1)

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def value():
        return rng.choice([None, True, 0, 1, 1.0, 2.5, -3, "", "a", "ab", [], [1, 1], ["a"], {}, {"a": 1}, {"b": "a"}])

    def name():
        return rng.choice(["a", "b", "ab"])

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    makers = {
        "type": lambda: rng.sample(types, rng.randint(1, 2)),
        "enum": lambda: some(value) + some(value),
        "const": value,
        "pattern": lambda: rng.choice(["^a", "b$", "^[ab]*$", r"\d"]),
        "multipleOf": lambda: rng.choice([2, 3]),
        "required": lambda: sorted(set(some(name))),
        "uniqueItems": lambda: True,
    }
    makers |= {
        f"{end}{what}": lambda: rng.randint(0, 3)
        for end in ("min", "max")
        for what in ("Length", "Items", "Properties")
    }
    makers |= dict.fromkeys(
        ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.choice([-3, 0, 1, 2.5])
    )
    if depth < 3:
        makers |= dict.fromkeys(["items", "additionalProperties", "propertyNames"], inner)
        makers |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: some(inner))
        makers["properties"] = lambda: {key: inner() for key in some(name)}
        makers["patternProperties"] = lambda: {key: inner() for key in rng.sample(["^a", "b$", r"\w"], 2)}
    keywords = rng.choices([*makers, *["type", "properties", "oneOf", "required"] * 3], k=rng.randint(1, 4))
    return {keyword: makers[keyword]() for keyword in keywords if keyword in makers}


@pytest.mark.parametrize("kind", ["text", "arguments"])
def test_random_schemas_give_valid_replies_or_a_reason(driver, kind):
    rng = random.Random(0)
    validated = 0
    for _ in range(1000):
        schema = random_schema(rng) if kind == "text" else record(a=random_schema(rng), b=random_schema(rng, 2))
        schema["$defs"] = {"shared": random_schema(rng, 2)}
        form = (
            {"json": True, "schema": schema} if kind == "text" else {"tools": [tool("f", schema)], "called_tool": "f"}
        )
        answer = driver.ask(walks=4, endings=CALL_ENDINGS, **form)
        if "error" in answer:
            reasons = ("unsatisfiable", '"oneOf"', '"uniqueItems"', '"minProperties"', '"multipleOf"', "back to itself")
            assert any(reason in answer["error"] for reason in reasons), (schema, answer["error"])
        for text in pieces(answer, kind):
            validate(text, schema)
            validated += 1
    assert validated > 1000


@pytest.mark.parametrize(
    "schema",
    [
        {**INTEGER, "minimum": -17, "maximum": 120},
        {**INTEGER, "exclusiveMinimum": 0.5, "exclusiveMaximum": 100, "multipleOf": 3},
        {**NUMBER, "exclusiveMinimum": -1.25, "exclusiveMaximum": 0},
        {**NUMBER, "minimum": 0.07, "maximum": 10.5},
        {**NUMBER, "maximum": -9.99},
        {**NUMBER, "multipleOf": 0.25},
    ],
    ids=json.dumps,
)
def test_a_number_is_allowed_exactly_if_it_is_valid(driver, schema):
    numbers = [*range(-130, 130), *(n / 100 for n in range(-1100, 1100) if n % 100)]
    validator = jsonschema.Draft202012Validator(schema)
    assert driver.matches([str(n) for n in numbers], json=True, schema=schema) == {
        str(n): validator.is_valid(n) for n in numbers
    }


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(a|ab)*1?$",
        r"a{2,3}",
        r"^[^a]\w?$",
        r"^(?!a.)(?=.*1)",
        r"(^a|b$)",
        r"^(a*)*-$",
        r"^[\d-]{2,}$",
        r"^(?:a?b?){2}$",
    ],
)
def test_a_string_is_allowed_exactly_if_it_matches(driver, pattern):
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("ab1-", repeat=length)]
    expected = {json.dumps(text): bool(re.search(pattern, text)) for text in texts}
    assert driver.matches(list(expected), json=True, schema=string(pattern=pattern)) == expected


FORMAT_READERS = {
    "date": datetime.date,
    "time": datetime.time,
    "date-time": pydantic.AwareDatetime,
    "duration": datetime.timedelta,
    "uuid4": pydantic.UUID4,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "base64": pydantic.Base64Bytes,
}


@pytest.mark.parametrize("name", FORMAT_READERS)
def test_pydantic_reads_each_format(driver, name):
    texts = driver.walks(string(format=name), 200)
    assert len(texts) > 150
    reader = pydantic.TypeAdapter(FORMAT_READERS[name])
    for text in texts:
        reader.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (None, ["{}", '\n\n{"a": [1]}'], ["[]", "1", "\n\n\n{}", " {}", "{} ", "{{", '{"a":1,}']),
        (array(NULL), ["[\n" + " " * 64 + "]"], ["[\n" + " " * 65 + "]", "[\n\n]", "[  ]", "[null ,null]"]),
        (STRING, [r'"\ud83d\ude00\u0000\/"', '"<think"'], [r'"\ud83d"', r'"\x"', '"\n"', '"<think>"']),
        (NUMBER, ["0", "-0.5", "1E+30"], ["01", "1.", "+1", "-", "1e999", "1" * 33]),
        ({**NUMBER, "exclusiveMaximum": 1}, ["0.9999999999999999"], ["0.99999999999999999", "1e0"]),
        ({**INTEGER, "format": "int64"}, [str(2**63 - 1), str(-(2**63))], [str(2**63), "1.5"]),
        ({"enum": [2**64 + 1, 1.0]}, [str(2**64 + 1), "1"], [str(2**64)]),
        (string(format="date"), ['"2024-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"2024-04-31"']),
        (string(pattern=r"^\d\p{Lu}$"), ['"1É"'], ['"١É"', '"1é"', r'"1É\n"']),
        (string(nullable=True, maxLength=None), ["null", '"a"'], ["1"]),
        ({"properties": {"a": NULL, "b": NULL}}, ["{}", '{"b":null}'], ['{"c":null}', '{"b":null,"a":null}', "1"]),
        ({**record(a=NULL), "additionalProperties": True}, ['{"a":null,"b":1}'], [r'{"a":null,"\u0061":1}']),
        ({"prefixItems": [NULL]}, ["[]", "[null]"], ["[null,1]"]),
        ({"type": "integer", "oneOf": [{"const": 1}, {"minimum": 2}]}, ["1", "2"], ["0"]),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, 3]}]}, ["1", "3"], ["2"]),
        (array({"$ref": "#"}), ["[" * 100 + "]" * 100], ["[" * 101 + "]" * 101]),
        ({**BOOLEAN, "title": "t", "x-order": 1, "$defs": {"unused": {"if": {}}}}, ["true"], ["True"]),
    ],
)
def test_edges(driver, schema, allowed, refused):
    expected = dict.fromkeys(allowed, True) | dict.fromkeys(refused, False)
    assert driver.matches(list(expected), json=True, schema=schema) == expected


@pytest.mark.parametrize(
    "keyword",
    [
        "if",
        "then",
        "else",
        "contains",
        "minContains",
        "maxContains",
        "dependentRequired",
        "dependentSchemas",
        "dependencies",
        "unevaluatedItems",
        "unevaluatedProperties",
        "$dynamicRef",
        "$recursiveRef",
        "maxlength",
    ],
)
def test_a_keyword_that_is_not_enforced_is_refused_by_name(driver, keyword):
    error = driver.ask(json=True, schema=record(a=array({"anyOf": [NULL, {keyword: {}}]})))["error"]
    assert (
        error == f'the response\'s schema: "{keyword}" at #/properties/a/items/anyOf/1: this keyword is not supported'
    )


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, str(length): NULL}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"not": STRING}, '"not" at #: it is supported only as {}'),
        (array(STRING, uniqueItems=True), '"uniqueItems" at #: it is supported only where'),
        ({"oneOf": [INTEGER, NUMBER]}, '"oneOf" at #: a value could match branch 1 and another'),
        ({**INTEGER, "oneOf": [{"const": 1}, INTEGER]}, '"oneOf" at #: a value could match branch 0 and another'),
        ({"type": "object", "minProperties": 2}, '"minProperties" at #'),
        (string(format="regex"), '"format" at #: "regex" is not supported'),
        (string(format="cuid"), '"format" at #: "cuid" is not supported'),
        (string(pattern=r"(a)\1"), r'"pattern" at #: \1 is not supported'),
        (string(pattern="(?<=a)b"), "look-behind is not supported"),
        (string(pattern="(a"), "a group is not closed"),
        ({"multipleOf": 0}, '"multipleOf" at #: it must be greater than 0'),
        ({"type": "text"}, '"type" at #: it must be null, boolean'),
        ({"minLength": -1}, '"minLength" at #: it must be a whole number'),
        ({"maximum": "3"}, '"maximum" at #: it must be a number'),
        ({"required": True}, '"required" at #: it must be an array of names'),
        ({"properties": {"a": "string"}}, '"properties" at #: a schema must be an object'),
        ({"anyOf": []}, '"anyOf" at #: it must be an array of at least one'),
        ("string", "a schema must be an object"),
        ({"$ref": "other.json#/a"}, '"$ref" at #: it must be a pointer into this schema'),
        ({"$ref": "#/$defs/gone"}, "there is nothing at #/$defs/gone"),
        ({"anyOf": [NULL, {"$ref": "#"}]}, "leads back to itself"),
        (array({"$id": "inner", "items": {"$ref": "#"}}), '"$id" at #/items'),
        (False, "unsatisfiable"),
        ({**INTEGER, "minimum": 1.2, "maximum": 1.8}, "unsatisfiable"),
        (string(pattern="^(aa)+$", minLength=3, maxLength=3), "unsatisfiable"),
        (record(next={"$ref": "#"}), "unsatisfiable"),
        (chain(1000, lambda link: link), "more than 48 deep"),
        (chain(1000, lambda link: record(a=link)), "100 levels of nesting"),
        (string(pattern="a.{40}$"), '"pattern" at #: too complex'),
        (string(minLength=10**9), '"minLength" at #: too complex'),
        (string(pattern="a" * 200_000), "the limit is 16384"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(60)]}, "too complex"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_refusals_say_why(driver, schema, words):
    assert words in driver.ask(json=True, schema=schema)["error"]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {f"property_{n}": string(maxLength=n % 50) for n in range(5000)}}, {"property_4999": "a"}),
        ({"enum": [f"value number {n}" for n in range(50_000)]}, "value number 49999"),
        ({"oneOf": [record(kind={"const": n}, size=INTEGER) for n in range(100)]}, {"kind": 99, "size": 1}),
        ({"anyOf": [record(kind={"const": n}, size=INTEGER) for n in range(2000)]}, {"kind": 1999, "size": 1}),
        (string(minLength=1, maxLength=10**9), "a"),
        (array(NULL, maxItems=10**12), [None]),
    ],
    ids=["properties", "enum", "oneOf", "anyOf", "maxLength", "maxItems"],
)
def test_large_schemas_fit_the_limits(driver, schema, value):
    assert driver.run(json=True, schema=schema, texts=[json.dumps(value)])["matches"] == [True]
