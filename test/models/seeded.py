"""The seeded checkpoints that tests serve, and transformers' recorded answers for them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from checkpoints import Layout, Shape, Vision
from parts import Parts

EXPECTED = Path(__file__).parent / "expected"
TOLERANCE = 0.002  # Of a log-probability on the CPU, against transformers in FP32.

MODELS = {
    # The published 0.8B's tensor names, types and file names, vision tower and MTP head included.
    "ratio1_tied_published": (
        Shape(layers=24, ffn=256, query_heads=4, kv_heads=1, key_heads=2, value_heads=2),
        Layout(vision=Vision(depth=12, width=16, ffn=32, heads=2)),
    ),
    "ratio1_untied_flat_f16": (
        Shape(query_heads=2, kv_heads=2, key_heads=2, value_heads=2, tied=False),
        Layout(nested_config=False, dtype="F16", shards=0, mtp=False),
    ),
    "ratio2_tied_sharded": (
        Shape(hidden=256, query_heads=8, kv_heads=2, key_heads=2, value_heads=4),
        Layout(shards=3),
    ),
    "ratio2_untied_text_only_f32": (
        Shape(layers=8, key_heads=2, value_heads=4, tied=False),
        Layout(nested_config=False, prefix="model.", dtype="F32", shards=0, mtp=False),
    ),
    "ratio3_tied_text_only": (
        Shape(query_heads=6, kv_heads=1, key_heads=2, value_heads=6),
        Layout(nested_config=False, prefix="model.", shards=2, mtp=False),
    ),
    "ratio3_untied_sharded_f16": (
        Shape(hidden=256, query_heads=12, kv_heads=2, key_heads=2, value_heads=6, tied=False),
        Layout(dtype="F16", shards=2),
    ),
    "experts_fused_sharded": (
        Shape(ffn=64, key_heads=2, value_heads=4, tied=False, experts=16, chosen_experts=4),
        Layout(shards=2),
    ),
    # The 397B-A17B's heads, and as many experts for each token.
    "experts_apart_flat_397b_heads": (
        Shape(hidden=64, ffn=32, query_heads=32, key_heads=16, value_heads=64, experts=24, chosen_experts=10),
        Layout(nested_config=False, prefix="model.", shards=0, mtp=False, fused_experts=False),
    ),
    # Its attention is sparse from token 36 on.
    "flash_next": (
        Shape(layers=8, ffn=64, key_heads=2, value_heads=6, tied=False, experts=16, chosen_experts=4, parts=Parts()),
        Layout(shards=2),
    ),
    # No number of the parts is the published one.
    "flash_next_other_sizes": (
        Shape(
            hidden=96,
            ffn=32,
            key_heads=2,
            value_heads=2,
            experts=4,
            chosen_experts=2,
            parts=Parts(
                streams=3,
                rank=24,
                ngram_layer=0,
                ngram_width=72,
                longest_ngram=4,
                heads_per_ngram=2,
                taps=3,
                head_rows=50,
                shards=1,
                index_heads=2,
                index_dim=72,
                group_tokens=3,
                budget=45,
            ),
        ),
        Layout(nested_config=False, prefix="model.", dtype="F32", shards=0, mtp=False, fused_experts=False),
    ),
}
DEFAULT_MODEL = "ratio2_tied_sharded"
EXPERTS_MODEL = "experts_fused_sharded"
FLASH_MODEL = "flash_next"
# With a recorded MTP head.
DRAFTING_MODELS = [DEFAULT_MODEL, "ratio3_untied_sharded_f16", EXPERTS_MODEL, FLASH_MODEL]
DRAFTS = 3


@dataclass(frozen=True)
class Expected:
    """A prompt and its greedy continuation, in which no choice is within twice the tolerance of a tie."""

    prompt: list[int]
    prompt_logprobs: list[float]  # Of every prompt token but the first.
    likeliest_logprobs: list[float]  # Of the likeliest token at those positions.
    output: list[int]
    output_logprobs: list[float]


def load_expected(name: str) -> Expected:
    return Expected(**json.loads((EXPECTED / f"{name}.json").read_text()))


def random_tokens(count: int, seed: int, vocabulary: int = Shape.vocabulary) -> list[int]:
    return [int(token) for token in np.random.RandomState(seed).randint(vocabulary, size=count)]


def edge_lengths(*sizes: int) -> list[int]:
    """Prompt lengths that could pass for a decode or verify step, alone or as what a page or chunk leaves over."""
    return [*range(1, 21), *(size + offset for size in sizes for offset in range(-2, 13))]
