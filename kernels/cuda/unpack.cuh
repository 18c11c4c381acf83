/* Turns the codes of kernels/quantised.h into pairs of BF16, with few instructions and without loss.
 *
 * A small float's bits are moved to their places in a BF16, which gives its value times a fixed power of two. */
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/codebook.cuh"
#include "kernels/quantised.h"

constexpr uint32_t BOTH_HALVES = 0x10001;

/* The pair (2^exponent, 2^exponent). */
DEVICE constexpr uint32_t power_pair(int exponent)
{
    return ((127 + exponent) << 7) * BOTH_HALVES;
}

/* Bytes `low` and `high` of a word of E4M3 values. */
DEVICE uint32_t e4m3_pair(uint32_t word, int low, int high)
{
    uint32_t sign_extended = permute_bytes(word, 0, 0x8080 + low * 0x11 + high * 0x1100);
    return multiply_pairs(sign_extended * 16 & 0x87f0 * BOTH_HALVES, power_pair(120));
}

DEVICE uint4 fp8_octet(uint2 codes)
{
    return {e4m3_pair(codes.x, 0, 1), e4m3_pair(codes.x, 2, 3), e4m3_pair(codes.y, 0, 1), e4m3_pair(codes.y, 2, 3)};
}

/* A code below 128 is the mantissa of a BF16 that is 128 more. These are that BF16's high byte, and its negative's. */
constexpr uint32_t PLUS_128 = 0x43, MINUS_128 = 0xc3;

/* The low bytes of a word's halves, which are signed. Less its sign bit, a byte is 128 more than its value or 0 more.
 */
DEVICE uint32_t int8_pair(uint32_t bytes)
{
    return add_pairs(mask_and_set(bytes, 0x7f * BOTH_HALVES, (PLUS_128 << 8) * BOTH_HALVES),
                     mask_and_set(bytes, 0x80 * BOTH_HALVES, (MINUS_128 << 8) * BOTH_HALVES));
}

