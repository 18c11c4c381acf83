/* Takes GGUF's blocks apart into runs of 32 columns. Every weight keeps its value. Any thread. */
#include "engine/checkpoint/gguf_blocks.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/param.h>

#include "engine/base/memory.h"
#include "kernels/codebook.h"
#include "kernels/cpu/format.h"

enum { RUN = QUANTISED_RUN_COLUMNS, HALF_RUN = RUN / 2, LARGE = 8 * RUN, SIX_BITS = 0x3f, MIDDLE_OF_SIX_BITS = 32 };

/* As they lie in the file, where they are not aligned. The scales of more than a byte are F16. */
#define BLOCK struct __attribute__((packed))

BLOCK q2_0
{
    uint16_t scale;
    uint8_t low[2][OCTET];
};

BLOCK q4_0
{
    uint16_t scale;
    uint8_t low[HALF_RUN];
};

BLOCK q4_1
{
    uint32_t scale_and_minimum;
    uint8_t low[HALF_RUN];
};

BLOCK q5_0
{
    uint16_t scale;
    uint32_t high;
    uint8_t low[HALF_RUN];
};

BLOCK q5_1
{
    uint32_t scale_and_minimum, high;
    uint8_t low[HALF_RUN];
};

BLOCK q8_0
{
    uint16_t scale;
    uint8_t codes[RUN];
};

BLOCK mxfp4
{
    uint8_t exponent, low[HALF_RUN];
};

BLOCK q2_k
{
    uint16_t own[8];
    uint8_t low[2][RUN];
    uint32_t shared;
};

BLOCK q3_k
{
    uint8_t high[RUN], low[2][RUN], own_low[8], own_high[4];
    uint16_t shared;
};

BLOCK q4_k
{
    uint32_t shared;
    uint8_t own[3][4], low[4][RUN];
};

BLOCK q5_k
{
    uint32_t shared;
    uint8_t own[3][4], high[RUN], low[4][RUN];
};

BLOCK q6_k
{
    uint8_t low[2][2][RUN], high[2][RUN];
    uint16_t own[8], shared;
};

BLOCK iq4_xs
{
    uint16_t shared, own_high;
    uint8_t own_low[4], low[8][HALF_RUN];
};

/* In both XXS types, a run's word has 7 bits of signs for each octet, and then its scale. */
BLOCK iq2_xxs_run
{
    uint8_t indices[RUN_OCTETS];
    uint32_t signs_and_own;
};

BLOCK iq2_xxs
{
    uint16_t shared;
    struct iq2_xxs_run runs[8];
};

BLOCK iq2_xs
{
    uint16_t shared, index_and_signs[8][RUN_OCTETS];
    uint8_t own[8];
};

BLOCK iq2_s
{
    uint16_t shared;
    uint8_t low[8][RUN_OCTETS], signs[8][RUN_OCTETS], high[8], own[8];
};

BLOCK iq3_xxs
{
    uint16_t shared;
    uint8_t indices[8][2 * RUN_OCTETS];
    uint32_t signs_and_own[8];
};

BLOCK iq3_s
{
    uint16_t shared;
    uint8_t low[8][2 * RUN_OCTETS], high[8], signs[8][RUN_OCTETS];
    uint32_t own;
};

/* Field number `index` of a word whose fields are `bits` wide. */
static uint32_t field(uint32_t word, int bits, int index)
{
    return word >> bits * index & ((1U << bits) - 1);
}

/* Adds a field of each of `count` bytes to as many codes, `above` their lowest bit. */
static inline void add_fields(uint8_t *codes, const uint8_t *bytes, int count, int bits, int index, int above)
{
    const uint64_t mask = ((1U << bits) - 1) * UINT64_C(0x0101010101010101);
    for (int first = 0; first < count; first += OCTET) {
        uint64_t from, to;
        memcpy(&from, bytes + first, sizeof from);
        memcpy(&to, codes + first, sizeof to);
        to |= (from >> bits * index & mask) << above;
        memcpy(codes + first, &to, sizeof to);
    }
}

