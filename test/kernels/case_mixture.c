/* The cases of mixture(). One thread. */
#include <stdlib.h>

#include "engine/base/memory.h"
#include "kernels/cpu/format.h"
#include "kernels/quantised.h"
#include "test/kernels/cases.h"
#include "test/kernels/timing.h"

enum { SEED_ROUTER = 1, SEED_NORM, SEED_INPUT, SEED_RESIDUAL, SEED_EXPERTS };

/* Like a SwiGLU's, whose roundings are most of these. */
static const struct measure mixed_output = {"out", "rows", "row", 0.008, 0.016};
static const struct measure sum_output = {"sum", "rows", "row", 1e-6, 1e-6};
static const struct measure tally_output = {"tally", "rows", "word", 0, 0};

/* Between the last logit chosen and the first dropped. The logits spread by about 1, and BF16 moves one by 0.002. */
static const double CLEAR_GAP = 0.02;

static struct matrix seeded_matrix(struct stage *stage, enum format format, int rows, int columns, uint64_t seed)
{
    void *data = stage_new(stage, rows * format_row_bytes(format, columns));
    float bound = sqrtf(3.0F / (float)columns);
    struct noise_window window = {.seed = seed, .low = -bound, .high = bound, .width = columns};
    stage->ops->fill_random(stage->device, data, format, (size_t)rows * columns, window);
    return (struct matrix){rows, columns, 1, {{data, format, rows}}};
}

static struct experts seeded_experts(struct stage *stage, const struct mixture_shape *shape, enum format format,
                                     int count)
{
    uint64_t seed = noise_bits(SEED_EXPERTS, count);
    int rows = count * shape->width;
    bool mixed = format_is_quantised(shape->ups);
    struct matrix gate_up = seeded_matrix(stage, format, mixed ? rows : 2 * rows, shape->hidden, seed);
    if (mixed) {
        gate_up.parts[gate_up.part_count++] = seeded_matrix(stage, shape->ups, rows, shape->hidden, seed + 2).parts[0];
        gate_up.rows += rows;
    }
    return (struct experts){gate_up, seeded_matrix(stage, format, count * shape->hidden, shape->width, seed + 1)};
}

/* What decides the routing, on the host. */
struct router {
    float *weights, *norm;
};

static struct router router_new(const struct mixture_shape *shape)
{
    size_t count = (size_t)(shape->experts + 1) * shape->hidden;
    struct router router = {memory_new(count, sizeof(float)), memory_new(shape->hidden, sizeof(float))};
    float bound = sqrtf(3.0F / (float)shape->hidden);
    random_fill(router.weights, count, SEED_ROUTER, -bound, bound);
    random_fill(router.norm, shape->hidden, SEED_NORM, shape->no_norm ? 1 : 0.5F, shape->no_norm ? 1 : 1.5F);
    return router;
}

static void router_free(struct router *router)
{
    free(router->weights);
    free(router->norm);
}

static struct table table_of(struct stage *stage, enum format format, int rows, int columns, const float *values)
{
    struct table table = table_new(stage, format, rows, columns, columns);
    table_write(stage, &table, values);
    return table;
}

static struct mixture mixture_new(struct stage *stage, const struct mixture_shape *shape, const struct router *router)
{
    int logits = shape->experts + 1;
    const void *weights = table_of(stage, FORMAT_BF16, logits, shape->hidden, router->weights).data;
    return (struct mixture){
        .experts = shape->experts,
        .chosen = shape->chosen,
        .router = {logits, shape->hidden, 1, {{weights, FORMAT_BF16, logits}}},
        .routed = seeded_experts(stage, shape, shape->routed, shape->experts),
        .shared = seeded_experts(stage, shape, shape->shared, 1),
    };
}

static int descending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a < b) - (a > b);
}

static bool routes_clearly(const struct mixture_shape *shape, const struct router *router, const float *in,
                           const float *residual)
{
    double logits[MAX_EXPERTS] = {0}, squares = 0;
    for (int i = 0; i < shape->hidden; i++)
        squares += pow(in[i] + residual[i], 2);
    for (int expert = 0; expert < shape->experts; expert++)
        for (int i = 0; i < shape->hidden; i++)
            logits[expert] += (in[i] + residual[i]) * router->norm[i] * router->weights[expert * shape->hidden + i];
    qsort(logits, shape->experts, sizeof *logits, descending);
    return shape->chosen == shape->experts ||
           logits[shape->chosen - 1] - logits[shape->chosen] > CLEAR_GAP * sqrt(squares / shape->hidden);
}

/* Rows of different sizes, each drawn again until rounding cannot change its experts. */
static void draw_rows(float *in, float *residual, int rows, const struct mixture_shape *shape,
                      const struct router *router)
{
    uint64_t draws = (uint64_t)rows << 32;
    for (int row = 0; row < rows; row++, in += shape->hidden, residual += shape->hidden) {
        float bound = (float)(1 << row % 5) / 4;
        do {
            random_fill(in, shape->hidden, noise_bits(SEED_INPUT, draws), -bound, bound);
            if (!shape->no_norm)
                random_fill(residual, shape->hidden, noise_bits(SEED_RESIDUAL, draws), -bound, bound);
            draws++;
        } while (!routes_clearly(shape, router, in, residual));
    }
}

