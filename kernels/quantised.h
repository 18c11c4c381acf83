/* The quantised formats of matrices, which are the same on every back end. Any thread, on the host or the device.
 *
 * All have one layout. A row holds its own scales, so a matrix can be cut or joined at any row. Eight columns are an
 * octet, four octets a run, four runs a step, and four steps a block, of which a row's last may be short. A block is a
 * header, always whole, with an entry for each step, and then the steps' codes. An entry is a word that the step's runs
 * share, and then each run's own bits. A format may lack either.
 *
 *   format     a weight is                  shared       own                           holds GGUF's
 *   FP8        E4M3 * s                     FP32 s
 *   NVFP4      E2M1 * t * row's scale                    E4M3 t, for each half
 *   INT4_G128  (code - zero) * s            s and zero
 *   INT4_G32   the same                                  s and zero                    Q4_0
 *   INT5       code * t + m                              F16 t and m                   Q4_1, Q5_0, Q5_1
 *   INT8       signed code * t                           F16 t                         Q8_0
 *   K2         code * s * t - n * m         F16 s and n  4-bit t and m, for each half  Q2_K
 *   K4, K5     the same                     the same     8-bit t and m                 Q4_K, Q5_K
 *   K3, K6     (code - its middle) * s * t  F16 s        signed t, for each half       Q3_K, Q6_K
 *   IQ4        iq4_level() * s * t          FP32 s       F16 t                         IQ4_NL, IQ4_XS
 *   MXFP4      E2M1 * t                                  E8M0 t                        MXFP4
 *   INT2       (code - 1) * t                            F16 t                         Q2_0
 *   IQ2        level * s / 8 * (2 * t + 1)  F16 s        4-bit t, for each half        IQ2_XXS, IQ2_XS, IQ2_S
 *   IQ3        level * s / 2 * (2 * t + 1)  F16 s        4-bit t                       IQ3_XXS, IQ3_S
 *
 * "s and zero" is an FP32 whose low byte is replaced by the zero. NVFP4's row scale is an FP32 in 16 more bytes. The
 * levels of IQ2 and IQ3 come from a table: codebook.h says what their planes and the rest of their entries hold.
 *
 * Codes of 8 bits are in order. Others are cut into a low plane of 4 or 2 bits and a high one of the rest, which follow
 * each other in a step. In the plane of 4, an octet is a word with the even columns in its low half, so that one shift
 * and one mask give two neighbours. In a narrower plane, the same octet of two or four runs shares each byte's bits. */
#pragma once

#include <string.h>

#include "kernels/ops.h"

enum {
    OCTET = 8,
    QUANTISED_RUN_COLUMNS = 32, /* a row's length is a multiple of this */
    QUANTISED_STEP_COLUMNS = 128,
    QUANTISED_BLOCK_COLUMNS = 512,
    QUANTISED_MAX_COLUMNS = 32768,
    RUN_OCTETS = QUANTISED_RUN_COLUMNS / OCTET,
    STEP_RUNS = QUANTISED_STEP_COLUMNS / QUANTISED_RUN_COLUMNS,
    QUANTISED_TRAILER_BYTES = 16,
    INT4_ZERO_MASK = 0xff,
    INT4_MAX_ZERO = 16,
};

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define FORMAT_FACT __host__ __device__ static constexpr
#define FORMAT_RULE __host__ __device__ static __forceinline__
#else
/* Inlined, so that a loop over one format keeps nothing of the others. */
#define FORMAT_FACT static inline __attribute__((always_inline))
#define FORMAT_RULE FORMAT_FACT
#endif

/* Each format with the bits of a code, the columns that have one scale, and the shared and the own bytes of an entry.
 */
