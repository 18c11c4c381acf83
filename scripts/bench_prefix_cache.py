"""Measures the prefix cache through HTTP, on seeded weights of the 9B's shape, in about half a minute.

    PYTHONPATH=test:test/models python3 scripts/bench_prefix_cache.py [--rehearse]

--rehearse runs the test model's shape on the CPU at small sizes, where the figures mean nothing.
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from checkpoints import PUBLISHED_SHAPES, Shape, write_without_weights
from harness import PATIENCE_SECONDS, Daemon, wait_until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
WARM_TURNS = 9
TURN_TEXT_TOKENS = 34  # The template's markers and the last answer bring a turn to about 50.
STREAMS = 8


@dataclass(frozen=True)
class Sizes:
    device: str
    shape: Shape
    cache_bytes: str  # Small enough to be full when the requests that never hit are timed.
    history: int
    cold_prompt: int
    clients: int
    prompt: int
    output: int


FULL = Sizes("cuda", PUBLISHED_SHAPES["9B"], "12G", 30_000, 100_000, clients=64, prompt=512, output=64)
REHEARSAL = Sizes("cpu", Shape(), "120M", 2000, 4000, clients=12, prompt=128, output=16)


def random_prompt(length: int) -> list[int]:
    return random.choices(range(900), k=length)


def encoded(**fields: object) -> bytes:
    return json.dumps({"ignore_eos": True, **fields}).encode()


def events(daemon: Daemon, path: str, body: bytes) -> Iterator[bytes]:
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("POST", path, body)
        with connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            yield from (line.removeprefix(b"data: ") for line in reply if line.startswith(b"data: {"))


def text_of(daemon: Daemon, tokens: int) -> str:
    words = ["the", "file", "is", "open", "and", "code", "of", "a", "test", "in", "line", "number"]
    ids = daemon.post("/tokenize", {"prompt": " ".join(random.choices(words, k=tokens))})["tokens"]
    return str(daemon.post("/detokenize", {"tokens": ids[:tokens]})["prompt"])


def time_turn(daemon: Daemon, messages: list[dict[str, str]]) -> tuple[float, Any]:
    """The seconds to the first token, and the usage."""
    body = encoded(messages=messages, max_tokens=4, stream=True, stream_options={"include_usage": True})
    start = time.perf_counter()
    arrivals = [(time.perf_counter(), event) for event in events(daemon, CHAT, body)]
    return arrivals[0][0] - start, json.loads(arrivals[-1][1])["usage"]


def measure_warm_turns(daemon: Daemon, sizes: Sizes) -> None:
    messages = [{"role": "user", "content": text_of(daemon, sizes.history)}]
    cold, _ = time_turn(daemon, messages)
    waits = []
    for _ in range(WARM_TURNS):
        messages.append({"role": "assistant", "content": "Done."})
        messages.append({"role": "user", "content": text_of(daemon, TURN_TEXT_TOKENS)})
        wait, usage = time_turn(daemon, messages)
        waits.append(1000 * wait)
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    print(
        f"A turn of {usage['prompt_tokens'] - cached} tokens on a history of {cached}: first token after "
        f"{statistics.median(waits):.1f} ms (median; at most {max(waits):.1f}; cold {1000 * cold:.0f}). Target: 40 ms"
    )


def measure_streams_beside_a_prefill(daemon: Daemon, sizes: Sizes) -> None:
    cold = encoded(prompt=random_prompt(sizes.cold_prompt), max_tokens=1)
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]
    prefilled = threading.Event()

    def listen(times: list[float]) -> None:
        for _ in events(daemon, COMPLETIONS, encoded(prompt=random_prompt(32), max_tokens=10**6, stream=True)):
            times.append(time.perf_counter())
            if prefilled.is_set():
                return

    with ThreadPoolExecutor(STREAMS) as pool:
        listeners = pool.map(listen, arrivals)
        try:
            wait_until(lambda: all(arrivals), "the streams to start")
            start = time.perf_counter()
            daemon.post(COMPLETIONS, cold)
            end = time.perf_counter()
        finally:
            prefilled.set()
        list(listeners)
    assert all(times[-1] >= end for times in arrivals), "a stream ended before the prefill"
    waits = [(1000 * (b - a), a - start) for times in arrivals for a, b in pairwise(times) if b > start]
    longest, began = max(waits)
    print(
        f"A cold prefill of {sizes.cold_prompt} tokens beside {STREAMS} streams: {end - start:.2f} s; they waited "
        f"at most {longest:.0f} ms for a token, from {began:.2f} s on "
        f"(median {statistics.median(wait for wait, _ in waits):.0f}). Target: 150 ms"
    )


def time_strangers(daemon: Daemon, sizes: Sizes, rounds: int) -> float:
    bodies = [
        encoded(prompt=random_prompt(sizes.prompt), max_tokens=sizes.output) for _ in range(rounds * sizes.clients)
    ]
    with ThreadPoolExecutor(sizes.clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda body: daemon.post(COMPLETIONS, body), bodies))
        seconds = time.perf_counter() - start
    assert not any(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    return seconds


def measure_misses(daemon: Daemon, sizes: Sizes) -> tuple[float, float]:
    """The seconds that requests with nothing in common take, and the bytes that the host tier gained meanwhile."""
    time_strangers(daemon, sizes, rounds=1)
    before = daemon.metric("deltad:cache_used_bytes", tier="host")
    seconds = time_strangers(daemon, sizes, rounds=3)
    return seconds, daemon.metric("deltad:cache_used_bytes", tier="host") - before


def gpu_mebibytes() -> str:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    sizes = REHEARSAL if parser.parse_args().rehearse else FULL
    random.seed(1)
    flags = ["--load-format", "dummy", "--max-num-seqs", sizes.clients, "--kv-cache-memory-bytes", sizes.cache_bytes]
    with tempfile.TemporaryDirectory() as temporary:
        model = write_without_weights(Path(temporary), sizes.shape)
        with Daemon(model, *flags, device=sizes.device) as daemon:
            at_start = gpu_mebibytes() if sizes.device == "cuda" else None
            measure_warm_turns(daemon, sizes)
            measure_streams_beside_a_prefill(daemon, sizes)
            with_cache, demoted = measure_misses(daemon, sizes)
            if at_start:
                print(f"GPU memory in use: {at_start} MiB when ready, {gpu_mebibytes()} MiB after all requests")
        with Daemon(model, *flags, "--no-enable-prefix-caching", device=sizes.device) as daemon:
            without, _ = measure_misses(daemon, sizes)
    print(
        f"{sizes.clients} clients, {sizes.prompt} tokens in and {sizes.output} out, no hit: {with_cache:.2f} s with "
        f"the cache, while the host tier gained {demoted / 2**30:.2f} GiB, and {without:.2f} s without: "
        f"{100 * (with_cache / without - 1):+.1f}%. Target: 3%"
    )


if __name__ == "__main__":
    main()
