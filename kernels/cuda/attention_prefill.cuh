/* What the two prefill attention kernels share: how the work is cut, and how it starts and ends.
 *
 * A block takes one tile for two query heads of one KV head, so both use every key that it fetches. Four warps take
 * each head, 16 rows a warp. Tiles late in a sequence have the most to do, and go first. */
#pragma once

#include "kernels/cuda/attention_fp8.cuh"

constexpr int BLOCK_HEADS = 2, HEAD_WARPS = TILE_ROWS / MMA_DEPTH;

struct block_work {
    tile rows;
    int slot, position; /* of the tile's first row */
    int kv_head;
    int first_head, heads; /* one head, at the end of an odd group */

    __device__ int length() const
    {
        return position + rows.rows;
    }
};

/* One warp's queries. */
struct warp_work {
    int head, first_row, position;
    int rows; /* none, if below 1 */
};

static inline dim3 prefill_grid(const attention &a)
{
    return dim3(a.kv_heads * divide_up(a.group(), BLOCK_HEADS), a.step.tile_count);
}

DEVICE block_work work_of_block(const attention &a)
{
    tile t = a.step.tiles[gridDim.y - 1 - blockIdx.y];
    const segment &s = a.step.segments[t.segment];
    int pairs = divide_up(a.group(), BLOCK_HEADS), kv_head = blockIdx.x / pairs,
        first = blockIdx.x % pairs * BLOCK_HEADS;
    return {t,
            s.slot,
            s.position + t.first_row - s.first_row,
            kv_head,
            kv_head * a.group() + first,
            min(a.group() - first, BLOCK_HEADS)};
}

DEVICE warp_work work_of_warp(const block_work &block, int warp)
{
    int head = warp / HEAD_WARPS, skipped = warp % HEAD_WARPS * MMA_DEPTH;
    return {block.first_head + head, block.rows.first_row + skipped, block.position + skipped,
            head < block.heads ? min(block.rows.rows - skipped, MMA_DEPTH) : 0};
}

/* Normed and rotated; the rows that the warp lacks are zero. */
DEVICE void load_queries(head_rows<MMA_DEPTH> &to, const attention &a, const warp_work &w)
{
    head_norm norm = load_norm(a, a.query_norm);
#pragma unroll
    for (int row = 0; row < MMA_DEPTH; row++)
        copy_async(&to.vectors[to.index(row, lane_index())],
                   row < w.rows ? a.query(w.first_row + row, w.head) + lane_index() * VECTOR : a.in, row < w.rows);
    copy_commit();
    copy_wait<0>();
#pragma unroll 4
    for (int row = 0; row < w.rows; row++) {
        uint4 &query = to.vectors[to.index(row, lane_index())];
        query = norm_and_rotate(query, norm, rotation_at(a, w.position + row));
    }
    __syncwarp();
}

DEVICE void store_gated(const attention &a, const warp_work &w, const running_softmax &softmax)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float scale = 1 / warp_sum<4>(softmax.sum[half]);
        int row = fragment_row(2 * half);
        if (row >= w.rows)
            continue;
        const uint32_t *gates = (const uint32_t *)(a.gate(w.first_row + row, w.head) + fragment_column(0, 0));
        uint32_t *out = (uint32_t *)(a.output(w.first_row + row, w.head) + fragment_column(0, 0));
        uint32_t pairs[HEAD / 8];
#pragma unroll
        for (int n = 0; n < HEAD / 8; n++)
            pairs[n] = gates[4 * n];
#pragma unroll
        for (int n = 0; n < HEAD / 8; n++) {
            float2 gate = unpack(pairs[n]);
            out[4 * n] = pack(softmax.out[n][2 * half] * scale * sigmoid(gate.x),
                              softmax.out[n][2 * half + 1] * scale * sigmoid(gate.y));
        }
    }
}

/* For each row of the step, a word for each page up to its tile's last, with a bit set for each token that it sees. */
struct token_masks {
    const uint64_t *words;
    int stride;
};

void store_tiles(struct device *device, const attention &a);
/* Once they are stored. */
void attend_tiles(struct device *device, const attention &a);
void attention_prefill_hopper(struct device *device, const attention &a);
/* Not for FP8. */
void attention_prefill_hopper(struct device *device, const attention &a, token_masks masks);
