"""What is downloaded, from which commit and into which layout, against a mock hub on loopback."""

import json
import os
import pty
import shutil
import socket
import threading
import uuid
from pathlib import Path

import huggingface_hub
import pytest

from harness import PATIENCE_SECONDS, TEST_MODEL, Daemon
from mock_hub import REPOSITORY, etag_of
from pulls import (
    CONTENT,
    INDEX,
    NEEDED,
    OTHER_SHARD,
    SHARD,
    SMALL_FILES,
    WEIGHTS,
    assert_fails,
    files_from,
    files_in,
    folder_of,
)

OLD, NEW = "a" * 40, "b" * 40
NEWER_FILES = NEEDED | {"config.json": b"[4]"}


def fetched(hub):
    return {Path(request.path).name for request in hub.front.requests if request.method == "GET"}


def test_only_the_needed_files_arrive_in_the_standard_layout(hub, pull):
    folder = folder_of(pull())
    assert folder == pull.repository / "snapshots" / hub.commit
    assert files_in(folder) == NEEDED
    assert files_in(pull.repository / "blobs") == {etag_of(name, data): data for name, data in NEEDED.items()}
    assert files_in(pull.repository / "refs") == {"main": hub.commit.encode()}
    assert fetched(hub) == set(NEEDED)


def test_a_single_weights_file_wins_over_an_index(hub, pull):
    others = {"model.safetensors": b"all", "chat_template.jinja": b"", "generation_config.json": b"[3]"}
    hub.files.update(others)
    assert files_from(pull()) == SMALL_FILES | others | {INDEX: WEIGHTS[INDEX]}


def test_an_index_that_lists_the_single_file_brings_the_others_too(hub, pull):
    index = json.dumps({"weight_map": {"a": "model.safetensors", "mtp.a": "model_mtp.safetensors"}}).encode()
    weights = {INDEX: index, "model.safetensors": b"all", "model_mtp.safetensors": b"head"}
    hub.files.update(weights)
    folder = folder_of(pull())
    assert files_in(folder) == SMALL_FILES | weights

    # As if another program had fetched the single file alone.
    (folder / INDEX).unlink()
    (folder / "model_mtp.safetensors").unlink()
    assert files_from(pull("--revision", OLD)) == SMALL_FILES | weights


def test_files_with_the_same_content_share_one_download(hub, pull):
    hub.files[OTHER_SHARD] = CONTENT
    assert files_from(pull()) == NEEDED | {OTHER_SHARD: CONTENT}
    assert len(hub.storage.requests) == 1


def test_eight_files_are_downloaded_at_once(hub, pull):
    shards = {f"{number}.safetensors": bytes([number]) for number in range(16)}
    hub.files.update(shards | {INDEX: json.dumps({"weight_map": {name: name for name in shards}}).encode()})
    crowd = threading.Barrier(8, timeout=20)

    def answer_in_company(request):
        crowd.wait()
        return hub.answer(request)

    hub.overrides = {f"GET /storage/{OLD}/{name}": answer_in_company for name in shards}
    assert files_from(pull()).items() >= shards.items()
    assert not crowd.broken


def test_a_push_during_the_download_does_not_mix_commits(hub, pull):
    def answer_and_push(request):
        reply = hub.answer(request)
        hub.push(NEW, {name: data + b" " for name, data in NEEDED.items()})
        return reply

    hub.overrides["/main/config.json"] = answer_and_push
    folder = folder_of(pull())
    assert (folder.name, files_in(folder)) == (OLD, NEEDED)


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", NEW])
def test_a_revision_is_downloaded_and_found_again_offline(hub, pull, revision):
    hub.push(NEW, NEWER_FILES, ref=revision)
    folder = folder_of(pull("--revision", revision))
    assert (folder.name, files_in(folder)) == (NEW, NEWER_FILES)
    assert folder_of(pull("--revision", revision, HF_HUB_OFFLINE="1")) == folder
    theirs = huggingface_hub.snapshot_download(
        REPOSITORY, revision=revision, cache_dir=pull.cache, local_files_only=True
    )
    assert Path(theirs) == folder
    assert_fails(pull(HF_HUB_OFFLINE="1"), "config.json of revision main is not in")
    assert folder_of(pull()).name == OLD


def test_a_cached_commit_is_not_asked_about(hub, pull):
    folder = folder_of(pull())
    hub.front.requests.clear()
    assert folder_of(pull("--revision", OLD)) == folder
    assert hub.front.requests == []


def test_pulling_again_updates_and_fetches_only_what_changed(hub, pull):
    folder_of(pull())
    hub.push(NEW, NEWER_FILES)
    hub.front.requests.clear()
    folder = folder_of(pull())
    assert (folder.name, files_in(folder), fetched(hub)) == (NEW, NEWER_FILES, {"config.json"})