#define QUANTISED_FORMATS(X)                                                                                           \
    X(FORMAT_FP8, 8, 128, 4, 0)                                                                                        \
    X(FORMAT_NVFP4, 4, 16, 0, 2)                                                                                       \
    X(FORMAT_INT4_G128, 4, 128, 4, 0)                                                                                  \
    X(FORMAT_INT4_G32, 4, 32, 0, 4)                                                                                    \
    X(FORMAT_INT5, 5, 32, 0, 4)                                                                                        \
    X(FORMAT_INT8, 8, 32, 0, 2)                                                                                        \
    X(FORMAT_K2, 2, 16, 4, 2)                                                                                          \
    X(FORMAT_K3, 3, 16, 4, 2)                                                                                          \
    X(FORMAT_K4, 4, 32, 4, 2)                                                                                          \
    X(FORMAT_K5, 5, 32, 4, 2)                                                                                          \
    X(FORMAT_K6, 6, 16, 4, 2)                                                                                          \
    X(FORMAT_IQ4, 4, 32, 4, 2)                                                                                         \
    X(FORMAT_MXFP4, 4, 32, 0, 1)                                                                                       \
    X(FORMAT_INT2, 2, 32, 0, 2)                                                                                        \
    X(FORMAT_IQ2, 2, 16, 4, 2)                                                                                         \
    X(FORMAT_IQ3, 3, 32, 4, 2)

struct quantised_layout {
    int bits, group, shared_bytes, own_bytes;
};

FORMAT_FACT struct quantised_layout quantised_layout_of(enum format format)
{
    struct quantised_layout found = {8, QUANTISED_STEP_COLUMNS, 0, 0};
#define MATCH(name, ...)                                                                                               \
    if (format == (name)) {                                                                                            \
        struct quantised_layout layout = {__VA_ARGS__};                                                                \
        found = layout;                                                                                                \
    }
    QUANTISED_FORMATS(MATCH)
#undef MATCH
    return found;
}

FORMAT_FACT bool format_is_quantised(enum format format)
{
    return format > FORMAT_BF16;
}

/* The columns that have one scale. A row's last group may be short. */
FORMAT_FACT int quantised_group(enum format format)
{
    return quantised_layout_of(format).group;
}

/* Also the bytes of an octet. */
FORMAT_FACT int quantised_bits(enum format format)
{
    return quantised_layout_of(format).bits;
}

FORMAT_FACT int quantised_low_bits(enum format format)
{
    return quantised_bits(format) == 8 ? 8 : quantised_bits(format) >= 4 ? 4 : 2;
}

FORMAT_FACT int quantised_high_bits(enum format format)
{
    return quantised_bits(format) - quantised_low_bits(format);
}

FORMAT_FACT bool quantised_has_minimum(enum format format)
{
    return format == FORMAT_INT5 || format == FORMAT_K2 || format == FORMAT_K4 || format == FORMAT_K5;
}

FORMAT_FACT bool quantised_has_codebook(enum format format)
{
    return format == FORMAT_IQ2 || format == FORMAT_IQ3;
}

FORMAT_FACT int quantised_entry_bytes(enum format format)
{
    return quantised_layout_of(format).shared_bytes + STEP_RUNS * quantised_layout_of(format).own_bytes;
}

FORMAT_FACT int quantised_header_bytes(enum format format)
{
    return QUANTISED_BLOCK_COLUMNS / QUANTISED_STEP_COLUMNS * quantised_entry_bytes(format);
}

FORMAT_FACT int quantised_block_bytes(enum format format)
{
    return quantised_header_bytes(format) + QUANTISED_BLOCK_COLUMNS / OCTET * quantised_bits(format);
}

/* The number of a column's run within its step. */
FORMAT_FACT int quantised_run_of(unsigned column)
{
    return column / QUANTISED_RUN_COLUMNS % STEP_RUNS;
}

/* The number of its half within that run. */
FORMAT_FACT int quantised_half_of(unsigned column)
{
    return column / (QUANTISED_RUN_COLUMNS / 2) % 2;
}

/* Where in a step's plane of `bits` the word of a column's octet is. */
FORMAT_FACT int plane_offset(int bits, unsigned column)
{
    int run = quantised_run_of(column), octet = column / OCTET % RUN_OCTETS;
    return bits == 8 ? (run * RUN_OCTETS + octet) * OCTET : (run * bits / 4 * RUN_OCTETS + octet) * 4;
}

