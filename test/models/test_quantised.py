"""Quantised checkpoints on the CPU, against transformers on the weights that each format's makers unpack."""

import json
import math
import os
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from checkpoints import PUBLISHED_SHAPES, Layout, Tensor, config, list_tensors, write_json
from groups import start_group
from harness import MODEL_DATA, PAGE_TOKENS, Daemon, run_deltad
from quantised import (
    DENSE,
    FFNS,
    FORMATS,
    GPTQ,
    MIXERS,
    RECIPES,
    YARDSTICKS,
    Recipe,
    draw_parts,
    draw_tensors,
    recorded_scores,
    write_quantised,
)
from runs import chosen, complete, rms_difference
from seeded import TOLERANCE, load_expected

pytestmark = pytest.mark.sweep

FLAGS = ("--max-num-batched-tokens", 96, "--max-num-seqs", 2)
VICTIM = "model.language_model.layers.2.mlp.down_proj."


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_quantised(tmp_path_factory.mktemp(name), RECIPES[name]))


def assert_matches_transformers(daemon, name):
    expected = load_expected(f"quantised_{name}")
    run = complete(daemon, expected.prompt, len(expected.output), prompt_logprobs=1)
    assert chosen(run.prompt_scores, run.prompt[1:]) == pytest.approx(expected.prompt_logprobs, abs=TOLERANCE)
    assert run.output == expected.output
    assert chosen(run.output_scores, run.output) == pytest.approx(expected.output_logprobs, abs=TOLERANCE)
    return run


def refusal(*command):
    result = run_deltad(*command, "--device", "cpu", "--port", 0)
    assert result.returncode == os.EX_CONFIG, result.stderr
    return result.stderr


def test_every_format_is_in_some_checkpoint():
    assert {name for recipe in RECIPES.values() for name in recipe.formats.values()} == FORMATS.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_a_checkpoint_matches_transformers_and_again_from_the_cache(folder_of, name):
    with Daemon(folder_of(name), *FLAGS) as daemon:
        first = assert_matches_transformers(daemon, name)
        again = complete(daemon, first.prompt, 4)
        assert "ignored" not in daemon.log()
    assert again.cached_tokens >= PAGE_TOKENS
    assert again.output_scores == first.output_scores[:4]


@pytest.mark.parametrize("name", RECIPES)
def test_two_ranks_match_transformers(folder_of, name):
    with start_group(folder_of(name), 2, *FLAGS) as group:
        assert_matches_transformers(group.daemon, name)


@pytest.mark.gpu
@pytest.mark.parametrize("step_tokens", [4, 24, 512])
@pytest.mark.parametrize("name", RECIPES)
def test_the_gpu_is_within_twice_the_error_of_transformers_in_bf16(request, folder_of, capsys, name, step_tokens):
    expected = load_expected(f"quantised_{name}")
    flags = ("--max-num-batched-tokens", step_tokens, "--max-num-seqs", 2, "--kv-cache-memory-bytes", "256M")
    flags += ("--no-fp8-activations",)
    with Daemon(folder_of(name), *flags, device="cpu" if request.config.getoption("--rehearse") else "cuda") as daemon:
        run = complete(daemon, expected.prompt + expected.output, 1, prompt_logprobs=1)
    error = rms_difference(run.prompt_scores, recorded_scores(expected))
    yardstick = json.loads(YARDSTICKS.read_text())[name]
    with capsys.disabled():
        print(f"\n{name}, steps of {step_tokens}: {error / yardstick:.2f} times transformers' BF16", end=" ")
    assert error <= 2 * yardstick


def test_gptq_v2_stores_its_zeros_as_they_are(tmp_path):
    recipe = RECIPES["gptq"]
    tensors = {
        name: (dtype, values.view(np.uint32) + 0x11111111 if name.endswith("qzeros") else values)
        for name, (dtype, values) in draw_tensors(recipe).items()
    }
    write_quantised(tmp_path, replace(recipe, settings=GPTQ | {"checkpoint_format": "gptq_v2"}), tensors)
    with Daemon(tmp_path, *FLAGS) as daemon:
        assert_matches_transformers(daemon, "gptq")


