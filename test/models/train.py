"""Trains the test model on generated chats for a given time, then scores and saves it."""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from batches import IGNORED, Tokens, make_row, start_workers
from chats import TASKS, make_chat
from checkpoints import TEST_MODEL, Layout, Shape, draw, encode, list_tensors, write_checkpoint
from network import Network

SHAPE = Shape()
LAYOUT = Layout(shards=2)

RESIDUAL_INIT_SCALE = 0.1
MTP_LOSS_WEIGHT = 0.3
ADAM_RATE = 4e-3
MUON_MOMENTUM = 0.9
MUON_WEIGHT_DECAY = 0.05
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
WARM_UP_STEPS = 50
COOL_DOWN_SHARE = 0.6
REPORTS = 20


def initial_weights(device: torch.device) -> dict[str, Tensor]:
    weights = {}
    for tensor in list_tensors(SHAPE, LAYOUT):
        values = draw(tensor)
        if tensor.name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight")):
            values *= RESIDUAL_INIT_SCALE
        elif "norm" in tensor.name:
            values.fill(tensor.name.endswith("linear_attn.norm.weight"))
        weights[tensor.name] = torch.from_numpy(values).to(device).requires_grad_()
    return weights


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each matrix in a stack close to one."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = functional.normalize(matrices, dim=(1, 2))
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimiser:
    """Muon for the large matrices and Adam for the rest. The rates live on the device, so a graph can replay it."""

    def __init__(self, weights: dict[str, Tensor], muon_rate: float, device: torch.device) -> None:
        self.stacks: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for name, weight in weights.items():
            is_large = name.endswith(("proj.weight", "_qkv.weight", "_z.weight", "fc.weight"))
            (self.stacks[tuple(weight.shape)] if is_large else others).append(weight)
        self.momenta = {dims: torch.zeros(len(stack), *dims, device=device) for dims, stack in self.stacks.items()}
        self.peak_muon_rate = muon_rate
        self.muon_rate = torch.zeros((), device=device)
        self.adam_rate = torch.zeros((), device=device)
        self.adam = torch.optim.Adam(others, self.adam_rate, (0.9, 0.98), fused=True, capturable=device.type == "cuda")

    def scale_rates(self, scale: float) -> None:
        self.muon_rate.fill_(self.peak_muon_rate * scale)
        self.adam_rate.fill_(ADAM_RATE * scale)

    @torch.no_grad()
    def step(self) -> None:
        self.adam.step()
        for (rows, columns), stack in self.stacks.items():
            gradients = torch.stack([weight.grad for weight in stack])
            momentum = self.momenta[rows, columns].lerp_(gradients, 1 - MUON_MOMENTUM)
            direction = orthogonalise(gradients.lerp(momentum, MUON_MOMENTUM)) * max(1, rows / columns) ** 0.5
            changes = (direction + MUON_WEIGHT_DECAY * torch.stack(stack)) * self.muon_rate
            for weight, change in zip(stack, changes, strict=True):
                weight.sub_(change)


