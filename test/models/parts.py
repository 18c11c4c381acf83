"""What qwen4_exp adds to a checkpoint: the config keys and tensors of its streams, n-gram embedding and indexer."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

Dims = tuple[int, ...]

TABLE = "ple.ple_embedding."
ROW_MULTIPLE = 128


@dataclass(frozen=True)
class Parts:
    """The defaults are the published model's, but for the widths, the table and the budget."""

    streams: int = 4
    rank: int = 32
    ngram_layer: int = 1
    ngram_width: int = 512
    longest_ngram: int = 3
    heads_per_ngram: int = 8
    taps: int = 4
    head_rows: int = 100
    shards: int = 12  # Their names are out of order as text.
    index_heads: int = 4
    index_dim: int = 128
    group_tokens: int = 4
    budget: int = 32

    @property
    def head_sizes(self) -> list[int]:
        numbers = itertools.count(self.head_rows)
        primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, (self.longest_ngram - 1) * self.heads_per_ngram))

    def config(self) -> dict[str, Any]:
        return {
            "output_gate_type": "sigmoid",
            "hc_count": self.streams,
            "hc_lowrank": self.rank,
            "ple_layer_ids": [self.ngram_layer + 1],
            "ple_embed_dim": self.ngram_width,
            "ple_conv_kernel_size": self.taps,
            "ngram_size": self.longest_ngram,
            "heads_per_ngram": self.heads_per_ngram,
            "ngram_vocab_size_base": self.head_rows,
            "make_ngram_vocab_size_divisible_by": ROW_MULTIPLE,
            "split_ngram_parts": self.shards,
            "indexer_n_heads": self.index_heads,
            "indexer_kv_heads": 1,
            "indexer_head_dim": self.index_dim,
            "indexer_compress_ratio": self.group_tokens,
            "indexer_budget": self.budget,
        }

    def connection_dims(self, hidden: int, gains: bool) -> dict[str, Dims]:
        width = self.streams * hidden
        return {
            "hc_norm.weight": (width,),
            "input_mix_weight_down.weight": (self.rank, width),
            "input_mix_weight_up.weight": (width, self.rank),
            **({"block_inject_weight.weight": (self.streams, width)} if gains else {}),
        }

    def indexer_dims(self, hidden: int) -> dict[str, Dims]:
        return {
            "self_attn.indexer.index_qk_proj.weight": ((self.index_heads + 1) * self.index_dim, hidden),
            "self_attn.indexer.q_layernorm.weight": (self.index_dim,),
            "self_attn.indexer.k_layernorm.weight": (self.index_dim,),
        }

    def ngram_dims(self, hidden: int) -> dict[str, Dims]:
        width, rows = self.streams * hidden, math.ceil(sum(self.head_sizes) / ROW_MULTIPLE) * ROW_MULTIPLE
        each, columns = math.ceil(rows / self.shards), self.ngram_width // len(self.head_sizes)
        return {
            "ple.key_proj.weight": (width, self.ngram_width),
            "ple.value_proj.weight": (hidden, self.ngram_width),
            **{f"ple.norm_{name}.weight": (width,) for name in ("key", "query", "conv")},
            "ple.conv1d.weight": (width, 1, self.taps),
            **{
                f"{TABLE}ngram_embedding.shard_{index}.weight": (min(each, rows - first), columns)
                for index, first in enumerate(range(0, rows, each))
            },
        }

    def hash_constants(self, vocabulary: int) -> dict[str, list[int]]:
        """The multipliers are not those that transformers would derive, so the file's must be used."""
        most = (2**63 - 1) // vocabulary
        multipliers = np.random.RandomState(0).randint(most // 4, most // 2, self.longest_ngram, np.int64) * 2 + 1
        return {
            f"{TABLE}layer_multipliers": multipliers.tolist(),
            f"{TABLE}ngram_heads_vocab_sizes": self.head_sizes,
            f"{TABLE}ngram_heads_offsets": [0, *itertools.accumulate(self.head_sizes[:-1])],
        }
