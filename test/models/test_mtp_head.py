"""The MTP head computes what mtp_reference.py recorded, whatever came from the cache. It is used only if whole."""

import json
import subprocess
from dataclasses import replace

import pytest

from checkpoints import Layout, Shape, list_tensors, write_checkpoint
from gguf_files import write_gguf
from harness import BINARY, PATIENCE_SECONDS, TEST_MODEL, Daemon, run_deltad
from quantised import RECIPES, write_quantised
from runs import complete
from seeded import DEFAULT_MODEL, DRAFTING_MODELS, DRAFTS, EXPECTED, EXPERTS_MODEL, FLASH_MODEL, MODELS, TOLERANCE

DRIVER = BINARY.parent / "test" / "models" / "drafts"
PROMPT_TOKENS = 58
MTP = ("--speculative-config", '{"method": "mtp", "adaptive": false}')


def run_driver(model, chunk, *requests):
    lines = "".join(" ".join(map(str, [outputs, boundary, *prompt])) + "\n" for prompt, outputs, boundary in requests)
    command = [DRIVER, model, str(chunk)]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def recorded(name):
    return json.loads((EXPECTED / f"mtp_{name}.json").read_text())


def assert_as_recorded(answer, expected):
    rounds = {}
    for position, token, logprob, _ in answer["drafts"]:
        rounds.setdefault(position, []).append((token, logprob))
    assert max(map(len, rounds.values())) == DRAFTS
    for position, drafts in rounds.items():
        tokens, logprobs = zip(*drafts, strict=True)
        index = position - len(expected["prompt"])
        assert list(tokens) == expected["drafts"][index][: len(drafts)], f"at {position}"
        assert logprobs == pytest.approx(expected["logprobs"][index][: len(drafts)], abs=TOLERANCE)


def check_drafts(name, model, chunk):
    runs = recorded(name)
    answers = run_driver(model, chunk, *((run["prompt"], len(run["output"]), 0) for run in runs))
    for answer, run in zip(answers, runs, strict=True):
        assert_as_recorded(answer, run)


@pytest.fixture(params=["tiny", *DRAFTING_MODELS])
def name(request):
    return request.param


@pytest.fixture
def folder(name, seeded_folder):
    return TEST_MODEL if name == "tiny" else seeded_folder(name)


@pytest.mark.parametrize("chunk", [256, 16, 5])
def test_drafts_match_the_reference(name, folder, chunk):
    check_drafts(name, folder, chunk)


def test_drafts_after_every_kind_of_snapshot_are_those_of_a_cold_run(name, folder):
    run = recorded(name)[-1]
    tokens = run["prompt"] + run["output"]
    first = (tokens[:PROMPT_TOKENS], 11, 20)
    # From the end of that output, from the end of its prefill, and from inside its prefill.
    later = [(tokens[: PROMPT_TOKENS + 11], 8, 0), (tokens[:PROMPT_TOKENS], 8, 0), (tokens[:21], 8, 0)]
    hits = run_driver(folder, 256, first, *later)[1:]
    assert [hit["cached_tokens"] for hit in hits] == [PROMPT_TOKENS + 10, PROMPT_TOKENS - 1, 20]
    for hit, request in zip(hits, later, strict=True):
        assert hit["drafts"] == run_driver(folder, 256, request)[0]["drafts"]


def test_the_4_bit_copy_of_the_output_matrix_is_close_to_it(seeded_model):
    """These weights are uniform, so 16 levels leave an error of a fifteenth of the logits' spread, which is about 1."""
    (answer,) = run_driver(seeded_model, 256, (recorded(DEFAULT_MODEL)[-1]["prompt"], 20, 0))
    assert all(1 / 15 < difference < 6 / 15 for *_, difference in answer["drafts"])


@pytest.mark.parametrize("model", [DEFAULT_MODEL, EXPERTS_MODEL, FLASH_MODEL])
def test_a_gguf_file_drafts_as_its_folder_does(model, seeded_folder, tmp_path):
    check_drafts(model, write_gguf(tmp_path / "model.gguf", seeded_folder(model), "F32"), 256)


def test_experts_with_a_tensor_each_draft_beside_fused_ones(tmp_path):
    """As in the published 3.5 checkpoints."""
    shape, layout = MODELS[EXPERTS_MODEL]
    apart = list_tensors(shape, replace(layout, fused_experts=False))
    tensors = list_tensors(shape, replace(layout, mtp=False)) + [t for t in apart if t.name.startswith("mtp.")]
    with Daemon(write_checkpoint(tmp_path, shape, layout, tensors=tensors), *MTP) as daemon:
        complete(daemon, [1, 2, 3], 10)
        assert daemon.metric("vllm:spec_decode_num_drafts_total") > 0


def test_a_bf16_head_inside_a_4_bit_model_is_used(tmp_path):
    recipe = next(recipe for recipe in RECIPES.values() if recipe.settings["quant_method"] == "gptq")
    head = [tensor for tensor in list_tensors(recipe.shape, recipe.layout) if tensor.name.startswith("mtp.")]
    assert {tensor.dtype for tensor in head} == {"BF16"}
    with Daemon(write_quantised(tmp_path, recipe), *MTP) as daemon:
        complete(daemon, [1, 2, 3], 10)
        assert daemon.metric("vllm:spec_decode_num_drafts_total") > 0


def test_a_head_in_a_format_that_cannot_be_loaded_is_left_out_unless_asked_for(tmp_path):
    recipe = replace(RECIPES["experts_gptq"], plain_head=False, formats={r"mtp.*mlp\.gate\.": "gptq_128"})
    cause = "tensor mtp.layers.0.mlp.gate.qweight is quantised, and a router cannot be"
    with Daemon(write_quantised(tmp_path, recipe)) as daemon:
        complete(daemon, [1, 2, 3], 2)
        assert cause in daemon.log()
        assert b"spec_decode" not in daemon.request("/metrics")[1]
    refusal = run_deltad("serve", tmp_path, "--device", "cpu", "--port", 0, *MTP)
    assert refusal.returncode == 78
    assert cause in refusal.stderr


def checkpoint_without(folder, prefix):
    tensors = [tensor for tensor in list_tensors(Shape(), Layout()) if not tensor.name.startswith(prefix)]
    return write_checkpoint(folder, Shape(), Layout(), tensors=tensors)


def test_a_head_that_the_files_lack_is_off_by_default_and_refused_if_asked_for(tmp_path):
    folder = checkpoint_without(tmp_path, "mtp.")
    with Daemon(folder) as daemon:
        assert "speculative decoding is off: the config announces an MTP head" in daemon.log()
        assert b"spec_decode" not in daemon.request("/metrics")[1]
    refusal = run_deltad("serve", folder, "--device", "cpu", "--port", 0, *MTP)
    assert refusal.returncode == 78
    assert "has no mtp.* tensors" in refusal.stderr


@pytest.mark.parametrize("missing", ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight", "mtp.norm.weight"])
def test_a_head_with_a_tensor_missing_is_refused_by_name(tmp_path, missing):
    folder = checkpoint_without(tmp_path, missing)
    refusal = run_deltad("serve", folder, "--device", "cpu", "--port", 0)
    assert refusal.returncode == 78
    assert missing in refusal.stderr
    assert "--speculative-config off" in refusal.stderr
    assert run_deltad("plan", folder, "--device", "cpu", "--speculative-config", "off").returncode == 0
