"""The MTP head in PyTorch, which transformers lacks. It follows the published convention and not deltad's: the pair of
hidden state t and token t + 1 is at position t, and each draft is computed from the start with no cache.

Run this file to record its drafts, or those for the checkpoints named, in expected/."""

import copy
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

import oracle
from checkpoints import ATTENTION_HEAD_DIM, ATTENTION_INTERVAL, NORM_EPSILON, ROPE_THETA, ROTARY_DIM, write_checkpoint
from harness import TEST_MODEL
from seeded import DRAFTING_MODELS, DRAFTS, EXPECTED, MODELS, TOLERANCE, random_tokens

PROMPT_LENGTHS = [1, 58]  # The second's output crosses a page's edge.
OUTPUT_TOKENS = 20


class Head:
    def __init__(self, folder: Path, model: oracle.Model) -> None:
        stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
        self.weights = {name[4:]: tensor.float() for name, tensor in stored.items() if name.startswith("mtp.")}
        self.model = model

    def weight(self, name: str) -> Tensor:
        return self.weights[f"{name}.weight"]

    def norm(self, x: Tensor, name: str) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + NORM_EPSILON).sqrt() * (1 + self.weight(name))

    def heads(self, x: Tensor, name: str, width: int = ATTENTION_HEAD_DIM) -> Tensor:
        return (x @ self.weight(f"layers.0.self_attn.{name}").T).unflatten(-1, (-1, width)).transpose(0, 1)

    def attention(self, x: Tensor) -> Tensor:
        queries, gates = self.heads(x, "q_proj", 2 * ATTENTION_HEAD_DIM).chunk(2, -1)
        queries = rotate(self.norm(queries, "layers.0.self_attn.q_norm"))
        keys = rotate(self.norm(self.heads(x, "k_proj"), "layers.0.self_attn.k_norm"))
        group = len(queries) // len(keys)
        scores = queries @ keys.repeat_interleave(group, 0).mT / ATTENTION_HEAD_DIM**0.5
        weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
        mixed = weights @ self.heads(x, "v_proj").repeat_interleave(group, 0) * gates.sigmoid()
        return mixed.transpose(0, 1).flatten(1) @ self.weight("layers.0.self_attn.o_proj").T

    def dense(self, x: Tensor, name: str) -> Tensor:
        gate, up, down = (self.weight(f"{name}.{part}_proj") for part in ("gate", "up", "down"))
        return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def mixture(self, x: Tensor) -> Tensor:
        shares, chosen = (
            (x @ self.weight("layers.0.mlp.gate").T).softmax(-1).topk(self.model.config.num_experts_per_tok)
        )
        gate, up = torch.einsum("tkoh,th->tko", self.weights["layers.0.mlp.experts.gate_up_proj"][chosen], x).chunk(
            2, -1
        )
        inner = functional.silu(gate) * up * (shares / shares.sum(-1, keepdim=True))[..., None]
        routed = torch.einsum("tkho,tko->th", self.weights["layers.0.mlp.experts.down_proj"][chosen], inner)
        shared_gate = (x @ self.weight("layers.0.mlp.shared_expert_gate").T).sigmoid()
        return routed + shared_gate * self.dense(x, "layers.0.mlp.shared_expert")

    def last_state(self, hidden: Tensor, following: list[int]) -> Tensor:
        embedded = self.model.get_input_embeddings()(torch.tensor(following))
        pair = [self.norm(embedded, "pre_fc_norm_embedding"), self.norm(hidden, "pre_fc_norm_hidden")]
        x = torch.cat(pair, -1) @ self.weight("fc").T
        x = x + self.attention(self.norm(x, "layers.0.input_layernorm"))
        normed = self.norm(x, "layers.0.post_attention_layernorm")
        x = x + (
            self.mixture(normed) if "layers.0.mlp.gate.weight" in self.weights else self.dense(normed, "layers.0.mlp")
        )
        return self.norm(x, "norm")[-1]

    def hidden_states(self, tokens: list[int]) -> Tensor:
        states: Tensor = self.model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        return states

    def logits(self, state: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(state)
        return logits

    def drafts(self, tokens: list[int]) -> list[Tensor]:
        """The log-probabilities of the greedy drafts that follow `tokens`."""
        hidden = self.hidden_states(tokens[:-1])
        following, distributions = tokens[1:], []
        for _ in range(DRAFTS):
            state = self.last_state(hidden, following)
            distributions.append(self.logits(state).log_softmax(-1))
            hidden, following = torch.cat([hidden, state[None]]), [*following, int(distributions[-1].argmax())]
        return distributions


class StreamsHead(Head):
    """That of qwen4_exp. Its hidden states are the streams before the last blend, and its layer is transformers'."""

    def __init__(self, folder: Path, model: oracle.Model) -> None:
        super().__init__(folder, model)
        self.layer = self.copy_of(model.model.layers[ATTENTION_INTERVAL - 1], "layers.0.")
        self.blend = self.copy_of(model.model.hyper_connection_mixer, "hyper_connection_mixer.")

    def copy_of(self, module: Any, prefix: str) -> Any:
        own = copy.deepcopy(module)
        own.load_state_dict({name: self.weights[prefix + name] for name in own.state_dict()})
        return own

    def hidden_states(self, tokens: list[int]) -> Tensor:
        seen: list[Tensor] = []
        with self.model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            super().hidden_states(tokens)
        return seen[0][0]

    def last_state(self, hidden: Tensor, following: list[int]) -> Tensor:
        embedded = self.model.get_input_embeddings()(torch.tensor(following))
        tokens = self.norm(embedded, "pre_fc_norm_embedding") @ self.weight("fc_embedding").T
        streams = self.norm(hidden, "pre_fc_norm_hidden").unflatten(-1, (self.model.config.hc_count, -1))
        x = (streams @ self.weight("fc_hidden").T + tokens[:, None]).flatten(1)[None]
        angles = self.model.model.rotary_emb(x, torch.arange(len(following)).expand(3, 1, -1))
        visible = torch.ones(1, 1, len(following), len(following), dtype=torch.bool).tril()
        state: Tensor = self.layer(x, angles, attention_mask=visible)[0, -1]
        return state

    def logits(self, state: Tensor) -> Tensor:
        return super().logits(self.blend(state))


def rotate(x: Tensor) -> Tensor:
    """Each pair of dimensions is a complex number that turns with the position."""
    half = ROTARY_DIM // 2
    angles = torch.arange(x.shape[1])[:, None] * ROPE_THETA ** (-torch.arange(half) / half)
    turned = torch.complex(x[..., :half], x[..., half:ROTARY_DIM]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, x[..., ROTARY_DIM:]], -1)


