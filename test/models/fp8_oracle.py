"""transformers, made to round to FP8 where deltad does. Run this file to record its answers with an FP8 KV cache in
expected/."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface, AttentionMaskInterface

import oracle
from checkpoints import Tensor, list_tensors, seeded_payload, write_checkpoint
from quantised import BLOCK, Recipe, draw_parts
from seeded import DEFAULT_MODEL, MODELS


def rounded(values: torch.Tensor) -> torch.Tensor:
    """Each row is scaled by the power of two that brings its largest value into [128, 256), and cast by torch."""
    largest = values.float().abs().amax(-1, keepdim=True)
    scale = torch.ldexp(torch.ones_like(largest), (torch.frexp(largest).exponent - 8).clamp(min=-100))
    return ((values.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)


def attend_rounded(module: Any, query: Any, key: Any, value: Any, *rest: Any, **named: Any) -> Any:
    return AttentionInterface()["sdpa"](module, query, rounded(key), rounded(value), *rest, **named)


AttentionInterface.register("rounded_kv", attend_rounded)
AttentionMaskInterface.register("rounded_kv", AttentionMaskInterface()["sdpa"])


def with_fp8_cache(model: oracle.Model) -> oracle.Model:
    model.set_attn_implementation("rounded_kv")
    return model


def with_fp8_activations(model: oracle.Model, recipe: Recipe) -> oracle.Model:
    """Rounds the input of every module that the recipe quantises."""
    for tensor in filter(recipe.format_of, list_tensors(recipe.shape, recipe.layout)):
        module = model.get_submodule(tensor.name.replace(recipe.layout.prefix, "model.").removesuffix(".weight"))
        module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


def write_widened(folder: Path, recipe: Recipe) -> Path:
    """The weights of a recipe that has only "fp8_block", in FP32."""

    def payload(tensor: Tensor) -> NDArray[Any]:
        if not recipe.format_of(tensor):
            return seeded_payload(tensor)
        parts = draw_parts(tensor, "fp8_block")
        codes = torch.from_numpy(parts["weight"][1]).view(torch.float8_e4m3fn)
        scales = torch.from_numpy(parts["weight_scale_inv"][1].view(np.int16)).view(torch.bfloat16)
        weights: NDArray[Any] = (codes.float() * scales.float().kron(torch.ones(BLOCK, BLOCK))).numpy()
        return weights

    tensors = list_tensors(recipe.shape, recipe.layout)
    widened = [replace(tensor, dtype="F32") if recipe.format_of(tensor) else tensor for tensor in tensors]
    return write_checkpoint(folder, recipe.shape, recipe.layout, payload, tensors=widened)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = oracle.load(write_checkpoint(Path(folder), *MODELS[DEFAULT_MODEL]))
        oracle.write_answers("fp8_cache", with_fp8_cache(model))


if __name__ == "__main__":
    main()
