/* DeltaNet prefill: the convolution, SiLU and the L2 norm of one tile of one head of Q, K or V.
 *
 * A thread takes eight channels through eight rows. */
#pragma once

#include "kernels/cuda/deltanet_prefill.cuh"

constexpr int HEAD_LANES = HEAD / VECTOR, RUN = 8, CONVOLVE_THREADS = HEAD_LANES * TILE_ROWS / RUN;
constexpr float NO_NORM = 0;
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

/* `length` is that of each row after the L2 norm. `store` gets a row, a vector's place in it, and the vector. */
template <typename Store>
DEVICE void convolve(const deltanet &d, const tile &t, int first_channel, float length, Store store)
{
    const segment &s = d.step.segments[t.segment];
    int first = threadIdx.x / HEAD_LANES * RUN, vector = threadIdx.x % HEAD_LANES;
    int channel = first_channel + vector * VECTOR, end_row = t.first_row + t.rows;
    uint4 inputs[EARLIER_ROWS + RUN];
    load_run(inputs, d, s, t.first_row + first, end_row, channel);
    float4 taps[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        taps[i] = __ldg((const float4 *)d.conv + channel + i);

#pragma unroll
    for (int row = 0; row < RUN; row++) {
        float x[CONV_WIDTH][VECTOR], y[VECTOR];
#pragma unroll
        for (int tap = 0; tap < CONV_WIDTH; tap++)
            unpack(x[tap], inputs[row + tap]);
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            y[i] = silu(dot(taps[i], {x[0][i], x[1][i], x[2][i], x[3][i]}));
        if (length != NO_NORM) {
            float scale = length * rsqrtf(warp_sum<HEAD_LANES>(sum_of_squares(y)) + L2_EPSILON);
#pragma unroll
            for (int i = 0; i < VECTOR; i++)
                y[i] *= scale;
        }
        store(first + row, vector, first + row < t.rows ? pack(y) : uint4{});
    }

    if (int row = threadIdx.x / HEAD_LANES; t.snapshot != NO_SNAPSHOT && row < EARLIER_ROWS)
        d.save_conv(t.snapshot, row, channel, load_row(d, s, end_row - EARLIER_ROWS + row, channel));
}
