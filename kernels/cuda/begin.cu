/* Opens a step. These kernels overlap nothing, so that every later one may read the batch before its wait. */
#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/device.cuh"

constexpr int THREADS = 256, CLEAR_BLOCKS = 32;

static __global__ void complete_batch(struct batch batch, const struct page_update *updates, int update_count)
{
    for (int i = threadIdx.x; i < update_count; i += THREADS)
        batch.page_table[(size_t)updates[i].slot * batch.max_pages + updates[i].index] = updates[i].block;

    for (int i = threadIdx.x; i < batch.snapshots.count; i += THREADS)
        batch.snapshots.faults[i] = 0;

    for (int i = threadIdx.x; i < batch.segment_count; i += THREADS) {
        struct segment *segment = &batch.segments[i];
        if (segment->kind == SEGMENT_PREFILL) {
            segment->folded = segment->position;
            continue;
        }
        struct cursor cursor = segment->slot == NO_SLOT ? (struct cursor){} : batch.cursors[segment->slot];
        segment->position = cursor.length;
        segment->folded = cursor.folded;
        batch.tokens[segment->first_row] = cursor.token;
    }
}

/* A row of blocks for each prefill that draws. */
static __global__ void clear_history(struct batch batch)
{
    const struct segment *segment = &batch.segments[batch.decodes + blockIdx.y];
    if (!sampling_has_penalties(&segment->sampling))
        return;
    int32_t *history = batch.history + (size_t)segment->slot * batch.vocab_size;
    for (int token = blockIdx.x * THREADS + threadIdx.x; token < batch.vocab_size; token += CLEAR_BLOCKS * THREADS)
        history[token] = 0;
}

static __global__ void set_history(struct batch batch, const struct history_update *updates, int count)
{
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < count)
        batch.history[(size_t)updates[i].slot * batch.vocab_size + updates[i].token] = updates[i].value;
}

void cuda_begin(struct device *device, const struct begin_args *args)
{
    const struct batch &batch = *args->batch;
    launch_alone(device, "begin", complete_batch, {1, THREADS}, batch, args->page_updates, args->page_update_count);
    launch_alone(device, "begin", clear_history, {dim3(CLEAR_BLOCKS, max(batch.draws - batch.decodes, 0)), THREADS},
                 batch);
    launch_alone(device, "begin", set_history, {dim3(divide_up(args->history_update_count, THREADS)), THREADS}, batch,
                 args->history_updates, args->history_update_count);
}
