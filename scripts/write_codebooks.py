#!/usr/bin/env python3
"""Prints kernels/codebook_tables.h, from the constants in the gguf package."""

from typing import Any

import numpy as np
from gguf import quants

WORDS_A_LINE = 9
OPENING = """\
/* The codebooks of GGUF's types IQ2 and IQ3, as ggml defines them. scripts/write_codebooks.py prints this file.
 *
 * A word has the magnitudes of four columns, the first in its lowest byte. Zeros fill a table to a power of two, so
 * that any bits are a valid index. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define CODEBOOK static __device__ const
#else
#define CODEBOOK static const
#endif
"""


def words_of(quant: Any, factor: float) -> list[int]:
    quant.init_grid()
    magnitudes = quant.grid.ravel() * factor
    assert np.array_equal(magnitudes, magnitudes.astype(np.int8))
    return [int(word) for word in magnitudes.astype(np.uint8).view("<u4")]


def table(name: str, pattern_words: int, note: str, factors: dict[str, float]) -> str:
    starts, words = [], list[int]()
    for type_name, factor in factors.items():
        starts.append(f"{type_name}_PATTERNS = {len(words) // pattern_words}")
        words += words_of(getattr(quants, type_name), factor)
    rows = [words[first : first + WORDS_A_LINE] for first in range(0, len(words), WORDS_A_LINE)]
    return "\n".join(
        [
            f"/* Where each type's patterns start. {note} */",
            f"enum {{ {', '.join(starts)} }};",
            f"CODEBOOK uint32_t {name}[{1 << (len(words) - 1).bit_length()}] __attribute__((aligned(8))) = {{",
            *("    " + " ".join(f"{word:#010x}," for word in row) for row in rows),
            "};",
        ]
    )


def main() -> None:
    print(OPENING)
    print(table("IQ2_CODEBOOK", 2, "A pattern is two words.", {"IQ2_S": 1, "IQ2_XS": 1, "IQ2_XXS": 1}))
    print()
    note = "IQ3_S's are doubled and IQ3_XXS's halved, which gives them one unit."
    print(table("IQ3_CODEBOOK", 1, note, {"IQ3_S": 2, "IQ3_XXS": 0.5}))


if __name__ == "__main__":
    main()
