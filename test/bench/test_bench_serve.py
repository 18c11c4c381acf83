"""`deltad bench serve`, against the daemon and against scripted streams."""

import json
import os
import pty
import socket
import subprocess
import threading

import pytest

from harness import BINARY, PATIENCE_SECONDS, TEST_MODEL, Daemon, run_deltad
from scripted_server import DONE, ScriptedServer, delta, event, text

SHORT = [text(" one"), text(" two", "length"), DONE]


def load(server, *flags):
    return run_deltad("bench", "serve", "--url", server.url, "--random-input-len", 20, *flags)


def figures(server, *flags, status=0):
    done = load(server, *flags, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(autouse=True)
def _no_key_from_the_environment(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(TEST_MODEL) as running:
        yield running


def test_client_and_daemon_count_exactly_the_tokens_asked_for(daemon):
    flags = ["--num-prompts", 6, "--max-concurrency", 3, "--num-warmups", 2, "--random-output-len", 9, "--ignore-eos"]
    result = figures(daemon, *flags, "--random-prefix-len", 5)
    for view in (result, result["server"]):
        assert (view["completed"], view["total_input_tokens"], view["total_output_tokens"]) == (6, 6 * 25, 6 * 9)
        assert 0 < view["median_ttft_ms"] <= view["p90_ttft_ms"] <= view["p99_ttft_ms"]
        assert view["mean_ttft_ms"] <= view["mean_e2el_ms"]
    assert result["output_throughput"] == pytest.approx(6 * 9 / result["duration"])
    assert result["peak_streams"] <= 3
    assert result["peak_duration"] < result["duration"]


def test_the_table_of_a_chat_shows_both_views(daemon):
    flags = ["--backend", "openai-chat", "--num-prompts", 2, "--num-turns", 3, "--request-rate", 100]
    done = load(daemon, *flags, "--random-output-len", 4, "--ignore-eos")
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["requests", "completed", "6", "6"] in rows
    assert ["output", "tokens", "24", "24"] in rows
    assert done.stdout.count("by the server") == 4


def test_the_daemons_refusal_is_quoted(daemon):
    result = figures(daemon, "--num-prompts", 1, "--model", "another", status=1)
    assert "HTTP 404" in result["first_failure"]
    assert "model_not_found" in result["first_failure"]


def prompts(*flags):
    with ScriptedServer(lambda _: SHORT) as server:
        figures(server, "--num-prompts", 4, "--max-concurrency", 1, *flags)
    return [body["prompt"].split() for body in server.bodies]


def test_prompts_follow_from_the_seed_and_start_differently():
    first = prompts()
    assert first == prompts()
    assert [len(prompt) for prompt in first] == [20] * 4
    assert len({tuple(prompt[:4]) for prompt in first + prompts("--seed", 1, "--num-warmups", 3)}) == 11


def test_a_prefix_is_shared_and_nothing_after_it():
    sent = prompts("--random-prefix-len", 7)
    assert len({tuple(prompt[:7]) for prompt in sent}) == 1
    assert len({tuple(prompt[7:11]) for prompt in sent}) == 4


def test_a_later_completion_continues_the_prompt_and_its_reply():
    first, second = prompts("--num-turns", 2)[:2]
    assert second[:22] == [*first, "one", "two"]
    assert len(second) == 42
    assert second[22:] != first


def test_a_later_chat_carries_the_answer_without_its_reasoning():
    stream = [delta(role="assistant", content=""), delta(reasoning_content="hm"), delta(content="yes"), delta("stop")]
    with ScriptedServer(lambda _: stream) as server:
        result = figures(server, "--backend", "openai-chat", "--num-prompts", 1, "--num-turns", 2)
    first, second = (body["messages"] for body in server.bodies)
    assert second[:2] == [*first, {"role": "assistant", "content": "yes"}]
    assert second[2]["role"] == "user"
    assert server.calls == {("/v1/chat/completions", None)}
    assert result["total_output_tokens"] == 4


def test_flags_reach_the_request():
    flags = ["--temperature", 0, "--top-k", 20, "--top-p", 0.8, "--ignore-eos", "--api-key", "k", "--num-prompts", 1]
    with ScriptedServer(lambda _: SHORT) as server:
        server.url += "/v1/"
        figures(server, *flags, "--endpoint", "/completions", "--extra-body", '{"stream_options": null, "n": 1}')
    assert server.calls == {("/completions", "Bearer k")}
    del server.bodies[0]["prompt"]
    sampling = {"temperature": 0, "top_k": 20, "top_p": 0.8, "ignore_eos": True}
    assert server.bodies == [{"model": "scripted", "max_tokens": 128, "stream": True, "n": 1, **sampling}]


def test_concurrency_reaches_its_limit_and_stays_within_it():
    together, room, overflows = threading.Barrier(4), threading.Semaphore(4), []

    def script(_):
        overflows.append(not room.acquire(blocking=False))
        together.wait(PATIENCE_SECONDS)
        room.release()
        return SHORT

    with ScriptedServer(script) as server:
        figures(server, "--num-prompts", 12, "--max-concurrency", 4)
    assert overflows == [False] * 12


def test_arrivals_do_not_wait_for_replies():
    everyone = threading.Barrier(10)
    with ScriptedServer(lambda _: (everyone.wait(PATIENCE_SECONDS), SHORT)[1]) as server:
        assert figures(server, "--num-prompts", 10, "--request-rate", 200)["completed"] == 10


def usage(tokens):
    return {"prompt_tokens": 21, "completion_tokens": tokens}


@pytest.mark.parametrize(
    ("stream", "tokens"),
    [
        (SHORT, 2),
        ([text("a"), text("b", "length"), event(choices=[], usage=usage(7)), DONE], 7),
        ([text("a"), text("b", "length", usage=usage(7))], 7),
        ([text("", usage=usage(3)), text("b", "length", usage=usage(5)), DONE], 5),
        ([text("", "stop"), DONE], 1),
        ([bytes([byte]) for byte in b": ping\n\n" + b"".join(SHORT).replace(b"\n", b"\r\n").replace(b"a: ", b"a:")], 2),
    ],
    ids=["no usage", "usage apart", "usage on the last", "running usage", "no text", "byte by byte"],
)
def test_tokens_are_counted_however_the_server_reports_them(stream, tokens):
    with ScriptedServer(lambda _: stream) as server:
        result = figures(server, "--num-prompts", 3)
    assert result["total_output_tokens"] == 3 * tokens
    assert "server" not in result


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (429, 'HTTP 429: {"error": {"message": "refused by the script"}}'),
        ([text("a"), event(error={"message": "out of memory"}) + DONE], "out of memory"),
        ([text("a")], "without a finish_reason"),
        ([text("a"), DONE], "without a finish_reason"),
        ([b"data: {oops\n\n"], "not JSON: {oops"),
        ([b'{"choices": [{"text": "whole"}]}'], "not a stream"),
    ],
)
def test_a_failure_is_counted_and_named_and_ends_its_conversation(outcome, cause):
    outcomes = [outcome, SHORT, 500, SHORT, SHORT]
    with ScriptedServer(lambda _: outcomes.pop(0)) as server:
        done = load(server, "--num-prompts", 3, "--num-turns", 2, "--max-concurrency", 1, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["completed"], result["failed"], result["total_output_tokens"]) == (1, 3, 2, 6)
    assert cause in result["first_failure"]
    assert cause in done.stderr


