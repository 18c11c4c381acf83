"""Large requests hold up neither a running stream nor a small request that comes later. Progress is counted in tokens,
on the CPU, which is slow enough for them to overlap."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from harness import Daemon, wait_until
from runs import complete
from seeded import random_tokens

CHUNK_TOKENS = 64
GENERATED = "vllm:generation_tokens_total"
PREFILLED = "vllm:prompt_tokens_total"


@pytest.fixture
def streaming(seeded_model):
    """A daemon with four slots, of which an endless stream holds one."""
    with Daemon(seeded_model, "--max-num-seqs", 4, "--max-num-batched-tokens", CHUNK_TOKENS) as daemon:
        body = {"prompt": [1], "max_tokens": 10**6, "ignore_eos": True, "stream": True}
        with closing(HTTPConnection("127.0.0.1", daemon.port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            wait_until(lambda: daemon.metric(GENERATED) > 0, "the stream to start")
            yield daemon


def test_128_choices_on_four_slots(streaming):
    choices, tokens = 128, 16
    body = {"prompt": random_tokens(100, seed=1), "n": choices, "max_tokens": tokens, "ignore_eos": True}
    before = streaming.metric(GENERATED)
    with ThreadPoolExecutor(1) as pool:
        many = pool.submit(streaming.post, "/v1/completions", body)
        wait_until(lambda: streaming.metric("vllm:num_requests_waiting") > 0, "the choices to queue")
        complete(streaming, [2], 1)
        assert streaming.metric("vllm:num_requests_waiting") > 0, "the later request waited for every choice"
    assert many.result()["usage"]["completion_tokens"] == choices * tokens
    streamed = streaming.metric(GENERATED) - before - choices * tokens - 1
    assert streamed >= choices * tokens / 3, "a token in each step that the choices took"


def test_a_long_prompt_that_is_scored(streaming):
    prompt = random_tokens(3000, seed=2)
    before = streaming.metric(GENERATED)
    with ThreadPoolExecutor(1) as pool:
        scored = pool.submit(complete, streaming, prompt, 1, prompt_logprobs=5)
        wait_until(lambda: streaming.metric(PREFILLED) > 1, "the first chunk")
        complete(streaming, [2], 1)
        assert streaming.metric(PREFILLED) < len(prompt), "the later request waited for the whole prompt"
    assert len(scored.result().prompt_scores) == len(prompt) - 1
    assert streaming.metric(GENERATED) - before >= len(prompt) / CHUNK_TOKENS, "a token beside each chunk"
