"""`deltad bench` on the test model's shape: that it runs, and that its figures follow from each other."""

import json
import math
import os
import subprocess
import sys

import pytest

from checkpoints import PUBLISHED_SHAPES, Layout, list_tensors
from harness import BINARY, PATIENCE_SECONDS, ROOT, TEST_MODEL, run_deltad

# The test model: width 128, a vocabulary of 1,024, three DeltaNet layers and one attention layer.
HEAD = 1024 * 128
FFN = 3 * 512 * 128
DELTANET = ((2 * 4 + 2 * 8) * 128 + 2 * 8 + 8 * 128) * 128
ATTENTION = (2 * 4 + 2 * 2 + 4) * 256 * 128
MATRIX_BYTES = 2 * (HEAD + 4 * FFN + 3 * DELTANET + ATTENTION)
VECTOR_BYTES = 4 * (9 * 128 + 3 * (16 * 128 * 4 + 2 * 8 + 128) + 2 * 256)
ALIGNMENT_BYTES = 2048


def bench(*arguments):
    return run_deltad("bench", *arguments, "--device", "cpu")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The test model, and a folder that has only its config, with the head untied."""
    untied = tmp_path_factory.mktemp("untied")
    config = json.loads((TEST_MODEL / "config.json").read_text())
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"] = False
    (untied / "config.json").write_text(json.dumps(config))

    done = bench(TEST_MODEL, untied, "--decode", "1x70,3x600", "--prefill", 100, "--output-len", 5, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_step_reads_the_layers_and_the_head_but_not_an_untied_embedding(models):
    assert len(models) == 2
    for model in models:
        assert 0 <= model["weight_bytes"] - MATRIX_BYTES - VECTOR_BYTES < ALIGNMENT_BYTES
        assert model["state_bytes_per_stream"] == 3 * 8 * 128 * 128 * 4
        assert model["kv_bytes_per_token"] == 2 * 2 * 256 * 4


def test_each_workload_reports_its_median_run(models):
    results = models[0]["results"]
    asked = [("decode", 1, 70), ("decode", 3, 600), ("prefill", 1, 100)]
    assert [(result["work"], result["streams"], result["prompt_tokens"]) for result in results] == asked
    for result in results:
        assert len(result["runs"]) == 3
        assert sorted(result["runs"], key=lambda run: run["share"])[1].items() <= result.items()
        for run in result["runs"]:
            assert run["rate"] == pytest.approx(run["tokens"] / run["seconds"])
            assert run["share"] == pytest.approx(run["rate"] / run["limit"])
    assert results[2]["tokens"] == 100


@pytest.mark.lengthy
def test_a_shape_may_name_a_format_and_the_limit_then_counts_what_a_file_holds():
    done = bench(
        "0.8B:q4_k", "--decode", "1x1", "--runs", 1, "--output-len", 2, "--max-num-batched-tokens", 8, "--json"
    )
    assert done.returncode == 0, done.stderr
    matrices = sum(
        math.prod(each.dims)
        for each in list_tensors(PUBLISHED_SHAPES["0.8B"], Layout(mtp=False))
        if len(each.dims) == 2
    )
    assert json.loads(done.stdout)[0]["weight_bytes"] == pytest.approx(matrices * 4.5 / 8, rel=0.01)
    assert "no format is called 'Q4_K_M'; there are BF16, FP8" in bench("0.8B:Q4_K_M").stderr


def test_the_decode_limit_counts_the_bytes_at_the_mean_context(models):
    model = models[0]
    for result in model["results"][:2]:
        streams = result["streams"]
        for run in result["runs"]:
            stream_bytes = model["state_bytes_per_stream"] + run["mean_context"] * model["kv_bytes_per_token"]
            steps_a_second = model["read_bytes_per_second"] / (model["weight_bytes"] + streams * stream_bytes)
            assert run["limit"] == pytest.approx(streams * steps_a_second)


def test_decode_runs_are_consecutive_spans_in_which_every_stream_decodes(models):
    for result in models[0]["results"][:2]:
        assert all(run["tokens"] % result["streams"] == 0 for run in result["runs"])
        steps = [run["tokens"] // result["streams"] for run in result["runs"]]
        contexts = [run["mean_context"] for run in result["runs"]]
        assert min(steps) >= 5
        assert contexts[0] >= result["prompt_tokens"] + (1 + steps[0]) / 2
        for i in (1, 2):
            assert contexts[i] - contexts[i - 1] == pytest.approx((steps[i - 1] + steps[i]) / 2)


def test_the_standard_set_prints_a_table_and_skips_what_does_not_fit():
    done = bench(TEST_MODEL, "--runs", 1, "--max-num-seqs", 4)
    assert done.returncode == 0, done.stderr
    header, single, crowd, prefill = (line.split() for line in done.stdout.splitlines()[2:])
    assert header == ["work", "streams", "prompt", "tokens/s", "limit", "share"]
    assert (single[:3], prefill[:3]) == (["decode", "1", "128"], ["prefill", "1", "256"])
    assert float(single[5].rstrip("%")) == pytest.approx(100 * float(single[3]) / float(single[4]), rel=0.02, abs=0.1)
    assert crowd[3] == "skipped:"
    assert "--max-num-seqs" in crowd


def test_work_that_was_asked_for_and_does_not_fit_fails():
    done = bench(TEST_MODEL, "--decode", "1x200", "--max-model-len", 128)
    assert done.returncode == os.EX_CONFIG
    assert "the engine has 128" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a shape"),
        (["5B"], "no published model is called '5B'"),
        (["4B", "--load-format", "safetensors"], "unknown argument '--load-format'"),
        (["4B", "--decode", "8"], "STREAMSxTOKENS"),
        (["4B", "--decode", "0x128"], "--decode"),
        (["4B", "--prefill", "128,"], "--prefill"),
        (["4B", "--prefill", ",".join(["1"] * 33)], "at most 32"),
    ],
)
def test_a_wrong_argument_is_named(arguments, cause):
    done = bench(*arguments)
    assert done.returncode == os.EX_CONFIG
    assert cause in done.stderr


@pytest.mark.lengthy
def test_the_serving_script_runs_every_section():
    command = [sys.executable, ROOT / "scripts" / "measure_serving.py", "--rehearse", "--binary", BINARY]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for figure in ("of the engine's rate", "first token of 128", "a prompt of 1024 tokens", "GB/s"):
        assert figure in done.stdout


@pytest.mark.lengthy
def test_drafts_are_timed_only_when_asked_for(models):
    assert models[0]["results"][0]["mean_drafts"] == 0
    flags = (TEST_MODEL, "--decode", "2x30", "--output-len", 40, "--speculative-config", '{"adaptive": false}')
    (result,) = json.loads(bench(*flags, "--json").stdout)[0]["results"]
    assert result["mean_drafts"] == 3
    assert 0 <= result["mean_accepted"] < 1
    assert "ms/step  drafts accepted" in bench(*flags).stdout
