"""Downloads from a mock hub on loopback into a cache of the test's own."""

import contextlib
import hashlib
import json
import os
import pty
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

from harness import BINARY, PATIENCE_SECONDS, TEST_MODEL, Daemon, run_deltad
from mock_hub import REPOSITORY, MockHub

RESOLVE = BINARY.parent / "test" / "text" / "resolve"
INDEX = "model.safetensors.index.json"
SMALL_FILES = {"config.json": b"{}", "tokenizer.json": b"[1]", "tokenizer_config.json": b"[2]"}
WEIGHTS = {
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}).encode(),
    "1.safetensors": bytes(range(256)) * 4000,
    "2.safetensors": b"second shard",
}
NEEDED = SMALL_FILES | WEIGHTS
LISTING = "/revision/main"


@pytest.fixture
def hub():
    with contextlib.closing(MockHub(NEEDED | {"README.md": b"text", "unused.safetensors": b"unused"})) as hub:
        yield hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home" / "hub"


@pytest.fixture
def resolve(hub, cache):
    def run(*flags, model=REPOSITORY, stderr=subprocess.PIPE, **variables):
        environment = {"HF_ENDPOINT": hub.front.url, "HF_HOME": str(cache.parent), **variables}
        command = [RESOLVE, model, *flags]
        return subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True, timeout=PATIENCE_SECONDS
        )

    return run


def folder_of(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_fails(result, cause):
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr


def test_only_the_needed_files_arrive_in_the_standard_layout(hub, cache, resolve):
    folder = folder_of(resolve())
    assert folder == cache / "models--owner--model" / "snapshots" / hub.commit
    assert files_in(folder) == NEEDED
    assert files_in(folder / "../../blobs") == {hashlib.sha256(data).hexdigest(): data for data in NEEDED.values()}
    assert all(hub.commit in path for _, path, _ in hub.front.requests[1:])


def test_huggingface_hub_reads_our_cache(cache, resolve):
    folder = folder_of(resolve())
    for name in NEEDED:
        assert huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=cache, local_files_only=True) == str(
            folder / name
        )
    assert huggingface_hub.scan_cache_dir(cache).warnings == []


def test_we_read_the_cache_of_huggingface_hub(hub, cache, resolve, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    hub.storage.url = hub.storage.url.replace("127.0.0.1", "localhost")  # it tells origins apart by host name alone
    for name in NEEDED:
        huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=cache, endpoint=hub.front.url, token=False)
    hub.overrides[LISTING] = (503, {}, b"")
    for result in (resolve(HF_HUB_OFFLINE="1"), resolve()):
        assert files_in(folder_of(result)) == NEEDED
        assert "going on without chat_template.jinja" in result.stderr


def test_a_complete_model_needs_no_network(hub, resolve):
    folder = folder_of(resolve())
    hub.front.requests.clear()
    assert folder_of(resolve()) == folder
    assert hub.front.requests == []


def test_a_single_weights_file_needs_no_index(hub, resolve):
    hub.files = SMALL_FILES | {
        "model.safetensors": b"all",
        "chat_template.jinja": b"",
        "generation_config.json": b"[3]",
    }
    assert files_in(folder_of(resolve())) == hub.files


def test_weights_are_left_out_until_they_are_asked_for(resolve):
    assert files_in(folder_of(resolve("--without-weights"))) == SMALL_FILES
    assert files_in(folder_of(resolve())) == NEEDED


def test_a_newer_commit_is_not_mixed_with_the_cached_one_and_reuses_its_blobs(hub, resolve):
    folder_of(resolve("--without-weights"))
    hub.commit, hub.files["config.json"] = "b" * 40, b"[4]"
    hub.front.requests.clear()
    folder = folder_of(resolve())
    assert (folder.name, files_in(folder)) == (hub.commit, NEEDED | {"config.json": b"[4]"})
    assert not [path for method, path, _ in hub.front.requests if method == "GET" and "tokenizer" in path]


def test_deleted_blobs_are_fetched_again(resolve):
    shutil.rmtree(folder_of(resolve()) / "../../blobs")
    assert files_in(folder_of(resolve())) == NEEDED


def test_pulls_at_the_same_time_download_each_file_once(hub, resolve):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: resolve(), range(4)))
    assert [files_in(folder_of(result)) for result in results] == [NEEDED] * 4
    assert len(hub.storage.requests) == 2


def test_the_token_goes_to_the_hub_alone(hub, resolve):
    folder_of(resolve(HF_TOKEN="secret"))
    assert {authorization for *_, authorization in hub.front.requests} == {"Bearer secret"}
    assert {authorization for *_, authorization in hub.storage.requests} == {None}


