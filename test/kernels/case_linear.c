/* The cases of linear(). One thread. */
#include <stdlib.h>

#include "engine/base/memory.h"
#include "kernels/cpu/format.h"
#include "test/kernels/cases.h"
#include "test/kernels/timing.h"

enum { SEED_WEIGHTS = 1, SEED_NORM, SEED_INPUT, SEED_RESIDUAL, STRIDE_MULTIPLE = 8, USUAL_ROWS = 130 };

/* One rounding to BF16 costs 0.0017. The normed input and the output have one each; a SwiGLU may round both halves. */
static const struct measure plain_output = {"out", "rows", "row", 0.004, 0.006};
static const struct measure swiglu_output = {"out", "rows", "row", 0.008, 0.016};
static const struct measure sum_output = {"sum", "rows", "row", 1e-6, 1e-6};

static int matrix_rows(const struct linear_shape *shape)
{
    return shape->epilogue == EPILOGUE_SWIGLU ? 2 * shape->outputs : shape->outputs;
}

static enum format output_format(const struct stage *stage, const struct linear_shape *shape)
{
    return shape->epilogue == EPILOGUE_LOGITS ? FORMAT_F32 : stage->ops->activation_format;
}

/* Gives outputs of about 1 from inputs of about 1. */
static float weight_bound(int columns)
{
    return sqrtf(3.0F / (float)columns);
}

static void add_rows(struct matrix *matrix, enum format format, int rows)
{
    if (matrix->part_count == 0 || matrix->parts[matrix->part_count - 1].format != format)
        matrix->parts[matrix->part_count++].format = format;
    matrix->parts[matrix->part_count - 1].rows += rows;
    matrix->rows += rows;
}

struct matrix matrix_random(struct stage *stage, int rows, int columns, bool mixed_formats)
{
    const enum format *held = stage->ops->matrix_format;
    struct matrix matrix = {.columns = columns};
    if (mixed_formats) {
        add_rows(&matrix, held[FORMAT_F16], rows / 3);
        add_rows(&matrix, held[FORMAT_F32], rows / 4);
    }
    add_rows(&matrix, held[FORMAT_BF16], rows - matrix.rows);

    size_t count = (size_t)rows * columns;
    float *values = memory_new(count, sizeof *values);
    random_fill(values, count, SEED_WEIGHTS, -weight_bound(columns), weight_bound(columns));
    for (size_t i = 0; mixed_formats && i < count; i++)
        values[i] = f16_to_float(f16_from_float(values[i]));

    const float *next = values;
    for (struct matrix_part *part = matrix.parts; part < matrix.parts + matrix.part_count; part++) {
        struct table table = table_new(stage, part->format, part->rows, columns, columns);
        table_write(stage, &table, next);
        part->data = table.data;
        next += (size_t)part->rows * columns;
    }
    free(values);
    return matrix;
}

/* A quantised shape's matrix, or a BF16 one for timing. */
static struct matrix matrix_of_parts(struct stage *stage, const struct linear_shape *shape, bool timed)
{
    enum format formats[] = {format_is_quantised(shape->format) ? shape->format : FORMAT_BF16, shape->tail_format};
    int rows[] = {matrix_rows(shape) - shape->tail_rows, shape->tail_rows};
    struct matrix matrix = {.rows = matrix_rows(shape), .columns = shape->columns};
    for (int i = 0; i < LENGTH(rows) && rows[i]; i++)
        matrix.parts[matrix.part_count++] =
            timed ? part_noise(stage, formats[i], rows[i], shape->columns)
                  : part_random(stage, formats[i], rows[i], shape->columns, SEED_WEIGHTS + i);
    return matrix;
}

/* Rows of very different sizes, down to where epsilon matters, so that a norm taken from the wrong row shows. */
static const void *uneven_rows(struct stage *stage, enum format format, int rows, int columns, uint64_t seed)
{
    static const float bounds[] = {1, 8, 0x1p-9F, 0.25F, 64};
    struct table table = table_new(stage, format, rows, columns, columns);
    float *values = memory_new((size_t)rows * columns, sizeof *values);
    for (int row = 0; row < rows; row++) {
        float bound = bounds[row % LENGTH(bounds)];
        random_fill(values + (size_t)row * columns, columns, noise_bits(seed, rows) + row, -bound, bound);
    }
    table_write(stage, &table, values);
    free(values);
    return table.data;
}

