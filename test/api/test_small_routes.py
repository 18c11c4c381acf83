"""/v1/models, /tokenize, /detokenize and /metrics."""

import re

import pytest

from api_helpers import COMPLETIONS, CONTEXT, FIXED, MESSAGES, NO_THINKING, PROMPT, TOOLS, detokenize, tokenize
from harness import TEST_MODEL


def test_models_lists_every_name_with_its_root_and_context(daemon):
    listed = [(model.id, model.root, model.max_model_len) for model in daemon.client.models.list()]
    assert listed == [("tiny", str(TEST_MODEL), CONTEXT), ("alias", str(TEST_MODEL), CONTEXT)]


@pytest.mark.parametrize("text", ["", PROMPT, '<|im_start|>привет 🙂\r\n\t"\\', "before\0after", "long " * CONTEXT])
def test_detokenize_undoes_tokenize(daemon, text):
    reply = daemon.post("/tokenize", {"model": "tiny", "prompt": text, "add_special_tokens": False})
    assert reply == {"count": len(reply["tokens"]), "max_model_len": CONTEXT, "tokens": reply["tokens"]}
    assert daemon.post("/detokenize", {"model": "tiny", "tokens": reply["tokens"]}) == {"prompt": text}


def test_tokenize_renders_messages_and_tools(daemon):
    def rendered(**fields):
        return detokenize(daemon, tokenize(daemon, messages=MESSAGES, **fields))

    turn = "<|im_start|>user\nHello<|im_end|>\n"
    assert rendered(add_generation_prompt=False) == turn
    assert rendered() == turn + "<|im_start|>assistant\n<think>\n"
    assert rendered(**NO_THINKING) == rendered() + "\n</think>\n\n"
    assert rendered(tools=TOOLS).startswith('<|im_start|>system\n# Tools\n\n<tools>\n{"type": "function"')


def test_metrics_count_a_request(daemon):
    prompt_tokens, output_tokens = len(tokenize(daemon, prompt=PROMPT)), FIXED["max_tokens"]
    expected = {
        "prompt_tokens_total": prompt_tokens,
        "generation_tokens_total": output_tokens,
        "request_success_total": 1,
        "request_prompt_tokens_sum": prompt_tokens,
        "request_generation_tokens_sum": output_tokens,
        "request_max_num_generation_tokens_sum": output_tokens,
        "request_params_max_tokens_sum": output_tokens,
        "inter_token_latency_seconds_count": output_tokens - 1,
        "time_to_first_token_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        **{f"request_{phase}_time_seconds_count": 1 for phase in ("queue", "inference", "prefill", "decode")},
    }

    def read():
        return {name: daemon.metric(f"vllm:{name}", model_name="tiny", engine="0") for name in expected}

    before = read()
    daemon.post(COMPLETIONS, {"prompt": PROMPT, **FIXED})
    assert {name: value - before[name] for name, value in read().items()} == expected


def test_histograms_are_cumulative_with_vllm_s_bounds(daemon):
    daemon.post(COMPLETIONS, {"prompt": [5] * 10, **FIXED})
    text = daemon.request("/metrics")[1].decode()
    buckets = re.findall(r'^vllm:request_prompt_tokens_bucket\{.*le="(.*)"\} (\d+)$', text, re.MULTILINE)
    bounds = [f"{digit * 10**power}.0" for power in range(4) for digit in (1, 2, 5)][:-1]
    assert [bound for bound, _ in buckets] == [*bounds, "+Inf"]

    counts = [int(count) for _, count in buckets]
    assert counts == sorted(counts)
    assert counts[bounds.index("10.0")] > counts[bounds.index("5.0")]
    assert counts[-1] == daemon.metric("vllm:request_prompt_tokens_count")
    assert 'vllm:time_to_first_token_seconds_bucket{engine="0",model_name="tiny",le="0.001"}' in text
