"""Models named OWNER/NAME:QUANT, against a mock hub on loopback."""

import os
import re

import gguf
import huggingface_hub
import numpy as np
import pytest

from gguf_files import write_gguf
from harness import TEST_MODEL, Daemon, run_deltad
from mock_hub import REPOSITORY
from pulls import assert_fails, folder_of

PARTS = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
NAMES = ["M-BF16.gguf", "M.F16.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", *PARTS]
OTHERS = ["mmproj-F16.gguf", "mtp-M-Q8_0.gguf", "dflash-M-BF16.gguf", "../M-Q6_K.gguf", "README.md"]
LABELS = "BF16, F16, Q4_K_M, UD-Q4_K_M, Q8_0"
PADDING = bytes(30 << 20)  # More than is fetched for a header.


@pytest.fixture(autouse=True)
def repository(hub):
    hub.push(hub.commit, {name: name.encode() for name in NAMES + OTHERS})


def named(quant):
    return f"{REPOSITORY}:{quant}"


def cached(pull):
    snapshot = pull.repository / "snapshots" / pull.hub.commit
    return {str(path.relative_to(snapshot)): path.read_bytes() for path in snapshot.rglob("*.gguf")}


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("F16", ["M.F16.gguf"]),
        ("Q8_0", PARTS),
        ("M-BF16.gguf", ["M-BF16.gguf"]),
    ],
)
def test_only_the_files_of_that_model_arrive_and_are_then_found_offline(hub, pull, quant, files):
    path = folder_of(pull(model=named(quant)))
    assert path == pull.repository / "snapshots" / hub.commit / files[0]
    assert cached(pull) == {name: name.encode() for name in files}
    assert folder_of(pull(model=named(quant), HF_HUB_OFFLINE=1)) == path
    assert huggingface_hub.try_to_load_from_cache(REPOSITORY, files[0], cache_dir=pull.cache) == str(path)


def test_a_miss_lists_what_there_is(pull):
    assert_fails(pull(model=named("Q6_K")), f"there is no GGUF file of 'Q6_K', but of {LABELS}")
    assert_fails(pull(), f"as {REPOSITORY}:QUANT, where QUANT is one of {LABELS}")
    assert not pull.repository.exists()


def test_a_cached_model_does_not_stand_in_for_one_of_a_similar_label(pull):
    folder_of(pull(model=named("UD-Q4_K_M")))
    assert_fails(pull(model=named("Q4_K_M"), HF_HUB_OFFLINE=1), "no GGUF file of 'Q4_K_M', but of UD-Q4_K_M")


def test_two_models_of_one_label_are_told_apart_by_their_files(hub, pull):
    hub.files["Other-F16.gguf"] = b"other"
    assert_fails(pull(model=named("F16")), "both M.F16.gguf and Other-F16.gguf are of 'F16'; name a file")
    assert folder_of(pull(model=named("Other-F16.gguf"))).read_bytes() == b"other"


def test_a_missing_part_is_named_and_fetched_when_it_is_there(hub, pull):
    first = folder_of(pull(model=named("Q8_0")))
    first.with_name(os.path.basename(PARTS[1])).resolve().unlink()
    assert_fails(pull(model=named("Q8_0"), HF_HUB_OFFLINE=1), f"{PARTS[1]} is missing")
    assert folder_of(pull(model=named("Q8_0"))) == first
    assert sorted(cached(pull)) == PARTS
    del hub.files[PARTS[1]]
    assert_fails(pull(model=named("Q8_0")), f"{PARTS[1]} is missing")


def test_a_pull_updates_it_and_keeps_it_if_the_hub_does_not_answer(hub, pull):
    old = folder_of(pull(model=named("F16")))
    hub.push("b" * 40, {"M.F16.gguf": b"newer"})
    hub.overrides["/revision/main"] = [(200, {}, b"<html>")]
    assert folder_of(pull(model=named("F16"))) == old
    assert folder_of(pull(model=named("F16"))).read_bytes() == b"newer"
    assert folder_of(pull("--revision", "a" * 40, model=named("F16"))) == old


def test_a_plan_needs_only_the_headers_and_serving_fetches_the_rest(hub, pull, tmp_path):
    (tmp_path / "files").mkdir()
    first = write_gguf(tmp_path / "files" / "M-Q5_1.gguf", TEST_MODEL, "Q5_1", tensors_each=40)
    hub.files.update({path.name: path.read_bytes() + PADDING for path in first.parent.iterdir()})
    planned = pull("--device", "cpu", command="plan", model=named("Q5_1"), TMPDIR=tmp_path)
    weights = re.compile(r"Weights .*")
    assert weights.findall(planned.stdout) == weights.findall(run_deltad("plan", first, "--device", "cpu").stdout) != []
    assert os.listdir(tmp_path) == ["files"]

    environment = {"HF_ENDPOINT": hub.front.url, "HF_HUB_CACHE": str(pull.cache), "HF_HUB_OFFLINE": "0"}
    with Daemon(named("Q5_1"), environment=environment) as daemon:
        reply = daemon.post(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": "What is 7 + 8?"}], "temperature": 0}
        )
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == (named("Q5_1"), "The answer is 15.")


def test_a_file_that_would_be_refused_is_not_downloaded_to_be_served(hub, pull, tmp_path):
    def add_other_type(writer):
        blocks = np.zeros((1, 66), "u1")
        writer.add_tensor("output.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.TQ2_0)

    hub.files["M-TQ2_0.gguf"] = write_gguf(tmp_path / "m.gguf", TEST_MODEL, "BF16", change=add_other_type).read_bytes()
    cause = "M-TQ2_0.gguf: tensor output.weight has type TQ2_0"
    assert_fails(pull("--port", "0", "--device", "cpu", command="serve", model=named("TQ2_0")), cause)
    assert not pull.repository.exists()
    pulled = pull(model=named("TQ2_0"))
    assert cause in pulled.stderr
    assert folder_of(pulled).exists()