def test_the_servers_view_is_the_change_in_its_metrics_over_all_labels():
    def page(tokens, fast, slow, seconds):
        name = "vllm:time_to_first_token_seconds"
        return "".join(
            f"# TYPE {name} histogram\n"
            f"vllm:generation_tokens_total{{{labels}}} {tokens}\n"
            f'{name}_bucket{{{labels},le="0.1"}} {fast}\n'
            f'{name}_bucket{{le="2.5",{labels}}} {fast + slow}\n'
            f'{name}_bucket{{{labels},le="+Inf"}} {fast + slow}\n'
            f"{name}_sum{{{labels}}} {seconds}\n"
            f"{name}_count{{{labels}}} {fast + slow}\n"
            for labels in ('role="7"', 'role="a} b"')
        )

    with ScriptedServer(lambda _: SHORT, [page(100, 0, 50, 70), page(130, 8, 52, 75)]) as server:
        view = figures(server, "--num-prompts", 1)["server"]
    latencies = {"mean_ttft_ms": 500, "median_ttft_ms": 100, "p90_ttft_ms": 2500, "p99_ttft_ms": 2500}
    assert view == {"total_output_tokens": 60, **latencies}


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    with ScriptedServer(lambda _: SHORT) as server:
        command = [BINARY, "bench", "serve", "--url", server.url, "--num-prompts", "3"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, timeout=PATIENCE_SECONDS, check=True)
    os.close(theirs)
    shown = b""
    while b"3 req" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    assert b"[" + b"#" * 20 + b"]" in shown


def test_a_server_that_refuses_connections_is_named():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        done = run_deltad("bench", "serve", "--url", url)
    assert done.returncode == 1
    assert url in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a server"),
        (["--url", "nowhere"], "http://"),
        (["--request-rate", 0], "--request-rate"),
        (["--endpoint", "v1/completions"], "does not start with /"),
        (["--extra-body", "[]"], "not a JSON object"),
    ],
)
def test_a_wrong_argument_is_named(arguments, cause):
    done = run_deltad("bench", "serve", *arguments)
    assert done.returncode == os.EX_CONFIG
    assert cause in done.stderr
