"""Writes checkpoints of any shape and file layout, with numpy alone."""

import json
import math
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parts import Parts

TEST_MODEL = Path(__file__).parent / "tiny"
TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
INDEX_FILE = "model.safetensors.index.json"

ATTENTION_HEAD_DIM = 256
DELTANET_HEAD_DIM = 128
CONV_WIDTH = 4
ATTENTION_INTERVAL = 4
ROTARY_DIM = 64
ROPE_THETA = 10_000_000
NORM_EPSILON = 1e-6
END_OF_TEXT = 960  # The test model's first added token. Seeded checkpoints borrow its tokenizer.

NORM_SPREAD = 0.3
TYPE_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "F8_E5M2": 1, "U8": 1, "I8": 1, "I32": 4, "I64": 8}
TYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

Floats = NDArray[np.float32]
Dims = tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    """The sizes that differ between models. The defaults are the test model's."""

    layers: int = 4
    hidden: int = 128
    ffn: int = 512
    query_heads: int = 4
    kv_heads: int = 2
    key_heads: int = 4
    value_heads: int = 8
    vocabulary: int = 1024
    tied: bool = True
    experts: int = 0  # With any, `ffn` is the width of each, and of the shared one.
    chosen_experts: int = 0
    parts: Parts | None = None  # With them it is a qwen4_exp, which has experts.


@dataclass(frozen=True)
class Vision:
    """The sizes of a vision tower, which a text server has to step over."""

    depth: int
    width: int
    ffn: int
    heads: int


@dataclass(frozen=True)
class Layout:
    """How a model is laid out in files. The defaults are those of a published checkpoint."""

    nested_config: bool = True
    prefix: str = "model.language_model."
    dtype: str = "BF16"
    shards: int = 1  # 0 is a lone model.safetensors with no index.
    mtp: bool = True
    vision: Vision | None = None
    fused_experts: bool = True


@dataclass(frozen=True)
class Tensor:
    """One entry of a safetensors header."""

    name: str
    dims: Dims
    dtype: str
    integers: tuple[int, ...] = ()  # Its values, if they are not drawn.

    @property
    def size(self) -> int:
        return math.prod(self.dims) * TYPE_BYTES[self.dtype]


PUBLISHED_VOCABULARY = 248_320
PUBLISHED_SHAPES = {
    "0.8B": Shape(24, 1024, 3584, 8, 2, 16, 16, PUBLISHED_VOCABULARY, tied=True),
    "4B": Shape(32, 2560, 9216, 16, 4, 16, 32, PUBLISHED_VOCABULARY, tied=True),
    "9B": Shape(32, 4096, 12288, 16, 4, 16, 32, PUBLISHED_VOCABULARY, tied=False),
    "35B-A3B": Shape(40, 2048, 512, 16, 2, 16, 32, PUBLISHED_VOCABULARY, tied=False, experts=256, chosen_experts=8),
    "Flash-Next": Shape(
        48,
        2560,
        640,
        24,
        2,
        16,
        48,
        PUBLISHED_VOCABULARY,
        tied=False,
        experts=512,
        chosen_experts=10,
        parts=Parts(rank=320, ngram_width=2560, head_rows=20_000_000, shards=128, budget=2048),
    ),
}


def is_attention(layer: int) -> bool:
    return layer % ATTENTION_INTERVAL == ATTENTION_INTERVAL - 1


def _ffn_config(shape: Shape) -> dict[str, Any]:
    if not shape.experts:
        return {"intermediate_size": shape.ffn}
    return {
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.chosen_experts,
        "moe_intermediate_size": shape.ffn,
        "shared_expert_intermediate_size": shape.ffn,
    }


def family(shape: Shape) -> tuple[str, str]:
    """Its model_type, and what transformers' class names start with."""
    if shape.parts:
        return "qwen4_exp", "Qwen4Exp"
    return ("qwen3_5_moe", "Qwen3_5Moe") if shape.experts else ("qwen3_5", "Qwen3_5")


