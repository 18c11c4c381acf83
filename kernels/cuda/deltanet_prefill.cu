/* DeltaNet prefill: its four kernels in order, and the last of them. deltanet_prefill.cuh has the maths.
 *
 * `gate` is one pass over the output, bound by memory: 16 lanes take one head of one row. */
#include "kernels/cuda/deltanet_prefill.cuh"

constexpr int THREADS = 256, HEAD_LANES = HEAD / VECTOR;

/* Only now, since `convolve` read the rows that these replace. */
DEVICE void keep_conv_row(const deltanet &d, const segment &s, int row)
{
    uint4 *to = (uint4 *)d.conv_row(s.slot, s.position + row - s.first_row);
    for (int i = threadIdx.x; i < d.channels() / VECTOR; i += THREADS)
        to[i] = ((const uint4 *)d.input(row))[i];
}

/* A block a row. */
static __global__ void __launch_bounds__(THREADS) gate(const __grid_constant__ deltanet d)
{
    admit_next_kernel();
    const tile t = d.step.tiles[last_first(blockIdx.y, gridDim.y)];
    int row = t.first_row + blockIdx.x, vector = threadIdx.x % HEAD_LANES;
    float weight[VECTOR];
    load_floats(weight, d.norm + vector * VECTOR);
    await_previous_kernel();
    if (row >= t.first_row + t.rows)
        return;

    for (int first = 0; first < d.value_heads; first += THREADS / HEAD_LANES) {
        int head = first + threadIdx.x / HEAD_LANES;
        bool inside = head < d.value_heads;
        float x[VECTOR], z[VECTOR];
        unpack(x, inside ? ((const uint4 *)d.output(row, head))[vector] : uint4{});
        unpack(z, inside ? ((const uint4 *)d.gate_input(row, head))[vector] : uint4{});
        float scale = rsqrtf(warp_sum<HEAD_LANES>(sum_of_squares(x)) / HEAD + d.epsilon);
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            x[i] *= scale * weight[i] * d.gate(z[i]);
        if (inside)
            ((uint4 *)d.output(row, head))[vector] = pack(x);
    }

    const segment &s = d.step.segments[t.segment];
    if (row >= s.first_row + s.rows - (CONV_WIDTH - 1))
        keep_conv_row(d, s, row);
}

static size_t prepared_bytes(int tiles, int key_heads, int value_heads)
{
    return tiles * (key_heads * sizeof(tile_keys) + value_heads * (sizeof(tile_values) + sizeof(tile_mixing)));
}

size_t cuda_deltanet_prefill_scratch(const struct workload *workload)
{
    return prepared_bytes(workload->tiles, workload->key_heads, workload->value_heads);
}

void cuda_deltanet_prefill(struct device *device, const struct deltanet_args *args)
{
    int tiles = args->batch->tile_count;
    size_t bytes = prepared_bytes(tiles, args->key_heads, args->value_heads);
    tile_keys *keys = (tile_keys *)device_scratch(device, bytes, "deltanet_prefill");
    if (!keys)
        return;

    deltanet d(args);
    tile_values *values = (tile_values *)(keys + (size_t)tiles * args->key_heads);
    prepared between = {keys, values, (tile_mixing *)(values + (size_t)tiles * args->value_heads)};
    deltanet_convolve(device, d, between);
    deltanet_solve(device, d, between);
    deltanet_scan(device, d, between);
    launch(device, "deltanet gate", gate, {dim3(TILE_ROWS, tiles), THREADS}, d);
}
