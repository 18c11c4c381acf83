/* What the two ways of computing `linear` share. */
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/device.cuh"

/* THREADS threads share a row: number i of a thread's values is group `i * THREADS + thread` of four columns. */
template <int THREADS, int HELD, typename Four>
DEVICE void load_row_share(Four (&share)[HELD], const void *row, int columns)
{
    const Four *from = (const Four *)row + threadIdx.x;
    int left = row ? columns / 4 - (int)threadIdx.x : 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        share[i] = i * THREADS < left ? from[i * THREADS] : Four{};
}

template <int THREADS, int HELD, typename Four, typename Value>
DEVICE void store_row_share(Four *row, int columns, Value value)
{
    Four *to = row + threadIdx.x;
    int left = columns / 4 - (int)threadIdx.x;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        if (i * THREADS < left)
            to[i * THREADS] = value(i);
}

/* The thread's share of a prologue's x = residual + in. Returns the sum of its squares. */
template <int THREADS, int HELD>
DEVICE float add_residual(float4 (&x)[HELD], const struct residual_norm &norm, const bf16 *in, int row, int columns,
                          bool store_sum)
{
    size_t start = (size_t)row * columns;
    uint2 pending[HELD];
    load_row_share<THREADS>(x, norm.residual ? norm.residual + start : NULL, columns);
    load_row_share<THREADS>(pending, in ? in + start : NULL, columns);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        x[i] = x[i] + unpack(pending[i]);
        squares += dot(x[i], x[i]);
    }
    if (norm.sum && store_sum)
        store_row_share<THREADS, HELD>((float4 *)(norm.sum + start), columns, [&](int i) { return x[i]; });
    return squares;
}

/* Whether the few-row kernel can take these rows at all. */
bool few_rows_fit(const struct device *device, const struct linear_args *args);
/* Every block of that kernel repeats the prologue, which beats a kernel of its own only up to this size. */
constexpr int FEW_ROWS_WITH_NORM = 2, FEW_ROWS_NORM_COLUMNS = 5120;
void few_rows_linear(struct device *device, const struct linear_args *args);
