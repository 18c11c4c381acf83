"""Measures what `deltad bench` leaves out: HTTP, a prompt as long as the context, and loading. Needs only numpy.

Weights are seeded, at the published shapes. Run it on an otherwise idle GPU.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "test" / "models"))
import checkpoints  # noqa: E402

SAMPLING = ("--temperature", 0.7, "--top-k", 20, "--top-p", 0.8)
RUNS = 3
SHORT_PROMPT = 128
STEP_TOKENS = 8192
SHARDS = 16
SHARED_MEMORY = Path("/dev/shm")
PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Plan:
    """The sizes of a run."""

    device: str = "cuda"
    served: checkpoints.Shape = checkpoints.PUBLISHED_SHAPES["4B"]
    loaded: checkpoints.Shape = checkpoints.PUBLISHED_SHAPES["9B"]
    streams: int = 128
    context: int = 1024
    span: int = 128  # Tokens of each stream in one of `deltad bench`'s runs.
    long_prompt: int = 262_144


SMALL_SHAPE = checkpoints.Shape(vocabulary=4096)
REHEARSAL = Plan("cpu", SMALL_SHAPE, replace(SMALL_SHAPE, tied=False), streams=4, context=64, span=16, long_prompt=1024)


def words(*arguments: object) -> list[str]:
    return [str(argument) for argument in arguments]


def output_of(*command: object) -> str:
    done = subprocess.run(words(*command), capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words(*command))} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


class Server:
    """A daemon, and its log up to the moment it was ready, with each line's time since the start."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        started = time.monotonic()
        self.process = process
        self.log: list[tuple[float, str]] = []
        assert process.stderr
        for line in process.stderr:
            self.log.append((time.monotonic() - started, line.rstrip()))
            if "listening on" in line:
                break
        self.ready_at, match = self.find(r"listening on (\S+)")
        self.url = match[1]

    def find(self, pattern: str) -> tuple[float, re.Match[str]]:
        for seconds, line in self.log:
            if match := re.search(pattern, line):
                return seconds, match
        raise RuntimeError(f"the log lacks '{pattern}':\n" + "\n".join(line for _, line in self.log))


def write_weightless(folder: Path, plan: Plan) -> Path:
    """A config, and a tokenizer in which every id has text, so that streams are as heavy as a real model's."""
    folder.mkdir()
    for name in checkpoints.TEXT_FILES:
        shutil.copyfile(checkpoints.TEST_MODEL / name, folder / name)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    first_free = 1 + max(token["id"] for token in tokenizer["added_tokens"])
    tokenizer["model"]["vocab"] |= {f"Ġw{index}": index for index in range(first_free, plan.served.vocabulary)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    config = checkpoints.config(plan.served, checkpoints.Layout())
    # The long prompt leaves room for one token of output.
    config["text_config"]["max_position_embeddings"] = plan.long_prompt + 1
    checkpoints.write_json(folder / "config.json", config)
    return folder


def repeating_payload(tensors: list[checkpoints.Tensor]) -> checkpoints.Payload:
    """Drawing billions of values takes minutes, so the matrices all repeat one seeded block."""
    block = checkpoints.seeded_payload(checkpoints.Tensor("block", (251, 4093), "BF16")).ravel()
    pool = np.tile(block, 1 + max(math.prod(tensor.dims) for tensor in tensors) // block.size)

    def payload(tensor: checkpoints.Tensor) -> NDArray[Any]:
        return pool[: math.prod(tensor.dims)] if len(tensor.dims) == 2 else checkpoints.seeded_payload(tensor)

    return payload


class Bench:
    """What the sections share. The served model's daemon starts when first needed."""

    def __init__(self, binary: Path, plan: Plan, scratch: Path) -> None:
        self.binary, self.plan = binary, plan
        self.folder = write_weightless(scratch / "served", plan)
        self.running = ExitStack()
        self.seed = 0

    @contextmanager
    def serve(self, folder: Path, *flags: object) -> Iterator[Server]:
        command = words(self.binary, "serve", folder, "--port", 0, "--device", self.plan.device, *flags)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            errors = (line for line in process.stderr or () if "error: " in line)
            relay = threading.Thread(target=sys.stderr.writelines, args=(errors,))
            try:
                server = Server(process)
                relay.start()
                yield server
            finally:
                process.kill()
                if relay.is_alive():
                    relay.join()

    @cached_property
    def server(self) -> Server:
        return self.running.enter_context(self.serve(self.folder, "--load-format", "dummy"))

    def free_the_device(self) -> None:
        self.running.close()
        self.__dict__.pop("server", None)

    def load(self, streams: int, requests: int, prompt: int, output: int) -> Any:
        """Each call has prompts of its own, so none is found in a cache."""
        self.seed += 1
        traffic = ("--max-concurrency", streams, "--num-prompts", requests, "--seed", self.seed)
        lengths = ("--random-input-len", prompt, "--random-output-len", output, "--ignore-eos")
        command = (self.binary, "bench", "serve", "--url", self.server.url, "--json")
        result = json.loads(output_of(*command, *traffic, *lengths, *SAMPLING))
        if (result["total_input_tokens"], result["total_output_tokens"]) != (requests * prompt, requests * output):
            raise RuntimeError(f"the server did not do the work that was asked for: {result}")
        return result

    def used_mebibytes(self) -> int:
        """The card's, since a container's process ids are not the driver's. On the CPU, the daemon's own."""
        if self.plan.device == "cuda":
            return int(output_of("nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"))
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0]) // 1024


