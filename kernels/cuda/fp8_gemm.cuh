/* A product of FP8 inputs and FP8 weights, on Hopper's tensor cores. */
#pragma once

#include "kernels/cuda/linear.cuh"

constexpr int FP8_TILE_ROWS = 256; /* of the input */

struct fp8_input {
    uint8_t *codes; /* [rows, columns] */
    float *scales;  /* one for each row, with room for whole tiles */
    int rows, columns;
};

/* `in.columns` is whole steps, and each half of the weights whole vectors of rows. The output is BF16. */
void fp8_gemm(struct device *device, outputs out, fp8_input in, const struct matrix_part &weights);
