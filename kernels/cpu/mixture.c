/* A mixture of experts, as calls of linear: one for the router, and two for each expert, on the rows that chose it.
 *
 * A row adds up its experts in the order of their numbers, so its bits do not depend on the other rows. */
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/quantised.h"

enum { GROUP_ROWS = 256 }; /* that pass through an expert together, at most */

/* The share of an expert that a row did not choose. A real one may be 0 or NaN, but is never negative. */
static const float UNCHOSEN = -1;

struct space {
    float *shares;   /* [rows, experts + 1]; the router's logits at first */
    float *gathered; /* [GROUP_ROWS, hidden]: an expert's inputs, then its outputs */
    float *gated;    /* [GROUP_ROWS, width] */
};

static size_t space_floats(size_t rows, int experts, int hidden, int width)
{
    return rows * (experts + 1) + (size_t)GROUP_ROWS * (hidden + width);
}

size_t cpu_mixture_bytes(const struct workload *workload)
{
    size_t floats = space_floats(workload->rows, workload->experts, workload->hidden, workload->expert_width);
    return workload->experts ? floats * sizeof(float) : 0;
}

/* A NaN comes first, so that it reaches the output. */
static bool is_above(float logit, float other)
{
    return logit > other || (isnan(logit) && !isnan(other));
}

/* Replaces a row's logits by the shares of its experts. */
static void route(float *row, const struct mixture *mixture)
{
    int best[MAX_CHOSEN_EXPERTS + 1] = {0};
    for (int expert = 0; expert < mixture->experts; expert++) {
        int place = cpu_min(expert, mixture->chosen);
        for (; place > 0 && is_above(row[expert], row[best[place - 1]]); place--)
            best[place] = best[place - 1];
        best[place] = expert;
    }

    float weights[MAX_CHOSEN_EXPERTS], total = 0;
    for (int i = 0; i < mixture->chosen; i++) {
        weights[i] = expf(row[best[i]] - row[best[0]]);
        total += weights[i];
    }
    for (int expert = 0; expert < mixture->experts; expert++)
        row[expert] = UNCHOSEN;
    for (int i = 0; i < mixture->chosen; i++)
        row[best[i]] = weights[i] / total;
    row[mixture->experts] = cpu_sigmoid(row[mixture->experts]);
}

/* Number `index` of the `count` matrices that lie one below another in each part. */
static struct matrix one_of(const struct matrix *stack, int index, int count)
{
    struct matrix matrix = *stack;
    matrix.rows /= count;
    for (struct matrix_part *part = matrix.parts; part < matrix.parts + matrix.part_count; part++) {
        part->rows /= count;
        part->data = (const char *)part->data + format_row_bytes(part->format, matrix.columns) * index * part->rows;
    }
    return matrix;
}

static struct experts expert_of(const struct mixture *mixture, int expert)
{
    if (expert == mixture->experts)
        return mixture->shared;
    return (struct experts){one_of(&mixture->routed.gate_up, expert, mixture->experts),
                            one_of(&mixture->routed.down, expert, mixture->experts)};
}

/* Adds the expert's share to the listed rows of the output. */
static void run_group(struct device *device, const struct mixture_args *args, const struct space *space, int expert,
                      const size_t *rows, int count)
{
    struct experts weights = expert_of(args->weights, expert);
    size_t hidden = weights.down.rows;
    for (int i = 0; i < count; i++)
        memcpy(space->gathered + i * hidden, device->normed + rows[i] * hidden, hidden * sizeof(float));

    cpu_linear(device, &(struct linear_args){.out = space->gated,
                                             .out_stride = weights.down.columns,
                                             .in = space->gathered,
                                             .rows = count,
                                             .weight = &weights.gate_up,
                                             .epilogue = EPILOGUE_SWIGLU});
    cpu_linear(device, &(struct linear_args){.out = space->gathered,
                                             .out_stride = weights.down.rows,
                                             .in = space->gated,
                                             .rows = count,
                                             .weight = &weights.down});

    for (int i = 0; i < count; i++) {
        float share = space->shares[rows[i] * (args->weights->experts + 1) + expert];
        float *out = (float *)args->out + rows[i] * hidden;
        for (size_t column = 0; column < hidden; column++)
            out[column] += share * space->gathered[i * hidden + column];
    }
}

/* Returns whether any row chose it. */
static bool run_expert(struct device *device, const struct mixture_args *args, const struct space *space, int expert)
{
    bool used = false;
    for (size_t row = 0; row < (size_t)args->rows;) {
        size_t rows[GROUP_ROWS];
        int count = 0;
        for (; row < (size_t)args->rows && count < GROUP_ROWS; row++)
            if (space->shares[row * (args->weights->experts + 1) + expert] != UNCHOSEN)
                rows[count++] = row;
        if (count)
            run_group(device, args, space, expert, rows, count);
        used |= count > 0;
    }
    return used;
}

void cpu_mixture(struct device *device, const struct mixture_args *args)
{
    const struct mixture *mixture = args->weights;
    int hidden = mixture->router.columns, logits = mixture->router.rows;
    size_t rows = args->rows;
    if (space_floats(rows, mixture->experts, hidden, mixture->shared.down.columns) * sizeof(float) >
            device->mixture_bytes ||
        rows * hidden > device->normed_floats) {
        cpu_fail(device, "%d rows among %d experts are beyond the reserved workload", args->rows, mixture->experts);
        return;
    }
    struct space space = {.shares = (float *)device->mixture_space};
    space.gathered = space.shares + rows * logits;
    space.gated = space.gathered + (size_t)GROUP_ROWS * hidden;

    /* The experts read device->normed, where a prologue leaves the rows too. */
    if (!args->norm.weight)
        memcpy(device->normed, args->in, rows * hidden * sizeof(float));
    cpu_linear(device, &(struct linear_args){.out = space.shares,
                                             .out_stride = logits,
                                             .in = args->in,
                                             .rows = args->rows,
                                             .norm = args->norm,
                                             .weight = &mixture->router});
    if (device->failure[0])
        return;
    for (size_t row = 0; row < rows; row++)
        route(space.shares + row * logits, mixture);

    memset(args->out, 0, rows * hidden * sizeof(float));
    for (int expert = 0; expert < mixture->experts; expert++)
        *args->tally += run_expert(device, args, &space, expert);
    run_expert(device, args, &space, mixture->experts);
}
