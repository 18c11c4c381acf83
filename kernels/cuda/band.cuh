/* What the Hopper kernels for a batch of up to 128 rows share.
 *
 * A cluster takes a band of the matrix's rows, and each block of it a share of the columns. Each group of four warps
 * multiplies 64 of the band's rows. At the end the blocks add up each other's sums, and apply the epilogue. */
#pragma once

#include "kernels/cuda/linear.cuh"
#include "kernels/cuda/tile.cuh"

constexpr int GROUP_THREADS = 4 * WARP, GROUP_ROWS = 64;
constexpr int QUAD = 4; /* outputs that a thread finishes at once */

/* A matrix, cut up among the blocks. A band is a run of rows of the top half and then the same run of the bottom half,
 * which is what SwiGLU needs. */
struct cut {
    int pairs, band_pairs; /* rows of one half */
    int steps, splits;     /* the runs of columns, and the blocks that share them */

    __host__ __device__ int blocks() const
    {
        return divide_up(pairs, band_pairs) * splits;
    }

    __host__ __device__ int groups() const
    {
        return divide_up(2 * band_pairs, GROUP_ROWS);
    }

    /* Of a block's sums, which are [input rows, band rows]. The padding spreads a warp's stores over the banks. */
    __host__ __device__ int sums_stride() const
    {
        return 2 * band_pairs + QUAD;
    }
};

/* One block's part of a cut. */
struct share {
    int first_pair, first_step, steps;
};

DEVICE share share_of(const cut &c)
{
    int split = blockIdx.x % c.splits, first_step = split * c.steps / c.splits;
    return {(int)blockIdx.x / c.splits * c.band_pairs, first_step, (split + 1) * c.steps / c.splits - first_step};
}

/* The last group may have multiplied rows past the band. Their sums are dropped. */
template <int N>
DEVICE void store_sums(float *to, const float (&sums)[N][4], const cut &c)
{
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int band_row = warp_index() * MMA_DEPTH + fragment_row(i);
            if (band_row < 2 * c.band_pairs)
                to[fragment_column(n, i) * c.sums_stride() + band_row] = sums[n][i];
        }
}

DEVICE void store_quads(const outputs &out, int row, int pair, int pairs, float4 top, float4 bottom)
{
    size_t index = (size_t)row * out.stride + pair;
    if (out.epilogue == EPILOGUE_SWIGLU) {
        *(uint2 *)((bf16 *)out.data + index) =
            pack(float4{silu(top.x), silu(top.y), silu(top.z), silu(top.w)} * bottom);
    } else if (out.epilogue == EPILOGUE_LOGITS) {
        *(float4 *)((float *)out.data + index) = top;
        *(float4 *)((float *)out.data + index + pairs) = bottom;
    } else {
        *(uint2 *)((bf16 *)out.data + index) = pack(top);
        *(uint2 *)((bf16 *)out.data + index + pairs) = pack(bottom);
    }
}

/* All of the cluster's threads, after store_sums(). They share out the band's outputs. */
DEVICE void finish_band(const outputs &out, int rows, const float *sums, const cut &c)
{
    int first_pair = share_of(c).first_pair, quads = min(c.band_pairs, c.pairs - first_pair) / QUAD;
    int each = divide_up(rows * quads, c.splits), first = blockIdx.x % c.splits * each;
    __syncwarp();
    sync_cluster();
    for (int i = first + threadIdx.x; i < min(first + each, rows * quads); i += blockDim.x) {
        int row = i / quads, pair = i % quads * QUAD;
        const float *place = sums + row * c.sums_stride() + pair;
        float4 top = {}, bottom = {};
#pragma unroll
        for (int split = 0; split < MAX_CLUSTER_BLOCKS; split++)
            if (split < c.splits) {
                top = top + load_from_cluster(place, split);
                bottom = bottom + load_from_cluster(place + c.band_pairs, split);
            }
        store_quads(out, row, first_pair + pair, c.pairs, top, bottom);
    }
    __syncwarp();
    outlast_cluster_reads();
}
