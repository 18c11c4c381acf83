"""Turns generated chats into fixed-shape training batches, in worker processes."""

import itertools
import multiprocessing
import random
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chats import Chat, random_chat
from checkpoints import END_OF_TEXT, TEST_MODEL
from wire_format import render

ROW_LENGTHS = (64, 128, 192, 256, 384, 512, 1024)
IGNORED = -100  # The label of a token that is not the assistant's to write.
QUEUED_BATCHES = 64

# A row is [2, length]: token ids, and under each its label. A batch is [2, rows, length].
Tokens = NDArray[np.int16]


@cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(TEST_MODEL / "tokenizer.json"))


@cache
def _ids(text: str) -> list[int]:
    return list(_tokenizer().encode(text).ids)


def reply_spans(ids: list[int]) -> Iterator[slice]:
    """The part of each assistant turn that a generation prompt leaves to the model."""
    header = _ids("<|im_start|>assistant\n")
    openings = _ids("<think>\n\n</think>\n\n"), _ids("<think>\n")
    for at, token in enumerate(ids):
        if token == header[0] and ids[at : at + len(header)] == header:
            start = at + len(header)
            # A turn from history has no think block, which its first token cannot foresee.
            start += next((len(opening) for opening in openings if ids[start : start + len(opening)] == opening), 1)
            yield slice(start, ids.index(_ids("<|im_end|>")[0], start) + 1)


def make_row(chat: Chat, last_reply_only: bool = False) -> Tokens | None:
    """Pads a chat to the shortest row that holds it, if there is one."""
    ids = _tokenizer().encode(render(chat)).ids
    if len(ids) > ROW_LENGTHS[-1]:
        return None
    length = min(length for length in ROW_LENGTHS if length >= len(ids))
    row = np.full((2, length), [[END_OF_TEXT], [IGNORED]], np.int16)
    row[0, : len(ids)] = ids
    spans = list(reply_spans(ids))
    for span in spans[-1:] if last_reply_only else spans:
        row[1, span] = row[0, span]
    return row


def _produce(queue: "multiprocessing.Queue[Tokens]", seed: str, batch_tokens: int) -> None:
    rng = random.Random(seed)
    waiting: dict[int, list[Tokens]] = {length: [] for length in ROW_LENGTHS}
    while True:
        row = make_row(random_chat(rng))
        if row is None:
            continue
        rows = waiting[row.shape[1]]
        rows.append(row)
        if len(rows) >= batch_tokens // row.shape[1]:
            queue.put(np.stack(rows, 1))
            rows.clear()


def start_workers(count: int, batch_tokens: int) -> Iterator[Tokens]:
    """Forks, so call it before CUDA starts. The batches never run out, and the workers end with this process."""
    context = multiprocessing.get_context("fork")
    queue: multiprocessing.Queue[Tokens] = context.Queue(QUEUED_BATCHES)
    for index in range(count):
        context.Process(target=_produce, args=(queue, f"training {index}", batch_tokens), daemon=True).start()
    return (queue.get() for _ in itertools.count())
