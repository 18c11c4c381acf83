"""transformers as the oracle. Run this file to record its FP32 answers for the seeded checkpoints, or those
named, in expected/."""

import itertools
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from transformers import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM, Qwen4ExpForCausalLM
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextQSAIndexer

from checkpoints import (
    END_OF_TEXT,
    Layout,
    Shape,
    Tensor,
    list_tensors,
    seed_of,
    seeded_payload,
    text_config,
    value_range,
    write_checkpoint,
)
from runs import Scores
from seeded import EXPECTED, MODELS, TOLERANCE, Expected, random_tokens

PROMPT_TOKENS = 200
OUTPUT_TOKENS = 72
DECIMALS = 5
DOCUMENT_ENDS = (20, 63, 100, 101, 126)  # Where a prompt cuts the history of the n-gram embedding.

Model: TypeAlias = Qwen3_5ForCausalLM | Qwen3_5MoeForCausalLM | Qwen4ExpForCausalLM

# FP32 has to mean FP32 on a GPU too.
torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for every new length.


class EarliestAmongEquals(TorchFunctionMode):
    """Blocks often tie at a score of 0, and topk() leaves the choice among them open."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.topk:
            return func(*args, **(kwargs or {}))
        scores, count = args
        return torch.return_types.topk([part[:count] for part in scores.sort(stable=True, descending=True)])


def _select_stably(*args: Any, select: Any = Qwen4ExpTextQSAIndexer.forward) -> Any:
    with EarliestAmongEquals():
        return select(*args)


setattr(Qwen4ExpTextQSAIndexer, "forward", _select_stably)  # noqa: B010


def model_class(has_experts: bool) -> Any:
    return Qwen3_5MoeForCausalLM if has_experts else Qwen3_5ForCausalLM


def load(folder: Path, dtype: str = "float32", device: str = "cpu") -> Model:
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    family = Qwen4ExpForCausalLM if model_type.startswith("qwen4_exp") else model_class("moe" in model_type)
    model, report = family.from_pretrained(folder, dtype=getattr(torch, dtype), output_loading_info=True)
    if any(report.values()):
        raise ValueError(f"transformers does not load {folder} cleanly: {report}")
    return model.to(device)


def draw_on_device(tensor: Tensor, device: str) -> torch.Tensor:
    """Seeded weights for shapes too large for numpy. They are exact in BF16, so every precision sees the same ones."""
    generator = torch.Generator(device).manual_seed(seed_of(tensor))
    return torch.empty(tensor.dims, device=device).uniform_(*value_range(tensor), generator=generator).bfloat16()


def write_drawn(folder: Path, shape: Shape, device: str) -> Path:
    def payload(tensor: Tensor) -> NDArray[Any]:
        if tensor.integers:
            return seeded_payload(tensor)
        values = draw_on_device(tensor, device)
        stored: NDArray[Any] = (values.float() if tensor.dtype == "F32" else values.view(torch.int16)).cpu().numpy()
        return stored

    return write_checkpoint(folder, shape, Layout(mtp=False), payload)


def build_drawn(shape: Shape, dtype: str, device: str) -> Model:
    """The model that write_drawn() stores, made on the device with no file and no default initialisation."""
    layout = Layout(mtp=False)
    family = model_class(shape.experts > 0)
    config = family.config_class.from_dict(text_config(shape, layout))
    with torch.device("meta"):
        model = family(config)
    weights = {
        tensor.name.replace(layout.prefix, "model."): draw_on_device(tensor, device).to(getattr(torch, dtype))
        for tensor in list_tensors(shape, layout)
    }
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval()


def release_device_memory() -> None:
    torch.cuda.empty_cache()


def free_device_bytes() -> int:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


@torch.no_grad()
def logprobs(model: Model, tokens: list[int], count: int) -> torch.Tensor:
    """The distributions that the last `count` tokens were drawn from, in one pass."""
    inputs = torch.tensor([tokens[:-1]], device=model.device)
    return model(inputs, use_cache=False, logits_to_keep=count).logits[0].float().log_softmax(-1)


def scores_like(model: Model, tokens: list[int], ours: Scores) -> Scores:
    """The model's log-probabilities for the ids in `ours`, which scores the last len(ours) tokens."""
    rows = [row for row, position in enumerate(ours) for _ in position]
    ids = [token for position in ours for token in position]
    values = iter(logprobs(model, tokens, len(ours))[torch.tensor(rows), torch.tensor(ids)].tolist())
    return [{token: next(values) for token in position} for position in ours]


def greedy(model: Model, prompt: list[int], max_tokens: int, stop_tokens: list[int]) -> list[int]:
    output: list[int] = []
    inputs, cache = prompt, None
    while len(output) < max_tokens and not (output and output[-1] in stop_tokens):
        with torch.no_grad():
            step = model(torch.tensor([inputs], device=model.device), past_key_values=cache, logits_to_keep=1)
        inputs, cache = [int(step.logits[0, -1].argmax())], step.past_key_values
        output += inputs
    return output


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, DECIMALS) for value in values.tolist()]


def record(model: Model, seed: int) -> Expected | None:
    """None if a server that is within the tolerance could continue this seed's prompt differently."""
    prompt = random_tokens(PROMPT_TOKENS, seed)
    if isinstance(model, Qwen4ExpForCausalLM):
        prompt = [END_OF_TEXT if at in DOCUMENT_ENDS else token for at, token in enumerate(prompt)]
    output = greedy(model, prompt, OUTPUT_TOKENS, stop_tokens=[])
    tokens = prompt + output
    table = logprobs(model, tokens, len(tokens) - 1)
    given = table[range(len(table)), tokens[1:]]
    best, second = table.topk(2).values.T
    split = len(prompt) - 1
    if (given - second)[split:].min() <= 2 * TOLERANCE:
        return None
    return Expected(prompt, rounded(given[:split]), rounded(best[:split]), output, rounded(given[split:]))


def write_answers(name: str, model: Model) -> None:
    expected = next(found for seed in itertools.count() if (found := record(model, seed)))
    lines = [f'"{field}": {json.dumps(values)}' for field, values in asdict(expected).items()]
    (EXPECTED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_expected(name: str, folder: Path) -> None:
    write_answers(name, load(folder))


def main() -> None:
    EXPECTED.mkdir(exist_ok=True)
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            write_expected(name, write_checkpoint(Path(folder), *MODELS[name]))


if __name__ == "__main__":
    main()