def test_an_update_that_fails_leaves_the_old_commit_in_use(hub, pull):
    old = folder_of(pull())
    hub.push(NEW, NEWER_FILES | {SHARD: b"new"})
    hub.overrides[f"GET /storage/{NEW}/{SHARD}"] = (200, {}, b"bad")
    assert_fails(pull(), "its hash is")
    assert folder_of(pull(HF_HUB_OFFLINE="1")) == old


def test_a_cached_model_outlives_the_hub(hub, pull):
    folder = folder_of(pull())
    hub.overrides["/config.json"] = (503, {"Retry-After": 0}, b"")
    result = pull()
    assert folder_of(result) == folder
    assert "keeping the cached commit, which may not be the latest" in result.stderr


@pytest.mark.parametrize("damage", [os.remove, lambda blob: os.truncate(blob, 10)], ids=["deleted", "cut off"])
def test_a_damaged_blob_is_not_linked_into_a_new_snapshot(hub, pull, damage):
    damage((folder_of(pull()) / SHARD).resolve())
    hub.push(NEW, NEWER_FILES)
    assert files_from(pull()) == NEWER_FILES


def test_huggingface_hub_reads_our_cache(pull):
    folder = folder_of(pull())
    for name in NEEDED:
        theirs = huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=pull.cache, local_files_only=True)
        assert Path(theirs) == folder / name
    assert huggingface_hub.scan_cache_dir(pull.cache).warnings == []


@pytest.fixture
def model(hub):
    """Puts the test model on the hub, with no generation config."""
    files = files_in(TEST_MODEL)
    del files["generation_config.json"]
    hub.push(OLD, files)
    return files


@pytest.fixture
def their_settings(hub, pull, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    hub.storage.url = hub.storage.url.replace("127.0.0.1", "localhost")  # it tells origins apart by host name alone
    return {"cache_dir": pull.cache, "endpoint": hub.front.url, "token": False}


@pytest.fixture
def serve(hub, pull, monkeypatch):
    """Serves the hub's model for one chat, and returns the log."""
    monkeypatch.setenv("HF_ENDPOINT", hub.front.url)
    monkeypatch.setenv("HF_HOME", str(pull.home))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)

    def run(*flags):
        hub.front.requests.clear()
        with Daemon(REPOSITORY, *flags) as daemon:
            body = {"messages": [{"role": "user", "content": "Hello"}], "top_k": 1}
            reply = daemon.post("/v1/chat/completions", body)
            assert reply["model"] == REPOSITORY
            assert reply["choices"][0]["message"]["content"] == "Hello! I am a test model."
            return daemon.log()

    return run


def test_a_hub_name_is_served_and_starts_again_with_no_request_and_no_write(hub, pull, model, serve):
    assert f"{REPOSITORY} is at commit {OLD}" in serve()
    hub.push(NEW, model)
    changed = {path: path.lstat().st_ctime_ns for path in pull.home.rglob("*")}
    assert f"{REPOSITORY} is at commit {OLD}" in serve()
    assert hub.front.requests == []
    assert {path: path.lstat().st_ctime_ns for path in pull.home.rglob("*")} == changed


def test_serving_takes_a_revision(hub, model, serve):
    hub.push(NEW, model, ref="next")
    assert f"is at commit {NEW}" in serve("--revision", "next")


@pytest.mark.usefixtures("model")
def test_serving_fetches_deleted_blobs_again(pull, serve):
    folder_of(pull())
    shutil.rmtree(pull.repository / "blobs")
    assert "downloading config.json" in serve()


@pytest.mark.usefixtures("model")
def test_a_snapshot_from_huggingface_hub_is_served_with_no_request(hub, serve, their_settings):
    huggingface_hub.snapshot_download(REPOSITORY, **their_settings)
    serve()
    assert hub.front.requests == []


def test_single_files_from_huggingface_hub_are_served_and_stay_at_their_commit(hub, model, serve, their_settings):
    for name in model:
        huggingface_hub.hf_hub_download(REPOSITORY, name, **their_settings)
    hub.push(NEW, model)
    hub.overrides["/generation_config.json"] = [(503, {}, b"")]
    assert "going on without generation_config.json: " in serve()
    assert f"is at commit {OLD}" in serve()
    asked = [request.path for request in hub.front.requests if request.path.startswith(f"/{REPOSITORY}")]
    assert asked == [f"/{REPOSITORY}/resolve/{OLD}/{name}" for name in ("config.json", "generation_config.json")]
    serve()
    assert hub.front.requests == []


def test_a_template_that_another_program_left_out_is_fetched(hub, model, serve, their_settings):
    huggingface_hub.snapshot_download(REPOSITORY, ignore_patterns="*.jinja", **their_settings)
    serve()
    assert fetched(hub) == {"chat_template.jinja"}


