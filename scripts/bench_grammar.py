"""Times the grammar's compiler and masks over a model's vocabulary, on the tests' fifty schemas.

    make build/test/grammar/driver
    PYTHONPATH=test:test/grammar .venv/bin/python scripts/bench_grammar.py FOLDER

FOLDER needs only the model's tokenizer.json. Each schema is compiled once, and a new matcher fills one mask for each
token of its example, so no figure profits from an earlier run. Times are CPU time.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from grammars import Driver, call, tool
from schemas import EXAMPLES, PARAMETERS, PROSE


def as_json(name: str) -> dict[str, Any]:
    schema, value = EXAMPLES[name]
    return {"json": True, "schema": schema, "texts": [json.dumps(value, ensure_ascii=False)]}


def as_call(name: str) -> dict[str, Any]:
    schema, value = EXAMPLES[name]
    texts = {
        key: item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for key, item in value.items()
    }
    return {"tools": [tool("f", schema, strict=True)], "texts": [f"{PROSE}\n\n{call('f', **texts)}"]}


def report(what: str, seconds: list[float]) -> None:
    median, high, most = np.percentile(seconds, [50, 99, 100]) * 1e3
    print(f"| {what} | {len(seconds)} | {median:.3f} | {np.mean(seconds) * 1e3:.3f} | {high:.2f} | {most:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    with Driver(parser.parse_args().folder) as driver:
        print("| In milliseconds | Count | Median | Mean | 99th percentile | Most |\n|---|---|---|---|---|---|")
        for form, names, request in (("JSON", EXAMPLES, as_json), ("strict tool", PARAMETERS, as_call)):
            answers = {name: driver.run(**request(name)) for name in names}
            refused = [name for name, answer in answers.items() if answer["matches"] != [True]]
            assert not refused, f"the examples of {refused} were not allowed"
            report(f"Compile, {form}", [answer["compile_seconds"] for answer in answers.values()])
            report(f"Mask, {form}", [time for answer in answers.values() for time in answer["mask_seconds"]])


if __name__ == "__main__":
    main()
