"""Masks against trying every token, over a vocabulary that is made to fall between the shortcuts."""

import json
import random

import pytest
from tokenizers import pre_tokenizers

from grammars import CALL_ENDINGS, JSON_ENDINGS, Driver, tool
from harness import TEST_MODEL
from schemas import STRING, array, record, string

PIECES = [*'aaabbZ019  _-.,:@[]{}"\\\n<=>/é語😀\u2028\u3000\xa0', "\\u00", '", "', "</parameter>", "\n</"]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Its further tokens mix scripts and syntax, run to 70 characters, and may start or end inside a character."""
    rng = random.Random(0)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    definition = json.loads((TEST_MODEL / "tokenizer.json").read_bytes())
    vocabulary = definition["model"]["vocab"]
    while len(vocabulary) < 8000:
        pieces = rng.choices(rng.sample(PIECES, rng.randint(1, 4)), k=rng.choice([2, 3, 4, 6, 9, 31, 32, 33, 70]))
        token = spell("".join(pieces))[0][0][rng.random() < 0.1 : rng.choice([None, None, -1])]
        vocabulary.setdefault(token or "a", len(vocabulary))
    for index, token in enumerate(definition["added_tokens"]):
        token["id"] = len(vocabulary) + index
    folder = tmp_path_factory.mktemp("awkward")
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    with Driver(folder) as driver:
        yield driver


@pytest.mark.parametrize(
    "schema",
    [
        STRING,
        string(minLength=40, maxLength=400),
        string(maxLength=33),
        string(pattern=r"^\S+ .{5}$"),
        string(pattern=r"^[\w-]{1,50}$"),
        string(pattern="[0-9]a$", maxLength=90),
        string(format="email", maxLength=50),
        array({"anyOf": [string(maxLength=4), string(pattern="^[a-z ]*$")]}, maxItems=3),
        {"properties": {"ab": STRING}, "additionalProperties": STRING},
    ],
    ids=json.dumps,
)
def test_a_mask_holds_exactly_the_tokens_that_are_accepted(awkward, schema):
    as_json = {"json": True, "schema": schema, "endings": JSON_ENDINGS}
    as_call = {"tools": [tool("f", record(a=schema))], "called_tool": "f", "endings": CALL_ENDINGS}
    for form in (as_json, as_call):
        assert any(awkward.run(walks=6, check=True, **form)["walks"])
