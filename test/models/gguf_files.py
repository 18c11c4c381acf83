"""Converts a checkpoint to GGUF as llama.cpp does. The gguf package names, quantises and writes the tensors."""

import enum
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize

import gguf_parts
from checkpoints import ATTENTION_HEAD_DIM, CONV_WIDTH, DELTANET_HEAD_DIM, ROTARY_DIM, Floats

Weights = dict[str, Floats]
Bytes = NDArray[np.uint8]
# Gives a matrix's type and its bytes, from GGUF's name for it and its values.
Encoder = Callable[[str, Floats], tuple[str, NDArray[Any]]]

# What the gguf package lacks. A block of Q2_0 is an F16 scale and 64 codes of two bits, the first lowest.
LaterType = enum.IntEnum("LaterType", {"Q2_0": 42})
TYPES: dict[str, Any] = {**gguf.GGMLQuantizationType.__members__, **LaterType.__members__}
gguf.GGML_QUANT_SIZES[TYPES["Q2_0"]] = 64, 18

# For each quantised type, where in a block its F16 scale and minimum are, and the code that the minimum should offset.
BLOCK_SCALES: dict[str, tuple[int, float | None]] = {
    "Q2_0": (0, None),
    "Q4_0": (0, None),
    "Q4_1": (0, -7.5),
    "Q5_0": (0, None),
    "Q5_1": (0, -15.5),
    "Q8_0": (0, None),
    "Q2_K": (80, 1.5),
    "Q3_K": (108, None),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, None),
    "IQ2_XXS": (0, None),
    "IQ2_XS": (0, None),
    "IQ2_S": (0, None),
    "IQ3_XXS": (0, None),
    "IQ3_S": (0, None),
    "IQ4_NL": (0, None),
    "IQ4_XS": (0, None),
    "MXFP4": (0, None),
}

# What the converter calls the draft head's own tensors, in the layer after the last.
DRAFT_HEAD = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}

# Later converters stack these.
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def text_name(name: str, layers: int) -> str:
    if not name.startswith("mtp."):
        return re.sub(r"^model\.(language_model\.)?", "", name)
    module, rest = name.split(".", 2)[1:]
    if module == "layers":
        return name.replace("mtp.layers.0.", f"layers.{layers}.")
    return f"layers.{layers}.nextn.{DRAFT_HEAD.get(module, module)}.{rest}"


def read_weights(folder: Path, layers: int, mtp: bool) -> Weights:
    """The text model's, with no prefix."""
    weights = {}
    for path in folder.glob("*.safetensors"):
        for name, entry in deserialize(path.read_bytes()):
            stored = np.frombuffer(entry["data"], np.uint8)
            values = stored.view("<i8") if entry["dtype"] == "I64" else decode(entry["dtype"], stored)
            if not name.startswith("model.visual.") and (mtp or not name.startswith("mtp.")):
                weights[text_name(name, layers)] = values.reshape(entry["shape"])
    return dict(sorted(weights.items()))


def stack_experts(weights: Weights, experts: int) -> Weights:
    stacked = {name: values for name, values in weights.items() if not re.search(r"experts\.\d", name)}
    for name in [name for name in weights if ".experts.0." in name]:
        each = [weights[name.replace(".experts.0.", f".experts.{expert}.")] for expert in range(experts)]
        stacked[name.replace(".experts.0.", ".experts.")] = np.stack(each)
    return stacked


def tile(values: Floats, config: dict[str, Any], axis: int = 0) -> Floats:
    key_heads = config["linear_num_key_heads"]
    heads = np.split(values, config["linear_num_value_heads"], axis)
    ratio = len(heads) // key_heads
    return np.concatenate([heads[key * ratio + i] for i in range(ratio) for key in range(key_heads)], axis)