/* Where in that word the bits of an octet's column `i` are. */
FORMAT_FACT int plane_shift(int bits, int run, int i)
{
    return i % 2 * 16 + i / 4 * 8 + (2 * run + i / 2 % 2) * bits % 8;
}

/* In a format with a codebook, an octet has whole bytes of the word instead, which start here. */
FORMAT_FACT int codebook_shift(int bits, int run)
{
    return run * bits % 4 * 8;
}

/* Where in its row the codes of a column's step are. */
FORMAT_FACT int quantised_step_offset(enum format format, unsigned column)
{
    return column / QUANTISED_BLOCK_COLUMNS * quantised_block_bytes(format) + quantised_header_bytes(format) +
           column % QUANTISED_BLOCK_COLUMNS / QUANTISED_STEP_COLUMNS * QUANTISED_STEP_COLUMNS / OCTET *
               quantised_bits(format);
}

/* Likewise, the low plane of its octet. */
FORMAT_FACT int quantised_codes_offset(enum format format, unsigned column)
{
    return quantised_step_offset(format, column) + plane_offset(quantised_low_bits(format), column);
}

/* Likewise, the high plane. */
FORMAT_FACT int quantised_high_offset(enum format format, unsigned column)
{
    return quantised_step_offset(format, column) + QUANTISED_STEP_COLUMNS / OCTET * quantised_low_bits(format) +
           plane_offset(quantised_high_bits(format), column);
}

/* Likewise, the entry of its step. */
FORMAT_FACT int quantised_scale_offset(enum format format, unsigned column)
{
    return column / QUANTISED_BLOCK_COLUMNS * quantised_block_bytes(format) +
           column % QUANTISED_BLOCK_COLUMNS / QUANTISED_STEP_COLUMNS * quantised_entry_bytes(format);
}

/* Likewise, its run's own part of that. */
FORMAT_FACT int quantised_own_offset(enum format format, unsigned column)
{
    return quantised_scale_offset(format, column) + quantised_layout_of(format).shared_bytes +
           quantised_run_of(column) * quantised_layout_of(format).own_bytes;
}

/* Of the blocks that hold a row's first `columns`, which are whole runs. */
FORMAT_FACT int quantised_blocks_bytes(enum format format, int columns)
{
    if (quantised_high_bits(format))
        return quantised_step_offset(format, columns - 1) + QUANTISED_STEP_COLUMNS / OCTET * quantised_bits(format);
    return quantised_codes_offset(format, columns - 1) + (quantised_bits(format) == 8 ? OCTET : 4);
}

/* For any format. That of a quantised row is a multiple of 16. */
EVERYWHERE size_t format_row_bytes(enum format format, int columns)
{
    if (!format_is_quantised(format))
        return format_bytes(format) * columns;
    return quantised_blocks_bytes(format, columns) + (format == FORMAT_NVFP4 ? QUANTISED_TRAILER_BYTES : 0);
}

EVERYWHERE bool quantised_columns_fit(int columns)
{
    return columns % QUANTISED_RUN_COLUMNS == 0 && columns <= QUANTISED_MAX_COLUMNS;
}

EVERYWHERE bool matrix_is_quantised(const struct matrix *matrix)
{
    for (int i = 0; i < matrix->part_count; i++)
        if (format_is_quantised(matrix->parts[i].format))
            return true;
    return false;
}

EVERYWHERE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

EVERYWHERE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* No row holds the two codes that mean NaN. */
EVERYWHERE float e4m3_to_float(uint32_t code)
{
    uint32_t magnitude = code & 0x7f;
    float value = magnitude < 8 ? (float)magnitude * 0x1p-9F : float_from_bits((magnitude << 20) + ((127 - 7) << 23));
    return float_from_bits(float_to_bits(value) | (code & 0x80) << 24);
}