def measure_streams(bench: Bench) -> None:
    plan = bench.plan
    bench.free_the_device()
    work = ("--decode", f"{plan.streams}x{plan.context}", "--runs", RUNS, "--output-len", plan.span)
    engine = json.loads(output_of(bench.binary, "bench", bench.folder, "--device", plan.device, *work, "--json"))[0]
    runs = engine["results"][0]["runs"]
    own_rate = sum(run["tokens"] for run in runs) / sum(run["seconds"] for run in runs)
    print(f"{engine['device']}, {plan.streams} streams at {plan.context}: the engine gives {own_rate:.0f} tokens/s")

    # The first stream decodes while the others are prefilled, and has to last until the end of the same spans.
    output = RUNS * plan.span + math.ceil(plan.streams * plan.context / STEP_TOKENS) + 1
    rates = []
    for _ in range(RUNS):
        result = bench.load(plan.streams, plan.streams, plan.context, output)
        rates.append(result["peak_output_throughput"])
        print(
            f"  through HTTP: {rates[-1]:.0f} tokens/s over {result['peak_duration']:.2f} s with "
            f"{result['peak_streams']} streams; inter-token median {result['median_itl_ms']:.2f} ms, "
            f"p99 {result['p99_itl_ms']:.2f} ms"
        )
    print(f"  the median is {statistics.median(rates) / own_rate:.1%} of the engine's rate")


def measure_first_token(bench: Bench) -> None:
    bench.load(1, 3, SHORT_PROMPT, 2)
    result = bench.load(1, 50, SHORT_PROMPT, 2)
    print(
        f"first token of {SHORT_PROMPT}: median {result['median_ttft_ms']:.2f} ms, p99 {result['p99_ttft_ms']:.2f} ms, "
        f"mean {result['mean_ttft_ms']:.2f} ms (the server's own mean is {result['server']['mean_ttft_ms']:.2f} ms)"
    )


def measure_long_prompt(bench: Bench) -> None:
    length = bench.plan.long_prompt
    bench.load(1, 1, min(length, STEP_TOKENS), 1)
    used = [bench.used_mebibytes()]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(bench.load, 1, 1, length, 1)
        while wait([running], timeout=2).not_done:
            used.append(bench.used_mebibytes())
    seconds = running.result()["mean_ttft_ms"] / 1000
    used.append(bench.used_mebibytes())
    print(f"a prompt of {length} tokens: {seconds:.2f} s, {length / seconds:.0f} tokens/s")
    print(f"  memory in use: {used[0]} MiB before, {used[-1]} after, at most {max(used)} in {len(used)} readings")


def measure_loading(bench: Bench) -> None:
    bench.free_the_device()
    layout = checkpoints.Layout(shards=SHARDS, mtp=False)
    tensors = checkpoints.list_tensors(bench.plan.loaded, layout)
    size = sum(tensor.size for tensor in tensors)
    # Files there are in the page cache too, and writing them waits for no disk.
    in_memory = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > size
    with tempfile.TemporaryDirectory(dir=SHARED_MEMORY if in_memory else None) as temporary:
        folder = checkpoints.write_checkpoint(
            Path(temporary), bench.plan.loaded, layout, repeating_payload(tensors), writers=SHARDS
        )
        with bench.serve(folder) as server:
            planned_at, _ = server.find("cache: ")
            read_at, _ = server.find(r"loaded \S+ GiB")
    seconds = read_at - planned_at
    print(f"loading {size / 1e9:.2f} GB from {folder.parent}: {seconds:.2f} s, {size / seconds / 1e9:.1f} GB/s")
    print(f"  ready {server.ready_at - read_at:.2f} s after the weights were read, {server.ready_at:.2f} s in all")
    for at, line in server.log:
        print(f"  {at:6.2f} s  {line}")


# In the order that starts the fewest daemons.
SECTIONS: dict[str, Callable[[Bench], None]] = {
    "streams": measure_streams,
    "first-token": measure_first_token,
    "long-prompt": measure_long_prompt,
    "loading": measure_loading,
}


def run_section(name: str, bench: Bench) -> bool:
    started = time.monotonic()
    try:
        SECTIONS[name](bench)
    except (RuntimeError, OSError, KeyError, subprocess.TimeoutExpired) as error:
        print(f"{name} FAILED: {type(error).__name__}: {error}")
        bench.free_the_device()
        return False
    print(f"  ({name} took {time.monotonic() - started:.0f} s)", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--binary", type=Path, default=ROOT / "build" / "deltad")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with a small model")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.binary.resolve(), REHEARSAL if arguments.rehearse else Plan(), Path(scratch))
        with bench.running:
            outcomes = [run_section(name, bench) for name in arguments.sections or SECTIONS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