@torch.no_grad()
def record(head: Head, length: int, seed: int) -> dict[str, Any] | None:
    """The drafts after each token of a greedy output. None if any choice is within twice the tolerance of a tie."""
    prompt = random_tokens(length, seed)
    tokens = prompt + oracle.greedy(head.model, prompt, OUTPUT_TOKENS, stop_tokens=[])
    rounds = torch.stack([torch.stack(head.drafts(tokens[: end + 1])) for end in range(length, len(tokens))])
    choices = torch.cat([rounds.flatten(0, 1), oracle.logprobs(head.model, tokens, OUTPUT_TOKENS)]).topk(2).values
    if (choices[:, 0] - choices[:, 1]).min() <= 2 * TOLERANCE:
        return None
    logprobs, drafts = rounds.max(-1)
    rounded = [oracle.rounded(row) for row in logprobs]
    return {"prompt": prompt, "output": tokens[length:], "drafts": drafts.tolist(), "logprobs": rounded}


def write_expected(name: str, folder: Path) -> None:
    model = oracle.load(folder)
    head = (StreamsHead if hasattr(model.config, "hc_count") else Head)(folder, model)
    runs = [next(found for seed in itertools.count() if (found := record(head, n, seed))) for n in PROMPT_LENGTHS]
    (EXPECTED / f"mtp_{name}.json").write_text("[\n" + ",\n".join(map(json.dumps, runs)) + "\n]\n")


def main() -> None:
    for name in sys.argv[1:] or ["tiny", *DRAFTING_MODELS]:
        with tempfile.TemporaryDirectory() as folder:
            write_expected(name, TEST_MODEL if name == "tiny" else write_checkpoint(Path(folder), *MODELS[name]))


if __name__ == "__main__":
    main()
