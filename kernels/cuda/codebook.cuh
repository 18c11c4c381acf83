/* Turns the codes of kernels/codebook.h into pairs of BF16, without loss. A type's patterns take 8 KiB at most, and are
 * read through L1. */
#pragma once

#include "kernels/codebook.h"
#include "kernels/cuda/arithmetic.cuh"

/* The levels of the octet at `column`, from the words of its planes. A magnitude is the mantissa of a BF16 that is 128
 * more. One product takes two neighbouring signs to the top of a half each. */
template <enum format FORMAT>
DEVICE uint4 codebook_levels(uint2 planes, run_entry entry, int column)
{
    constexpr uint32_t HIGH_BYTE_OF_128 = 0x43, TWICE_MINUS_128 = 0xc300c300, SIGNS = 0x80008000;
    signed_octet octet = codebook_octet(FORMAT, planes.x, planes.y, entry, column);
    auto pair = [&](int i) {
        uint32_t raised = permute_bytes(octet.magnitudes[i / 2], HIGH_BYTE_OF_128, i % 2 ? 0x4342 : 0x4140);
        return add_pairs(raised, TWICE_MINUS_128) ^ (octet.signs * (0x40008000U >> 2 * i) & SIGNS);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}
