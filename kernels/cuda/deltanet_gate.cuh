/* DeltaNet prefill: the norm and the output gate of one tile of some columns of O. */
#pragma once

#include "kernels/cuda/deltanet_convolve.cuh"

/* A thread's run, on its way through both. */
template <int COLUMNS>
struct outputs {
    static constexpr int ROWS = run<COLUMNS>::ROWS;
    float x[ROWS][VECTOR];
    float squares[ROWS]; /* their sum over these columns of each row, before the gate */

    __device__ explicit outputs(const run<COLUMNS> &raw)
    {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            unpack(x[row], raw.vectors[row]);
            squares[row] = warp_sum<raw.ROW_LANES>(sum_of_squares(x[row]));
        }
    }

    __device__ void gate(const deltanet &d, const run<COLUMNS> &inputs)
    {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float z[VECTOR];
            unpack(z, inputs.vectors[row]);
#pragma unroll
            for (int i = 0; i < VECTOR; i++)
                x[row][i] *= d.gate(z[i]);
        }
    }

    /* Once `squares` covers the whole head. `weights` are those of these columns. */
    __device__ run<COLUMNS> normed(const deltanet &d, const float *weights) const
    {
        run<COLUMNS> out;
        float weight[VECTOR], y[VECTOR];
        load_floats(weight, weights + out.column());
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float scale = rsqrtf(squares[row] / HEAD + d.epsilon);
#pragma unroll
            for (int i = 0; i < VECTOR; i++)
                y[i] = x[row][i] * scale * weight[i];
            out.vectors[row] = pack(y);
        }
        return out;
    }
};
