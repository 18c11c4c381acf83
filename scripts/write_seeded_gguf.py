#!/usr/bin/env python3
"""Writes a BF16 GGUF of a dense model's shape, with seeded weights and no tokenizer, for llama-bench to time."""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Shapes = dict[str, tuple[int, ...]]


def describe(writer: Any, config: dict[str, Any]) -> None:
    rope = config["rope_parameters"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def deltanet_shapes(config: dict[str, Any]) -> Shapes:
    hidden, heads, dim = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = (2 * config["linear_num_key_heads"] + heads) * dim
    return {
        "attn_qkv.weight": (channels, hidden),
        "attn_gate.weight": (heads * dim, hidden),
        "ssm_conv1d.weight": (channels, config["linear_conv_kernel_dim"]),
        "ssm_alpha.weight": (heads, hidden),
        "ssm_beta.weight": (heads, hidden),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (dim,),
        "ssm_out.weight": (hidden, heads * dim),
    }


def attention_shapes(config: dict[str, Any]) -> Shapes:
    hidden, dim = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    return {
        "attn_q.weight": (2 * queries, hidden),
        "attn_k.weight": (keys, hidden),
        "attn_v.weight": (keys, hidden),
        "attn_q_norm.weight": (dim,),
        "attn_k_norm.weight": (dim,),
        "attn_output.weight": (hidden, queries),
    }


def model_shapes(config: dict[str, Any], tied: bool) -> Shapes:
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    shapes: Shapes = {"token_embd.weight": (config["vocab_size"], hidden), "output_norm.weight": (hidden,)}
    if not tied:
        shapes["output.weight"] = shapes["token_embd.weight"]
    every_layer: Shapes = {
        "attn_norm.weight": (hidden,),
        "post_attention_norm.weight": (hidden,),
        "ffn_gate.weight": (ffn, hidden),
        "ffn_up.weight": (ffn, hidden),
        "ffn_down.weight": (hidden, ffn),
    }
    for layer, kind in enumerate(config["layer_types"]):
        mixer = attention_shapes(config) if kind == "full_attention" else deltanet_shapes(config)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in (every_layer | mixer).items()}
    return shapes


def add_seeded(writer: Any, name: str, shape: tuple[int, ...], random: np.random.Generator) -> None:
    values = random.random(shape, dtype=np.float32) - 0.5
    if name.endswith("ssm_a"):
        writer.add_tensor(name, values / 10 - 0.05)  # a decay rate is negative
    elif len(shape) == 1:
        writer.add_tensor(name, values + 1)
    elif "conv1d" in name:
        writer.add_tensor(name, values)
    else:
        values *= (12 / shape[1]) ** 0.5
        upper_halves = (values.view(np.uint32) >> 16).astype(np.uint16)
        writer.add_tensor(name, upper_halves, raw_dtype=gguf.GGMLQuantizationType.BF16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a published config.json")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    published = json.loads(arguments.config.read_text())
    config = published.get("text_config", published)

    writer = gguf.GGUFWriter(arguments.output, "qwen35")
    describe(writer, config)
    random = np.random.default_rng(0)
    for name, shape in model_shapes(config, published.get("tie_word_embeddings", False)).items():
        add_seeded(writer, name, shape, random)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