EVERYWHERE float e2m1_to_float(uint32_t code)
{
    const uint32_t doubled_magnitudes = 0xc8643210;
    float value = 0.5F * (float)(doubled_magnitudes >> 4 * (code & 7) & 0xf);
    return float_from_bits(float_to_bits(value) | (code & 8) << 28);
}

/* On the host no product is subnormal, which some processors take long over. */
EVERYWHERE float f16_to_float(uint16_t bits)
{
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t least_normal = 0x400, infinity = 0x7c00, magnitude = bits & 0x7fff;
    uint32_t normal = (magnitude << 13) + ((magnitude < infinity ? 127 - 15 : 255 - 31) << 23);
    uint32_t value = magnitude < least_normal ? float_to_bits((float)magnitude * 0x1p-24F) : normal;
    return float_from_bits(value | (uint32_t)(bits & 0x8000) << 16);
#endif
}

/* A signed byte for each code, in order. */
#define IQ4_FIRST_LEVELS UINT64_C(0xf6eaddcfbfad9881)
#define IQ4_LAST_LEVELS UINT64_C(0x7159453526190d01)

EVERYWHERE int signed_byte(uint32_t bits)
{
    return (int)((bits & 0xff) ^ 0x80) - 0x80;
}

EVERYWHERE int iq4_level(uint32_t code)
{
    return signed_byte((uint32_t)((code & 8 ? IQ4_LAST_LEVELS : IQ4_FIRST_LEVELS) >> 8 * (code & 7)));
}

EVERYWHERE uint32_t quantised_word(const void *row, int offset)
{
    return *(const uint32_t *)((const char *)row + offset);
}

/* What multiplies a whole row of `columns`. */
FORMAT_RULE float quantised_row_scale(const void *row, enum format format, int columns)
{
    return format == FORMAT_NVFP4 ? float_from_bits(quantised_word(row, quantised_blocks_bytes(format, columns))) : 1;
}

/* The part of a step's entry that concerns one run. */
struct run_entry {
    uint32_t shared, own;
};

FORMAT_RULE struct run_entry quantised_run_entry(const void *row, enum format format, int column)
{
    struct quantised_layout layout = quantised_layout_of(format);
    const uint8_t *own = (const uint8_t *)row + quantised_own_offset(format, column);
    struct run_entry entry = {0, 0};
    if (layout.shared_bytes)
        entry.shared = quantised_word(row, quantised_scale_offset(format, column));
    if (layout.own_bytes)
        entry.own = layout.own_bytes == 4   ? *(const uint32_t *)own
                    : layout.own_bytes == 2 ? *(const uint16_t *)own
                                            : *own;
    return entry;
}

/* Writes the shared word only for a step's first run. */
FORMAT_RULE void quantised_set_run_entry(void *row, enum format format, int column, struct run_entry entry)
{
    struct quantised_layout layout = quantised_layout_of(format);
    if (layout.shared_bytes && quantised_run_of(column) == 0)
        *(uint32_t *)((char *)row + quantised_scale_offset(format, column)) = entry.shared;
    for (int i = 0; i < layout.own_bytes; i++)
        ((uint8_t *)row)[quantised_own_offset(format, column) + i] = (uint8_t)(entry.own >> 8 * i);
}

/* A weight is (level - zero) * (outer * inner) + outer_minimum * inner_minimum. The outer two are a whole step's. */
struct group_scales {
    float outer, inner, outer_minimum, inner_minimum;
    int zero;
};

