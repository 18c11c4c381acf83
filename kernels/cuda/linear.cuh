/* What the two ways of computing `linear` share. */
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/device.cuh"

/* Four values of a prologue's x = residual + in, from element `index` on. */
DEVICE float4 residual_sum(const struct residual_norm &norm, const bf16 *in, size_t index)
{
    float4 residual = norm.residual ? *(const float4 *)(norm.residual + index) : float4{};
    uint2 pending = in ? *(const uint2 *)(in + index) : uint2{};
    return residual + unpack(pending);
}

/* Whether the few-row kernel can take these rows at all. */
bool few_rows_fit(const struct device *device, const struct linear_args *args);
/* Every block of that kernel repeats the prologue, which beats a kernel of its own only up to this many rows. */
constexpr int FEW_ROWS_WITH_NORM = 2;
void few_rows_linear(struct device *device, const struct linear_args *args);