def convert(name: str, values: Floats, config: dict[str, Any]) -> Floats:
    keys = 2 * config["linear_num_key_heads"] * DELTANET_HEAD_DIM
    if "linear_attn.conv1d" in name or "in_proj_qkv" in name:
        return np.concatenate([values[:keys], tile(values[keys:], config)]).squeeze()
    if name.endswith("A_log"):
        return -np.exp(tile(values, config))
    if "in_proj_" in name or name.endswith("dt_bias"):
        return tile(values, config)
    if "out_proj" in name:
        return tile(values, config, axis=1)
    if (name.endswith("norm.weight") and "linear_attn" not in name) or ".ple.norm_" in name:
        return values + 1
    return values.squeeze()


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any], draft_layers: int) -> None:
    writer.add_block_count(config["num_hidden_layers"] + draft_layers)
    if draft_layers:
        writer.add_nextn_predict_layers(draft_layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(ATTENTION_HEAD_DIM)
    writer.add_value_length(ATTENTION_HEAD_DIM)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_rope_dimension_count(ROTARY_DIM)
    writer.add_rope_dimension_sections([*config["rope_parameters"]["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(CONV_WIDTH)
    writer.add_ssm_state_size(DELTANET_HEAD_DIM)
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * DELTANET_HEAD_DIM)
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    else:
        writer.add_feed_forward_length(config["intermediate_size"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, vocabulary: int) -> None:
    source = json.loads((folder / "tokenizer.json").read_text())
    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(vocabulary)]
    for text, index in source["model"]["vocab"].items():
        tokens[index] = text, gguf.TokenType.NORMAL
    for added in source["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["content"].startswith("<|") else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    texts = [text for text, _ in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(texts)
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([" ".join(pair) for pair in source["model"]["merges"]])
    writer.add_eos_token_id(texts.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template((folder / "chat_template.jinja").read_text())


def is_matrix(name: str, values: Floats) -> bool:
    """What llama.cpp would quantise."""
    return values.ndim > 1 and "conv1d" not in name and not name.endswith("mlp.gate.weight")


def decode_q2_0(stored: Bytes) -> Floats:
    blocks = stored.reshape(-1, 18)
    codes = np.stack([blocks[:, 2:] >> shift & 3 for shift in (0, 2, 4, 6)], axis=-1).reshape(-1, 64)
    weights: Floats = (codes.astype("<f4") - 1) * blocks[:, :2].view("<f2")
    return weights.reshape(*stored.shape[:-1], -1)


def decode(type_name: str, stored: NDArray[Any]) -> Floats:
    decoded: Floats = decode_q2_0(stored) if type_name == "Q2_0" else gguf.dequantize(stored, TYPES[type_name])
    return decoded


def random_blocks(type_name: str, name: str, dims: tuple[int, ...]) -> Bytes:
    """The package cannot quantise to most types. These are any bytes, but for scales that keep a product's size."""
    values, size = gguf.GGML_QUANT_SIZES[TYPES[type_name]]
    random = np.random.RandomState(zlib.crc32(name.encode()))
    blocks = random.randint(256, size=(int(np.prod(dims)) // values, size), dtype=np.uint8)
    place, middle = BLOCK_SCALES[type_name]

    def set_scales(scales: NDArray[Any]) -> None:
        if type_name == "MXFP4":
            blocks[:, 0] = 127 + np.round(np.log2(np.abs(scales)))
            return
        stored = np.stack([scales, scales * middle] if middle else [scales], axis=1).astype("<f2").view(np.uint8)
        blocks[:, place : place + stored.shape[1]] = stored

    scales = random.uniform(0.5, 1.5, len(blocks)) * random.choice([-1, 1], len(blocks))
    set_scales(scales)
    set_scales(scales / decode(type_name, blocks[:64]).std() / np.sqrt(dims[-1]))
    return blocks.reshape(*dims[:-1], -1)


def gguf_name(name: str, names: gguf.TensorNameMap) -> str:
    if own := gguf_parts.gguf_name(name):
        return own
    if ".nextn." in name:
        return name.replace("layers.", "blk.")
    known_as = re.sub(r"(experts\.\w+_proj)$", r"\1.weight", name).replace("dt_bias", "dt_proj.bias")
    found = names.get_name(known_as if "lm_head" in name else f"model.{known_as}", (".weight", ".bias"))
    assert found, name
    return found


def merge_pairs(tensors: dict[str, tuple[Floats, bool]]) -> None:
    for merged, (top, bottom) in MERGED.items():
        for name in [name for name in tensors if name.endswith(f".{top}.weight")]:
            halves = [tensors.pop(name)[0], tensors.pop(name.replace(top, bottom))[0]]
            tensors[name.replace(top, merged)] = np.concatenate(halves), True


def write_gguf(
    path: Path,
    folder: Path,
    matrices: str | Encoder,
    tensors_each: int = 0,
    change: Callable[[gguf.GGUFWriter], object] = lambda _: None,
    mtp: bool = True,
    merged: bool = False,
) -> Path:
    """Gives the first file. `matrices` may be a type. With `tensors_each` there are several files, and the first holds
    only the metadata. With `mtp` it has the draft head, if the folder does."""
    root = json.loads((folder / "config.json").read_text())
    config = root.get("text_config", root)
    architecture = gguf.MODEL_ARCH.QWEN35MOE if "num_experts" in config else gguf.MODEL_ARCH.QWEN35
    layers = config["num_hidden_layers"]
    weights = read_weights(folder, layers, mtp)
    names = gguf.get_tensor_name_map(architecture, layers + 1)
    has_parts = "hc_count" in config
    family = "qwen4exp" if has_parts else gguf.MODEL_ARCH_NAMES[architecture]
    writer = gguf.GGUFWriter(path, family, split_max_tensors=tensors_each, small_first_shard=tensors_each > 0)
    if has_parts:
        gguf_parts.convert(writer, weights, config)
    add_shape(writer, config, draft_layers=int(f"layers.{layers}.nextn.eh_proj.weight" in weights))
    add_tokenizer(writer, folder, config["vocab_size"])
    tensors = {}
    for name, original in stack_experts(weights, config.get("num_experts", 0)).items():
        values = convert(name, original, config)
        tensors[gguf_name(name, names)] = values, is_matrix(name, values)
    if merged:
        merge_pairs(tensors)
    for stored_name, (values, quantisable) in tensors.items():
        choice = matrices if quantisable else "F32"
        if isinstance(choice, str):
            type_name, stored = choice, gguf.quantize(values, gguf.GGMLQuantizationType[choice])
        else:
            type_name, stored = choice(stored_name, values)
        writer.add_tensor(stored_name, stored, raw_dtype=TYPES[type_name])
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(writer.format_shard_names(path)[0])


def write_twins(folder: Path, type_of: Callable[[str], str]) -> tuple[Path, Path]:
    """A file of random blocks, and one of what they decode to. `type_of` takes a matrix's name."""

    def quantised(name: str, values: Floats) -> tuple[str, NDArray[Any]]:
        type_name = type_of(name)
        return type_name, values if type_name == "F32" else random_blocks(type_name, name, values.shape)

    return (
        write_gguf(folder / "quantised.gguf", folder, quantised),
        write_gguf(folder / "decoded.gguf", folder, lambda *both: ("F32", decode(*quantised(*both)))),
    )
