"""Fifty varied schemas, each with a value that it admits. Some come from pydantic, and some imitate zod."""

import datetime
import decimal
import enum
import ipaddress
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
SAFE = 2**53 - 1
PROSE = (
    'The ferry left at dawn, and by noon the coast was a grey line. "We turn back at four," she said.\n渡轮在黎明出发。'
)
CODE = 'def area(radius):\n    """Of a circle."""\n    return 3.14159 * radius ** 2 if radius > 0 else 0\n'


def record(**properties: object) -> dict[str, Any]:
    """A closed object that requires all its properties."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items: object, **keywords: object) -> dict[str, Any]:
    return {"type": "array", "items": items, **keywords}


def string(**keywords: object) -> dict[str, Any]:
    return {"type": "string", **keywords}


class Priority(enum.Enum):
    LOW = "low"
    NORMAL = "normal"
    URGENT = "urgent"


class Address(BaseModel):
    street: str
    city: str = Field(min_length=1, max_length=40)
    postcode: str = Field(pattern=r"^\d{5}(-\d{4})?$")


class Customer(BaseModel):
    name: str
    age: int = Field(ge=0, le=130)
    home: Address
    work: Address | None = None


class Step(BaseModel):
    explanation: str
    output: str


class Solution(BaseModel):
    model_config = ConfigDict(extra="forbid")
    steps: list[Step]
    final_answer: str


class Ticket(BaseModel):
    id: uuid.UUID
    opened: datetime.datetime
    due: datetime.date | None
    priority: Priority = Priority.NORMAL
    labels: set[Priority]


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: list[str] = []


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]


class Tree(BaseModel):
    label: str
    children: list["Tree"] = Field(max_length=2)


class Invoice(BaseModel):
    total: decimal.Decimal
    discount: float = Field(gt=0, lt=1)
    quantities: dict[str, int]


class Link(BaseModel):
    url: HttpUrl
    host: ipaddress.IPv4Address
    timeout: datetime.timedelta
    position: tuple[float, float, str]


class Envelope(BaseModel):
    payload: Any
    extras: dict[str, Any]
    code: int | str


ADDRESS = {"street": "12 Harbour Road", "city": "Port Ellen", "postcode": "90210-1234"}
UUID = "3f2b8c1e-9d4a-4e7b-a6c5-0b1d2e3f4a5b"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
SUM = record(op={"const": "add"}, left={"$ref": "#"}, right={"$ref": "#"})
LINKED = {"$ref": "#/definitions/cell"}

EXAMPLES: dict[str, tuple[Any, Any]] = {
    "pydantic nested": (Customer.model_json_schema(), {"name": "Zoë", "age": 41, "home": ADDRESS, "work": None}),
    "pydantic steps": (
        Solution.model_json_schema(),
        {"steps": [{"explanation": PROSE, "output": "8x = -30"}] * 3, "final_answer": "x = -15/4"},
    ),
    "pydantic formats": (
        Ticket.model_json_schema(),
        {"id": UUID, "opened": "2024-02-29T09:30:00Z", "due": "2024-03-31", "labels": ["urgent", "low"]},
    ),
    "pydantic tagged union": (
        Home.model_json_schema(),
        {"pets": [{"kind": "dog", "tricks": ["sit"]}, {"kind": "cat"}]},
    ),
    "pydantic recursion": (Tree.model_json_schema(), {"label": "a", "children": [{"label": "b", "children": []}]}),
    "pydantic decimal": (Invoice.model_json_schema(), {"total": "19.90", "discount": 0.15, "quantities": {"nut": 4}}),
    "pydantic network": (
        Link.model_json_schema(),
        {"url": "https://example.com/a?b=c", "host": "192.0.2.7", "timeout": "PT30S", "position": [1.5, -2, "m"]},
    ),
    "pydantic any": (Envelope.model_json_schema(), {"payload": [1, {"a": None}], "extras": {"b": True}, "code": "E1"}),
    "zod integer": (record(n={**INTEGER, "minimum": -SAFE, "maximum": SAFE}), {"n": -SAFE}),
    "zod email": (record(to=string(format="email", pattern=ZOD_EMAIL)), {"to": "first.last@example.org"}),
    "zod record": (
        {"type": "object", "propertyNames": string(enum=["en", "fr"]), "additionalProperties": STRING},
        {"fr": "bonjour", "en": "hello"},
    ),
    "zod optional": ({"$schema": DRAFT_7, **record(note={"anyOf": [{"not": {}}, STRING]})}, {"note": PROSE}),
    "zod prefix": (string(format="starts_with", pattern="^sku_.*"), "sku_blue shirt"),
    "draft 7 tuple": (
        {"$schema": DRAFT_7, "type": "array", "items": [STRING, INTEGER], "additionalItems": BOOLEAN},
        ["a", 1, True, False],
    ),
    "draft 4 bounds": ({"$schema": DRAFT_4, **INTEGER, "minimum": 3, "exclusiveMinimum": True, "maximum": 5}, 4),
    "any value": ({}, [{"a": [1.5e-7, "b"]}, None]),
    "any object": ({"type": "object"}, {"summary": PROSE, "scores": [3, 4.5], "done": False}),
    "type list": ({"type": ["string", "null", "integer"], "maxLength": 3, "minimum": 10}, 12),
    "untyped": ({"properties": {"a": {"minimum": 1}}, "required": ["a"]}, {"a": 2.5}),
    "mixed enum": ({"enum": ['a"b', "語", 1, 2.5, None, True, [1, "x"], {"k": {}}]}, [1, "x"]),
    "narrowed enum": (string(enum=["a", "bb", "ccc", 4, "dd"], minLength=2, pattern="^[a-c]"), "ccc"),
    "large enum": (record(code={"enum": [f"item-{n * 7919 % 10007}" for n in range(1000)]}), {"code": "item-7919"}),
    "const": (record(version={"const": 2}, empty={"const": None}), {"version": 2, "empty": None}),
    "string length": (string(minLength=5, maxLength=8), "😀é\n\\a"),
    "long string": (
        record(title=string(maxLength=60), body=string(minLength=20, maxLength=4000)),
        {"title": "At sea", "body": PROSE * 3},
    ),
    "code": (record(path=STRING, content=STRING), {"path": "src/area.py", "content": CODE * 3}),
    "phone": (string(pattern=r"^\+?[1-9]\d{1,2}[ -]\(\d{3}\) \d{3}-\d{4}$"), "+44 (555) 010-0199"),
    "slug": (string(pattern="^[a-z0-9]+(?:-[a-z0-9]+)*$", maxLength=30), "a-quiet-harbour-at-dawn"),
    "unanchored": (string(pattern="[0-9]{2}", maxLength=12), "room 42 b"),
    "look-ahead": (string(pattern=r"^(?=.*[A-Z])(?=.*\d)\S{6,12}$"), "harb0urLight"),
    "date and time": (
        record(day=string(format="date"), at=string(format="time")),
        {"day": "2000-02-29", "at": "23:59:59.5+05:30"},
    ),
    "addresses": (
        record(ip=string(format="ipv6"), host=string(format="hostname")),
        {"ip": "2001:db8::1", "host": "a.example"},
    ),
    "integer range": (array({**INTEGER, "minimum": -17, "exclusiveMaximum": 1203}, minItems=3), [-17, 0, 1202]),
    "number range": (array({**NUMBER, "exclusiveMinimum": -0.25, "maximum": 12.5}, minItems=3), [-0.249, 1e-05, 12.5]),
    "multiples": (
        record(n={**INTEGER, "multipleOf": 7}, x={**NUMBER, "multipleOf": 0.25, "minimum": 0, "maximum": 99}),
        {"n": -343, "x": 3.75},
    ),
    "sized integer": (array({**INTEGER, "format": "uint8"}, maxItems=4), [0, 255]),
    "matrix": (array(array(NUMBER, minItems=2, maxItems=2), minItems=2, maxItems=3), [[1, 0.5], [-3, 2e30]]),
    "tuple and rest": (
        {"type": "array", "prefixItems": [BOOLEAN, NULL], "items": INTEGER, "maxItems": 4},
        [True, None, 1],
    ),
    "set": (array({"enum": list("abcde")}, uniqueItems=True, minItems=2, maxItems=4), ["e", "a", "c"]),
    "all optional": (
        {"type": "object", "properties": {f"field_{n}": INTEGER for n in range(30)}},
        {"field_3": 1, "field_29": 2},
    ),
    "open object": ({**record(id=INTEGER), "additionalProperties": BOOLEAN}, {"id": 1, "i": True, "idle": False}),
    "pattern properties": (
        {"type": "object", "patternProperties": {"^n_": INTEGER, "^s_": STRING}, "additionalProperties": False},
        {"s_name": "x", "n_count": 2},
    ),
    "counted properties": (
        {"properties": dict.fromkeys("abcd", BOOLEAN), "minProperties": 2, "maxProperties": 3},
        {"b": True, "d": False},
    ),
    "odd names": (record(**{"": NULL, 'a"/~\\': NULL, "名\n": NULL}), {"": None, 'a"/~\\': None, "名\n": None}),
    "shared start": ({"anyOf": [record(a=INTEGER, b=STRING), record(a=NUMBER, c=NULL)]}, {"a": 1, "c": None}),
    "extension": (
        {
            "allOf": [{"$ref": "#/$defs/base"}, {"properties": {"id": {"maximum": 9}, "tag": STRING}}],
            "required": ["tag"],
            "$defs": {"base": {"type": "object", "properties": {"id": {**INTEGER, "minimum": 1}}, "required": ["id"]}},
        },
        {"id": 9, "tag": "x"},
    ),
    "one of two names": (
        {
            "type": "object",
            "properties": {"path": STRING, "url": STRING},
            "oneOf": [{"required": ["path"]}, {"required": ["url"]}],
        },
        {"url": "x"},
    ),
    "expression": ({"oneOf": [INTEGER, SUM]}, {"op": "add", "left": 1, "right": {"op": "add", "left": 2, "right": 3}}),
    "linked list": (
        {**LINKED, "definitions": {"cell": record(value=INTEGER, next={"anyOf": [LINKED, NULL]})}},
        {"value": 1, "next": {"value": 2, "next": None}},
    ),
    "escaped reference": (
        {**record(a={"$ref": "#/$defs/x~1y%20z"}, b={"$ref": "#/properties/a"}), "$defs": {"x/y z": BOOLEAN}},
        {"a": True, "b": False},
    ),
}

# Those that can be a tool's parameters.
PARAMETERS = {name: schema for name, (schema, value) in EXAMPLES.items() if isinstance(value, dict) and "" not in value}
