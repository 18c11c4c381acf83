"""What clients see of the prefix cache, and of several choices."""

import json
import re

import pytest

from api_helpers import (
    CHAT,
    COMPLETIONS,
    FIXED,
    MESSAGES,
    NO_THINKING,
    PROMPT,
    VARIED,
    chat,
    copy_test_model,
    send_without_reading,
    stream,
)
from harness import TEST_MODEL, Daemon, run_deltad, wait_until

SLACK = 64
SIZES = ("--max-num-seqs", 8, "--kv-cache-memory-bytes", "1G", "--kv-offloading-size", 0.25)
BRIEF = {**FIXED, "max_tokens": 2}


@pytest.fixture(scope="module")
def roomy(device):
    with Daemon(TEST_MODEL, *SIZES, device=device) as started:
        yield started


@pytest.fixture(scope="module")
def lean(tmp_path_factory, device):
    """For long prompts: seeded weights with one head of each kind."""
    model = copy_test_model(tmp_path_factory.mktemp("lean"), None)
    config = json.loads((model / "config.json").read_text())
    config["text_config"] |= {name: 1 for name in config["text_config"] if name.endswith("_heads")}
    (model / "config.json").write_text(json.dumps(config))
    with Daemon(model, *SIZES, "--load-format", "dummy", device=device) as started:
        yield started


