/* DeltaNet prefill: the convolution, SiLU and the L2 norm of one tile of some channels of Q, K or V. */
#pragma once

#include "kernels/cuda/deltanet_prefill.cuh"

constexpr float NO_NORM = 0;
constexpr int EARLIER_ROWS = CONV_WIDTH - 1;

/* A thread's share of a tile that is COLUMNS wide: one vector of each of some consecutive rows. */
template <int COLUMNS>
struct run {
    static constexpr int ROW_LANES = COLUMNS / VECTOR, ROWS = TILE_ROWS * ROW_LANES / GROUP_THREADS;
    uint4 vectors[ROWS];

    DEVICE int number()
    {
        return group_thread() / ROW_LANES;
    }

    DEVICE int row(int i)
    {
        return number() * ROWS + i;
    }

    DEVICE int column()
    {
        return group_thread() % ROW_LANES * VECTOR;
    }

    __device__ void load(const swizzled<TILE_ROWS, COLUMNS> &from)
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            vectors[i] = from.vectors[from.index(row(i), column() / VECTOR)];
    }

    /* Past the tile's end it repeats its last row. */
    __device__ void load(const bf16 *corner, int stride, const tile &t)
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            vectors[i] = *(const uint4 *)(corner + column() + min(row(i), t.rows - 1) * stride);
    }

    __device__ void store(bf16 *corner, int stride, const tile &t) const
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (row(i) < t.rows)
                __stwb((uint4 *)(corner + (row(i) * stride + column())), vectors[i]);
    }

    __device__ void store(swizzled<TILE_ROWS, COLUMNS> &to) const
    {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            to.vectors[to.index(row(i), column() / VECTOR)] = vectors[i];
    }
};

/* For shared memory. The lanes of a row would each read another line of the weights as they are stored. */
template <int COLUMNS>
struct conv_taps {
    float4 taps[VECTOR][COLUMNS / VECTOR];

    __device__ void load(const deltanet &d, int first_channel)
    {
        if (int i = group_thread(); i < COLUMNS)
            taps[i % VECTOR][i / VECTOR] = ((const float4 *)d.conv)[first_channel + i];
    }
};

/* Eight channels before the convolution. The rows before a segment's first are in its slot, or zero. */
DEVICE uint4 load_row(const deltanet &d, const segment &s, int row, int channel)
{
    int position = s.position + row - s.first_row;
    if (position < 0)
        return {};
    return *(const uint4 *)((row >= s.first_row ? d.input(row) : d.conv_row(s.slot, position)) + channel);
}

/* The inputs of a run. Past the tile's end they repeat its last row. */
template <int COLUMNS>
struct window {
    typedef run<COLUMNS> output;
    uint4 vectors[EARLIER_ROWS + output::ROWS];

    __device__ void load(const deltanet &d, const segment &s, const tile &t, int first_channel)
    {
        const bf16 *from = d.input(t.first_row) + first_channel + output::column();
        int lowest = s.first_row - t.first_row;
#pragma unroll
        for (int i = -EARLIER_ROWS; i < output::ROWS; i++) {
            int row = min(i < 0 ? max(output::row(i), lowest) : output::row(i), t.rows - 1);
            vectors[EARLIER_ROWS + i] = *(const uint4 *)(from + row * d.in_stride);
        }
        if (output::row(-EARLIER_ROWS) < lowest)
#pragma unroll
            for (int i = 0; i < EARLIER_ROWS; i++)
                vectors[i] = load_row(d, s, t.first_row - EARLIER_ROWS + i, first_channel + output::column());
    }

    __device__ float at(int row, int column) const
    {
        float x[VECTOR];
        unpack(x, vectors[row]);
        return x[column];
    }
};

template <int COLUMNS>
DEVICE void save_window(const deltanet &d, const segment &s, const tile &t, int first_channel)
{
    int row = run<COLUMNS>::number(), channel = first_channel + run<COLUMNS>::column();
    if (t.snapshot != NO_SNAPSHOT && row < EARLIER_ROWS)
        d.save_conv(t.snapshot, row, channel, load_row(d, s, t.first_row + t.rows - EARLIER_ROWS + row, channel));
}

/* A conditional would become a branch around each row's arithmetic, and the rows could not overlap. */
DEVICE uint4 zero_unless(bool wanted, uint4 v)
{
    uint32_t mask = -(uint32_t)wanted;
    return {mask_and_set(v.x, mask, 0), mask_and_set(v.y, mask, 0), mask_and_set(v.z, mask, 0),
            mask_and_set(v.w, mask, 0)};
}

/* `length` is that of each row after the L2 norm. */
template <int COLUMNS>
DEVICE run<COLUMNS> convolve(const window<COLUMNS> &in, const conv_taps<COLUMNS> &weights, const tile &t, float length)
{
    run<COLUMNS> out;
    float y[out.ROWS][VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        float4 taps = weights.taps[i][out.column() / VECTOR];
#pragma unroll
        for (int row = 0; row < out.ROWS; row++)
            y[row][i] = silu(dot(taps, {in.at(row, i), in.at(row + 1, i), in.at(row + 2, i), in.at(row + 3, i)}));
    }
#pragma unroll
    for (int row = 0; row < out.ROWS; row++) {
        if (length != NO_NORM) {
            float scale = length * rsqrtf(warp_sum<out.ROW_LANES>(sum_of_squares(y[row])) + L2_EPSILON);
#pragma unroll
            for (int i = 0; i < VECTOR; i++)
                y[row][i] *= scale;
        }
        out.vectors[row] = zero_unless(out.row(row) < t.rows, pack(y[row]));
    }
    return out;
}