def text_config(shape: Shape, layout: Layout) -> dict[str, Any]:
    return {
        "model_type": f"{family(shape)[0]}_text",
        "dtype": TYPE_NAMES[layout.dtype],
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        **_ffn_config(shape),
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPSILON,
        "tie_word_embeddings": shape.tied,
        "eos_token_id": END_OF_TEXT,
        "max_position_embeddings": 262_144,
        "num_hidden_layers": shape.layers,
        "full_attention_interval": ATTENTION_INTERVAL,
        "layer_types": ["full_attention" if is_attention(i) else "linear_attention" for i in range(shape.layers)],
        "num_attention_heads": shape.query_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": ATTENTION_HEAD_DIM,
        "attention_bias": False,
        "attn_output_gate": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": ROPE_THETA,
            "partial_rotary_factor": ROTARY_DIM / ATTENTION_HEAD_DIM,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "linear_num_key_heads": shape.key_heads,
        "linear_num_value_heads": shape.value_heads,
        "linear_key_head_dim": DELTANET_HEAD_DIM,
        "linear_value_head_dim": DELTANET_HEAD_DIM,
        "linear_conv_kernel_dim": CONV_WIDTH,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": int(layout.mtp),
        "mtp_use_dedicated_embeddings": False,
        **(shape.parts.config() if shape.parts else {}),
    }