def test_symmetric_gptq_has_zeros_of_8_however_its_files_store_them(tmp_path):
    def scores(symmetric, word):
        tensors = {
            name: (dtype, np.full(values.shape, word, "<u4") if name.endswith("qzeros") else values)
            for name, (dtype, values) in draw_tensors(RECIPES["gptq"]).items()
        }
        write_quantised(tmp_path, replace(RECIPES["gptq"], settings=GPTQ | {"sym": symmetric}), tensors)
        with Daemon(tmp_path, *FLAGS) as daemon:
            return complete(daemon, [1, 2, 3], 2).output_scores

    assert (
        scores(True, 0x88888888) == scores(True, 0x77777777) == scores(False, 0x77777777) != scores(False, 0x88888888)
    )


def test_zeros_that_vary_count_even_if_the_config_says_symmetric(tmp_path):
    with Daemon(write_quantised(tmp_path, replace(RECIPES["gptq"], settings=GPTQ | {"sym": True})), *FLAGS) as daemon:
        assert_matches_transformers(daemon, "gptq")


def test_kv_scales_beside_plain_matrices_draw_no_warning(tmp_path, gptq_tensors):
    attention = "model.language_model.layers.3.self_attn."
    scales = {attention + name: zeros("F32", 1) for name in ("k_proj.k_scale", "v_scale")}
    with Daemon(write_quantised(tmp_path, RECIPES["gptq"], gptq_tensors | scales), *FLAGS) as daemon:
        assert "ignored" not in daemon.log()


@pytest.mark.parametrize("name", ["fp8", "mixed", "experts_fp8", "experts_gptq"])
def test_a_quantised_mtp_head_drafts_and_leaves_the_output_alone(tmp_path, name):
    recipe = RECIPES[name]
    recipe = replace(recipe, formats=recipe.formats | {r"mtp\.fc": "gptq_128"}, plain_head=False)
    flags = (*FLAGS, "--speculative-config", '{"adaptive": false}')
    with start_group(write_quantised(tmp_path, recipe), 2, *flags) as group:
        assert_matches_transformers(group.daemon, name)
        assert group.daemon.metric("vllm:spec_decode_num_drafts_total") > 0


# Four ranks take one or two blocks each of an FFN of 768, and three quarters of a block each of one of 384.
FOUR_WAYS = replace(DENSE, key_heads=4)


def test_a_cut_that_fp8_cannot_take_is_refused_with_the_sizes_that_work(tmp_path):
    write_quantised(tmp_path, replace(RECIPES["fp8"], shape=replace(FOUR_WAYS, ffn=384)))
    message = refusal("serve", tmp_path, "-tp", 4)
    assert "layers.0.mlp.down_proj" in message
    assert "--tensor-parallel-size can be 1, 2\n" in message


@pytest.mark.parametrize(("name", "ffn"), [("fp8", 768), ("awq", 384)])
def test_a_width_that_is_no_multiple_of_the_ranks_blocks_gives_what_one_rank_does(tmp_path, name, ffn):
    write_quantised(tmp_path, replace(RECIPES[name], shape=replace(FOUR_WAYS, ffn=ffn)))
    prompt = load_expected(f"quantised_{name}").prompt[:40]
    with Daemon(tmp_path, *FLAGS) as daemon, start_group(tmp_path, 4, *FLAGS) as group:
        one, four = (complete(server, prompt, 1, prompt_logprobs=1) for server in (daemon, group.daemon))
    assert chosen(four.prompt_scores, prompt[1:]) == pytest.approx(chosen(one.prompt_scores, prompt[1:]), abs=TOLERANCE)


def zeros(dtype, *dims):
    return dtype, np.zeros(dims, {"I32": "<i4", "F16": "<f2", "BF16": "<u2", "F32": "<f4"}.get(dtype, "u1"))


