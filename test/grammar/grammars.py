"""Talks to test/grammar/driver, and judges what comes out with the `jsonschema` package."""

import json
import subprocess
from pathlib import Path
from typing import Any

import jsonschema

from harness import BINARY, PATIENCE_SECONDS

DRIVER = BINARY.parent / "test" / "grammar" / "driver"
JSON_ENDINGS = ['"', '"', "]", "}", ",", "null"]
CALL_ENDINGS = [*JSON_ENDINGS, "\n</parameter>\n", "\n</parameter>\n", "<tool_call>", "</function>", "<|im_end|>"]


class Driver:
    def __init__(self, folder: Path) -> None:
        self._process = subprocess.Popen([DRIVER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate(timeout=PATIENCE_SECONDS)
        assert self._process.returncode == 0

    def ask(self, **request: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the driver ended at {request}"
        return json.loads(line)

    def run(self, **request: object) -> Any:
        """The answer to a request that must compile."""
        answer = self.ask(**request)
        assert "error" not in answer, answer["error"]
        return answer

    def matches(self, texts: list[str], **form: object) -> dict[str, bool]:
        return dict(zip(texts, self.run(texts=texts, **form)["matches"], strict=True))

    def walks(self, schema: object, count: int, check: bool = False) -> list[str]:
        """Those of `count` random replies that finished."""
        answer = self.run(json=True, schema=schema, walks=count, endings=JSON_ENDINGS, check=check)
        return pieces(answer, "text")


def pieces(answer: Any, kind: str) -> list[str]:
    """The "text" or the "arguments" of the finished walks, which must hold nothing else."""
    return [part[kind] for walk in answer.get("walks", []) for part in walk or []]


def validate(text: str, schema: Any) -> None:
    """Formats are checked too, as far as `jsonschema` knows them."""
    validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


def tool(name: str, parameters: object, **fields: object) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def call(name: str, /, **arguments: str) -> str:
    members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{members}</function>\n</tool_call>"
