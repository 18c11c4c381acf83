/* The BF16 matmuls that go to cuBLAS. */
#pragma once

#include "kernels/cuda/device.cuh"

constexpr size_t BLAS_WORKSPACE_BYTES = 32 << 20;

/* These two are false after device_fail(). The device is to be closed even then. */
bool blas_open(struct device *device);
bool blas_reserve(struct device *device);
/* NULL is harmless. */
void blas_close(struct blas *blas);

/* out = in * weight^T, for the input and the weight of `args`. It also loads every kernel that a call with fewer rows
 * would need, so the first call for each shape should be the largest. */
void blas_multiply(struct device *device, void *out, cudaDataType out_type, int out_stride,
                   const struct linear_args *args);