/* The low halves of 16 bytes are a run's first codes, and the high halves its last. */
static void add_halves(struct plain_run *run, const uint8_t *bytes)
{
    add_fields(run->codes, bytes, HALF_RUN, 4, 0, 0);
    add_fields(run->codes + HALF_RUN, bytes, HALF_RUN, 4, 1, 0);
}

static void add_fifth_bits(struct plain_run *run, uint32_t bits)
{
    for (int i = 0; i < RUN; i++)
        run->codes[i] |= field(bits, 1, i) << 4;
}

static void read_q2_0(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q2_0 *block = (const struct q2_0 *)bytes + index / 2;
    for (int i = 0; i < RUN; i++)
        run->codes[i] = (uint8_t)field(block->low[index % 2][i / 4], 2, i % 4);
    run->entry.own = block->scale;
}

static void read_q4_0(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q4_0 *block = (const struct q4_0 *)bytes + index;
    const uint32_t zero = 8;
    add_halves(run, block->low);
    run->entry.own = float_to_bits(f16_to_float(block->scale)) | zero;
}

static void read_q4_1(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q4_1 *block = (const struct q4_1 *)bytes + index;
    add_halves(run, block->low);
    run->entry.own = block->scale_and_minimum;
}

/* Its zero of 16 becomes a minimum. */
static void read_q5_0(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q5_0 *block = (const struct q5_0 *)bytes + index;
    add_halves(run, block->low);
    add_fifth_bits(run, block->high);
    run->entry.own = block->scale | (uint32_t)f16_from_float(-16 * f16_to_float(block->scale)) << 16;
}

static void read_q5_1(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q5_1 *block = (const struct q5_1 *)bytes + index;
    add_halves(run, block->low);
    add_fifth_bits(run, block->high);
    run->entry.own = block->scale_and_minimum;
}

static void read_q8_0(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q8_0 *block = (const struct q8_0 *)bytes + index;
    memcpy(run->codes, block->codes, RUN);
    run->entry.own = block->scale;
}

static void read_iq4_nl(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q4_0 *block = (const struct q4_0 *)bytes + index;
    add_halves(run, block->low);
    run->entry = (struct run_entry){float_to_bits(1), block->scale};
}

static void read_mxfp4(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct mxfp4 *block = (const struct mxfp4 *)bytes + index;
    add_halves(run, block->low);
    run->entry.own = block->exponent;
}

static void read_q2_k(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q2_k *block = (const struct q2_k *)bytes + index / 8;
    index %= 8;
    add_fields(run->codes, block->low[index / 4], RUN, 2, index % 4, 0);
    run->entry = (struct run_entry){block->shared, block->own[index]};
}

static uint8_t q3_k_scale(const struct q3_k *block, int half)
{
    uint32_t low = field(block->own_low[half % 8], 4, half / 8), high = field(block->own_high[half % 4], 2, half / 4);
    return (uint8_t)((low | high << 4) - MIDDLE_OF_SIX_BITS);
}

static void read_q3_k(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q3_k *block = (const struct q3_k *)bytes + index / 8;
    index %= 8;
    add_fields(run->codes, block->low[index / 4], RUN, 2, index % 4, 0);
    add_fields(run->codes, block->high, RUN, 1, index, 2);
    run->entry =
        (struct run_entry){block->shared, q3_k_scale(block, 2 * index) | q3_k_scale(block, 2 * index + 1) << 8};
}

/* Scales and minimums of 6 bits. Those of the last four runs have their top bits above those of the first four. */
static uint32_t scale_and_minimum(const uint8_t own[3][4], int index)
{
    uint32_t both = 0;
    for (int which = 0; which < 2; which++) {
        uint32_t byte = own[which][index % 4];
        both |= (index < 4 ? byte & SIX_BITS : field(own[2][index % 4], 4, which) | byte >> 6 << 4) << 8 * which;
    }
    return both;
}

static void read_q4_k(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q4_k *block = (const struct q4_k *)bytes + index / 8;
    index %= 8;
    add_fields(run->codes, block->low[index / 2], RUN, 4, index % 2, 0);
    run->entry = (struct run_entry){block->shared, scale_and_minimum(block->own, index)};
}

