/* What the kernels on residual streams share. Where a block takes one stream of a row, each thread has a vector of it.
 */
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/row_places.h"
#include "kernels/streams.h"

constexpr int MAX_STREAM_THREADS = MAX_NORM_COLUMNS / VECTOR;

static inline int stream_threads(int hidden)
{
    return divide_up(hidden, VECTOR * WARP) * WARP;
}

DEVICE void store_floats(float *to, const float (&x)[VECTOR])
{
    ((float4 *)to)[0] = {x[0], x[1], x[2], x[3]};
    ((float4 *)to)[1] = {x[4], x[5], x[6], x[7]};
}

DEVICE void multiply(float (&x)[VECTOR], const float (&factors)[VECTOR], float scale = 1)
{
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        x[i] *= scale * factors[i];
}

DEVICE float dot(const float (&x)[VECTOR], const float (&y)[VECTOR])
{
    float sum = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        sum += x[i] * y[i];
    return sum;
}

/* A vector of one of a row's streams; zeros past its end. */
DEVICE void load_stream(float (&x)[VECTOR], const struct streams &in, size_t row, int stream, int column)
{
    bool held = column < in.hidden;
    float residual[VECTOR] = {}, gain = streams_gain(&in, row, stream);
    if (held && in.residual)
        load_floats(residual, in.residual + (row * in.count + stream) * in.hidden + column);
    unpack(x, held && in.pending ? *(const uint4 *)((const bf16 *)in.pending + row * in.hidden + column) : uint4{});
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        x[i] = residual[i] + gain * x[i];
}

/* Over a block of any number of warps; every thread gets the results. */
template <int COUNT>
DEVICE void sum_over_block(float (&values)[COUNT])
{
    __shared__ float parts[COUNT][MAX_STREAM_THREADS / WARP];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (float part = warp_sum(values[i]); lane_index() == 0)
            parts[i][warp_index()] = part;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        values[i] = warp_sum(lane_index() < blockDim.x / WARP ? parts[i][lane_index()] : 0);
}

/* A blend's arguments, with what the kernels need of its connection. */
struct blend : blend_args {
    const float *norm;
    int rank;
    bool has_gains;
    struct blend_space work;

    __host__ __device__ int width() const
    {
        return in.count * in.hidden;
    }

    /* A vector of a stream, which it also passes on to `sum` if it `stores`. */
    __device__ void gather(float (&x)[VECTOR], int row, int stream, int column, bool stores) const
    {
        load_stream(x, in, picks ? picks[row] : row, stream, column);
        if (stores && sum && column < in.hidden)
            store_floats(sum + (size_t)row * width() + stream * in.hidden + column, x);
    }

    __device__ void load_norm(float (&weight)[VECTOR], int stream, int column) const
    {
        load_floats(weight, norm + stream * in.hidden + min(column, in.hidden - VECTOR));
    }

    __device__ void store_normed(int row, int stream, int column, const float (&x)[VECTOR]) const
    {
        if (column < in.hidden)
            *(uint4 *)((bf16 *)work.normed + (size_t)row * width() + stream * in.hidden + column) = pack(x);
    }
};

/* False, with nothing done, unless the rows are few and the matrices are BF16, for four streams and no larger than the
 * published ones. */
bool blend_few_rows(struct device *device, const blend &b);
