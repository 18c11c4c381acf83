/* Small arithmetic that the kernels share: BF16 packing, activations, and reductions in a fixed order. */
#pragma once

#include <float.h>

#include "kernels/cuda/ptx.cuh"
#include "kernels/ops.h"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int VECTOR = 8; /* BF16 values in 16 bytes */
constexpr int CACHE_LINE_BYTES = 128;
constexpr float LOG2_E = 1.44269504F;

__host__ __device__ constexpr int divide_up(int a, int b)
{
    return (a + b - 1) / b;
}

/* Work in this order starts with what the kernel before wrote last, which is still in L2. */
DEVICE int last_first(int index, int count)
{
    return count - 1 - index;
}

/* Tells the compiler that a value is the same in the whole warp, and so are the branches on it. */
DEVICE int uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int lane_index()
{
    return threadIdx.x % WARP;
}

DEVICE int warp_index()
{
    return threadIdx.x / WARP;
}

template <typename T = bf16>
DEVICE uint32_t pack(float low, float high)
{
    if constexpr (std::is_same_v<T, half>) {
        half2 pair = __floats2half2_rn(low, high);
        return *(uint32_t *)&pair;
    } else {
        __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
        return *(uint32_t *)&pair;
    }
}

DEVICE uint2 pack(float4 x)
{
    return {pack(x.x, x.y), pack(x.z, x.w)};
}

template <typename T = bf16>
DEVICE uint4 pack(const float (&x)[VECTOR])
{
    return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
}

DEVICE float2 unpack(uint32_t pair)
{
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

DEVICE float4 unpack(uint2 four)
{
    float2 low = unpack(four.x), high = unpack(four.y);
    return {low.x, low.y, high.x, high.y};
}

DEVICE void unpack(float (&x)[VECTOR], uint4 eight)
{
    float4 low = unpack(uint2{eight.x, eight.y}), high = unpack(uint2{eight.z, eight.w});
    x[0] = low.x, x[1] = low.y, x[2] = low.z, x[3] = low.w;
    x[4] = high.x, x[5] = high.y, x[6] = high.z, x[7] = high.w;
}

DEVICE void load_floats(float (&x)[VECTOR], const float *from)
{
    float4 low = ((const float4 *)from)[0], high = ((const float4 *)from)[1];
    x[0] = low.x, x[1] = low.y, x[2] = low.z, x[3] = low.w;
    x[4] = high.x, x[5] = high.y, x[6] = high.z, x[7] = high.w;
}

DEVICE float4 operator+(float4 a, float4 b)
{
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE float4 operator*(float4 a, float4 b)
{
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 operator*(float a, float4 b)
{
    return {a * b.x, a * b.y, a * b.z, a * b.w};
}

DEVICE float dot(float4 a, float4 b)
{
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

DEVICE float sum_of_squares(const float (&x)[VECTOR])
{
    float sum = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        sum += x[i] * x[i];
    return sum;
}

DEVICE float fast_exp(float x)
{
    return fast_exp2(x * LOG2_E);
}

DEVICE float sigmoid(float x)
{
    return fast_reciprocal(1 + fast_exp2(x * -LOG2_E));
}

DEVICE float silu(float x)
{
    return x * sigmoid(x);
}

/* Over each aligned run of LANES lanes; every lane gets the result. */
template <int LANES = WARP, typename T, typename Combine>
DEVICE T warp_reduce(T value, Combine combine)
{
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <int LANES = WARP, typename T>
DEVICE T warp_sum(T value)
{
    return warp_reduce<LANES>(value, [](T a, T b) { return a + b; });
}

template <int LANES = WARP, typename T>
DEVICE T warp_max(T value)
{
    return warp_reduce<LANES>(value, [](T a, T b) { return max(a, b); });
}

/* Over this lane and those below it. */
template <typename T>
DEVICE T warp_running_sum(T value)
{
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        T below = __shfl_up_sync(ALL_LANES, value, distance);
        value += lane_index() >= distance ? below : 0;
    }
    return value;
}

/* Over a block of THREADS threads; every thread gets the result. */
template <int THREADS, typename T, typename Reduce>
DEVICE T block_reduce(T value, Reduce reduce_warp, T neutral)
{
    __shared__ T partial[THREADS / WARP];
    value = reduce_warp(value);
    __syncthreads();
    if (lane_index() == 0)
        partial[warp_index()] = value;
    __syncthreads();
    return reduce_warp(lane_index() < THREADS / WARP ? partial[lane_index()] : neutral);
}

template <int THREADS, typename T>
DEVICE T block_sum(T value)
{
    auto reduce = [](T x) { return warp_sum(x); };
    return block_reduce<THREADS>(value, reduce, T(0));
}

template <int THREADS>
DEVICE int block_count(int value)
{
    auto reduce = [](int x) { return __reduce_add_sync(ALL_LANES, x); };
    return block_reduce<THREADS>(value, reduce, 0);
}

template <int THREADS, typename T>
DEVICE T block_max(T value)
{
    auto reduce = [](T x) { return warp_max(x); };
    return block_reduce<THREADS>(value, reduce, value);
}
