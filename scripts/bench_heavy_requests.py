"""Times tokenizing, and how long a stream waits beside a heavy request, through HTTP on the CPU.

    PYTHONPATH=test:test/models .venv/bin/python scripts/bench_heavy_requests.py FOLDER

FOLDER needs only the tokenizer.json to be timed. The streams run on the test model.
"""

import argparse
import ctypes
import http.client
import json
import random
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from checkpoints import PUBLISHED_SHAPES, Layout, Shape, config, write_json
from harness import PATIENCE_SECONDS, ROOT, TEST_MODEL, Daemon, wait_until

MEGABYTE = 10**6
RUNS = 3
FLAGS = ("--max-num-seqs", 4, "--max-model-len", "32K", "--kv-cache-memory-bytes", "512M")
COMPLETIONS = "/v1/completions"


def texts() -> dict[str, str]:
    rng = random.Random(0)
    return {
        "prose": "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))),
        "code": "".join(path.read_text() for path in sorted(ROOT.glob("engine/**/*.c"))),
        "one word, a letter repeated": "a",
        "one word of random letters": "".join(rng.choices("etaoinshrdlucmfw", k=MEGABYTE)),
        "one word of random Chinese": "".join(chr(rng.randrange(0x4E00, 0x6000)) for _ in range(MEGABYTE // 3)),
        "spaces": " ",
    }


def timed(daemon: Daemon, path: str, body: bytes) -> tuple[float, float]:
    start = time.perf_counter()
    status, reply = daemon.request(path, body)
    assert status == 200, reply
    return start, time.perf_counter()


def processor_seconds(daemon: Daemon, body: bytes) -> float:
    """What all of the daemon's threads spend on one /tokenize, from its first byte to its last."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(daemon.process.pid, ctypes.byref(clock)) == 0
    before = time.clock_gettime(clock.value)
    timed(daemon, "/tokenize", body)
    return time.clock_gettime(clock.value) - before


def tokenizing_seconds(daemon: Daemon, unit: str, size: int) -> float:
    spelled = unit.encode()
    text = (spelled * (size // len(spelled) + 1))[:size].decode(errors="ignore")
    body = json.dumps({"prompt": text}, ensure_ascii=False).encode()
    return min(processor_seconds(daemon, body) for _ in range(RUNS))


def measure_tokenizing(tokenizer: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copyfile(tokenizer, folder / "tokenizer.json")
        write_json(folder / "config.json", config(Shape(vocabulary=PUBLISHED_SHAPES["9B"].vocabulary), Layout()))
        with Daemon(folder, *FLAGS, "--load-format", "dummy") as daemon:
            print(f"| CPU time, best of {RUNS} | 1 MB | 10 MB | Ratio |\n|---|---|---|---|")
            for kind, unit in texts().items():
                one, ten = (tokenizing_seconds(daemon, unit, size * MEGABYTE) for size in (1, 10))
                print(f"| {kind} | {one:.3f} s | {ten:.2f} s | {ten / one:.1f} |")


def listen(daemon: Daemon, arrivals: list[float], done: threading.Event) -> None:
    body = json.dumps({"prompt": "The", "max_tokens": 10**6, "ignore_eos": True, "stream": True})
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("POST", COMPLETIONS, body)
        with connection.getresponse() as reply:
            for _ in (line for line in reply if line.startswith(b"data: {")):
                arrivals.append(time.perf_counter())
                if done.is_set():
                    return


def measure_waits(daemon: Daemon, kind: str, path: str, body: bytes) -> None:
    arrivals: list[float] = []
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        listener = pool.submit(listen, daemon, arrivals, done)
        try:
            wait_until(lambda: arrivals, "the stream to start")
            start, end = timed(daemon, path, body)
        finally:
            done.set()
        listener.result()
    waits = [1000 * (later - earlier) for earlier, later in pairwise(arrivals) if later > start]
    print(f"| {kind} | {end - start:.1f} s | {statistics.median(waits):.1f} ms | {max(waits):.0f} ms |")


def measure_streams() -> None:
    requests = {
        "tokenizing one word of 10 MB": ("/tokenize", {"prompt": "the" * (10 * MEGABYTE // 3)}),
        "`n` of 128 on 4 slots": (COMPLETIONS, {"prompt": "The", "n": 128, "max_tokens": 32, "ignore_eos": True}),
        "`prompt_logprobs` of 20 on 16,000 tokens": (COMPLETIONS, {"prompt": [5] * 16000, "prompt_logprobs": 20}),
    }
    print("\n| A stream beside | Which took | Median wait | Longest wait |\n|---|---|---|---|")
    with Daemon(TEST_MODEL, *FLAGS) as daemon:
        for kind, (path, body) in requests.items():
            measure_waits(daemon, kind, path, json.dumps(body).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    measure_tokenizing(parser.parse_args().folder / "tokenizer.json")
    measure_streams()


if __name__ == "__main__":
    main()
