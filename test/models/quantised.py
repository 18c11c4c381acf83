"""Writes quantised checkpoints, with numpy alone.

Codes, scales and zero points are drawn, not computed from weights. So the checkpoints of RECIPES owe nothing to our
idea of the order of codes in a word, or of what they mean: makers.py has each format's makers say that.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from checkpoints import (
    Layout,
    Shape,
    Tensor,
    config,
    encode,
    list_tensors,
    seed_of,
    seeded_payload,
    write_checkpoint,
    write_json,
)
from runs import Scores
from seeded import EXPECTED, FLASH_MODEL, MODELS, Expected

YARDSTICKS = EXPECTED / "quantised_bf16_errors.json"

BLOCK = 128
NVFP4_GROUP = 16
E4M3_ONE = 0x38
# The standard deviations of codes as they are drawn here.
E4M3_SPREAD, E2M1_SPREAD, INT4_SPREAD = 100, 3, 6

Part = tuple[str, NDArray[Any]]  # A dtype, and the values; BF16 and FP8 as their bits.
Parts = dict[str, Part]
Format = Callable[[RandomState, int, int], Parts]


def _scales(random: RandomState, dims: tuple[int, ...], size: float, dtype: str) -> Part:
    return dtype, encode(np.asarray(size * random.uniform(0.5, 1.5, dims), np.float32), dtype)


def _words(random: RandomState, dims: tuple[int, int], codes: int = 16) -> Part:
    nibbles = random.randint(codes, size=(*dims, 8)).astype(np.uint32)
    return "I32", (nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32).view("<i4")


def _fp8(random: RandomState, rows: int, columns: int, *, scale: str, per: str, dtype: str) -> Parts:
    codes = random.randint(0x7F, size=(rows, columns)) | random.randint(2, size=(rows, columns)) << 7
    blocks = (math.ceil(rows / BLOCK), math.ceil(columns / BLOCK))
    dims = {"block": blocks, "row": (rows, 1), "tensor": (), "tensor_in_a_list": (1,)}[per]
    return {
        "weight": ("F8_E4M3", codes.astype(np.uint8)),
        scale: _scales(random, dims, 1 / E4M3_SPREAD / math.sqrt(columns), dtype),
    }


def _nvfp4(random: RandomState, rows: int, columns: int, *, modelopt: bool) -> Parts:
    codes = "U8", random.randint(256, size=(rows, columns // 2)).astype(np.uint8)
    scales = "F8_E4M3", random.randint(E4M3_ONE + 16, size=(rows, columns // NVFP4_GROUP)).astype(np.uint8)
    size = 1 / E2M1_SPREAD / math.sqrt(columns)
    if modelopt:
        return {
            "weight": codes,
            "weight_scale": scales,
            "weight_scale_2": _scales(random, (), size, "F32"),
            "input_scale": _scales(random, (), 1, "F32"),
        }
    return {
        "weight_packed": codes,
        "weight_scale": scales,
        "weight_global_scale": _scales(random, (1,), 1 / size, "F32"),
    }


def _compressed_int4(random: RandomState, rows: int, columns: int, *, group: int | None, symmetric: bool) -> Parts:
    groups = columns // (group or columns)
    parts: Parts = {
        "weight_packed": _words(random, (rows, columns // 8)),
        "weight_scale": _scales(random, (rows, groups), 1 / INT4_SPREAD / math.sqrt(columns), "BF16"),
        "weight_shape": ("I64", np.array([rows, columns], "<i8")),
    }
    return parts if symmetric else parts | {"weight_zero_point": _words(random, (math.ceil(rows / 8), groups))}


def _gptq(random: RandomState, rows: int, columns: int, *, group: int) -> Parts:
    return {
        "qweight": _words(random, (columns // 8, rows)),
        "scales": _scales(random, (columns // group, rows), 1 / INT4_SPREAD / math.sqrt(columns), "F16"),
        "qzeros": _words(random, (columns // group, rows // 8), codes=15),  # Each is stored less one.
        "g_idx": ("I32", np.arange(columns, dtype="<i4") // group),
    }


def _awq(random: RandomState, rows: int, columns: int, *, group: int) -> Parts:
    return {
        "qweight": _words(random, (columns, rows // 8)),
        "scales": _scales(random, (columns // group, rows), 1 / INT4_SPREAD / math.sqrt(columns), "F16"),
        "qzeros": _words(random, (columns // group, rows // 8)),
    }


FORMATS: dict[str, Format] = {
    "fp8_block": partial(_fp8, scale="weight_scale_inv", per="block", dtype="BF16"),
    "fp8_block_f32": partial(_fp8, scale="weight_scale_inv", per="block", dtype="F32"),
    "modelopt_fp8": partial(_fp8, scale="weight_scale", per="tensor", dtype="F32"),
    "modelopt_nvfp4": partial(_nvfp4, modelopt=True),
    "compressed_fp8_tensor": partial(_fp8, scale="weight_scale", per="tensor_in_a_list", dtype="BF16"),
    "compressed_fp8_row": partial(_fp8, scale="weight_scale", per="row", dtype="BF16"),
    "compressed_fp8_block": partial(_fp8, scale="weight_scale", per="block", dtype="BF16"),
    "compressed_nvfp4": partial(_nvfp4, modelopt=False),
    "compressed_int4_32": partial(_compressed_int4, group=32, symmetric=True),
    "compressed_int4_128_zeros": partial(_compressed_int4, group=128, symmetric=False),
    "compressed_int4_row": partial(_compressed_int4, group=None, symmetric=True),
    "gptq_128": partial(_gptq, group=128),
    "gptq_64": partial(_gptq, group=64),
    "awq_128": partial(_awq, group=128),
    "awq_32": partial(_awq, group=32),
}


@dataclass(frozen=True)
class Recipe:
    """A model, its quantization_config, and its modules' formats: the first pattern found in a name decides."""

    shape: Shape
    settings: dict[str, Any]
    formats: dict[str, str]
    layout: Layout = field(default=Layout(shards=3, fused_experts=False))
    plain_head: bool = True  # The MTP head.

    def format_of(self, tensor: Tensor) -> str | None:
        if len(tensor.dims) != 2 or (self.plain_head and tensor.name.startswith("mtp.")):
            return None
        return next((name for pattern, name in self.formats.items() if re.search(pattern, tensor.name)), None)