static void check_rows(struct stage *stage, const struct linear_shape *shape, struct linear_args args)
{
    enum format format = stage->ops->activation_format;
    int stride = round_up(shape->outputs, STRIDE_MULTIPLE) + (args.rows % 2 ? STRIDE_MULTIPLE : 0);
    struct table out = table_new(stage, output_format(stage, shape), args.rows, shape->outputs, stride);
    struct table sum = table_new(stage, FORMAT_F32, args.rows, shape->columns, shape->columns);
    args.out = out.data;
    args.out_stride = stride;

    if (shape->prologue == PROLOGUE_NONE)
        args.in = table_random(stage, format, args.rows, shape->columns, noise_bits(SEED_INPUT, args.rows), 2).data;
    else if (shape->prologue != PROLOGUE_NO_INPUT)
        args.in = uneven_rows(stage, format, args.rows, shape->columns, SEED_INPUT);
    if (args.norm.weight && shape->prologue != PROLOGUE_NO_RESIDUAL)
        args.norm.residual = uneven_rows(stage, FORMAT_F32, args.rows, shape->columns, SEED_RESIDUAL);
    if (args.norm.weight && shape->prologue != PROLOGUE_NO_SUM)
        args.norm.sum = sum.data;

    stage->ops->linear(stage->device, &args);
    table_record_all(stage, &out, shape->epilogue == EPILOGUE_SWIGLU ? &swiglu_output : &plain_output, args.rows);
    if (args.norm.sum)
        table_record_all(stage, &sum, &sum_output, args.rows);
}

void check_linear(struct stage *stage, const struct kernel_case *self)
{
    static const int row_counts[] = {1, 2, 3, 4, 8, 9, 16, 17, 32, 33, 65, 128, USUAL_ROWS, 515};
    const struct linear_shape *shape = self->shape;
    struct matrix matrix = format_is_quantised(shape->format)
                               ? matrix_of_parts(stage, shape, false)
                               : matrix_random(stage, matrix_rows(shape), shape->columns, shape->mixed_formats);
    struct matrix tiny = matrix_random(stage, 3, STRIDE_MULTIPLE, false);
    const struct matrix *hints[] = {&matrix, &tiny, NULL};

    struct linear_args args = {.weight = &matrix, .epilogue = shape->epilogue, .norm.epsilon = 1e-6F};
    if (shape->prologue != PROLOGUE_NONE)
        args.norm.weight = table_random(stage, FORMAT_F32, 1, shape->columns, SEED_NORM, 2).data;
    for (int i = 0; i < LENGTH(row_counts) && row_counts[i] <= (shape->max_rows ? shape->max_rows : USUAL_ROWS); i++) {
        args.rows = row_counts[i];
        args.next = hints[i % LENGTH(hints)];
        check_rows(stage, shape, args);
    }
}

struct rotation {
    struct linear_args args;
    struct matrix *matrices;
    int copies;
};

static void enqueue_linear(struct stage *stage, const void *context, int call)
{
    const struct rotation *rotation = context;
    struct linear_args args = rotation->args;
    args.weight = &rotation->matrices[call % rotation->copies];
    args.next = &rotation->matrices[(call + 1) % rotation->copies];
    stage->ops->linear(stage->device, &args);
}

static struct linear_args timed_args(struct stage *stage, const struct linear_shape *shape)
{
    int stride = round_up(shape->outputs, STRIDE_MULTIPLE);
    struct linear_args args = {
        .out = table_new(stage, output_format(stage, shape), STAGE_MAX_ROWS, shape->outputs, stride).data,
        .out_stride = stride,
        .in = table_noise(stage, stage->ops->activation_format, STAGE_MAX_ROWS, shape->columns, 2).data,
        .epilogue = shape->epilogue,
        .fp8_input = shape->fp8_input,
    };
    if (shape->prologue == PROLOGUE_NONE)
        return args;
    args.norm = (struct residual_norm){
        .residual = table_noise(stage, FORMAT_F32, STAGE_MAX_ROWS, shape->columns, 2).data,
        .weight = table_noise(stage, FORMAT_F32, 1, shape->columns, 2).data,
        .epsilon = 1e-6F,
    };
    if (shape->prologue != PROLOGUE_NO_SUM)
        args.norm.sum = table_new(stage, FORMAT_F32, STAGE_MAX_ROWS, shape->columns, shape->columns).data;
    return args;
}

void time_linear(struct stage *stage, const struct kernel_case *self)
{
    static const int row_counts[] = {1, 4, 8, 16, 32, 64, 128, 256, 512, STAGE_MAX_ROWS};
    const struct linear_shape *shape = self->shape;
    struct matrix first = matrix_of_parts(stage, shape, true);
    size_t weights = (size_t)first.rows * first.columns, bytes = 0;
    for (int i = 0; i < first.part_count; i++)
        bytes += first.parts[i].rows * format_row_bytes(first.parts[i].format, first.columns);

    struct rotation rotation = {.args = timed_args(stage, shape), .copies = timing_copies(bytes)};
    rotation.matrices = memory_new(rotation.copies, sizeof *rotation.matrices);
    for (int i = 0; i < rotation.copies; i++)
        rotation.matrices[i] = i ? matrix_of_parts(stage, shape, true) : first;
    for (int i = 0; i < LENGTH(row_counts) && (!shape->max_rows || row_counts[i] <= shape->max_rows); i++) {
        rotation.args.rows = row_counts[i];
        timing_run(stage, &(struct timed_op){self->name, row_counts[i], (double)bytes,
                                             2.0 * (double)weights * row_counts[i], enqueue_linear, &rotation, false});
    }
    free(rotation.matrices);
}
