#!/usr/bin/env python3
"""Times FreeToken 0.1.2 on the workloads of `deltad bench`, by the same method: random weights, no HTTP, no cache hits.

It samples greedily and keeps no prefix cache. Prints a line of JSON for each workload.
Needs a GPU, and `pip install freetoken==0.1.2`.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from freetoken.core import SamplingParams
from freetoken.llm import LLM
from freetoken.message import DetokenizeMsg
from tokenizers import Tokenizer, models

RUNS = 3
SPAN_STEPS = 128
SETTLING_STEPS = 8  # before the first span, since the host runs ahead of the device after a prefill
DECODE_TOKENS = SETTLING_STEPS + RUNS * SPAN_STEPS + 8  # so that no span holds the end of a stream


@dataclass(frozen=True)
class Work:
    kind: str
    streams: int
    prompt_len: int

    def cache_tokens(self) -> int:
        return self.streams * (self.prompt_len + DECODE_TOKENS)


class TimedEngine(LLM):
    """Notes when each step's tokens are delivered."""

    def offline_send_result(self, reply: list[Any]) -> None:
        self.deliveries.append((time.perf_counter(), sum(isinstance(message, DetokenizeMsg) for message in reply)))
        super().offline_send_result(reply)

    def time_steps(self, work: Work, max_tokens: int) -> list[float]:
        """Seconds from the submission to each step that gave every stream a token."""
        vocabulary = range(self.config.model_config.vocab_size)
        prompts = [random.choices(vocabulary, k=work.prompt_len) for _ in range(work.streams)]
        self.deliveries: list[tuple[float, int]] = []
        start = time.perf_counter()
        self.generate(prompts, SamplingParams(ignore_eos=True, max_tokens=max_tokens))
        return [moment - start for moment, tokens in self.deliveries if tokens == work.streams]

    def measure(self, work: Work) -> list[float]:
        """Tokens a second in each run."""
        if work.kind == "prefill":
            rates = [work.prompt_len / self.time_steps(work, 1)[0] for _ in range(1 + RUNS)]
            return rates[1:]  # the first compiles kernels
        edges = self.time_steps(work, DECODE_TOKENS)[SETTLING_STEPS::SPAN_STEPS]
        return [work.streams * SPAN_STEPS / (edges[run + 1] - edges[run]) for run in range(RUNS)]


def write_model_folder(folder: Path, config: Path) -> None:
    """The prompts are token ids, but FreeToken insists on a tokenizer."""
    shutil.copy(config, folder / "config.json")
    Tokenizer(models.WordLevel({"?": 0}, unk_token="?")).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "?"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def open_engine(config: Path, works: list[Work]) -> TimedEngine:
    with tempfile.TemporaryDirectory() as folder:
        write_model_folder(Path(folder), config)
        return TimedEngine(
            folder,
            use_dummy_weight=True,
            cache_type="naive",
            moe_backend="fused",  # or it may leave experts in host memory
            max_running_req=max(work.streams for work in works),
            cuda_graph_bs=sorted({work.streams for work in works}),
            num_token_override=2 * max(work.cache_tokens() for work in works),  # so that no stream waits for room
        )


def report(model: str, work: Work, rates: list[float]) -> str:
    runs = [round(rate, 1) for rate in rates]
    return json.dumps({"model": model, **asdict(work), "tokens_per_second": statistics.median(runs), "runs": runs})


def read_decodes(text: str) -> list[Work]:
    pairs = (item.split("x") for item in text.split(","))
    return [Work("decode", int(streams), int(prompt_len)) for streams, prompt_len in pairs]


def read_prefills(text: str) -> list[Work]:
    return [Work("prefill", 1, int(item)) for item in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a published config.json")
    parser.add_argument("--decode", type=read_decodes, default=[], metavar="STREAMSxTOKENS,...")
    parser.add_argument("--prefill", type=read_prefills, default=[], metavar="TOKENS,...")
    arguments = parser.parse_args()
    works = arguments.decode + arguments.prefill
    if not works:
        parser.error("give --decode or --prefill")

    random.seed(0)
    engine = open_engine(arguments.config, works)
    for work in works:
        print(report(arguments.config.stem, work, engine.measure(work)), flush=True)
    engine.shutdown()


if __name__ == "__main__":
    main()