def _compressed(weights: dict[str, Any], packing: str, ignore: list[str]) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups, "ignore": ignore}


DENSE = Shape(hidden=256, ffn=768, key_heads=2, value_heads=4, tied=False)
# Between two ranks, an expert is cut through the middle of a block of scales.
MIXTURE = Shape(hidden=256, ffn=128, key_heads=2, value_heads=4, tied=False, experts=8, chosen_experts=2)
MIXERS = r"(_qkv|_z|out_proj|self_attn\.._proj)\."
FFNS = r"(gate|up|down)_proj"
ROUTED = r"\.experts\."
NOT_LINEAR = ["lm_head", "in_proj_a", "in_proj_b"]
FP8 = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": NOT_LINEAR}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False}
MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        **{name: {"quant_algo": "FP8"} for name in ("in_proj_qkv", "in_proj_z", "out_proj", "self_attn")},
        **{name: {"quant_algo": "W4A16_NVFP4"} for name in ("mlp", "lm_head")},
    },
}

RECIPES = {
    "fp8": Recipe(DENSE, FP8, {f"{MIXERS}|{FFNS}": "fp8_block"}),
    "modelopt": Recipe(DENSE, MODELOPT, {MIXERS: "modelopt_fp8", f"{FFNS}|lm_head": "modelopt_nvfp4"}),
    "compressed_nvfp4": Recipe(
        DENSE,
        _compressed({"num_bits": 4, "type": "float", "group_size": 16}, "nvfp4-pack-quantized", ["lm_head"]),
        {r"proj": "compressed_nvfp4"},
    ),
    "compressed_int4": Recipe(
        DENSE,
        _compressed({"num_bits": 4, "type": "int", "group_size": 32}, "pack-quantized", ["re:.*_[ab]$", "lm_head"]),
        {f"{MIXERS}|{FFNS}": "compressed_int4_32"},
    ),
    "gptq": Recipe(DENSE, GPTQ | {"dynamic": {"-:.*attn.*": {}}}, {FFNS: "gptq_128"}),
    "awq": Recipe(
        DENSE,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "modules_to_not_convert": NOT_LINEAR},
        {f"{MIXERS}|{FFNS}": "awq_128"},
    ),
    # Formats differ inside the fused projections, and the config's lists are wrong both ways.
    "mixed": Recipe(
        DENSE,
        GPTQ | {"dynamic": {"-:.*mlp.*": {}}},
        {
            "embed_tokens|in_proj_b": "compressed_int4_128_zeros",
            r"0\.linear_attn.in_proj_a|k_proj": "compressed_fp8_row",
            "in_proj_qkv": "awq_32",
            "in_proj_z": "compressed_fp8_block",
            r"0\.linear_attn.out_proj": "compressed_fp8_tensor",
            "out_proj": "compressed_int4_128_zeros",
            "q_proj": "compressed_int4_row",
            "o_proj|lm_head": "fp8_block_f32",
            r"[01]\.mlp.gate_proj|down_proj": "gptq_64",
            r"[12]\.mlp.up_proj": "modelopt_nvfp4",
        },
    ),
    "experts_fp8": Recipe(MIXTURE, FP8, {f"{MIXERS}|{FFNS}": "fp8_block"}),
    "experts_modelopt": Recipe(MIXTURE, MODELOPT, {MIXERS: "modelopt_fp8", f"{FFNS}|lm_head": "modelopt_nvfp4"}),
    "experts_gptq": Recipe(
        MIXTURE, GPTQ | {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}}, {ROUTED: "gptq_128"}
    ),
}