def config(shape: Shape, layout: Layout) -> dict[str, Any]:
    model_type, stem = family(shape)
    if not layout.nested_config:
        return {"architectures": [f"{stem}ForCausalLM"], **text_config(shape, layout)}
    nested = {
        "architectures": [f"{stem}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": shape.tied,
        "text_config": text_config(shape, layout),
    }
    if layout.vision:
        nested["vision_config"] = {
            "depth": layout.vision.depth,
            "hidden_size": layout.vision.width,
            "intermediate_size": layout.vision.ffn,
            "num_heads": layout.vision.heads,
            "out_hidden_size": shape.hidden,
        }
    return nested


def _under(prefix: str, tensors: dict[str, Dims]) -> dict[str, Dims]:
    return {prefix + name: dims for name, dims in tensors.items()}


def _deltanet_dims(shape: Shape) -> dict[str, Dims]:
    values = shape.value_heads * DELTANET_HEAD_DIM
    channels = 2 * shape.key_heads * DELTANET_HEAD_DIM + values
    return {
        "linear_attn.in_proj_qkv.weight": (channels, shape.hidden),
        "linear_attn.in_proj_z.weight": (values, shape.hidden),
        "linear_attn.in_proj_a.weight": (shape.value_heads, shape.hidden),
        "linear_attn.in_proj_b.weight": (shape.value_heads, shape.hidden),
        "linear_attn.conv1d.weight": (channels, 1, CONV_WIDTH),
        "linear_attn.A_log": (shape.value_heads,),
        "linear_attn.dt_bias": (shape.value_heads,),
        "linear_attn.norm.weight": (DELTANET_HEAD_DIM,),
        "linear_attn.out_proj.weight": (shape.hidden, values),
    }


def _attention_dims(shape: Shape) -> dict[str, Dims]:
    queries, keys = shape.query_heads * ATTENTION_HEAD_DIM, shape.kv_heads * ATTENTION_HEAD_DIM
    return {
        "self_attn.q_proj.weight": (2 * queries, shape.hidden),
        "self_attn.k_proj.weight": (keys, shape.hidden),
        "self_attn.v_proj.weight": (keys, shape.hidden),
        "self_attn.q_norm.weight": (ATTENTION_HEAD_DIM,),
        "self_attn.k_norm.weight": (ATTENTION_HEAD_DIM,),
        "self_attn.o_proj.weight": (shape.hidden, queries),
        **(shape.parts.indexer_dims(shape.hidden) if shape.parts else {}),
    }


def _ffn_dims(shape: Shape) -> dict[str, Dims]:
    return {
        "gate_proj.weight": (shape.ffn, shape.hidden),
        "up_proj.weight": (shape.ffn, shape.hidden),
        "down_proj.weight": (shape.hidden, shape.ffn),
    }


def _mixture_dims(shape: Shape, layout: Layout) -> dict[str, Dims]:
    dims: dict[str, Dims] = {
        "gate.weight": (shape.experts, shape.hidden),
        "shared_expert_gate.weight": (1, shape.hidden),
        **_under("shared_expert.", _ffn_dims(shape)),
    }
    if layout.fused_experts:
        dims["experts.gate_up_proj"] = (shape.experts, 2 * shape.ffn, shape.hidden)
        dims["experts.down_proj"] = (shape.experts, shape.hidden, shape.ffn)
    else:
        for expert in range(shape.experts):
            dims |= _under(f"experts.{expert}.", _ffn_dims(shape))
    return dims


def _connection_dims(shape: Shape, norm: str, blend: str, gains: bool = True) -> dict[str, Dims]:
    if shape.parts:
        return _under(f"{blend}.", shape.parts.connection_dims(shape.hidden, gains))
    return {f"{norm}.weight": (shape.hidden,)}


def _last_connection_dims(shape: Shape) -> dict[str, Dims]:
    return _connection_dims(shape, "norm", "hyper_connection_mixer", gains=False)


def _layer_dims(shape: Shape, layout: Layout, attention: bool) -> dict[str, Dims]:
    return {
        **_connection_dims(shape, "input_layernorm", "attn_hyper_connection"),
        **(_attention_dims(shape) if attention else _deltanet_dims(shape)),
        **_connection_dims(shape, "post_attention_layernorm", "mlp_hyper_connection"),
        **_under("mlp.", _mixture_dims(shape, layout) if shape.experts else _ffn_dims(shape)),
    }


def _mtp_dims(shape: Shape, layout: Layout) -> dict[str, Dims]:
    first: dict[str, Dims] = {"fc.weight": (shape.hidden, 2 * shape.hidden)}
    if shape.parts:
        first = dict.fromkeys(("fc_embedding.weight", "fc_hidden.weight"), (shape.hidden, shape.hidden))
    return {
        "pre_fc_norm_embedding.weight": (shape.hidden,),
        "pre_fc_norm_hidden.weight": (shape.hidden * (shape.parts.streams if shape.parts else 1),),
        **first,
        **_under("layers.0.", _layer_dims(shape, layout, attention=True)),
        **_last_connection_dims(shape),
    }


def _vision_dims(shape: Shape, vision: Vision) -> dict[str, Dims]:
    width = vision.width
    block: dict[str, Dims] = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.linear_fc1": (vision.ffn, width),
        "mlp.linear_fc2": (width, vision.ffn),
    }
    modules: dict[str, Dims] = {
        "patch_embed.proj": (width, 3, 2, 16, 16),
        "merger.norm": (width,),
        "merger.linear_fc1": (4 * width, 4 * width),
        "merger.linear_fc2": (shape.hidden, 4 * width),
    }
    for index in range(vision.depth):
        modules |= _under(f"blocks.{index}.", block)
    tensors: dict[str, Dims] = {"pos_embed.weight": (48 * 48, width)}
    for name, dims in modules.items():
        tensors |= {f"{name}.weight": dims, f"{name}.bias": dims[:1]}
    return tensors


def list_tensors(shape: Shape, layout: Layout) -> list[Tensor]:
    dims: dict[str, Dims] = {f"{layout.prefix}embed_tokens.weight": (shape.vocabulary, shape.hidden)}
    for layer in range(shape.layers):
        dims |= _under(f"{layout.prefix}layers.{layer}.", _layer_dims(shape, layout, is_attention(layer)))
    dims |= _under(layout.prefix, _last_connection_dims(shape))
    constants: list[Tensor] = []
    if shape.parts:
        scope = f"{layout.prefix}layers.{shape.parts.ngram_layer}."
        dims |= _under(scope, shape.parts.ngram_dims(shape.hidden))
        for name, values in shape.parts.hash_constants(shape.vocabulary).items():
            constants.append(Tensor(scope + name, (len(values),), "I64", tuple(values)))
    if not shape.tied:
        dims["lm_head.weight"] = (shape.vocabulary, shape.hidden)
    if layout.mtp:
        dims |= _under("mtp.", _mtp_dims(shape, layout))
    if layout.vision:
        dims |= _under("model.visual.", _vision_dims(shape, layout.vision))
    always_f32 = ("A_log", "linear_attn.norm.weight")
    drawn = [Tensor(name, dims[name], "F32" if name.endswith(always_f32) else layout.dtype) for name in dims]
    return drawn + constants