static void check_rows(struct stage *stage, const struct mixture_shape *shape, const struct router *router,
                       struct mixture_args args)
{
    size_t count = (size_t)args.rows * shape->hidden;
    float *in = memory_new(count, sizeof *in), *residual = memory_new(count, sizeof *residual);
    draw_rows(in, residual, args.rows, shape, router);
    struct table pending = table_of(stage, stage->ops->activation_format, args.rows, shape->hidden, in);
    struct table sum = table_new(stage, FORMAT_F32, args.rows, shape->hidden, shape->hidden);
    args.in = args.out = pending.data;
    args.norm.residual = table_of(stage, FORMAT_F32, args.rows, shape->hidden, residual).data;
    args.norm.sum = sum.data;
    if (shape->no_norm)
        args.norm = (struct residual_norm){0};
    free(in);
    free(residual);

    stage->ops->mixture(stage->device, &args);
    table_record_all(stage, &pending, &mixed_output, args.rows);
    if (!shape->no_norm)
        table_record_all(stage, &sum, &sum_output, args.rows);
    stage_record_word_rows(stage, &tally_output, args.rows, args.tally, 1, 1);
}

/* As the padding of a graph may be. They must stay within bounds, and come out as they went in. */
static void check_poisoned_rows(struct stage *stage, const struct mixture_shape *shape, struct mixture_args args)
{
    enum format format = stage->ops->activation_format;
    size_t count = (size_t)args.rows * shape->hidden;
    args.in = args.out = stage_new(stage, count * format_bytes(format));
    stage->ops->mixture(stage->device, &args);
    void *out = stage_fetch(stage, args.out, count * format_bytes(format));
    for (size_t i = 0; i < count; i++)
        if (!isnan(format_load(out, format, i)))
            record_fault(&stage->record, "%d rows of NaN gave a number", args.rows);
    free(out);
}

static struct mixture_args args_new(struct stage *stage, const struct mixture_shape *shape, const struct router *router)
{
    const uint32_t zero = 0;
    return (struct mixture_args){
        .norm = {.weight = table_of(stage, FORMAT_F32, 1, shape->hidden, router->norm).data, .epsilon = 1e-6F},
        .tally = stage_copy(stage, &zero, sizeof zero),
    };
}

void check_mixture(struct stage *stage, const struct kernel_case *self)
{
    static const int row_counts[] = {1, 2, 4, 5, 9, 32, 130, 300, 700};
    const struct mixture_shape *shape = self->shape;
    struct router router = router_new(shape);
    struct mixture mixture = mixture_new(stage, shape, &router);
    struct mixture_args args = args_new(stage, shape, &router);
    args.weights = &mixture;
    for (int i = 0; i < LENGTH(row_counts) && row_counts[i] <= shape->max_rows; i++) {
        args.rows = row_counts[i];
        check_rows(stage, shape, &router, args);
    }
    for (args.rows = 1; args.rows <= shape->max_rows; args.rows *= 9)
        check_poisoned_rows(stage, shape, args);
    router_free(&router);
}

struct rotation {
    struct mixture_args args;
    size_t row_bytes;
};

/* Each call takes other rows, and so other experts. */
static void enqueue_mixture(struct stage *stage, const void *context, int call)
{
    const struct rotation *rotation = context;
    struct mixture_args args = rotation->args;
    args.in = (const char *)args.in + rotation->row_bytes * args.rows * (call % (STAGE_MAX_ROWS / args.rows));
    stage->ops->mixture(stage->device, &args);
}

void time_mixture(struct stage *stage, const struct kernel_case *self)
{
    static const int row_counts[] = {1, 2, 4, 5, 8, 32, 128, 256, 264, 1024, STAGE_MAX_ROWS};
    const struct mixture_shape *shape = self->shape;
    enum format format = stage->ops->activation_format;
    struct router router = router_new(shape);
    struct mixture mixture = mixture_new(stage, shape, &router);
    struct rotation rotation = {args_new(stage, shape, &router), shape->hidden * format_bytes(format)};
    rotation.args.weights = &mixture;
    rotation.args.in = table_noise(stage, format, STAGE_MAX_ROWS, shape->hidden, 2).data;
    rotation.args.out = table_new(stage, format, STAGE_MAX_ROWS, shape->hidden, shape->hidden).data;
    size_t expert_bytes = format_row_bytes(shape->routed, shape->hidden) * 2 * shape->width +
                          format_row_bytes(shape->routed, shape->width) * shape->hidden;

    for (int i = 0; i < LENGTH(row_counts); i++) {
        int rows = rotation.args.rows = row_counts[i];
        double distinct = 1 + shape->experts * (1 - pow(1 - (double)shape->chosen / shape->experts, rows));
        double flops = 6.0 * rows * (shape->chosen + 1) * shape->width * shape->hidden;
        timing_run(stage, &(struct timed_op){self->name, rows, distinct * (double)expert_bytes, flops, enqueue_mixture,
                                             &rotation, false});
    }
    router_free(&router);
}