def text_of(daemon, tokens, topic):
    """Text of about that many tokens, which starts like no other topic's."""
    words = " ".join(f"{topic} {number}" for number in range(tokens))
    ids = daemon.post("/tokenize", {"prompt": words})["tokens"][:tokens]
    return daemon.post("/detokenize", {"tokens": ids})["prompt"].strip()


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def length_of(daemon, messages, **fields):
    return daemon.post("/tokenize", {"messages": messages, "add_generation_prompt": False, **fields})["count"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def computed(reply):
    return reply["usage"]["prompt_tokens"] - cached(reply)


@pytest.mark.lengthy
def test_each_turn_computes_only_the_last_answer_and_the_new_message(lean):
    messages = [say("user", text_of(lean, 15_000, "opening"))]
    assert cached(chat(lean, messages=messages)) == 0
    for turn in range(10):
        before = length_of(lean, messages)
        messages += [say("assistant", f"Answer {turn}."), say("user", f"And question {turn}?")]
        assert cached(chat(lean, messages=messages)) > before


@pytest.mark.parametrize(
    ("system_tokens", "user_tokens"), [(480, 10), pytest.param(20_000, 2000, marks=pytest.mark.lengthy)]
)
def test_shared_system_text_and_tools_hit_on_their_second_use(lean, system_tokens, user_tokens):
    system = say("system", text_of(lean, system_tokens, f"{system_tokens} rules"))
    tools = [{"type": "function", "function": {"name": f"tool{system_tokens}", "description": "Adds."}}]
    first, second = (
        chat(lean, messages=[system, say("user", text_of(lean, user_tokens, topic))], tools=tools, tool_choice="none")
        for topic in ("one", "two")
    )
    assert cached(first) == 0
    assert cached(second) > system_tokens
    assert computed(second) <= user_tokens + SLACK


@pytest.mark.parametrize("length", [63, 64, 65, 128, 1000])
def test_the_same_prompt_again_computes_one_token(roomy, length, device):
    body = {**FIXED, "prompt": [(length + 7 * position) % 900 for position in range(length)]}
    first, second = roomy.post(COMPLETIONS, body), roomy.post(COMPLETIONS, body)
    assert (cached(first), computed(second)) == (0, 1)
    assert device != "cpu" or first["choices"] == second["choices"]


def test_with_thinking_off_the_next_turn_starts_after_the_assistants_header(roomy):
    messages = [say("user", text_of(roomy, 200, "quick"))]
    first = chat(roomy, messages=messages, **NO_THINKING)
    second = chat(roomy, messages=[*messages, say("assistant", "Yes."), say("user", "Why?")], **NO_THINKING)
    assert length_of(roomy, messages) < cached(second) < first["usage"]["prompt_tokens"]


def tool_step(step):
    call = {"id": f"call{step}", "type": "function", "function": {"name": "add", "arguments": f'{{"a": {step}}}'}}
    return [say("assistant", "", reasoning=f"Step {step}.", tool_calls=[call]), say("tool", f"Result {step}")]


def test_a_follow_up_after_a_tool_loop_keeps_the_first_query_though_the_pool_is_small(device):
    flags = ("--max-num-seqs", 1, "--kv-cache-memory-bytes", "48M", "--kv-offloading-size", 0)
    with Daemon(TEST_MODEL, *flags, device=device) as daemon:
        messages = [say("user", text_of(daemon, 300, "task"))]
        query_end = length_of(daemon, messages)
        previous = chat(daemon, messages=messages)
        for step in range(40):
            messages += tool_step(step)
            reply = chat(daemon, messages=messages)
            assert cached(reply) >= previous["usage"]["prompt_tokens"] - 2
            previous = reply
        assert daemon.metric("deltad:prefix_cache_snapshots") < 40
        follow_up = chat(daemon, messages=[*messages, say("assistant", "Done."), say("user", "Now more.")])
        assert query_end < cached(follow_up) < query_end + SLACK


def test_with_preserved_thinking_a_follow_up_computes_only_the_new_message(roomy):
    """The test model answers this, and ends its turn by itself."""
    fields = {"chat_template_kwargs": {"preserve_thinking": True}, "ignore_eos": False, "max_tokens": 100}
    messages = [say("user", "What is 7 + 8?")]
    first = chat(roomy, messages=messages, **fields)
    second = chat(roomy, messages=[*messages, first["choices"][0]["message"], say("user", "And 2 + 2?")], **fields)
    assert first["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert cached(second) >= first["usage"]["total_tokens"] - 1


def test_a_prompt_that_holds_the_last_output_computes_only_what_is_new(roomy):
    prompt = roomy.post("/tokenize", {"messages": [say("user", text_of(roomy, 100, "echo"))]})["tokens"]
    output = roomy.post(COMPLETIONS, {**FIXED, "prompt": prompt, "max_tokens": 40})["choices"][0]["token_ids"]
    assert computed(roomy.post(COMPLETIONS, {**FIXED, "prompt": [*prompt, *output, 5, 6, 7]})) == 1 + 3


def test_a_retry_after_a_hang_up_reuses_the_prefill_so_far():
    """On the CPU, since a GPU would finish before the client can leave."""
    body = {**BRIEF, "prompt": [5] * 2000}
    with Daemon(TEST_MODEL, *SIZES, "--max-num-batched-tokens", 100) as daemon:
        with send_without_reading(daemon, COMPLETIONS, body):
            wait_until(lambda: daemon.metric("vllm:prompt_tokens_total") > 0, "the first chunk")
        wait_until(lambda: daemon.metric("deltad:state_slots_used") == 0, "the slot to be free")
        finished = daemon.metric("vllm:prompt_tokens_total")
        assert cached(daemon.post(COMPLETIONS, body)) >= min(finished, 1999)


def test_a_salt_keeps_tenants_apart(roomy):
    messages = [say("user", text_of(roomy, 100, "secret"))]
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert [cached(chat(roomy, messages=messages, **salt)) for salt in salts] == [0, 0, 0]
    assert all(cached(chat(roomy, messages=messages, **salt)) > 100 for salt in salts)


@pytest.mark.parametrize(("name", "value"), [("cache_salt", ""), ("cache_salt", 5), ("n", 0), ("n", 129)])
def test_a_bad_salt_or_count_is_refused_by_name(roomy, name, value):
    status, reply = roomy.request(COMPLETIONS, {"prompt": PROMPT, name: value})
    assert status == 400
    assert f"'{name}'" in reply.decode()


def test_the_metrics_count_what_was_matched_and_what_was_reused(device):
    with Daemon(TEST_MODEL, *SIZES, device=device) as daemon:
        for tail in (1, 2, 3):
            daemon.post(COMPLETIONS, {**BRIEF, "prompt": [9] * 200 + [tail] * 100})
        assert daemon.metric("vllm:prefix_cache_queries_total") == 900
        assert daemon.metric("deltad:prefix_cache_matched_tokens_total") == 400
        assert daemon.metric("vllm:prefix_cache_hits_total") == daemon.metric("vllm:prompt_tokens_cached_total") == 200
        assert daemon.metric("deltad:prefix_cache_reused_tokens_total", tier="device") == 200
        assert daemon.metric("deltad:prefix_cache_snapshots", tier="device") == 4
        assert daemon.metric("deltad:cache_bytes", tier="host") == 1 << 28
        assert daemon.metric("deltad:cache_used_bytes", tier="device") > 0


def test_caching_can_be_turned_off(device):
    with Daemon(TEST_MODEL, *SIZES, "--no-enable-prefix-caching", device=device) as daemon:
        assert [cached(chat(daemon, n=2)) for _ in range(2)] == [0, 0]
        assert daemon.metric("vllm:cache_config_info", enable_prefix_caching="False", num_cpu_blocks="0") == 1


def test_several_choices_compute_their_prompt_once(roomy):
    before = roomy.metric("vllm:prefix_cache_hits_total")
    reply = roomy.post(COMPLETIONS, {**FIXED, "prompt": [11] * 500, "n": 20})
    assert [choice["index"] for choice in reply["choices"]] == list(range(20))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"], cached(reply)) == (500, 20 * 12, 0)
    assert roomy.metric("vllm:prefix_cache_hits_total") - before == 19 * 499


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": MESSAGES}), (COMPLETIONS, {"prompt": PROMPT})])
def test_each_choice_is_the_reply_to_its_own_seed_streamed_or_not(roomy, path, prompt):
    body = {**prompt, **FIXED, **VARIED, "stop": "e", "prompt_logprobs": 0}
    singles = [roomy.post(path, {**body, "seed": 1 + index}) for index in range(3)]
    whole = roomy.post(path, {**body, "n": 3})
    outputs = [single["choices"][0]["token_ids"] for single in singles]
    assert len({tuple(output) for output in outputs}) == 3
    assert [choice["token_ids"] for choice in whole["choices"]] == outputs
    assert all(choice.keys() == singles[0]["choices"][0].keys() for choice in whole["choices"])
    assert whole.keys() == singles[0].keys()

    *chunks, last = stream(roomy, path, {**body, "n": 3, "stream_options": {"include_usage": True}})
    assert last["usage"] == whole["usage"]
    for index, output in enumerate(outputs):
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [token for part in parts for token in part["token_ids"]] == output
        assert [part["finish_reason"] for part in parts if part["finish_reason"]] == [parts[-1]["finish_reason"]]
        assert path != CHAT or parts[0]["delta"]["role"] == "assistant"


def test_a_hang_up_cancels_every_choice(roomy):
    with send_without_reading(roomy, COMPLETIONS, {"prompt": PROMPT, "n": 12, "max_tokens": 10**5, "ignore_eos": True}):
        wait_until(lambda: roomy.metric("vllm:num_requests_running") == 8, "the choices to start")
    wait_until(lambda: roomy.metric("deltad:state_slots_used") + roomy.metric("vllm:num_requests_waiting") == 0, "none")
    assert (
        len(roomy.client.chat.completions.create(model=roomy.model, messages=MESSAGES, n=2, max_tokens=3).choices) == 2
    )


def test_the_plan_needs_only_a_config_and_what_it_promises_fits(tmp_path, device):
    flags = ("--max-num-seqs", 8, "--kv-cache-memory-bytes", "40M", "--kv-offloading-size", 0.25)
    (tmp_path / "config.json").write_bytes((TEST_MODEL / "config.json").read_bytes())
    plan = run_deltad("plan", tmp_path, "--device", device, *flags)
    assert plan.returncode == 0, plan.stderr
    assert plan.stdout == run_deltad("plan", TEST_MODEL, "--device", device, *flags).stdout

    context = int(re.search(r"Longest context: (\d+) tokens", plan.stdout)[1])
    at_once = int(re.search(r"(\d+) of 1024 tokens", plan.stdout)[1])
    with Daemon(TEST_MODEL, *flags, device=device) as daemon:
        assert daemon.get("/v1/models")["data"][0]["max_model_len"] == context
        assert daemon.post(COMPLETIONS, {**BRIEF, "prompt": [3] * (context - 2)})["usage"]["total_tokens"] == context
        daemon.post(COMPLETIONS, {**FIXED, "prompt": [4], "max_tokens": 1023, "n": at_once})
        assert daemon.metric("vllm:num_preemptions_total") == 0


def test_the_plan_refuses_what_cannot_fit_with_a_value_that_does():
    flags = ("plan", TEST_MODEL, "--device", "cpu", "--kv-cache-memory-bytes", "64M", "--max-num-seqs")
    refusal = run_deltad(*flags, 1024)
    assert (refusal.returncode, refusal.stdout) == (78, "")
    assert run_deltad(*flags, re.search(r"--max-num-seqs (\d+)", refusal.stderr)[1]).returncode == 0
