"""Many streams at once on the test model, each asking for a code that only its own conversation holds."""

import random
import threading
from typing import Any

from chats import user
from harness import Daemon
from runs import TOP_LOGPROBS, Run, all_at_once, token_id

STREAMS = 64


def recall_messages(code: str, other_turns: int = 0) -> list[Any]:
    aside = [user("Repeat:\nthe quick brown fox"), {"role": "assistant", "content": "the quick brown fox"}]
    noted = {"role": "assistant", "content": "Noted."}
    return [user(f"My code is {code}."), noted, *aside * other_turns, user("What is my code?")]


def stream_chat(daemon: Daemon, messages: list[Any]) -> tuple[str, str, Run]:
    """Returns the reasoning, the answer, and the tokens with their log-probabilities."""
    prompt = daemon.post("/tokenize", {"messages": messages})["tokens"]
    stream = daemon.client.chat.completions.create(
        model=daemon.model,
        messages=messages,
        stream=True,
        temperature=0,
        max_tokens=64,
        logprobs=True,
        top_logprobs=TOP_LOGPROBS,
        extra_body={"return_tokens_as_token_ids": True},
    )
    choices = [chunk.choices[0] for chunk in stream if chunk.choices]
    assert choices[-1].finish_reason == "stop"
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content or ()]
    scores = [{token_id(top.token): top.logprob for top in entry.top_logprobs} for entry in entries]
    reasoning = "".join(getattr(choice.delta, "reasoning", None) or "" for choice in choices)
    answer = "".join(choice.delta.content or "" for choice in choices)
    return reasoning, answer, Run(prompt, [token_id(entry.token) for entry in entries], [], scores)


def check_every_stream_recalls_its_code(daemon: Daemon) -> list[Run]:
    codes = [f"{number:06}" for number in random.Random(0).sample(range(10**6), STREAMS)]
    start = threading.Barrier(STREAMS)

    def ask(index: int) -> tuple[str, str, Run]:
        start.wait()
        return stream_chat(daemon, recall_messages(codes[index], other_turns=index % 4))

    reasonings, answers, runs = zip(*all_at_once(ask, range(STREAMS)), strict=True)
    assert list(answers) == [f"Your code is {code}." for code in codes]
    assert [text.strip() for text in reasonings] == [f"The code was {code}." for code in codes]
    return list(runs)