class Trainer:
    """Takes training steps. On a GPU, each batch shape runs once as it is and from then on as a CUDA graph."""

    def __init__(self, network: Network, optimiser: Optimiser, device: torch.device, use_graphs: bool) -> None:
        self.network = network
        self.optimiser = optimiser
        self.device = device
        self.use_graphs = use_graphs
        self.graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.recent_losses = torch.zeros(2, device=device)  # The model's and the MTP head's.

    def compute(self, batch: Tensor) -> None:
        tokens, labels = batch.long()
        losses = [
            functional.cross_entropy(
                logits.flatten(0, 1).float(), labels.roll(-ahead, 1).flatten(), ignore_index=IGNORED
            )
            for ahead, logits in enumerate(self.network.logits(tokens), 1)
        ]
        weights = list(self.network.weights.values())
        gradients = torch.autograd.grad(losses[0] + MTP_LOSS_WEIGHT * losses[1], weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.flatten().view_as(weight)  # Fused Adam wants the weight's strides.
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        self.optimiser.step()
        self.recent_losses.lerp_(torch.stack(losses).detach(), 0.1)

    def step(self, batch: Tokens) -> None:
        if batch.shape in self.graphs:
            graph, inputs = self.graphs[batch.shape]
            inputs.copy_(torch.from_numpy(batch))
            graph.replay()
            return
        inputs = torch.from_numpy(batch).to(self.device)
        self.compute(inputs)
        if self.use_graphs:
            self.capture(inputs)

    def capture(self, inputs: Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self.compute(inputs)
        except RuntimeError as error:
            print(f"training without graphs: {error}")
            self.use_graphs = False
        else:
            self.graphs[tuple(inputs.shape)] = graph, inputs


def train(trainer: Trainer, batches: Iterator[Tokens], seconds: float) -> None:
    trainer.step(next(batches))  # Loads the kernels, off the clock and at a rate of zero.
    start = time.monotonic()
    reports = 0
    for step, batch in enumerate(batches, 1):
        progress = (time.monotonic() - start) / seconds
        if progress * REPORTS >= reports + 1:
            reports = int(progress * REPORTS)
            loss, mtp_loss = trainer.recent_losses.tolist()
            print(f"{progress * seconds:5.1f} s  step {step:5}  loss {loss:.4f}  MTP loss {mtp_loss:.4f}", flush=True)
        if progress >= 1:
            return
        trainer.optimiser.scale_rates(min(1, step / WARM_UP_STEPS, (1 - progress) / COOL_DOWN_SHARE))
        trainer.step(batch)


@torch.no_grad()
def score(network: Network, task: str, chats: int, device: torch.device) -> None:
    """Prints how many unseen replies greedy decoding gets wholly right, and the MTP head's share of right tokens."""
    rng = random.Random(f"held out {task}")
    by_length = defaultdict(list)
    for _ in range(chats):
        if (row := make_row(make_chat(rng, task), last_reply_only=True)) is not None:
            by_length[row.shape[1]].append(row)
    exact, drafts = [], []
    for rows in by_length.values():
        tokens, labels = torch.from_numpy(np.stack(rows, 1)).to(device).long()
        logits, draft_logits = network.logits(tokens)
        scored = labels != IGNORED
        exact += ((logits.argmax(-1).roll(1, 1) == labels) | ~scored).all(1).tolist()
        drafts += (draft_logits.argmax(-1).roll(2, 1) == labels)[scored].tolist()
    print(f"{task:17} exact {sum(exact)}/{len(exact)}  MTP tokens {np.mean(drafts):.1%}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default=TEST_MODEL, help="folder to write")
    parser.add_argument("--seconds", type=float, default=55, help="time to train for")
    parser.add_argument("--rate", type=float, default=0.008, help="peak learning rate of the large matrices")
    parser.add_argument("--batch-tokens", type=int, default=12_288, help="tokens in a step, padding included")
    parser.add_argument("--workers", type=int, default=10, help="processes that generate chats")
    parser.add_argument("--held-out", type=int, default=300, help="chats to score for each task")
    parser.add_argument("--eager", action="store_true", help="use no CUDA graphs")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    batches = start_workers(arguments.workers, arguments.batch_tokens)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    if on_gpu:
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for every new shape.
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.

    weights = initial_weights(device)
    network = Network(SHAPE, weights, torch.bfloat16 if on_gpu else torch.float32)
    trainer = Trainer(network, Optimiser(weights, arguments.rate, device), device, on_gpu and not arguments.eager)
    train(trainer, batches, arguments.seconds)

    for tensor in list_tensors(SHAPE, LAYOUT):
        weight = weights[tensor.name].detach()
        weights[tensor.name] = weight.bfloat16().float() if tensor.dtype == "BF16" else weight
    write_checkpoint(arguments.out, SHAPE, LAYOUT, lambda each: encode(weights[each.name].cpu().numpy(), each.dtype))
    for task in TASKS:
        score(network, task, arguments.held_out, device)


if __name__ == "__main__":
    main()