def value_range(tensor: Tensor) -> tuple[float, float]:
    """The interval that a seeded tensor is drawn from.

    The usual initialisation forgets within a few tokens and leaves the norms at one, which hides faults in the
    recurrent state and in the norms. These ranges give slow decays, uneven norms and activations of order one.
    """
    if tensor.name.endswith("A_log"):
        return -6.0, 0.0
    if tensor.name.endswith("dt_bias"):
        return -2.0, 1.0
    centre = 1.0 if tensor.name.endswith("linear_attn.norm.weight") else 0.0
    deviation = NORM_SPREAD if len(tensor.dims) == 1 else 1 / math.sqrt(tensor.dims[-1])
    return centre - math.sqrt(3) * deviation, centre + math.sqrt(3) * deviation


def seed_of(tensor: Tensor) -> int:
    return zlib.crc32(f"{tensor.name}{tensor.dims}".encode())


def draw(tensor: Tensor) -> Floats:
    # RandomState's stream is frozen across numpy releases, and the committed oracle outputs depend on it.
    return np.random.RandomState(seed_of(tensor)).uniform(*value_range(tensor), tensor.dims).astype(np.float32)


def encode(values: Floats, dtype: str) -> NDArray[Any]:
    """Rounds to nearest even; BF16 comes back as its bits."""
    if dtype == "BF16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")
    return values.astype("<f2" if dtype == "F16" else "<f4")


def seeded_payload(tensor: Tensor) -> NDArray[Any]:
    return np.array(tensor.integers, "<i8") if tensor.integers else encode(draw(tensor), tensor.dtype)


Payload = Callable[[Tensor], NDArray[Any]]


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_safetensors(path: Path, tensors: list[Tensor], payload: Payload) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        header[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.dims,
            "data_offsets": [offset, offset + tensor.size],
        }
        offset += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            file.write(payload(tensor).data)


def split_into_files(tensors: list[Tensor], layout: Layout) -> Iterator[tuple[str, list[Tensor]]]:
    """Deals tensors out in turn, so that every layer is spread over the shards."""
    if layout.shards == 0:
        yield "model.safetensors", tensors
    for shard in range(layout.shards):
        yield f"model.safetensors-{shard + 1:05}-of-{layout.shards:05}.safetensors", tensors[shard :: layout.shards]


def write_without_weights(folder: Path, shape: Shape, layout: Layout | None = None) -> Path:
    """A config and the test model's tokenizer, which is enough for `--load-format dummy`."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder.resolve() != TEST_MODEL.resolve():
        for name in TEXT_FILES:
            shutil.copyfile(TEST_MODEL / name, folder / name)
    write_json(folder / "config.json", config(shape, layout or Layout()))
    return folder


def write_checkpoint(
    folder: Path,
    shape: Shape,
    layout: Layout,
    payload: Payload = seeded_payload,
    writers: int = 1,
    tensors: list[Tensor] | None = None,
) -> Path:
    """Writes a folder that can be served, with the test model's tokenizer and chat template. Several `writers` each
    take a shard, and call `payload` at once. `tensors` replace the shape's own."""
    write_without_weights(folder, shape, layout)
    tensors = tensors or list_tensors(shape, layout)
    files = dict(split_into_files(tensors, layout))
    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(lambda name: write_safetensors(folder / name, files[name], payload), files))
    if layout.shards:
        weight_map = {tensor.name: name for name, members in files.items() for tensor in members}
        total_size = sum(tensor.size for tensor in tensors)
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    return folder
