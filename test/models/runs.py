"""Runs token prompts through a daemon's HTTP API and compares log-probabilities."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from harness import Daemon

TOP_LOGPROBS = 20

# For each position, the log-probabilities of the token there and of the likeliest ones, by token id.
Scores = list[dict[int, float]]
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Run:
    prompt: list[int]
    output: list[int]
    prompt_scores: Scores  # Of every prompt token but the first, if they were asked for.
    output_scores: Scores
    cached_tokens: int = field(default=0, compare=False)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output


def token_id(label: str) -> int:
    return int(label.removeprefix("token_id:"))


def complete(daemon: "Daemon", prompt: list[int], max_tokens: int, **fields: object) -> Run:
    """Greedy and past any stop token, unless `fields` say otherwise."""
    request = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": TOP_LOGPROBS,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    reply = daemon.post("/v1/completions", {"model": daemon.model, **request, **fields})
    choice = reply["choices"][0]
    output, logprobs = choice["token_ids"], choice["logprobs"]
    prompt_scores = [
        {int(token): entry["logprob"] for token, entry in position.items()}
        for position in (choice.get("prompt_logprobs") or [])[1:]
    ]
    output_scores = [
        {token_id(label): value for label, value in top.items()} | {token: logprob}
        for token, logprob, top in zip(output, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    ]
    return Run(prompt, output, prompt_scores, output_scores, reply["usage"]["prompt_tokens_details"]["cached_tokens"])


def all_at_once(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    work = list(items)
    with ThreadPoolExecutor(len(work)) as pool:
        return list(pool.map(function, work))


def chosen(scores: Scores, tokens: list[int]) -> list[float]:
    return [position[token] for position, token in zip(scores, tokens, strict=True)]


def rms_difference(first: Scores, second: Scores) -> float:
    """Over the tokens that both list. NaN if any of those is NaN."""
    squares = [(a[token] - b[token]) ** 2 for a, b in zip(first, second, strict=True) for token in a.keys() & b.keys()]
    return math.sqrt(sum(squares) / len(squares))
