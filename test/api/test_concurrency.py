"""Requests share the engine, and a client that leaves gives back what it held."""

import http.client
import json
from contextlib import ExitStack

import pytest

from api_helpers import COMPLETIONS, ENDLESS, SMALL_CACHE, complete, send_without_reading
from harness import TEST_MODEL, Daemon, wait_until

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def one_slot(device):
    flags = ("--max-num-seqs", 1, "--max-num-batched-tokens", 16, "--max-model-len", "64K")
    with Daemon(TEST_MODEL, *flags, "--kv-cache-memory-bytes", "512M", device=device) as started:
        yield started


def wait_for(daemon, name, value):
    wait_until(lambda: daemon.metric(name) == value, f"{name} to be {value}")


def aborted(daemon):
    return daemon.metric("vllm:request_success_total", finished_reason="abort")


def hang_up(daemon, connection):
    before = aborted(daemon)
    connection.close()
    wait_until(lambda: aborted(daemon) == before + 1, "the hang-up to be noticed")


def wait_for_empty_pools(daemon):
    for gauge in ("deltad:kv_pages_used", "deltad:state_slots_used", "vllm:kv_cache_usage_perc"):
        wait_for(daemon, gauge, 0)
    assert daemon.metric("vllm:num_requests_running") == daemon.metric("vllm:num_requests_waiting") == 0


def test_eight_streams_all_produce_a_token_before_any_finishes(device):
    with Daemon(TEST_MODEL, *SMALL_CACHE, "--max-num-seqs", 8, device=device) as daemon, ExitStack() as stack:
        body = {**ENDLESS, "stream": True}
        for connection in [stack.enter_context(send_without_reading(daemon, COMPLETIONS, body)) for _ in range(8)]:
            reply = stack.enter_context(http.client.HTTPResponse(connection))
            reply.begin()
            assert json.loads(reply.readline().removeprefix(b"data: "))["choices"][0]["finish_reason"] is None
        assert daemon.metric("vllm:request_success_total") == 0
        assert daemon.metric("vllm:num_requests_running") == 8


@both_ways
def test_a_client_that_leaves_while_queued_never_runs(one_slot, streamed):
    generated = one_slot.metric("vllm:generation_tokens_total")
    running = send_without_reading(one_slot, COMPLETIONS, ENDLESS)
    wait_until(lambda: one_slot.metric("vllm:generation_tokens_total") > generated, "decoding")
    prefilled = one_slot.metric("vllm:prompt_tokens_total")
    queued = send_without_reading(one_slot, COMPLETIONS, {**ENDLESS, "stream": streamed})
    wait_for(one_slot, "vllm:num_requests_waiting", 1)
    assert one_slot.metric("vllm:kv_cache_usage_perc") == 1, "the one slot is the fuller pool"

    hang_up(one_slot, queued)
    assert (one_slot.metric("vllm:num_requests_waiting"), one_slot.metric("vllm:num_requests_running")) == (0, 1)
    hang_up(one_slot, running)
    wait_for_empty_pools(one_slot)
    assert one_slot.metric("vllm:prompt_tokens_total") == prefilled


@both_ways
def test_a_client_that_leaves_during_prefill_frees_its_sequence(one_slot, streamed):
    before, generated = complete(one_slot, logprobs=1), one_slot.metric("vllm:generation_tokens_total")
    wait_for_empty_pools(one_slot)
    connection = send_without_reading(one_slot, COMPLETIONS, {"prompt": [5] * 60_000, "stream": streamed})
    wait_for(one_slot, "deltad:state_slots_used", 1)

    hang_up(one_slot, connection)
    wait_for_empty_pools(one_slot)
    assert one_slot.metric("vllm:generation_tokens_total") == generated
    assert complete(one_slot, logprobs=1) == before


@both_ways
def test_a_client_that_leaves_during_decode_frees_its_sequence(one_slot, streamed):
    before, generated = complete(one_slot, logprobs=1), one_slot.metric("vllm:generation_tokens_total")
    connection = send_without_reading(one_slot, COMPLETIONS, {**ENDLESS, "stream": streamed})
    wait_until(lambda: one_slot.metric("vllm:generation_tokens_total") > generated + 2, "decoding")

    hang_up(one_slot, connection)
    wait_for_empty_pools(one_slot)
    assert complete(one_slot, logprobs=1) == before


def test_clients_that_leave_at_once_leave_nothing_behind(one_slot):
    before = complete(one_slot, logprobs=1)
    for index in range(200):
        send_without_reading(one_slot, COMPLETIONS, {**ENDLESS, "stream": index % 2 == 0}).close()
    assert complete(one_slot, logprobs=1) == before
    wait_for(one_slot, "vllm:num_requests_waiting", 0)
    wait_for_empty_pools(one_slot)


def test_a_client_that_stops_reading_is_dropped(device):
    # A long name makes every chunk large, so that the backlog fills within a thousand tokens.
    with Daemon(TEST_MODEL, *SMALL_CACHE, "--served-model-name", "m" * 60_000, device=device) as daemon:
        with send_without_reading(daemon, COMPLETIONS, {**ENDLESS, "stream": True}):
            wait_until(lambda: daemon.metric("vllm:request_success_total") == 1, "the request to end")
            assert aborted(daemon) == 1
        wait_for_empty_pools(daemon)