@pytest.mark.parametrize("status", [200, 404])
def test_an_endpoint_that_is_no_hub_leaves_no_trace_in_the_cache(hub, pull, status):
    """Its page would stay as the commit's file, and its 404 as the file's absence, for every program."""
    stray = {"": (status, {"ETag": '"page"'}, b"{}")}
    hub.overrides = stray
    assert_fails(pull("--revision", OLD), "names no valid commit" if status == 200 else "does not have it")
    assert not pull.home.exists()

    hub.overrides = {}
    optional = folder_of(pull()) / "tokenizer_config.json"
    optional.unlink()
    hub.overrides = stray
    assert "going on without tokenizer_config.json" in pull("--revision", OLD).stderr
    hub.overrides = {}
    assert files_from(pull("--revision", OLD)) == NEEDED


def test_a_pull_warns_before_the_weights_of_a_model_that_cannot_run(hub, pull, model):
    assert "warning" not in pull().stderr
    hub.push(NEW, NEEDED | {"config.json": b'{"model_type": "qwen3_next"}'})
    result = pull()
    assert files_from(result) == hub.files
    assert (
        result.stderr.index("deltad cannot serve it") < result.stderr.index("qwen3_next") < result.stderr.index(SHARD)
    )


def test_a_plan_downloads_no_weights(hub, pull, model):
    assert pull("--device", "cpu", command="plan").returncode == 0
    assert "config.json" in fetched(hub)
    assert hub.storage.requests == []


def test_serving_downloads_nothing_more_for_a_config_that_cannot_run(hub, pull):
    hub.files["config.json"] = b'{"model_type": "qwen3_next"}'
    assert_fails(pull("--port", "0", command="serve"), "qwen3_next")
    assert fetched(hub) == {"config.json"}


def test_a_terminal_gets_a_progress_bar(pull):
    screen, terminal = pty.openpty()
    folder_of(pull(stderr=terminal))
    os.write(terminal, b"the end")
    shown = b""
    while not shown.endswith(b"the end"):
        shown += os.read(screen, 4096)
    os.close(terminal)
    os.close(screen)
    assert b"[####################]      1.0 MB" in shown


@pytest.mark.parametrize(
    "name", ["../../../../x.safetensors", "{folder}/x.safetensors", "sub/x.safetensors", "..", "", "a\0b", "x" * 300]
)
def test_a_shard_name_cannot_leave_the_snapshot(hub, tmp_path, pull, name):
    name = name.format(folder=tmp_path)
    hub.files.update({INDEX: json.dumps({"weight_map": {"a": name}}).encode(), name: b"x"})
    assert_fails(pull(), "gives a no plain file name")
    assert not list(tmp_path.rglob("x.safetensors"))
    assert hub.storage.requests == []


@pytest.mark.parametrize("model", ["/no/such/folder", "../up", "a/b/c", "a/..", "a--b/c", "word", "a/b?c", "a/"])
def test_what_is_neither_folder_nor_hub_name_is_refused_at_once(hub, pull, model):
    assert_fails(pull(model=model), "neither a folder nor a hub name")
    assert hub.front.requests == []


@pytest.mark.parametrize("revision", ["../../x", "/x", "a//b", "a?b"])
def test_a_revision_cannot_leave_the_cache(hub, pull, revision):
    assert_fails(pull(f"--revision={revision}"), "--revision must be a branch, a tag or a commit")
    assert hub.front.requests == []


def test_what_is_not_on_the_hub_is_named(hub, pull):
    assert_fails(pull(model="owner/other"), "the hub refuses it (HTTP 401); check the name, and set HF_TOKEN if it is")
    assert_fails(pull("--revision", "v9"), "the repository has no such revision")
    del hub.files[SHARD]
    assert_fails(pull(), f"{SHARD}: the hub does not have it")
    hub.push(NEW, SMALL_FILES)
    assert_fails(pull(), "found neither model.safetensors nor an index")
    hub.push("c" * 40, WEIGHTS)
    assert_fails(pull(), "config.json at revision main: the hub does not have it")


def test_a_folder_is_used_as_it_is(tmp_path, pull):
    result = pull("--revision", "v1", model=tmp_path)
    assert folder_of(result) == tmp_path
    assert "--revision has no effect" in result.stderr


def test_a_file_that_looks_like_a_hub_name_is_not_asked_of_the_hub(hub, pull, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/model.gguf").touch()
    assert folder_of(pull(model="models/model.gguf", cwd=tmp_path)) == Path("models/model.gguf")
    assert hub.front.requests == []


def test_a_download_extends_the_start_of_a_service(hub, pull, model):
    shard = max(model, key=lambda name: len(model[name]))
    hub.overrides[f"GET /storage/{OLD}/{shard}"] = hub.stalling(model[shard], 2_000_000)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        address = f"deltad-test-{uuid.uuid4()}"
        systemd.bind(f"\0{address}")
        systemd.settimeout(PATIENCE_SECONDS)
        with pull.start("--port", "0", command="serve", NOTIFY_SOCKET=f"@{address}") as process:
            try:
                while not (message := systemd.recv(4096).decode()).startswith(f"STATUS={REPOSITORY}: "):
                    pass
            finally:
                process.kill()
    assert " MB\nEXTEND_TIMEOUT_USEC=" in message
