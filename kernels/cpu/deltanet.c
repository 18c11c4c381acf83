/* Gated DeltaNet, token by token. A thread takes one value head of one segment.
 *
 * A prefill advances the slot's state in place. A decode replays the slot's pending updates onto a copy with the same
 * arithmetic, so the two agree bit for bit. */
#include <string.h>

#include "kernels/cpu/cpu.h"

enum { DIM = DELTANET_HEAD_DIM, STATE_FLOATS = DIM * DIM };

static const float unit_epsilon = 1e-6F;
static const float softplus_linear_from = 20;

/* One token's change of a state: S = decay * S + key * value^T. */
struct update {
    float key[DIM], value[DIM];
    float decay;
    float padding[3];
};
_Static_assert(sizeof(struct update) == LOG_ENTRY_FLOATS * sizeof(float), "an update is a log entry");

/* One value head of one segment. */
struct head {
    const struct device *device;
    const struct deltanet_args *args;
    const struct segment *segment;
    int index;
};

static int conv_channels(const struct deltanet_args *args)
{
    return (2 * args->key_heads + args->value_heads) * DIM;
}

static const float *input_row(const struct deltanet_args *args, const struct segment *segment, int row)
{
    return (const float *)args->in + (size_t)(segment->first_row + row) * args->in_stride;
}

static float *ring_row(const struct deltanet_args *args, const struct segment *segment, int position)
{
    return (float *)args->conv_rows + ((size_t)segment->slot * CONV_RING + position % CONV_RING) * conv_channels(args);
}

static float *output_of(const struct head *head, int row)
{
    return (float *)head->args->out +
           ((size_t)(head->segment->first_row + row) * head->args->value_heads + head->index) * DIM;
}

static size_t slot_index(const struct head *head)
{
    return (size_t)head->segment->slot * head->args->value_heads + head->index;
}

static void convolve(float out[DIM], const struct head *head, int row, int first_channel)
{
    const struct segment *segment = head->segment;
    const float *weights = head->args->conv + (size_t)first_channel * CONV_WIDTH;
    memset(out, 0, DIM * sizeof *out);
    for (int tap = 0; tap < CONV_WIDTH; tap++) {
        int source = row - (CONV_WIDTH - 1) + tap;
        if (segment->position + source < 0)
            continue;
        const float *in = source >= 0 ? input_row(head->args, segment, source)
                                      : ring_row(head->args, segment, segment->position + source);
        for (int i = 0; i < DIM; i++)
            out[i] += weights[i * CONV_WIDTH + tap] * in[first_channel + i];
    }
    for (int i = 0; i < DIM; i++)
        out[i] = cpu_silu(out[i]);
}

static void scale_to_length(const struct device *device, float x[DIM], float length)
{
    float scale = length / sqrtf(cpu_sum_of_squares(device, x, DIM) + unit_epsilon);
    for (int i = 0; i < DIM; i++)
        x[i] *= scale;
}

static float softplus(float x)
{
    return x > softplus_linear_from ? x : log1pf(expf(x));
}

static void apply(const struct device *device, float *state, const struct update *update)
{
    device->vector->rank_one(state, update->decay, update->key, update->value, DIM, DIM);
}

/* out = S^T probe */
static void recall(const struct device *device, float out[DIM], const float *state, const float probe[DIM])
{
    memset(out, 0, DIM * sizeof *out);
    device->vector->combine(out, probe, state, DIM, DIM);
}

static void norm_and_gate(const struct head *head, float out[DIM], const float z[DIM])
{
    const struct deltanet_args *args = head->args;
    cpu_rms_norm(head->device, out, out, args->norm, DIM, args->epsilon);
    for (int i = 0; i < DIM; i++)
        out[i] *= args->output_gate == GATE_SILU ? cpu_silu(z[i]) : cpu_sigmoid(z[i]);
}

