"""A crowd on tiny pools. DELTAD_SOAK_SECONDS makes the soak longer."""

import os
import re
import subprocess
import time

import pytest

from crowd import Crowd
from guarded import FAULTY, GuardedDaemon
from harness import PAGE_TOKENS, wait_until

pytestmark = pytest.mark.soak

SECONDS = float(os.environ.get("DELTAD_SOAK_SECONDS", "5"))
SLOTS, CONTEXT, STEP_TOKENS = 8, 512, 256
POOLS = ("--kv-cache-memory-bytes", "21M", "--kv-offloading-size", 0.004)
LIMITS = ("--max-num-seqs", SLOTS, "--max-model-len", CONTEXT, "--shutdown-timeout", 300, "--api-key", "key")
# A GPU empties a longer queue faster than the crowd can fill it.
QUEUE = {"cpu": 24, "cuda": 4}
MEMORY_SLACK = 2 << 20
# Before this, the pools and the heap are still filling.
SETTLED_SECONDS = 60


@pytest.fixture
def start(device):
    bounds = (*POOLS, *LIMITS, "--max-num-queued-reqs", QUEUE[device])
    return lambda *flags, **options: GuardedDaemon(*bounds, *flags, key="key", device=device, **options)


def gpu_mebibytes(daemon):
    """What the driver counts for this process. In a container it may not know the process, which gives None."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    row = re.search(rf"^{daemon.process.pid}, (\d+)$", subprocess.check_output(query, text=True), re.M)
    return int(row[1]) if row else None


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))


def test_a_soak_leaves_nothing_behind(start, device):
    with start("--max-num-batched-tokens", STEP_TOKENS, binary=FAULTY) as daemon:
        pages = daemon.metric("deltad:kv_pages")
        assert pages < SLOTS * CONTEXT / PAGE_TOKENS
        descriptors_before, memory, probes, gpu = descriptors(daemon), [], [], {}
        if device == "cuda":
            gpu["when ready"] = gpu_mebibytes(daemon)
        with Crowd(daemon) as crowd:
            crowd.wait_for_answers(10)
            end = time.monotonic() + SECONDS
            while time.monotonic() < end or len(memory) < 2:
                began = time.monotonic()
                assert daemon.send("/health").status == 200
                probes.append(time.monotonic() - began)
                memory.append(daemon.resident_bytes())
                time.sleep(0.1)

        halves = max(memory[: len(memory) // 2]), max(memory[len(memory) // 2 :])
        preemptions = daemon.metric("vllm:num_preemptions_total")
        print(f"{dict(crowd.outcomes)}, {preemptions:g} preemptions in {pages:g} pages")
        print(f"peak KiB by half: {[half >> 10 for half in halves]}")
        print(f"/health: median {sorted(probes)[len(probes) // 2] * 1e3:.1f} ms, most {max(probes) * 1e3:.1f} ms")
        assert not crowd.unexpected()
        assert len(crowd.outcomes) == 4
        loading, serving = daemon.log().split("listening on")
        assert "the back end takes" in loading
        assert "the back end takes" not in serving
        if device == "cuda":
            gpu["at the end"] = gpu_mebibytes(daemon)
            print(f"MiB of the GPU by nvidia-smi: {gpu}")
            assert gpu["at the end"] == gpu["when ready"]
        if SECONDS >= SETTLED_SECONDS and not daemon.is_sanitised():
            assert halves[1] - halves[0] < MEMORY_SLACK
            assert preemptions > 0
        daemon.wait_for_unfinished(0)
        wait_until(
            lambda: daemon.metric("deltad:kv_pages_used") + daemon.metric("deltad:state_slots_used") == 0, "pools"
        )
        wait_until(lambda: descriptors(daemon) <= descriptors_before, "the sockets to close")


def test_sigterm_under_load_loses_no_request(start, device):
    """The engine stands still until the drain has begun, so that the queue is full then."""
    with start(binary=FAULTY) as daemon:
        with Crowd(daemon) as crowd:
            crowd.wait_for_answers(10)
            daemon.toggle_freeze()
            wait_until(lambda: daemon.unfinished() >= QUEUE[device], "a full queue")
            crowd.expect_exit()
            daemon.process.terminate()
            wait_until(lambda: "waiting up to 300 s for open requests" in daemon.log(), "the drain")
            daemon.toggle_freeze()
            assert daemon.process.wait(300) == 0
        assert "finish=error" not in daemon.log()
        assert not crowd.unexpected("stopping", "no server")


@pytest.mark.parametrize("fault", ["break_device", "toggle_freeze"])
def test_a_fault_under_load_gives_errors_and_no_wrong_answer(start, fault):
    # Short steps, so that even a busy machine keeps the deadline until the fault.
    deadline = ("--step-timeout", 3, "--max-num-batched-tokens", 32) if fault == "toggle_freeze" else ()
    with start(*deadline, binary=FAULTY) as daemon:
        daemon.expected_status = 1
        with Crowd(daemon) as crowd:
            crowd.wait_for_answers(10)
            crowd.expect_exit()
            getattr(daemon, fault)()
            wait_until(lambda: "error: " in daemon.log(), "the fault to be noticed")
            assert re.search("an injected fault|is stuck", daemon.log())
            assert daemon.process.wait(10) == 1
        assert crowd.outcomes["device_error"] + crowd.outcomes["in a stream: device_error"] > 0, crowd.outcomes
        assert not crowd.unexpected("device_error", "in a stream: device_error", "unavailable", "stopping", "no server")
        assert not re.search("Sanitizer|runtime error", daemon.log()), daemon.log()
