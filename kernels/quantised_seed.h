/* Seeded rows in the quantised formats, the same on every back end. Any thread, on the host or the device. */
#pragma once

#include "kernels/quantised.h"

/* Of a small positive value. */
EVERYWHERE uint32_t seeded_f16(float value)
{
    return value < 0x1p-14F ? (uint32_t)(value * 0x1p24F) : (float_to_bits(value) >> 13) - ((127 - 15) << 10);
}

/* K2 to K6. `level` is what a code's unit should weigh. */
EVERYWHERE struct run_entry seeded_k_entry(enum format format, uint64_t bits, float level)
{
    uint32_t usual = format == FORMAT_K2 ? 12 : 24, first = usual * 3 / 4 + (uint32_t)(bits >> 8) % (usual / 2 + 1);
    uint32_t second = usual * 3 / 4 + (uint32_t)(bits >> 24) % (usual / 2 + 1);
    float scale = level / (float)usual, middle = (float)((1 << quantised_bits(format)) - 1) / 2;
    struct run_entry entry = {seeded_f16(scale) | seeded_f16(scale * middle) << 16, first * 0x101};
    if (format == FORMAT_K2)
        entry.own = first * 0x11 + second * 0x1100;
    else if (!quantised_has_minimum(format))
        entry.own = first | (0x100 - second) << 8;
    return entry;
}

/* One of the two powers of two around `scale`, by such a chance that its mean square is kept. */
EVERYWHERE uint32_t seeded_e8m0(float scale, float uniform)
{
    uint32_t exponent = float_to_bits(scale) >> 23;
    float excess = scale / float_from_bits(exponent << 23);
    return exponent + (3 * uniform + 1 < excess * excess);
}

/* Such that the weights spread about as widely as uniform ones within `bound`. */
EVERYWHERE struct run_entry quantised_seeded_entry(enum format format, uint64_t bits, float bound)
{
    const uint32_t two_e4m3_ones = 0x3838, f16_sign = 0x8000;
    float uniform = (float)(bits >> 56) * 0x1p-8F, spread = 0.75F + uniform / 2;
    float level = bound / (float)(1 << (quantised_bits(format) - 1));
    struct run_entry entry = {0, 0};
    switch (format) {
    case FORMAT_FP8:
        entry.shared = float_to_bits(bound * spread / 188);
        break;
    case FORMAT_NVFP4:
        entry.own = two_e4m3_ones + (uint32_t)(bits & 0x0f0f);
        break;
    case FORMAT_INT4_G128:
    case FORMAT_INT4_G32:
        entry.shared = (float_to_bits(level * spread) & ~(uint32_t)INT4_ZERO_MASK) | (7 + (uint32_t)(bits & 1));
        entry.own = entry.shared;
        break;
    case FORMAT_INT5:
    case FORMAT_INT8:
        entry.own = seeded_f16(level * spread) | (seeded_f16(15.5F * (level * spread)) | f16_sign) << 16;
        break;
    case FORMAT_IQ4:
        entry.shared = float_to_bits(bound / 117);
        entry.own = seeded_f16(spread) | ((uint32_t)bits & f16_sign);
        break;
    case FORMAT_MXFP4:
        entry.own = seeded_e8m0(bound / 5, uniform);
        break;
    case FORMAT_INT2:
        entry.own = seeded_f16(0.47F * bound * spread) | ((uint32_t)bits & f16_sign);
        break;
    case FORMAT_IQ2:
    case FORMAT_IQ3:
        entry.shared = seeded_f16(bound / (format == FORMAT_IQ2 ? 85.0F : 212.0F));
        entry.own = 0x66 + ((uint32_t)bits & 0xff33);
        break;
    default:
        entry = seeded_k_entry(format, bits, level);
    }
    return entry;
}

/* Writes the words of codes, and the scales, that start with one octet of seeded rows. The weights are centred on 0,
 * and spread like uniform ones within window->high. Rows have window->width columns, and `index` counts the window's
 * values. A window that starts at a whole step holds what the whole array does. */
EVERYWHERE void quantised_seed(void *rows, enum format format, const struct noise_window *window, uint64_t index)
{
    int columns = (int)window->width, column = (int)(index % window->width), run = quantised_run_of(column);
    char *row = (char *)rows + index / window->width * format_row_bytes(format, columns);
    uint64_t place = window->first + index + index / window->width * window->skipped;
    uint64_t bits = noise_bits(window->seed, place);
    if (format == FORMAT_FP8)
        bits -= ((bits & 0x7f7f7f7f7f7f7f7f) + 0x0101010101010101) >> 7 & 0x0101010101010101; /* no NaN */

    uint32_t *low = (uint32_t *)(row + quantised_codes_offset(format, column));
    if (plane_shift(quantised_low_bits(format), run, 0) == 0)
        low[0] = (uint32_t)bits;
    if (quantised_bits(format) == 8)
        low[1] = (uint32_t)(bits >> 32);
    if (quantised_high_bits(format) && plane_shift(quantised_high_bits(format), run, 0) == 0)
        *(uint32_t *)(row + quantised_high_offset(format, column)) = (uint32_t)(bits >> 32);

    if (column % QUANTISED_RUN_COLUMNS == 0)
        quantised_set_run_entry(row, format, column,
                                quantised_seeded_entry(format, noise_bits(window->seed, place + 1), window->high));
    if (column == 0 && format == FORMAT_NVFP4)
        *(uint32_t *)(row + quantised_blocks_bytes(format, columns)) = float_to_bits(window->high / 12);
}