/* Moves `state` past one row, writes the row's output, and leaves the change in `update`. */
static void advance(const struct head *head, int row, float *state, struct update *update)
{
    const struct device *device = head->device;
    const struct deltanet_args *args = head->args;
    const float *z = input_row(args, head->segment, row) + conv_channels(args);
    const float *betas = z + (size_t)args->value_heads * DIM;
    const float *decays = betas + args->value_heads;
    int key_head = head->index / (args->value_heads / args->key_heads);

    float query[DIM], known[DIM];
    convolve(query, head, row, key_head * DIM);
    convolve(update->key, head, row, (args->key_heads + key_head) * DIM);
    convolve(update->value, head, row, (2 * args->key_heads + head->index) * DIM);
    scale_to_length(device, query, 1 / sqrtf(DIM));
    scale_to_length(device, update->key, 1);

    float beta = cpu_sigmoid(betas[head->index]);
    update->decay = expf(args->decay_rate[head->index] * softplus(decays[head->index] + args->dt_bias[head->index]));
    recall(device, known, state, update->key);
    for (int i = 0; i < DIM; i++)
        update->value[i] = beta * (update->value[i] - update->decay * known[i]);
    apply(device, state, update);

    recall(device, output_of(head, row), state, query);
    norm_and_gate(head, output_of(head, row), z + (size_t)head->index * DIM);
}

static void prefill_head(const struct head *head)
{
    float *state = head->args->states + slot_index(head) * STATE_FLOATS;
    if (head->segment->position == 0)
        memset(state, 0, STATE_FLOATS * sizeof *state);
    struct update update;
    for (int row = 0; row < head->segment->rows; row++)
        advance(head, row, state, &update);
}

static void decode_head(const struct head *head)
{
    const struct segment *segment = head->segment;
    if (segment->slot == NO_SLOT) {
        memset(output_of(head, 0), 0, DIM * sizeof(float));
        return;
    }
    float *stored = head->args->states + slot_index(head) * STATE_FLOATS;
    struct update *log = (struct update *)head->args->logs + slot_index(head) * LOG_RING;

    _Alignas(CACHE_LINE_BYTES) float state[STATE_FLOATS];
    memcpy(state, stored, sizeof state);
    for (int position = segment->folded; position < segment->position; position++)
        apply(head->device, state, &log[position % LOG_RING]);
    if (segment_folded_after(segment) != segment->folded)
        memcpy(stored, state, sizeof state);
    advance(head, 0, state, &log[segment->position % LOG_RING]);
}

static void keep_conv_rows(const struct deltanet_args *args, const struct segment *segment)
{
    for (int row = segment->rows - cpu_min(segment->rows, CONV_RING); row < segment->rows; row++)
        memcpy(ring_row(args, segment, segment->position + row), input_row(args, segment, row),
               conv_channels(args) * sizeof(float));
}

static int threads_for(const struct device *device, const struct deltanet_args *args)
{
    return cpu_threads_for(device, (size_t)args->batch->rows * args->value_heads * STATE_FLOATS);
}

static void run_segments(const struct device *device, const struct deltanet_args *args, int first, int end,
                         void (*run_head)(const struct head *head))
{
    const struct segment *segments = args->batch->segments;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads_for(device, args))
    for (int i = first; i < end; i++)
        for (int index = 0; index < args->value_heads; index++)
            run_head(&(struct head){device, args, &segments[i], index});

    /* Only now: heads share channels, and all of them read the rows that these replace. */
    for (int i = first; i < end; i++)
        if (segments[i].slot != NO_SLOT)
            keep_conv_rows(args, &segments[i]);
}

void cpu_deltanet_prefill(struct device *device, const struct deltanet_args *args)
{
    run_segments(device, args, args->batch->decodes, args->batch->segment_count, prefill_head);
}

void cpu_deltanet_decode(struct device *device, const struct deltanet_args *args)
{
    run_segments(device, args, 0, args->batch->decodes, decode_head);
}