static void read_q5_k(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q5_k *block = (const struct q5_k *)bytes + index / 8;
    index %= 8;
    add_fields(run->codes, block->low[index / 2], RUN, 4, index % 2, 0);
    add_fields(run->codes, block->high, RUN, 1, index, 4);
    run->entry = (struct run_entry){block->shared, scale_and_minimum(block->own, index)};
}

static void read_q6_k(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct q6_k *block = (const struct q6_k *)bytes + index / 8;
    index %= 8;
    add_fields(run->codes, block->low[index / 4][index % 2], RUN, 4, index / 2 % 2, 0);
    add_fields(run->codes, block->high[index / 4], RUN, 2, index % 4, 4);
    run->entry = (struct run_entry){block->shared, block->own[index]};
}

static void read_iq4_xs(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct iq4_xs *block = (const struct iq4_xs *)bytes + index / 8;
    index %= 8;
    int own = (int)(field(block->own_low[index / 2], 4, index % 2) | field(block->own_high, 2, index) << 4);
    add_halves(run, block->low[index]);
    run->entry = (struct run_entry){float_to_bits(f16_to_float(block->shared)),
                                    f16_from_float((float)(own - MIDDLE_OF_SIX_BITS))};
}

/* The eighth sign makes their count even. */
static uint8_t eight_signs(uint32_t seven)
{
    return (uint8_t)(seven | __builtin_parity(seven) << 7);
}

static void read_iq2_xxs(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct iq2_xxs *block = (const struct iq2_xxs *)bytes + index / 8;
    index %= 8;
    uint32_t word = block->runs[index].signs_and_own;
    run->entry = (struct run_entry){block->shared, field(word, 4, 7) * 0x11};
    for (int i = 0; i < RUN_OCTETS; i++) {
        uint32_t pattern = IQ2_XXS_PATTERNS + block->runs[index].indices[i];
        codebook_set_octet(run, FORMAT_IQ2, i, &pattern, eight_signs(field(word, 7, i)));
    }
}

static void read_iq2_xs(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct iq2_xs *block = (const struct iq2_xs *)bytes + index / 8;
    index %= 8;
    run->entry = (struct run_entry){block->shared, block->own[index]};
    for (int i = 0; i < RUN_OCTETS; i++) {
        uint32_t both = block->index_and_signs[index][i], pattern = IQ2_XS_PATTERNS + field(both, 9, 0);
        codebook_set_octet(run, FORMAT_IQ2, i, &pattern, eight_signs(both >> 9));
    }
}

static void read_iq2_s(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct iq2_s *block = (const struct iq2_s *)bytes + index / 8;
    index %= 8;
    run->entry = (struct run_entry){block->shared, block->own[index]};
    for (int i = 0; i < RUN_OCTETS; i++) {
        uint32_t pattern = IQ2_S_PATTERNS + (block->low[index][i] | field(block->high[index], 2, i) << 8);
        codebook_set_octet(run, FORMAT_IQ2, i, &pattern, block->signs[index][i]);
    }
}

static void read_iq3_xxs(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct iq3_xxs *block = (const struct iq3_xxs *)bytes + index / 8;
    index %= 8;
    uint32_t word = block->signs_and_own[index], patterns[2];
    run->entry = (struct run_entry){block->shared, field(word, 4, 7)};
    for (int i = 0; i < RUN_OCTETS; i++) {
        for (int half = 0; half < 2; half++)
            patterns[half] = IQ3_XXS_PATTERNS + block->indices[index][2 * i + half];
        codebook_set_octet(run, FORMAT_IQ3, i, patterns, eight_signs(field(word, 7, i)));
    }
}

static void read_iq3_s(struct plain_run *run, const uint8_t *bytes, int index)
{
    const struct iq3_s *block = (const struct iq3_s *)bytes + index / 8;
    index %= 8;
    run->entry = (struct run_entry){block->shared, field(block->own, 4, index)};
    for (int i = 0; i < RUN_OCTETS; i++) {
        uint32_t patterns[2];
        for (int half = 0; half < 2; half++)
            patterns[half] =
                IQ3_S_PATTERNS + (block->low[index][2 * i + half] | field(block->high[index], 1, 2 * i + half) << 8);
        codebook_set_octet(run, FORMAT_IQ3, i, patterns, block->signs[index][i]);
    }
}