ROWS, COLUMNS = DENSE.hidden, DENSE.ffn
# A sound format, what is changed in it, and what the refusal says after the module's name.
FAULTS = {
    "act-order": ("gptq_128", {"g_idx": ("I32", np.arange(COLUMNS, dtype="<i4") % 6)}, "g_idx reorders"),
    "compressed act-order": ("compressed_int4_32", {"weight_g_idx": zeros("I32", COLUMNS)}, "weight_g_idx reorders"),
    "8-bit GPTQ": ("gptq_128", {"qweight": zeros("I32", COLUMNS // 4, ROWS)}, "qweight holds 8-bit"),
    "3-bit GPTQ": ("gptq_128", {"qweight": zeros("I32", COLUMNS * 3 // 32, ROWS)}, "qweight holds 3-bit"),
    "packed int8": ("compressed_int4_32", {"weight_packed": zeros("I32", ROWS, COLUMNS // 4)}, "weight_packed holds 8"),
    "int8": ("compressed_fp8_row", {"weight": zeros("I8", ROWS, COLUMNS)}, "weight has dtype I8"),
    "E5M2": ("modelopt_fp8", {"weight": zeros("F8_E5M2", ROWS, COLUMNS)}, "weight has dtype F8_E5M2"),
    "MXFP4": ("compressed_nvfp4", {"weight_scale": zeros("U8", ROWS, COLUMNS // 32)}, "weight_scale has dtype U8"),
    "groups of 96": ("compressed_int4_32", {"weight_scale": zeros("BF16", ROWS, 8)}, "weight_scale has 8 groups"),
    "groups of 16": ("compressed_int4_32", {"weight_scale": zeros("BF16", ROWS, 48)}, "weight_packed has 768 columns"),
    "blocks of 64": ("fp8_block", {"weight_scale_inv": zeros("BF16", 4, 12)}, "weight_scale_inv has shape [4, 12]"),
    "smoothing": ("modelopt_nvfp4", {"pre_quant_scale": zeros("BF16", COLUMNS)}, "pre_quant_scale, beside"),
    "a scale beside BF16": ("fp8_block", {"weight": zeros("BF16", ROWS, COLUMNS)}, "weight_scale_inv, beside"),
    "no scale": ("fp8_block", {"weight_scale_inv": None}, "weight_scale_inv is missing"),
    "no zeros": ("awq_128", {"qzeros": None}, "qzeros is missing"),
    "a divisor of 0": ("compressed_nvfp4", {"weight_global_scale": zeros("F32", 1)}, "weight_global_scale is 0"),
    "NaN codes": ("fp8_block", {"weight": ("F8_E4M3", np.full((ROWS, COLUMNS), 0xFF, "u1"))}, "weight has a code"),
    "NaN scales": ("modelopt_nvfp4", {"weight_scale": ("F8_E4M3", np.full((ROWS, 48), 0x7F, "u1"))}, "weight has a"),
}


@pytest.fixture(scope="module")
def gptq_tensors():
    return draw_tensors(RECIPES["gptq"])


@pytest.mark.parametrize("fault", FAULTS)
def test_what_cannot_be_loaded_is_refused_with_its_tensor(tmp_path, gptq_tensors, fault):
    format_name, changes, words = FAULTS[fault]
    parts = draw_parts(Tensor(VICTIM, (ROWS, COLUMNS), "BF16"), format_name) | changes
    tensors = {name: part for name, part in gptq_tensors.items() if not name.startswith(VICTIM)}
    write_quantised(tmp_path, RECIPES["gptq"], tensors | {VICTIM + name: part for name, part in parts.items() if part})
    assert f"tensor {VICTIM}{words}" in refusal("serve", tmp_path)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size must be [128, 128]"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "quant_algo is 'INT4_AWQ'"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, "packing_format is 'auto_round'"),
        (GPTQ | {"bits": 8}, "bits is 8"),
        (GPTQ | {"desc_act": True}, "desc_act is true"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (compressed(num_bits=8, type="int"), "group_0: num_bits is 8 of type int"),
        (compressed(num_bits=4, type="int", actorder="group"), "group_0: actorder"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config is set"),
    ],
)
def test_what_the_config_rules_out_is_refused_with_no_weights_at_hand(tmp_path, settings, words):
    write_json(tmp_path / "config.json", config(DENSE, RECIPES["gptq"].layout) | {"quantization_config": settings})
    assert f"config.json: quantization_config: {words}" in refusal("plan", tmp_path)


@pytest.mark.parametrize(
    ("module", "words"), [("experts.3.up_proj", "must be of one format"), ("mlp.gate", "a router cannot be")]
)
def test_what_a_mixture_cannot_take_is_refused(tmp_path, module, words):
    recipe = RECIPES["experts_gptq"]
    write_quantised(tmp_path, replace(recipe, formats={re.escape(f"{module}."): "modelopt_fp8"} | recipe.formats))
    assert re.search(f"{module}.weight .*{words}", refusal("serve", tmp_path))


@pytest.mark.parametrize("suffix", ["_packed", "_scale_inv"])
def test_quantised_experts_that_are_fused_are_refused_as_such(tmp_path, suffix):
    recipe = replace(RECIPES["experts_fp8"], formats={}, layout=Layout())
    stack = "model.language_model.layers.1.mlp.experts.down_proj"
    write_quantised(tmp_path, recipe, draw_tensors(recipe) | {stack + suffix: zeros("F32", 8, 2, 1)})
    assert f"{stack}{suffix} belongs to fused experts" in refusal("serve", tmp_path)


# On the device, scales included.
BITS = {
    None: 16,
    "fp8_block": 8.25,
    "modelopt_fp8": 8.25,
    "modelopt_nvfp4": 4.5,
    "compressed_nvfp4": 4.5,
    "compressed_int4_32": 5,
    "gptq_128": 4.25,
    "awq_128": 4.25,
}
NVFP4_ROW_BYTES = 16


def device_bytes(recipe, tensor):
    name = recipe.format_of(tensor)
    return math.prod(tensor.dims) * BITS[name] / 8 + (NVFP4_ROW_BYTES * tensor.dims[0] if "nvfp4" in str(name) else 0)


def assert_planned_as(folder, recipe):
    """No machine is assumed to hold these models, and a refusal gives the weights' size as a plan does."""
    result = run_deltad("plan", folder, "--device", "cpu", "--speculative-config", "off")
    found = re.search(r"(?:Weights +|of which )([\d.]+)", result.stdout + result.stderr)
    assert found, result.stdout + result.stderr
    tensors = list_tensors(recipe.shape, replace(recipe.layout, mtp=False))
    assert float(found[1]) == pytest.approx(sum(device_bytes(recipe, tensor) for tensor in tensors) / 2**30, abs=0.02)


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "mixed"])
def test_a_config_alone_is_planned_at_its_quantised_size(tmp_path, name):
    recipe = replace(RECIPES[name], shape=PUBLISHED_SHAPES["35B-A3B" if RECIPES[name].shape.experts else "9B"])
    write_json(tmp_path / "config.json", config(recipe.shape, recipe.layout) | {"quantization_config": recipe.settings})
    assert_planned_as(tmp_path, recipe)


def test_a_plan_reads_the_lists_of_compressed_tensors_as_that_package_does(tmp_path):
    """The first group that names a module has it, and to ignore a module is not to ignore those inside it."""
    groups = {
        "group_0": {"targets": [r"re:.*layers\.1\d\.mlp.*_proj$"], "weights": {"num_bits": 8, "type": "float"}},
        "group_1": {"targets": ["re:.*(_proj|_qkv|_z)$"], "weights": {"num_bits": 4, "type": "float"}},
    }
    ignore = [f"model.language_model.layers.{layer}.linear_attn" for layer in range(32)]
    settings = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}
    formats = {r"layers\.1\d\.mlp": "modelopt_fp8", f"{MIXERS}|{FFNS}": "compressed_nvfp4"}
    recipe = Recipe(PUBLISHED_SHAPES["9B"], settings, formats)
    write_json(tmp_path / "config.json", config(recipe.shape, recipe.layout) | {"quantization_config": settings})
    assert_planned_as(tmp_path, recipe)


def test_a_published_config_is_planned_at_its_quantised_size(tmp_path):
    published = MODEL_DATA / "nvidia-Qwen3.6-35B-A3B-NVFP4.json"
    if not published.exists():
        pytest.skip(f"{published} is absent")
    shutil.copy(published, tmp_path / "config.json")
    assert_planned_as(tmp_path, replace(RECIPES["experts_modelopt"], shape=PUBLISHED_SHAPES["35B-A3B"]))


@pytest.mark.parametrize("name", ["modelopt", "experts_gptq"])
def test_seeded_weights_are_quantised_as_the_config_says(folder_of, name):
    with Daemon(folder_of(name), "--load-format", "dummy", *FLAGS) as daemon:
        run = complete(daemon, [1, 2, 3], 4)
    assert all(-20 < score < 0 for score in chosen(run.output_scores, run.output))
