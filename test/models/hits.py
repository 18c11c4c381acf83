"""Requests that hit the prefix cache in each way that there is, for the default seeded model. Each scenario checks that
its hits happened, and returns the runs, to be compared with runs that had no cache."""

from collections.abc import Callable

from harness import Daemon
from runs import Run, all_at_once, complete
from seeded import random_tokens

PAGE_TOKENS = 64
CHUNK_TOKENS = 192
GRID_TOKENS = 2048
OUTPUT_TOKENS = 12
SLOTS = 4
SLOT_BYTES = 1_200_000
BLOCK_BYTES = {"cpu": 512 << 10, "cuda": 256 << 10}  # The MTP head has half of each.


def cache_flags(device: str, blocks: int, host_gibibytes: float, ranks: int = 1) -> list[object]:
    size = (SLOTS * SLOT_BYTES + blocks * BLOCK_BYTES[device]) // ranks
    sizes = ["--max-num-seqs", SLOTS, "--max-num-batched-tokens", CHUNK_TOKENS, "--kv-cache-memory-bytes", size]
    return [*sizes, "--kv-offloading-size", host_gibibytes]


def hit(daemon: Daemon, prompt: list[int], least_cached: int) -> Run:
    run = complete(daemon, prompt, OUTPUT_TOKENS)
    assert run.cached_tokens >= least_cached, f"a prompt of {len(prompt)} tokens reused {run.cached_tokens}"
    return run


def around_edges(daemon: Daemon) -> list[Run]:
    """Snapshots from prefills and from decodes, on and beside the edges of a page, a chunk and the grid."""
    runs = []
    for edge in (PAGE_TOKENS, CHUNK_TOKENS):
        for offset in range(-2, 4):
            position, outputs = edge + offset, 12 + offset + edge // PAGE_TOKENS
            prompt = random_tokens(position + 1, seed=position)
            complete(daemon, prompt, 1)
            runs.append(hit(daemon, prompt, position))

            first = complete(daemon, random_tokens(position + 1 - outputs, seed=1000 + position), outputs)
            runs.append(hit(daemon, first.tokens + random_tokens(3 + offset, seed=1), position))

    long = random_tokens(GRID_TOKENS + 100, seed=2)
    complete(daemon, long, 1)
    for added in (1, 2, PAGE_TOKENS + 1):
        runs.append(hit(daemon, long[:GRID_TOKENS] + random_tokens(added, seed=added), GRID_TOKENS))
    return runs


def twice_around(daemon: Daemon) -> list[Run]:
    prompts = [random_tokens(3 * PAGE_TOKENS - 3 + i, seed=2000 + i) for i in range(8)]
    return [complete(daemon, prompt, OUTPUT_TOKENS) for prompt in 2 * prompts][len(prompts) :]


def after_eviction(daemon: Daemon) -> list[Run]:
    runs = twice_around(daemon)
    assert runs[0].cached_tokens == 0
    return [*runs, hit(daemon, runs[-1].prompt, len(runs[-1].prompt) - 1)]


def from_the_host(daemon: Daemon) -> list[Run]:
    runs = twice_around(daemon)
    assert [run.cached_tokens for run in runs] == [len(run.prompt) - 1 for run in runs]
    assert daemon.metric("deltad:prefix_cache_reused_tokens_total", tier="host") > 4 * 3 * PAGE_TOKENS
    return runs


def through_preemption(daemon: Daemon) -> list[Run]:
    prompts = [random_tokens(400 + i, seed=3000 + i) for i in range(SLOTS)]
    runs = all_at_once(lambda prompt: complete(daemon, prompt, 500, prompt_logprobs=0), prompts)
    assert daemon.metric("vllm:num_preemptions_total") > 0
    assert [len(run.prompt_scores) for run in runs] == [len(prompt) - 1 for prompt in prompts]
    return runs


# With the blocks on the device and the size of the host tier that each needs. A snapshot takes 3 blocks on the CPU and
# 8 on a GPU.
SCENARIOS: dict[str, tuple[Callable[[Daemon], list[Run]], int, float]] = {
    "around_edges": (around_edges, 2000, 0),
    "after_eviction": (after_eviction, 44, 0),
    "from_the_host": (from_the_host, 44, 0.25),
    "through_preemption": (through_preemption, 44, 0.25),
}


def again(daemon: Daemon, run: Run) -> Run:
    scoring = {"prompt_logprobs": 0} if run.prompt_scores else {}
    return complete(daemon, run.prompt, len(run.output), **scoring)
