/* DeltaNet prefill's scan for every card: see deltanet_scan.cuh. A block convolves V while the rest of its tile
 * arrives, since a second stage would not fit in 99 KiB. The norm needs both blocks of a head, so `gate` follows: one
 * pass over the output, bound by memory. */
#include "kernels/cuda/deltanet_scan.cuh"

/* A product is complete when it returns. */
struct portable {
    /* c = left * b^T, plus c if `accumulate` */
    template <int COLUMNS>
    DEVICE void dot(float (&c)[TOKEN_GROUPS][4], const uint4 (&left)[COLUMNS / MMA_DEPTH],
                    const swizzled<TILE_ROWS, COLUMNS> &b, bool accumulate)
    {
        if (!accumulate)
            memset(c, 0, sizeof c);
#pragma unroll
        for (int depth = 0; depth < COLUMNS / MMA_DEPTH; depth++)
#pragma unroll
            for (int square = 0; square < TILE_SQUARES; square++)
                multiply(c, square, left[depth], b.right_transposed(square, depth));
    }

    /* c = left * b */
    DEVICE void transform(float (&c)[TOKEN_GROUPS][4], const uint4 (&left)[TILE_SQUARES],
                          const swizzled<TILE_ROWS, TILE_ROWS, half> &b)
    {
        memset(c, 0, sizeof c);
        combine_rows(c, left, b);
    }

    /* c += left * b */
    DEVICE void combine(float (&c)[HEAD / 8][4], const uint4 (&left)[TILE_SQUARES], const swizzled<TILE_ROWS, HEAD> &b)
    {
        combine_rows(c, left, b);
    }

    /* Waits for c, after which LATER more products were started. */
    template <int LATER, int N>
    DEVICE void complete(float (&)[N][4])
    {
    }

    /* The warp's columns of rows [16 * down, + 16). */
    DEVICE void set_transposed(value_columns &to, int down, uint4 square)
    {
        __syncwarp(); /* other lanes have read V from there */
        to.set_square(down, warp_index(), transpose_square(square));
    }
};

static __global__ void __launch_bounds__(GROUP_THREADS) scan(const __grid_constant__ deltanet d, prepared tiles)
{
    extern __shared__ stage stages[];
    stage &in = stages[0];
    __shared__ conv_taps<SCAN_COLUMNS> taps;
    const track k(d, tiles);
    taps.load(d, k.channel());
    float state[HEAD / 8][4];
    enter_slot(state, k);
    __syncthreads();
    await_previous_kernel();
    for (int number = 0; number < k.s.tiles; number++) {
        const tile t = k.tile_at(number);
        copy_object_async<GROUP_THREADS>(&in.keys, k.keys(number), threadIdx.x);
        copy_object_async<GROUP_THREADS>(&in.mixing, k.mixing(number), threadIdx.x);
        convolve(k.load_values(t), taps, t, NO_NORM).store(in.values);
        k.prefetch(k.tile_at(min(number + 1, k.s.tiles - 1)), k.channel());
        copy_wait_all();
        __syncthreads();
        scan_tile<portable>(state, in);
        __syncthreads();
        value_run out;
        out.load(in.values);
        k.store_outputs(t, out);
        if (t.snapshot != NO_SNAPSHOT)
            save_state(state, k, t.snapshot);
    }
    admit_next_kernel();
    leave_slot(state, k);
}

/* A block takes one tile of one head. */
static __global__ void __launch_bounds__(GROUP_THREADS) gate(const __grid_constant__ deltanet d)
{
    admit_next_kernel();
    const tile t = d.step.tiles[last_first(blockIdx.y, gridDim.y)];
    int head = blockIdx.x;
    run<HEAD> raw, gates;
    await_previous_kernel();
    raw.load(d.output(t.first_row, head), d.value_heads * HEAD, t);
    gates.load(d.gate_input(t.first_row, head), d.in_stride, t);
    outputs<HEAD> out(raw);
    out.gate(d, gates);
    out.normed(d, d.norm).store(d.output(t.first_row, head), d.value_heads * HEAD, t);
}

void deltanet_scan(struct device *device, const deltanet &d, prepared tiles)
{
    deltanet_prepare(device, d, tiles, device->properties.multiProcessorCount);
    device->overlap_next = false; /* or its blocks would crowd onto the first SMs that come free */
    launch(device, "deltanet scan", scan, {track::grid(d), GROUP_THREADS, sizeof(stage)}, d, tiles);
    launch(device, "deltanet gate", gate, {dim3(d.value_heads, d.step.tile_count), GROUP_THREADS}, d);
}
