"""A crowd on tiny pools. DELTAD_SOAK_SECONDS makes the soak longer."""

import os
import re
import time
from pathlib import Path

import pytest

from crowd import Crowd
from guarded import GuardedDaemon
from harness import wait_until

pytestmark = pytest.mark.soak

SECONDS = float(os.environ.get("DELTAD_SOAK_SECONDS", "5"))
TINY = ("--max-num-seqs", 8, "--max-model-len", 512, "--kv-cache-memory-bytes", "21M", "--kv-offloading-size", 0.004)
BOUNDS = ("--max-num-queued-reqs", 24, "--shutdown-timeout", 300, "--api-key", "key")
MEMORY_SLACK = 2 << 20
# Before this, the pools and the heap are still filling.
SETTLED_SECONDS = 60


def start(*flags, faulty=False):
    return GuardedDaemon(*TINY, *BOUNDS, *flags, key="key", faulty=faulty)


def resident_bytes(daemon):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) << 10


def is_sanitised(daemon):
    return bool(re.search(r"lib[at]san", Path(f"/proc/{daemon.process.pid}/maps").read_text()))


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))


def test_a_soak_leaves_nothing_behind():
    with start() as daemon:
        descriptors_before, memory, probes = descriptors(daemon), [], []
        with Crowd(daemon) as crowd:
            crowd.wait_for_answers(10)
            end = time.monotonic() + SECONDS
            while time.monotonic() < end or len(memory) < 2:
                began = time.monotonic()
                assert daemon.send("/health").status == 200
                probes.append(time.monotonic() - began)
                memory.append(resident_bytes(daemon))
                time.sleep(0.1)

        halves = max(memory[: len(memory) // 2]), max(memory[len(memory) // 2 :])
        preemptions = daemon.metric("vllm:num_preemptions_total")
        print(
            f"{dict(crowd.outcomes)}, {preemptions:g} preemptions, peak KiB by half {[half >> 10 for half in halves]}"
        )
        print(f"/health: median {sorted(probes)[len(probes) // 2] * 1e3:.1f} ms, most {max(probes) * 1e3:.1f} ms")
        assert not crowd.unexpected()
        assert len(crowd.outcomes) == 4
        # A sanitiser holds freed memory back.
        if SECONDS >= SETTLED_SECONDS and not is_sanitised(daemon):
            assert halves[1] - halves[0] < MEMORY_SLACK
            assert preemptions > 0
        daemon.wait_for_unfinished(0)
        wait_until(
            lambda: daemon.metric("deltad:kv_pages_used") + daemon.metric("deltad:state_slots_used") == 0, "pools"
        )
        wait_until(lambda: descriptors(daemon) <= descriptors_before, "the sockets to close")


def test_sigterm_under_load_loses_no_request():
    with start() as daemon:
        with Crowd(daemon) as crowd:
            crowd.wait_for_answers(10)
            crowd.expect_exit()
            daemon.process.terminate()
            assert daemon.process.wait(300) == 0
        assert "waiting up to 300 s for open requests" in daemon.log()
        assert not crowd.unexpected("stopping", "no server")


@pytest.mark.parametrize("fault", ["break_device", "toggle_freeze"])
def test_a_fault_under_load_gives_errors_and_no_wrong_answer(fault):
    with start("--step-timeout", 3, faulty=True) as daemon:
        daemon.expected_status = 1
        with Crowd(daemon) as crowd:
            crowd.wait_for_answers(10)
            crowd.expect_exit()
            getattr(daemon, fault)()
            wait_until(lambda: re.search("an injected fault|is stuck", daemon.log()), "the fault to be noticed")
            assert daemon.process.wait(10) == 1
        assert crowd.outcomes["device_error"] + crowd.outcomes["in a stream: device_error"] > 0
        assert not crowd.unexpected("device_error", "in a stream: device_error", "unavailable", "stopping", "no server")
        assert not re.search("Sanitizer|runtime error", daemon.log()), daemon.log()
