/* DeltaNet prefill: the convolution, SiLU and the L2 norms, from the projection into tiles. One pass, bound by memory.
 *
 * A block takes one tile of one head of Q, K or V. A thread takes eight channels through eight rows. */
#include "kernels/cuda/deltanet_prefill.cuh"

constexpr int HEAD_LANES = HEAD / VECTOR, RUN = 8, THREADS = HEAD_LANES * TILE_ROWS / RUN;
constexpr int EARLIER_ROWS = CONV_WIDTH - 1;

/* Eight channels before the convolution. The rows before a segment's first are in its slot, or zero. */
DEVICE uint4 load_row(const deltanet &d, const segment &s, int row, int channel)
{
    int position = s.position + row - s.first_row;
    if (position < 0)
        return {};
    return *(const uint4 *)((row >= s.first_row ? d.input(row) : d.conv_row(s.slot, position)) + channel);
}

DEVICE void load_run(uint4 (&rows)[EARLIER_ROWS + RUN], const deltanet &d, const segment &s, int first_row, int end_row,
                     int channel)
{
    const bf16 *from = d.input(first_row) + channel;
#pragma unroll
    for (int i = -EARLIER_ROWS; i < RUN; i++) {
        int row = first_row + i;
        rows[EARLIER_ROWS + i] =
            row >= s.first_row && row < end_row ? *(const uint4 *)(from + i * d.in_stride) : uint4{};
    }
    if (first_row - EARLIER_ROWS < s.first_row && first_row < end_row)
#pragma unroll
        for (int i = 0; i < EARLIER_ROWS; i++)
            rows[i] = load_row(d, s, first_row - EARLIER_ROWS + i, channel);
}

/* The thread's place in the tile that its channels go to. */
struct destination {
    uint4 *first_row;
    int vector;
    float scale; /* after the L2 norm; 0 for no norm */
};

DEVICE destination destination_of(const deltanet &d, prepared tiles, int tile_index, int head, int first_row)
{
    int vector = threadIdx.x % HEAD_LANES, value_head = head - 2 * d.key_heads;
    if (value_head >= 0) {
        constexpr int PART_VECTORS = value_columns::ROW_VECTORS;
        value_columns &part = tiles.values[tile_index * d.value_heads + value_head].parts[vector / PART_VECTORS];
        return {&part.vectors[part.index(first_row, 0)], vector % PART_VECTORS, 0};
    }
    bool is_query = head < d.key_heads;
    tile_keys &keys = tiles.keys[tile_index * d.key_heads + (is_query ? head : head - d.key_heads)];
    auto &matrix = is_query ? keys.query : keys.key;
    return {&matrix.vectors[matrix.index(first_row, 0)], vector, is_query ? QUERY_SCALE : 1};
}

static __global__ void __launch_bounds__(THREADS, 4) convolve(const __grid_constant__ deltanet d, prepared tiles)
{
    static_assert(RUN == PIECE_ROWS, "within a piece's rows, index() is the same for tiles of any width");
    admit_next_kernel();
    const tile t = d.step.tiles[blockIdx.y];
    const segment &s = d.step.segments[t.segment];
    int first = threadIdx.x / HEAD_LANES * RUN, channel = blockIdx.x * HEAD + threadIdx.x % HEAD_LANES * VECTOR;
    int end_row = t.first_row + t.rows;
    destination to = destination_of(d, tiles, blockIdx.y, blockIdx.x, first);
    float4 taps[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        taps[i] = __ldg((const float4 *)d.conv + channel + i);
    await_previous_kernel();

    uint4 inputs[EARLIER_ROWS + RUN];
    load_run(inputs, d, s, t.first_row + first, end_row, channel);
#pragma unroll
    for (int row = 0; row < RUN; row++) {
        float x[CONV_WIDTH][VECTOR], y[VECTOR];
#pragma unroll
        for (int tap = 0; tap < CONV_WIDTH; tap++)
            unpack(x[tap], inputs[row + tap]);
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            y[i] = silu(dot(taps[i], {x[0][i], x[1][i], x[2][i], x[3][i]}));
        if (to.scale) {
            float scale = to.scale * rsqrtf(warp_sum<HEAD_LANES>(sum_of_squares(y)) + L2_EPSILON);
#pragma unroll
            for (int i = 0; i < VECTOR; i++)
                y[i] *= scale;
        }
        to.first_row[swizzled<RUN, HEAD>::index(row, to.vector)] = first + row < t.rows ? pack(y) : uint4{};
    }

    if (int row = threadIdx.x / HEAD_LANES; t.snapshot != NO_SNAPSHOT && row < EARLIER_ROWS)
        d.save_conv(t.snapshot, row, channel, load_row(d, s, end_row - EARLIER_ROWS + row, channel));
}

void deltanet_convolve(struct device *device, const deltanet &d, prepared tiles)
{
    launch(device, "deltanet convolve", convolve, {dim3(2 * d.key_heads + d.value_heads, d.step.tile_count), THREADS},
           d, tiles);
}
