"""Both sides of the comparison: our renderer behind its driver, and jinja2 as transformers sets it up."""

import functools
import json
import subprocess
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from harness import BINARY, PATIENCE_SECONDS

DRIVER = BINARY.parent / "test" / "chat" / "driver"


@dataclass
class Outcome:
    """A text or an error."""

    text: str | None = None
    error: str | None = None
    unsupported: bool = False
    tokens: list[int] | None = None


class TemplateRaisedError(Exception):
    pass


def ours(requests: list[dict[str, Any]]) -> list[Outcome]:
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run([DRIVER], input=lines.encode(), capture_output=True, timeout=PATIENCE_SECONDS, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    outcomes = [Outcome(**json.loads(line)) for line in result.stdout.splitlines()]
    assert len(outcomes) == len(requests)
    return outcomes


def _raise_exception(message: str) -> NoReturn:
    raise TemplateRaisedError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_environment = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_environment.filters["tojson"] = _tojson
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    return _environment.from_string(source)


def reference(source: str, variables: dict[str, Any]) -> Outcome:
    """What the template raises is reported in its own words, and any other failure by its repr()."""
    try:
        return Outcome(text=_compiled(source).render(variables))
    except TemplateRaisedError as error:
        return Outcome(error=str(error))
    except Exception as error:
        return Outcome(error=repr(error))
