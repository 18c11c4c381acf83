"""The model's forward pass in PyTorch, arranged for training a narrow model fast: fixed shapes and no host reads."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from checkpoints import (
    ATTENTION_HEAD_DIM,
    CONV_WIDTH,
    DELTANET_HEAD_DIM,
    NORM_EPSILON,
    ROPE_THETA,
    ROTARY_DIM,
    Layout,
    Shape,
    is_attention,
)

CHUNK = 64  # Sequence lengths are multiples of this.


def rms(x: Tensor, epsilon: float = NORM_EPSILON) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=epsilon)


def unit_lower_inverse(lower: Tensor) -> Tensor:
    """Inverts I + lower, for strictly lower triangular matrices, with batched products alone."""
    index = torch.arange(CHUNK, device=lower.device)
    identity = torch.eye(CHUNK, device=lower.device)
    # The highest bit in which row and column differ is the size of the two diagonal blocks that an entry joins.
    differing = index[:, None] ^ index
    with torch.no_grad():
        inverse = identity - lower * (differing == 1)
        for bit in range(1, CHUNK.bit_length() - 1):
            inverse = inverse - inverse @ (lower * (differing >> bit == 1)) @ inverse
    # One Newton step leaves the value as it is, and has exactly the inverse's gradient.
    return 2 * inverse - inverse @ (identity + lower) @ inverse


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """The chunked gated delta rule from a zero state.

    q and k are [chunk, batch, key head, 1, CHUNK, dim]. v and the result are [chunk, batch, key head, ratio, CHUNK,
    dim]. beta and log_decay are FP32, shaped as v without its last axis.
    """
    dtype = v.dtype
    total = log_decay.cumsum(-1)
    future = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=v.device).triu(1)
    decay = (total[..., :, None] - total[..., None, :]).masked_fill(future, -math.inf).exp()
    mix = unit_lower_inverse(((k @ k.mT) * decay * beta[..., None]).tril(-1)) * beta[..., None, :]
    from_start = total.exp()
    fresh = mix.to(dtype) @ v
    readers = (mix * from_start[..., None, :]).to(dtype) @ k
    writers = k * decay[..., -1, :, None].to(dtype)
    kept = from_start[..., -1, None, None].to(dtype)

    state = v.new_zeros(*v.shape[1:4], DELTANET_HEAD_DIM, DELTANET_HEAD_DIM)
    states, updates = [], []
    for chunk_fresh, reader, writer, keep in zip(fresh, readers, writers, kept, strict=True):
        states.append(state)
        updates.append(chunk_fresh - reader @ state)
        state = torch.addcmul(writer.mT @ updates[-1], state, keep)
    carried = (q * from_start[..., None].to(dtype)) @ torch.stack(states)
    return carried + ((q @ k.mT) * decay).to(dtype) @ torch.stack(updates)


def rotate(x: Tensor) -> Tensor:
    """RoPE on [batch, head, token, dim]."""
    pairs = ROTARY_DIM // 2
    frequencies = torch.exp(torch.arange(pairs, device=x.device) * (-math.log(ROPE_THETA) / pairs))
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second, rest = x.split([pairs, pairs, ATTENTION_HEAD_DIM - ROTARY_DIM], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


class Network:
    """A tied model with its MTP head, over FP32 weights under their published names. Products run in `dtype`."""

    def __init__(self, shape: Shape, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        self.shape = shape
        self.weights = weights
        self.dtype = dtype

    def logits(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """At each position t, the logits of token t + 1, and the MTP head's logits of token t + 2."""
        prefix = Layout.prefix
        table = self.weights[f"{prefix}embed_tokens.weight"]
        x = embedded = functional.embedding(tokens, table)
        for layer in range(self.shape.layers):
            x = self.layer(x, f"{prefix}layers.{layer}.", is_attention(layer))
        hidden = self.norm(x, f"{prefix}norm")
        following = self.norm(embedded.roll(-1, 1), "mtp.pre_fc_norm_embedding")
        x = self.linear(torch.cat([following, self.norm(hidden, "mtp.pre_fc_norm_hidden")], -1), "mtp.fc").float()
        draft = self.norm(self.layer(x, "mtp.layers.0.", attention=True), "mtp.norm")
        return self.linear(hidden, f"{prefix}embed_tokens"), self.linear(draft, f"{prefix}embed_tokens")

    def linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"].to(self.dtype))

    def norm(self, x: Tensor, name: str) -> Tensor:
        scale = (1 + self.weights[f"{name}.weight"]).to(x.dtype)
        return functional.rms_norm(x, scale.shape, scale, NORM_EPSILON).to(self.dtype)

    def layer(self, x: Tensor, name: str, attention: bool) -> Tensor:
        h = self.norm(x, f"{name}input_layernorm")
        x = x + (self.attention(h, f"{name}self_attn.") if attention else self.deltanet(h, f"{name}linear_attn."))
        h = self.norm(x, f"{name}post_attention_layernorm")
        inner = functional.silu(self.linear(h, f"{name}mlp.gate_proj")) * self.linear(h, f"{name}mlp.up_proj")
        return x + self.linear(inner, f"{name}mlp.down_proj")

    def attention(self, h: Tensor, name: str) -> Tensor:
        q, gate = self.linear(h, f"{name}q_proj").unflatten(-1, (-1, 2, ATTENTION_HEAD_DIM)).unbind(-2)
        k, v = (self.linear(h, f"{name}{part}_proj").unflatten(-1, (-1, ATTENTION_HEAD_DIM)) for part in "kv")
        q = rotate(self.norm(q, f"{name}q_norm").transpose(1, 2))
        k = rotate(self.norm(k, f"{name}k_norm").transpose(1, 2))
        out = functional.scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True, enable_gqa=True)
        return self.linear((out.transpose(1, 2) * gate.sigmoid()).flatten(2), f"{name}o_proj")

    def convolved_projections(self, h: Tensor, name: str) -> list[Tensor]:
        """q, k and v. The model is so narrow that folding the convolution into the projection is the cheaper way."""
        padded = functional.pad(h, (0, 0, CONV_WIDTH - 1, 0))
        windows = torch.cat([padded[:, tap : tap + h.shape[1]] for tap in range(CONV_WIDTH)], -1)
        folded = self.weights[f"{name}conv1d.weight"].mT * self.weights[f"{name}in_proj_qkv.weight"][:, None]
        heads = (self.shape.key_heads, self.shape.key_heads, self.shape.value_heads)
        parts = folded.flatten(1).to(self.dtype).split([count * DELTANET_HEAD_DIM for count in heads])
        return [functional.silu(functional.linear(windows, part)) for part in parts]

    def deltanet(self, h: Tensor, name: str) -> Tensor:
        batch, length, _ = h.shape

        def chunked(x: Tensor, dim: int) -> Tensor:
            split = x.view(batch, length // CHUNK, CHUNK, self.shape.key_heads, -1, dim)
            return split.permute(1, 0, 3, 4, 2, 5).contiguous()

        q, k, v = (chunked(x, DELTANET_HEAD_DIM) for x in self.convolved_projections(h, name))
        q = rms(q, NORM_EPSILON / DELTANET_HEAD_DIM) / DELTANET_HEAD_DIM
        k = rms(k, NORM_EPSILON / DELTANET_HEAD_DIM) / math.sqrt(DELTANET_HEAD_DIM)
        beta = self.linear(h, f"{name}in_proj_b").float().sigmoid()
        step = functional.softplus(self.linear(h, f"{name}in_proj_a") + self.weights[f"{name}dt_bias"])
        log_decay = -self.weights[f"{name}A_log"].exp() * step
        out = delta_rule(q, k, v, chunked(beta, 1).squeeze(-1), chunked(log_decay, 1).squeeze(-1))
        scale = self.weights[f"{name}norm.weight"].to(self.dtype)
        out = functional.rms_norm(out.permute(1, 0, 4, 2, 3, 5).contiguous(), scale.shape, scale, NORM_EPSILON)
        gate = functional.silu(self.linear(h, f"{name}in_proj_z"))
        return self.linear(out.view(batch, length, -1) * gate, f"{name}out_proj")