@pytest.mark.parametrize(("variable", "below"), [("HF_HUB_CACHE", ""), ("HOME", ".cache/huggingface/hub")])
def test_the_environment_places_the_cache(tmp_path, resolve, variable, below):
    assert folder_of(resolve(HF_HOME="", **{variable: str(tmp_path)})).parents[2] == tmp_path / below


def test_a_terminal_gets_a_progress_bar(resolve):
    screen, terminal = pty.openpty()
    folder_of(resolve("--without-weights", stderr=terminal))
    os.close(terminal)
    assert b"[####################]" in os.read(screen, 4096)
    os.close(screen)


@pytest.mark.parametrize(
    ("request_ending", "reply", "cause"),
    [
        (LISTING, (401, {}, b""), "refuses it (HTTP 401)"),
        (LISTING, (404, {}, b""), "does not have it (HTTP 404)"),
        (LISTING, (429, {}, b""), "try again later"),
        (LISTING, (200, {}, b"<html>"), "list of files: invalid JSON"),
        (LISTING, (200, {}, b'{"sha": "../../x"}'), "no valid commit"),
        (LISTING, (200, {}, json.dumps({"sha": "a" * 40}).encode()), "has no config.json"),
        (LISTING, (302, {"Location": "main"}, b""), "redirects more than"),
        (LISTING, (302, {"Location": "file:///dev/null"}, b""), "not http or https"),
        (
            "/config.json",
            (403, {}, b""),
            "config.json: the hub refuses it (HTTP 403); check the name, and set HF_TOKEN",
        ),
        ("/config.json", (200, {"ETag": '"../../../x"'}, b"{}"), "no usable ETag"),
        ("GET /storage/1.safetensors", (200, {"Content-Length": 1000}, b"cut"), "1.safetensors: the transfer from"),
        ("GET /storage/1.safetensors", (200, {}, b"short"), "sent 5 bytes instead of 1024000"),
        ("GET /storage/1.safetensors", (500, {}, b"error page"), "HTTP 500"),
    ],
)
def test_a_fault_is_named_and_leaves_no_partial_file(hub, cache, resolve, request_ending, reply, cause):
    hub.overrides[request_ending] = reply
    assert_fails(resolve(), cause)
    assert all(path.read_bytes() == NEEDED[path.name] for path in cache.glob("*/snapshots/*/*"))
    assert not list(cache.rglob("*.incomplete"))
    hub.overrides.clear()
    assert files_in(folder_of(resolve())) == NEEDED


@pytest.mark.parametrize("name", ["../../../x.safetensors", "sub/x.safetensors", "..", ""])
def test_a_shard_name_cannot_leave_the_snapshot(hub, tmp_path, resolve, name):
    hub.files |= {INDEX: json.dumps({"weight_map": {"a": name}}).encode(), name: b"x"}
    assert_fails(resolve(), "gives a no plain file name")
    assert not list(tmp_path.rglob("x.safetensors"))


@pytest.mark.parametrize("model", ["/no/such/folder", "../up", "a/b/c", "a/..", "a--b/c", "word", "a/b?c", ""])
def test_what_is_neither_folder_nor_hub_name_is_refused_at_once(hub, resolve, model):
    assert_fails(resolve(model=model), "neither a folder nor a hub name")
    assert hub.front.requests == []


def test_a_folder_is_used_as_it_is(tmp_path, resolve):
    assert folder_of(resolve(model=tmp_path)) == tmp_path


def test_offline_names_the_missing_file_and_asks_nobody(hub, resolve):
    assert_fails(resolve(HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE is set: config.json is not in")
    assert hub.front.requests == []


def test_a_cache_that_cannot_be_written_is_named(cache, resolve):
    cache.parent.write_text("a file where a folder should be")
    assert_fails(resolve(), f"cannot create {cache}: Not a directory")


@pytest.fixture
def daemons_use_the_mock(hub, cache, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.front.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)


@pytest.mark.usefixtures("daemons_use_the_mock")
def test_a_hub_name_is_downloaded_and_served_under_that_name(hub):
    hub.files = files_in(TEST_MODEL)
    with Daemon(REPOSITORY) as daemon:
        reply = daemon.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "top_k": 1})
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == (REPOSITORY, "Hello! I am a test model.")


@pytest.mark.usefixtures("daemons_use_the_mock")
def test_serving_downloads_no_weights_for_a_model_that_cannot_run(hub):
    hub.files["config.json"] = b'{"model_type": "qwen3_5_moe"}'
    result = run_deltad(REPOSITORY, "--port", 0)
    assert result.returncode == os.EX_CONFIG
    assert "mixture of experts" in result.stderr
    assert hub.storage.requests == []


def test_a_file_that_looks_like_a_hub_name_is_not_asked_of_the_hub(hub, resolve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models/model.gguf").touch()
    assert folder_of(resolve(model="models/model.gguf")) == Path("models/model.gguf")
    assert hub.front.requests == []
