"""What llama.cpp's converter does with the parts that qwen4_exp adds, which the gguf package does not know."""

import re
from typing import Any

import gguf
import numpy as np

from checkpoints import Floats
from parts import TABLE

BLENDS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "nextn.hyper_connection_mixer": "nextn.hc_head",
    "hyper_connection_mixer": "output_hc",
}
BLEND_TENSORS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
NAMES = {
    **{f"{blend}.{name}": f"{BLENDS[blend]}_{short}" for blend in BLENDS for name, short in BLEND_TENSORS.items()},
    **{f"self_attn.indexer.{side}_proj": f"indexer.{side}_proj" for side in "qk"},
    **{f"self_attn.indexer.{side}_layernorm": f"indexer.{side}_norm" for side in "qk"},
    **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "table": "per_layer_token_embd",
}
SIZES = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
}
HASH = {
    "layer_multipliers": "layer_multipliers",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
    "head_offsets": "ngram_heads_offsets",
}


def gguf_name(name: str) -> str | None:
    layer, module = re.findall(r"^(layers\.\d+\.)?(.*?)(?:\.weight)?$", name)[0]
    return f"{layer.replace('layers', 'blk')}{NAMES[module]}.weight" if module in NAMES else None


def convert(writer: gguf.GGUFWriter, weights: dict[str, Floats], config: dict[str, Any]) -> None:
    """Adds their keys, and cuts, joins or takes out their tensors."""
    for key, name in SIZES.items():
        writer.add_uint32(f"qwen4exp.{key}", config[name])
    ratios = [config["indexer_compress_ratio"] * (kind == "full_attention") for kind in config["layer_types"]]
    writer.add_array("qwen4exp.attention.compress_ratios", ratios)

    layer = config["ple_layer_ids"][0] - 1
    scope = f"layers.{layer}.{TABLE}"
    writer.add_array("qwen4exp.ple.layers", [layer])
    for key, name in HASH.items():
        constants = weights.pop(scope + name).tolist()
        writer.add_key_value(f"qwen4exp.ple.{key}", constants, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    shards = [f"{scope}ngram_embedding.shard_{index}.weight" for index in range(config["split_ngram_parts"])]
    weights["table.weight"] = np.concatenate([weights.pop(name) for name in shards if name in weights])
    writer.add_embedding_length_per_layer_input(weights["table.weight"].shape[1])

    for name in list(weights):
        if "index_qk_proj" in name:
            halves = np.split(weights.pop(name), [-config["indexer_head_dim"]])
            weights[name.replace("index_qk", "q")], weights[name.replace("index_qk", "k")] = halves
        elif "fc_embedding" in name:
            both = weights.pop(name), weights.pop(name.replace("fc_embedding", "fc_hidden"))
            weights[name.replace("fc_embedding", "eh_proj")] = np.concatenate(both, axis=1)