/* For the half of the run in which `column` lies. NVFP4's lack the row's scale. */
FORMAT_RULE struct group_scales quantised_scales(enum format format, struct run_entry entry, unsigned column)
{
    struct group_scales scales = {1, 1, 1, 0, 0};
    uint32_t own = entry.own, own_of_half = own >> 8 * quantised_half_of(column) & 0xff;
    if (format >= FORMAT_K2 && format <= FORMAT_K6) {
        scales.outer = f16_to_float((uint16_t)entry.shared);
        scales.outer_minimum = -f16_to_float((uint16_t)(entry.shared >> 16));
    }
    switch (format) {
    case FORMAT_FP8:
        scales.outer = float_from_bits(entry.shared);
        break;
    case FORMAT_NVFP4:
        scales.inner = e4m3_to_float(own_of_half);
        break;
    case FORMAT_INT4_G128:
        scales.zero = (int)(entry.shared & INT4_ZERO_MASK);
        scales.outer = float_from_bits(entry.shared & ~(uint32_t)INT4_ZERO_MASK);
        break;
    case FORMAT_INT4_G32:
        scales.zero = (int)(own & INT4_ZERO_MASK);
        scales.inner = float_from_bits(own & ~(uint32_t)INT4_ZERO_MASK);
        break;
    case FORMAT_INT5:
    case FORMAT_INT8:
        scales.inner = f16_to_float((uint16_t)own);
        scales.inner_minimum = f16_to_float((uint16_t)(own >> 16));
        break;
    case FORMAT_K2:
        scales.inner = (float)(own_of_half & 0xf);
        scales.inner_minimum = (float)(own_of_half >> 4);
        break;
    case FORMAT_K4:
    case FORMAT_K5:
        scales.inner = (float)(own & 0xff);
        scales.inner_minimum = (float)(own >> 8 & 0xff);
        break;
    case FORMAT_K3:
    case FORMAT_K6:
        scales.zero = 1 << (quantised_bits(format) - 1);
        scales.inner = (float)signed_byte(own_of_half);
        break;
    case FORMAT_IQ4:
        scales.outer = float_from_bits(entry.shared);
        scales.inner = f16_to_float((uint16_t)own);
        break;
    case FORMAT_INT2:
        scales.zero = 1;
        scales.inner = f16_to_float((uint16_t)own);
        break;
    case FORMAT_IQ2:
    case FORMAT_IQ3:
        scales.outer = f16_to_float((uint16_t)entry.shared) * (format == FORMAT_IQ2 ? 0.125F : 0.5F);
        scales.inner = (float)(2 * (own >> (format == FORMAT_IQ2 ? 4 * quantised_half_of(column) : 0) & 0xf) + 1);
        break;
    default:
        scales.inner = own ? float_from_bits(own << 23) : 0x1p-127F;
    }
    return scales;
}

/* From the words of an octet's planes, a byte for each of its columns 0, 4, 1, 5 or, if `second`, 2, 6, 3, 7. */
FORMAT_RULE uint32_t quantised_four_codes(enum format format, uint32_t low, uint32_t high, int run, int second)
{
    const uint32_t each_byte = 0x01010101;
    int low_bits = quantised_low_bits(format), high_bits = quantised_high_bits(format);
    return (low >> plane_shift(low_bits, run, 2 * second) & ((1U << low_bits) - 1) * each_byte) |
           (high >> plane_shift(high_bits, run, 2 * second) & ((1U << high_bits) - 1) * each_byte) << low_bits;
}

/* A run as a file describes it, whatever the file's own packing. */
struct plain_run {
    uint8_t codes[QUANTISED_RUN_COLUMNS]; /* with a codebook, each eight start with their octet's two or three bytes */
    struct run_entry entry;
};

/* Fills format_row_bytes() at `to`, which is aligned to 4 bytes, but for NVFP4's row scale. The runs of a step have one
 * shared word. False if a code or a scale is not finite, or the format cannot hold it. On the host only. */
bool quantised_pack_runs(void *to, enum format format, int columns, const struct plain_run *runs);

/* A row of FP8, NVFP4 or INT4, with its scales as numbers. */
struct plain_row {
    const uint8_t *codes; /* [columns], a byte each */
    const float *scales;  /* [groups], by quantised_group(); for NVFP4 each is an E4M3 value */
    const uint8_t *zeros; /* [groups], up to INT4_MAX_ZERO; only for INT4 */
    float row_scale;      /* only for NVFP4 */
};

/* Like quantised_pack_runs(). An INT4 scale keeps 16 significant bits, which is all of an F16 or a BF16. */
bool quantised_pack(void *to, enum format format, int columns, const struct plain_row *row);