DEVICE uint4 int8_octet(uint2 codes)
{
    auto pair = [&](int i) { return int8_pair(permute_bytes(codes.x, codes.y, 0x0100 + 0x0202 * i)); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

/* iq4_level() of the four codes in a word's low half. A code's low bits choose a byte, and its top bit the table. */
DEVICE uint32_t iq4_levels(uint32_t codes)
{
    uint32_t first = permute_bytes((uint32_t)IQ4_FIRST_LEVELS, IQ4_FIRST_LEVELS >> 32, codes & 0x7777);
    uint32_t last = permute_bytes((uint32_t)IQ4_LAST_LEVELS, IQ4_LAST_LEVELS >> 32, codes & 0x7777);
    return permute_bytes(first, last, mask_and_set(codes >> 1, 0x4444, 0x3210));
}

DEVICE uint4 iq4_octet(uint32_t codes)
{
    uint32_t evens = iq4_levels(codes), odds = iq4_levels(codes >> 16);
    auto pair = [&](int i) { return int8_pair(permute_bytes(evens, odds, 0x0400 + 0x0101 * i)); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

/* 128 + code, from the words of an octet's planes. */
template <enum format FORMAT>
DEVICE uint4 raised_octet(uint2 planes, int run)
{
    constexpr int BITS = quantised_bits(FORMAT);
    auto pair = [&](int i) {
        if (!quantised_high_bits(FORMAT))
            return mask_and_set(planes.x >> plane_shift(BITS, run, 2 * i), ((1 << BITS) - 1) * BOTH_HALVES,
                                power_pair(7));
        uint32_t four = quantised_four_codes(FORMAT, planes.x, planes.y, run, i % 2);
        return permute_bytes(four, PLUS_128, 0x4240 + 0x0101 * (i / 2));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

DEVICE uint4 lower_octet(uint4 raised, int zero)
{
    uint32_t less = zero * BOTH_HALVES + (MINUS_128 << 8) * BOTH_HALVES;
    return {add_pairs(raised.x, less), add_pairs(raised.y, less), add_pairs(raised.z, less), add_pairs(raised.w, less)};
}

/* A BF16 cannot hold the whole power of two that E2M1's bits are short of, times the largest scale. */
constexpr float NVFP4_SHORTFALL = 0x1p8F;

/* Two groups' scales, as e2m1_octet() takes them to give E2M1 * scale / NVFP4_SHORTFALL. */
DEVICE uint32_t nvfp4_scale_pair(uint32_t entries, int low, int high)
{
    return multiply_pairs(e4m3_pair(entries, low, high), power_pair(118));
}

/* E2M1 * scale / 2^126. One product copies a code both to the exponent's end and to the sign. */
DEVICE uint4 e2m1_octet(uint32_t codes, uint32_t scale_twice)
{
    auto pair = [&](int i) {
        uint32_t copied = (codes >> i / 2 * 8 & (0xf * BOTH_HALVES << i % 2 * 4)) * (0x1040 >> i % 2 * 4);
        return multiply_pairs(copied & 0x81c0 * BOTH_HALVES, scale_twice);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

/* An octet's levels less their zero, exactly. `codes` are eight bytes, or the words of its planes. Not for NVFP4.
 * Only a codebook needs `entry` and `column`. */
template <enum format FORMAT>
DEVICE uint4 octet_levels(uint2 codes, int run, int zero, run_entry entry, int column)
{
    if constexpr (quantised_has_codebook(FORMAT))
        return codebook_levels<FORMAT>(codes, entry, column);
    else if constexpr (FORMAT == FORMAT_FP8)
        return fp8_octet(codes);
    else if constexpr (FORMAT == FORMAT_INT8)
        return int8_octet(codes);
    else if constexpr (FORMAT == FORMAT_IQ4)
        return iq4_octet(codes.x);
    else if constexpr (FORMAT == FORMAT_MXFP4)
        return e2m1_octet(codes.x, power_pair(126));
    else
        return lower_octet(raised_octet<FORMAT>(codes, run), zero);
}

/* The weights of the octet at `column`, each rounded to BF16. Those of NVFP4 are exact, and lack missing_scale(). */
template <enum format FORMAT>
DEVICE uint4 scaled_octet(uint2 codes, run_entry entry, int column)
{
    if constexpr (FORMAT == FORMAT_NVFP4) {
        return e2m1_octet(codes.x, nvfp4_scale_pair(entry.own, quantised_half_of(column), quantised_half_of(column)));
    } else {
        group_scales scales = quantised_scales(FORMAT, entry, column);
        float scale = scales.outer * scales.inner, minimum = scales.outer_minimum * scales.inner_minimum;
        uint4 levels = octet_levels<FORMAT>(codes, quantised_run_of(column), scales.zero, entry, column);
        /* As two BF16s the scale keeps 16 bits, and the product is still rounded only once. */
        uint32_t head = pack(scale, scale), rest = pack(scale - unpack(head).x, scale - unpack(head).x);
        auto pair = [&](uint32_t two) {
            return quantised_has_minimum(FORMAT)
                       ? pack(unpack(two).x * scale + minimum, unpack(two).y * scale + minimum)
                       : multiply_add_pairs(two, head, multiply_pairs(two, rest));
        };
        return {pair(levels.x), pair(levels.y), pair(levels.z), pair(levels.w)};
    }
}

/* What a row's weights, or sums of them, still have to be multiplied by. */
template <enum format FORMAT>
DEVICE float missing_scale(const void *row, int columns)
{
    return FORMAT == FORMAT_NVFP4 ? quantised_row_scale(row, FORMAT, columns) * NVFP4_SHORTFALL : 1;
}

/* All that an octet's weights come from. Fetching is apart from unpacking, so that many loads can be in flight. */
struct raw_octet {
    uint4
        words; /* BF16 values; or two words for codes and two for the run's entry. NVFP4's second is its row's scale */
};

/* FORMAT is BF16 or quantised. */
template <enum format FORMAT>
DEVICE raw_octet fetch_octet(const void *row, int columns, int column)
{
    if constexpr (FORMAT == FORMAT_BF16) {
        return {*(const uint4 *)((const bf16 *)row + column)};
    } else {
        const char *low = (const char *)row + quantised_codes_offset(FORMAT, column);
        uint2 codes = quantised_bits(FORMAT) == 8 ? *(const uint2 *)low : uint2{*(const uint32_t *)low, 0};
        if (quantised_high_bits(FORMAT))
            codes.y = quantised_word(row, quantised_high_offset(FORMAT, column));
        if (FORMAT == FORMAT_NVFP4)
            codes.y = __float_as_uint(quantised_row_scale(row, FORMAT, columns));
        run_entry entry = quantised_run_entry(row, FORMAT, column);
        return {{codes.x, codes.y, entry.shared, entry.own}};
    }
}

/* The weights, each rounded to BF16. */
template <enum format FORMAT>
DEVICE uint4 octet_weights(raw_octet raw, int column)
{
    uint4 words = raw.words;
    if constexpr (FORMAT != FORMAT_BF16)
        words = scaled_octet<FORMAT>({words.x, words.y}, {words.z, words.w}, column);
    if constexpr (FORMAT == FORMAT_NVFP4) {
        float scale = __uint_as_float(raw.words.y) * NVFP4_SHORTFALL;
        auto pair = [&](uint32_t two) { return pack(unpack(two).x * scale, unpack(two).y * scale); };
        words = {pair(words.x), pair(words.y), pair(words.z), pair(words.w)};
    }
    return words;
}

/* These two call `visit` with the format as a type's value, for a template's argument. This one takes BF16 too. */
template <typename Visit>
DEVICE void visit_format(enum format format, Visit visit)
{
    switch (format) {
#define VISIT(name, ...)                                                                                               \
    case name:                                                                                                         \
        return visit(std::integral_constant<enum format, name>());
        QUANTISED_FORMATS(VISIT)
    default:
        return visit(std::integral_constant<enum format, FORMAT_BF16>());
    }
}

template <typename Visit>
static auto with_format(enum format format, Visit visit)
{
    switch (format) {
    default:
        QUANTISED_FORMATS(VISIT)
    }
}
#undef VISIT
