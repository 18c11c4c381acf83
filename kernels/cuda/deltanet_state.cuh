/* One head's state in a block's registers, 16 key rows a warp and four value columns a lane, and its log of updates. */
#pragma once

#include "kernels/cuda/deltanet.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int WARP_ROWS = HEAD / WARPS;

struct log_entry {
    float4 key[WARP], value[WARP];
    float decay, padding[3];
};
static_assert(sizeof(log_entry) == LOG_ENTRY_FLOATS * sizeof(float));

DEVICE void load_state(float4 (&state)[WARP_ROWS], const float *from)
{
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row++)
        state[row] = __ldcs((const float4 *)from + (warp_index() * WARP_ROWS + row) * WARP + lane_index());
}

DEVICE void store_state(float *to, const float4 (&state)[WARP_ROWS])
{
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row++)
        __stcs((float4 *)to + (warp_index() * WARP_ROWS + row) * WARP + lane_index(), state[row]);
}

/* Starts copying the entries of positions [first, end) to shared memory. */
DEVICE void fetch_log(log_entry *log, const deltanet &d, int slot, int head, int first, int end)
{
    constexpr int ENTRY_VECTORS = sizeof(log_entry) / sizeof(uint4);
    for (int i = threadIdx.x; i < (end - first) * ENTRY_VECTORS; i += THREADS)
        copy_async((uint4 *)log + i,
                   (const uint4 *)d.log_entry(slot, head, first + i / ENTRY_VECTORS) + i % ENTRY_VECTORS);
    copy_commit();
}

/* Newest first, so that each entry costs one multiply-add an element. */
DEVICE void replay_log(float4 (&state)[WARP_ROWS], const log_entry *log, int pending)
{
    float decay = 1;
    for (int entry = 0; entry < pending; entry++)
        decay *= log[entry].decay;
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row++)
        state[row] = decay * state[row];

    decay = 1;
    for (int entry = pending - 1; entry >= 0; entry--) {
        const float *key = (const float *)log[entry].key + warp_index() * WARP_ROWS;
        float4 value = decay * log[entry].value[lane_index()];
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++)
            state[row] = state[row] + key[row] * value;
        decay *= log[entry].decay;
    }
}