static const struct block_type types[] = {
    {"Q2_0", 2 * RUN, sizeof(struct q2_0), FORMAT_INT2, read_q2_0},
    {"Q4_0", RUN, sizeof(struct q4_0), FORMAT_INT4_G32, read_q4_0},
    {"Q4_1", RUN, sizeof(struct q4_1), FORMAT_INT5, read_q4_1},
    {"Q5_0", RUN, sizeof(struct q5_0), FORMAT_INT5, read_q5_0},
    {"Q5_1", RUN, sizeof(struct q5_1), FORMAT_INT5, read_q5_1},
    {"Q8_0", RUN, sizeof(struct q8_0), FORMAT_INT8, read_q8_0},
    {"IQ4_NL", RUN, sizeof(struct q4_0), FORMAT_IQ4, read_iq4_nl},
    {"MXFP4", RUN, sizeof(struct mxfp4), FORMAT_MXFP4, read_mxfp4},
    {"Q2_K", LARGE, sizeof(struct q2_k), FORMAT_K2, read_q2_k},
    {"Q3_K", LARGE, sizeof(struct q3_k), FORMAT_K3, read_q3_k},
    {"Q4_K", LARGE, sizeof(struct q4_k), FORMAT_K4, read_q4_k},
    {"Q5_K", LARGE, sizeof(struct q5_k), FORMAT_K5, read_q5_k},
    {"Q6_K", LARGE, sizeof(struct q6_k), FORMAT_K6, read_q6_k},
    {"IQ2_XXS", LARGE, sizeof(struct iq2_xxs), FORMAT_IQ2, read_iq2_xxs},
    {"IQ2_XS", LARGE, sizeof(struct iq2_xs), FORMAT_IQ2, read_iq2_xs},
    {"IQ2_S", LARGE, sizeof(struct iq2_s), FORMAT_IQ2, read_iq2_s},
    {"IQ3_XXS", LARGE, sizeof(struct iq3_xxs), FORMAT_IQ3, read_iq3_xxs},
    {"IQ3_S", LARGE, sizeof(struct iq3_s), FORMAT_IQ3, read_iq3_s},
    {"IQ4_XS", LARGE, sizeof(struct iq4_xs), FORMAT_IQ4, read_iq4_xs},
};

const struct block_type *block_type_named(const char *name)
{
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (strcasecmp(types[i].name, name) == 0)
            return &types[i];
    return NULL;
}

struct encoding block_type_encoding(const struct block_type *type)
{
    /* Where every run has its scales to itself, a cut parts none from them. */
    return (struct encoding){type->format, 1, type->values < LARGE ? WHOLE_SIDE : type->values,
                             (float)(NBBY * type->bytes) / (float)type->values};
}

static int stored_column(const struct tiling *tiling, int column)
{
    if (!tiling->within_blocks)
        return column;
    return (int)tiling_place(tiling, column / DELTANET_HEAD_DIM) * DELTANET_HEAD_DIM + column % DELTANET_HEAD_DIM;
}

bool blocks_read_runs(struct plain_run *runs, const struct tensor *tensor, struct rectangle rectangle,
                      struct error *err)
{
    const struct block_type *type = block_type_named(tensor->dtype);
    int row_blocks = (int)(tensor->shape.sizes[1] / type->values), end = rectangle.first_column + rectangle.columns;
    int first = tensor->tiling.within_blocks ? 0 : rectangle.first_column / type->values;
    int count = tensor->tiling.within_blocks ? row_blocks : howmany(end, type->values) - first;
    uint8_t *blocks = memory_resize(NULL, (size_t)rectangle.rows * count, type->bytes);
    bool ok = tensor_read_rectangle(tensor, row_blocks, type->bytes,
                                    (struct rectangle){rectangle.first_row, rectangle.rows, first, count}, blocks, err);
    int first_run = first * type->values / RUN;
    for (size_t row = 0; ok && row < (size_t)rectangle.rows; row++) {
        for (int column = rectangle.first_column; column < end; column += RUN, runs++) {
            *runs = (struct plain_run){0};
            type->read_run(runs, blocks + row * count * type->bytes,
                           stored_column(&tensor->tiling, column) / RUN - first_run);
        }
    }
    free(blocks);
    return ok;
}
