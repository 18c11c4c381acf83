/* The cases of linear() with fp8_input. A back end is free to round the input or not, so every value that reaches the
 * matmul is exact in FP8, under a scale that differs from row to row. One thread. */
#include <assert.h>
#include <stdlib.h>

#include "engine/base/memory.h"
#include "test/kernels/cases.h"

enum { GROUP = 128, CYCLE = 5, STRIDE_MULTIPLE = 8, SEED_WEIGHTS = 1, SEED_NORM = 3, SEED_INPUT };

/* As for any linear: the tensor cores' short sums over a group cost less than the rounding that the input is spared. */
static const struct measure plain_output = {"out", "rows", "row", 0.004, 0.006};
static const struct measure swiglu_output = {"out", "rows", "row", 0.008, 0.016};
static const struct measure sum_output = {"sum", "rows", "row", 1e-6, 1e-6};

typedef float value_rule(int row, int column, uint64_t bits);

static float four_bit_value(int row, int column, uint64_t bits)
{
    return ldexpf((float)((int)(bits % 31) - 15), (row + 2 * (column / GROUP)) % 3 - 4);
}

/* Four groups of ones and one of fours have an RMS of 2, so the norm only moves exponents. */
static float value_to_norm(int row, int column, uint64_t bits)
{
    return ldexpf(bits & 1 ? -1 : 1, row % 3 + ((row + column / GROUP) % CYCLE ? 0 : 2));
}

static const void *table_by_rule(struct stage *stage, enum format format, int rows, int columns, value_rule *rule,
                                 uint64_t seed, float factor)
{
    struct table table = table_new(stage, format, rows, columns, columns);
    float *values = memory_new((size_t)rows * columns, sizeof *values);
    for (int i = 0; i < rows * columns; i++)
        values[i] = factor * rule(i / columns, i % columns, noise_bits(seed, i));
    table_write(stage, &table, values);
    free(values);
    return table.data;
}

static void check_rows(struct stage *stage, const struct linear_shape *shape, const struct matrix *matrix, int rows)
{
    enum format format = stage->ops->activation_format;
    int columns = shape->columns, stride = shape->outputs + rows % 2 * STRIDE_MULTIPLE;
    struct table out = table_new(stage, format, rows, shape->outputs, stride);
    struct table sum = table_new(stage, FORMAT_F32, rows, columns, columns);
    struct linear_args args = {.out = out.data,
                               .out_stride = stride,
                               .rows = rows,
                               .weight = matrix,
                               .epilogue = shape->epilogue,
                               .fp8_input = true};
    if (shape->prologue == PROLOGUE_NONE) {
        args.in = table_by_rule(stage, format, rows, columns, four_bit_value, SEED_INPUT, 1);
    } else {
        assert(shape->prologue == PROLOGUE_FULL && columns % (CYCLE * GROUP) == 0);
        args.in = table_by_rule(stage, format, rows, columns, value_to_norm, SEED_INPUT, -2);
        args.norm = (struct residual_norm){
            .residual = table_by_rule(stage, FORMAT_F32, rows, columns, value_to_norm, SEED_INPUT, 3),
            .sum = sum.data,
            .weight = table_by_rule(stage, FORMAT_F32, 1, columns, four_bit_value, SEED_NORM, 1),
            .epsilon = 1e-6F,
        };
    }

    stage->ops->linear(stage->device, &args);
    table_record_all(stage, &out, shape->epilogue == EPILOGUE_SWIGLU ? &swiglu_output : &plain_output, rows);
    if (args.norm.sum)
        table_record_all(stage, &sum, &sum_output, rows);
}

void check_fp8_input(struct stage *stage, const struct kernel_case *self)
{
    static const int row_counts[] = {129, 256, 300, 531, 2400};
    const struct linear_shape *shape = self->shape;
    int rows = shape->epilogue == EPILOGUE_SWIGLU ? 2 * shape->outputs : shape->outputs;
    struct matrix matrix = {.rows = rows, .columns = shape->columns};
    matrix.parts[matrix.part_count++] =
        part_random(stage, shape->format, rows - shape->tail_rows, shape->columns, SEED_WEIGHTS);
    if (shape->tail_rows)
        matrix.parts[matrix.part_count++] =
            part_random(stage, shape->tail_format, shape->tail_rows, shape->columns, SEED_WEIGHTS + 1);
    for (int i = 0; i < LENGTH(row_counts) && (!shape->max_rows || row_counts[i] <= shape->max_rows); i++)
        check_rows(stage, shape, &matrix, row_counts[i]);
}
