/* What DeltaNet's prefill and decode share: where things are in the projection and the slots, and the gates. */
#pragma once

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/device.cuh"

constexpr int HEAD = DELTANET_HEAD_DIM;
constexpr float L2_EPSILON = 1e-6F;
constexpr float QUERY_SCALE = 0.0883883476F; /* 1 / sqrt(HEAD) */

/* The op's arguments, with the batch by value, as a kernel takes them. */
struct deltanet : deltanet_args {
    struct batch step;

    explicit deltanet(const struct deltanet_args *args) : deltanet_args(*args), step(*args->batch)
    {
    }

    __device__ int ratio() const
    {
        return value_heads / key_heads;
    }

    __device__ int query_channel(int key_head) const
    {
        return key_head * HEAD;
    }

    __device__ int key_channel(int key_head) const
    {
        return (key_heads + key_head) * HEAD;
    }

    __device__ int value_channel(int head) const
    {
        return (2 * key_heads + head) * HEAD;
    }

    __device__ int channels() const
    {
        return value_channel(value_heads);
    }

    __device__ const bf16 *input(int row) const
    {
        return (const bf16 *)in + (size_t)row * in_stride;
    }

    __device__ const bf16 *gate_input(int row, int head) const
    {
        return input(row) + channels() + head * HEAD;
    }

    __device__ bf16 *output(int row, int head) const
    {
        return (bf16 *)out + ((size_t)row * value_heads + head) * HEAD;
    }

    __device__ bf16 *conv_row(int slot, int position) const
    {
        return (bf16 *)conv_rows + ((size_t)slot * CONV_RING + position % CONV_RING) * channels();
    }

    __device__ float *state(int slot, int head) const
    {
        return states + ((size_t)slot * value_heads + head) * HEAD * HEAD;
    }

    __device__ float *log_entry(int slot, int head, int position) const
    {
        return logs + (((size_t)slot * value_heads + head) * LOG_RING + position % LOG_RING) * LOG_ENTRY_FLOATS;
    }

    __device__ float *saved_state(int snapshot, int head) const
    {
        return (float *)snapshot_address(&step.snapshots, snapshot,
                                         snapshot_states + head * HEAD * HEAD * sizeof(float));
    }

    __device__ uint4 *saved_conv(int snapshot, int row, int channel) const
    {
        return (uint4 *)snapshot_address(&step.snapshots, snapshot,
                                         snapshot_conv + (row * channels() + channel) * sizeof(bf16));
    }

    __device__ void report_saved(int snapshot, bool finite) const
    {
        if (!finite)
            step.snapshots.faults[snapshot] = 1;
    }

    __device__ void save_conv(int snapshot, int row, int channel, uint4 vector) const
    {
        float x[VECTOR];
        unpack(x, vector);
        bool finite = true;
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            finite &= isfinite(x[i]);
        *saved_conv(snapshot, row, channel) = vector;
        report_saved(snapshot, finite);
    }

    /* The projections that become beta and the decay. */
    __device__ float2 strength_inputs(int row, int head) const
    {
        const bf16 *beta = gate_input(row, value_heads) + head;
        return {(float)beta[0], (float)beta[value_heads]};
    }

    __device__ float gate(float z) const
    {
        return sigmoid(z) * (output_gate == GATE_SILU ? z : 1);
    }
};

DEVICE float softplus(float x)
{
    return fmaxf(x, 0) + log1pf(fast_exp(-fabsf(x)));
}
