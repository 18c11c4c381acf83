/* Quantised matrices for the cases of other ops, and the cases of seeding and embedding them. One thread. */
#include <stdlib.h>

#include "engine/base/memory.h"
#include "kernels/cpu/format.h"
#include "kernels/quantised_seed.h"
#include "test/kernels/cases.h"

void plain_row_random(struct plain_values *row, enum format format, int columns, uint64_t seed)
{
    const float typical_level = format == FORMAT_FP8 ? 100 : format == FORMAT_NVFP4 ? 3 : 6;
    float size = (0.5F + noise_uniform(seed, 0)) / (typical_level * sqrtf((float)columns));
    uint64_t bits = 0;
    for (int i = 0; i < columns; i++, bits >>= 8) {
        bits = i % OCTET ? bits : noise_bits(seed, 1 + i);
        row->codes[i] = format != FORMAT_FP8 ? bits & 0xf : (uint8_t)(bits - ((bits & 0x7f) == 0x7f));
    }
    /* Some NVFP4 rows have the smallest scales, zero among them, and some the largest. */
    int least_code = (int)(noise_bits(seed, 0) % 3) * 51, code_count = 25;
    row->row_scale = size / e4m3_to_float(least_code + code_count / 2 + 4);
    for (int group = 0; group * quantised_group(format) < columns; group++) {
        bits = noise_bits(~seed, group);
        float scale = format == FORMAT_NVFP4 ? e4m3_to_float(least_code + bits % code_count)
                                             : size * (0.25F + 1.25F * noise_uniform(~seed, group));
        if (format == FORMAT_INT4_G128 || format == FORMAT_INT4_G32)
            scale = f16_to_float(f16_from_float(scale));
        row->scales[group] = bits >> 8 & 1 ? -scale : scale;
        row->zeros[group] = (bits >> 16) % (INT4_MAX_ZERO + 1);
    }
}

/* For the formats that only GGUF has: any code, and scales and minimums of every size and sign. With the sign of a
 * step's scale goes the half of its codebook. */
static void runs_random(struct plain_run *runs, enum format format, int columns, uint64_t seed)
{
    const uint32_t signs = format == FORMAT_IQ4 ? 0x80000000 : quantised_has_codebook(format) ? 0x18000 : 0x80008000;
    const uint32_t code_mask = quantised_has_codebook(format) ? 0xff : (1U << quantised_bits(format)) - 1;
    for (int i = 0; i < columns / QUANTISED_RUN_COLUMNS; i++) {
        uint64_t bits = noise_bits(~seed, i);
        for (int j = 0; j < QUANTISED_RUN_COLUMNS; j++)
            runs[i].codes[j] = noise_bits(bits, j / OCTET) >> j % OCTET * 8 & code_mask;
        float bound = (0.25F + noise_uniform(seed, i / STEP_RUNS)) / sqrtf((float)columns);
        runs[i].entry = quantised_seeded_entry(format, bits, format == FORMAT_K6 ? bound / 2 : bound);
        runs[i].entry.shared ^= noise_bits(seed, i / STEP_RUNS) & 1 ? signs : 0;
        if ((format >= FORMAT_K2 && format <= FORMAT_K6) || quantised_has_codebook(format))
            runs[i].entry.own = bits & (format == FORMAT_K4 || format == FORMAT_K5 ? 0x3f3f : 0xffff);
        else if (format != FORMAT_MXFP4)
            runs[i].entry.own ^= bits >> 40 & 1 ? 0x80008000 : 0;
    }
}

static bool pack_random_row(void *to, enum format format, int columns, uint64_t seed)
{
    if (format > FORMAT_INT4_G32) {
        struct plain_run runs[QUANTISED_MAX_COLUMNS / QUANTISED_RUN_COLUMNS];
        runs_random(runs, format, columns, seed);
        return quantised_pack_runs(to, format, columns, runs);
    }
    struct plain_values row;
    plain_row_random(&row, format, columns, seed);
    return quantised_pack(to, format, columns, &(struct plain_row){row.codes, row.scales, row.zeros, row.row_scale});
}

struct matrix_part part_random(struct stage *stage, enum format format, int rows, int columns, uint64_t seed)
{
    if (!format_is_quantised(format)) {
        format = stage->ops->matrix_format[format];
        float bound = sqrtf(3.0F / (float)columns);
        return (struct matrix_part){table_random(stage, format, rows, columns, seed, bound).data, format, rows};
    }
    size_t row_bytes = format_row_bytes(format, columns);
    char *packed = memory_new(rows, row_bytes);
    int refused = 0;
#pragma omp parallel for reduction(+ : refused)
    for (int i = 0; i < rows; i++)
        refused += !pack_random_row(packed + i * row_bytes, format, columns, noise_bits(seed, i));
    if (refused)
        record_fault(&stage->record, "%d rows could not be packed", refused);
    struct matrix_part part = {stage_copy(stage, packed, rows * row_bytes), format, rows};
    free(packed);
    return part;
}

struct matrix_part part_noise(struct stage *stage, enum format format, int rows, int columns)
{
    float bound = sqrtf(3.0F / (float)columns);
    struct noise_window window = {stage->allocation_count, -bound, bound, .width = columns};
    format = format_is_quantised(format) ? format : stage->ops->matrix_format[format];
    void *data = stage_new(stage, rows * format_row_bytes(format, columns));
    stage->ops->fill_random(stage->device, data, format, (size_t)rows * columns, window);
    return (struct matrix_part){data, format, rows};
}

/* Every row of a seeded table and of a packed one, among tokens that they do not hold. */
void check_quantised_embed(struct stage *stage, const struct kernel_case *self)
{
    (void)self;
    static const struct measure rows = {"out", "table", "row", 0.002, 0.003}; /* one rounding to BF16 */
    enum { VOCAB_SIZE = 24, FIRST_TOKEN = 3, HELD = 19, COLUMNS = 4256 };
    int32_t tokens[VOCAB_SIZE];
    for (int i = 0; i < VOCAB_SIZE; i++)
        tokens[i] = VOCAB_SIZE - 1 - i;
    struct batch batch = {
        .tokens = stage_copy(stage, tokens, sizeof tokens), .rows = VOCAB_SIZE, .vocab_size = VOCAB_SIZE};
    for (enum format format = FORMAT_FP8; format <= FORMAT_LAST; format++) {
        struct matrix_part parts[] = {part_noise(stage, format, HELD, COLUMNS),
                                      part_random(stage, format, HELD, COLUMNS, 1)};
        for (int i = 0; i < LENGTH(parts); i++) {
            struct table out = table_new(stage, stage->ops->activation_format, VOCAB_SIZE, COLUMNS, COLUMNS);
            stage->ops->embed(stage->device, out.data, &(struct matrix){HELD, COLUMNS, 1, {parts[i]}}, FIRST_TOKEN,
                              &batch);
            table_record_all(stage, &out, &rows, (int)format * LENGTH(parts) + i);
        }
    }
}