# These have no recorded answers: they are compared with what widen_tensors() makes of them.
FLASH = replace(MODELS[FLASH_MODEL][0], layers=4, ffn=128, experts=4, chosen_experts=2)
FLASH_LAYOUT = Layout(shards=2, fused_experts=False, mtp=False)
FLASH_RECIPES = {
    "fp8": Recipe(FLASH, FP8, {f"{MIXERS}|{FFNS}|index_qk|ple.*_proj|input_mix": "fp8_block_f32"}, FLASH_LAYOUT),
    "nvfp4": Recipe(FLASH, MODELOPT, {ROUTED: "modelopt_nvfp4"}, FLASH_LAYOUT),
}
TABLE_SCALE = np.array(0.002, "<f4")


def draw_parts(tensor: Tensor, format_name: str) -> Parts:
    rows, columns = tensor.dims
    return FORMATS[format_name](RandomState(seed_of(tensor)), rows, columns)


def draw_tensors(recipe: Recipe) -> Parts:
    """All of the checkpoint's tensors, by name."""
    tensors: Parts = {}
    for tensor in list_tensors(recipe.shape, recipe.layout):
        if format_name := recipe.format_of(tensor):
            module = tensor.name.removesuffix("weight")
            tensors |= {module + suffix: part for suffix, part in draw_parts(tensor, format_name).items()}
        else:
            tensors[tensor.name] = tensor.dtype, seeded_payload(tensor)
    return tensors


def draw_flash_tensors(recipe: Recipe) -> Parts:
    """With the n-gram table in FP8."""
    tensors, random = draw_tensors(recipe), RandomState(0)
    for name in [name for name in tensors if ".shard_" in name]:
        rows, columns = tensors[name][1].shape
        tensors[name] = FORMATS["modelopt_fp8"](random, rows, columns)["weight"]
        tensors[name.partition(".shard_")[0] + ".weight_scale"] = "F32", TABLE_SCALE
    return tensors


def _e4m3(codes: NDArray[Any]) -> Any:
    exponents, mantissas = (codes >> 3 & 15).astype(int), codes & 7
    return np.where(codes & 0x80, -1, 1) * np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)


def _widen(tensors: Parts, name: str) -> Any:
    dtype, codes = tensors[name]
    if ".shard_" in name:
        return _e4m3(codes) * TABLE_SCALE
    if dtype == "F8_E4M3":
        scales = np.kron(tensors[f"{name}_scale_inv"][1], np.ones((BLOCK, BLOCK)))
        return _e4m3(codes) * scales[: len(codes), : codes.shape[1]]
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles & 8, -1, 1)
    return values * _e4m3(tensors[f"{name}_scale"][1]).repeat(NVFP4_GROUP, 1) * tensors[f"{name}_scale_2"][1]


def widen_tensors(recipe: Recipe, tensors: Parts) -> Parts:
    """Those of draw_flash_tensors(), with the quantised ones in F32."""
    return {
        tensor.name: tensors[tensor.name]
        if tensors[tensor.name][0] == tensor.dtype
        else ("F32", _widen(tensors, tensor.name).astype("<f4"))
        for tensor in list_tensors(recipe.shape, recipe.layout)
    }


def write_quantised(folder: Path, recipe: Recipe, tensors: Parts | None = None) -> Path:
    """A matrix's codes and its scales land in different shards."""
    parts = tensors or draw_tensors(recipe)
    listed = [Tensor(name, values.shape, dtype) for name, (dtype, values) in parts.items()]
    write_checkpoint(folder, recipe.shape, recipe.layout, lambda tensor: parts[tensor.name][1].ravel(), tensors=listed)
    write_json(folder / "config.json", config(recipe.shape, recipe.layout) | {"quantization_config": recipe.settings})
    return folder


def recorded_scores(expected: Expected) -> Scores:
    """Of every token but the first, in the prompt and the output."""
    tokens, values = expected.prompt[1:] + expected.output, expected.prompt_logprobs + expected.output_logprobs
    return [{token: value} for token, value in zip(tokens, values, strict=True)]
