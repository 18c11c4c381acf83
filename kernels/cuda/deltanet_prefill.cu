/* DeltaNet prefill: its three kernels in order, and the last of them. deltanet_prefill.cuh has the maths.
 *
 * `gate` is one pass over the output, bound by memory. A block takes one tile of one head, and a warp turns 16 tokens
 * of it into rows. Then 16 lanes take each row. */
#include "kernels/cuda/deltanet_prefill.cuh"

constexpr int THREADS = TILE_SQUARES * WARP;
constexpr int HEAD_LANES = HEAD / VECTOR, ROWS_AT_ONCE = WARP / HEAD_LANES, LANE_ROWS = MMA_DEPTH / ROWS_AT_ONCE;

/* Only now, since `prepare` read the rows that these replace. A tile's blocks share them out. */
DEVICE void keep_conv_rows(const deltanet &d, const tile &t)
{
    const segment &s = d.step.segments[t.segment];
    for (int row = max(t.first_row, s.first_row + s.rows - (CONV_WIDTH - 1)); row < t.first_row + t.rows; row++) {
        uint4 *to = (uint4 *)d.conv_row(s.slot, s.position + row - s.first_row);
        for (int i = blockIdx.x * THREADS + threadIdx.x; i < d.channels() / VECTOR; i += gridDim.x * THREADS)
            to[i] = ((const uint4 *)d.input(row))[i];
    }
}

DEVICE void transpose_outputs(swizzled<TILE_ROWS, HEAD> &to, const tile_values &from)
{
    uint4 squares[HEAD / MMA_DEPTH];
#pragma unroll
    for (int across = 0; across < HEAD / MMA_DEPTH; across++)
        squares[across] = from.outputs[across][warp_index()][lane_index()];
#pragma unroll
    for (int across = 0; across < HEAD / MMA_DEPTH; across++)
        to.set_square(warp_index(), across, transpose_square(squares[across]));
    __syncwarp();
}

static __global__ void __launch_bounds__(THREADS) gate(const __grid_constant__ deltanet d, prepared tiles)
{
    __shared__ __align__(CACHE_LINE_BYTES) swizzled<TILE_ROWS, HEAD> outputs;
    admit_next_kernel();
    int tile_index = last_first(blockIdx.y, gridDim.y), head = blockIdx.x;
    int first = warp_index() * MMA_DEPTH + lane_index() / HEAD_LANES, vector = lane_index() % HEAD_LANES;
    const tile t = d.step.tiles[tile_index];
    float weight[VECTOR];
    load_floats(weight, d.norm + vector * VECTOR);
    await_previous_kernel();

    uint4 gates[LANE_ROWS];
#pragma unroll
    for (int i = 0, row = first; i < LANE_ROWS; i++, row += ROWS_AT_ONCE)
        gates[i] = ((const uint4 *)d.gate_input(t.first_row + min(row, t.rows - 1), head))[vector];
    transpose_outputs(outputs, tiles.values[tile_index * d.value_heads + head]);
#pragma unroll
    for (int i = 0, row = first; i < LANE_ROWS; i++, row += ROWS_AT_ONCE) {
        float x[VECTOR], z[VECTOR];
        unpack(x, outputs.vectors[outputs.index(row, vector)]);
        unpack(z, gates[i]);
        float scale = rsqrtf(warp_sum<HEAD_LANES>(sum_of_squares(x)) / HEAD + d.epsilon);
#pragma unroll
        for (int column = 0; column < VECTOR; column++)
            x[column] *= scale * weight[column] * d.gate(z[column]);
        if (row < t.rows)
            ((uint4 *)d.output(t.first_row + row, head))[vector] = pack(x);
    }
    keep_conv_rows(d, t);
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
    deltanet_prepare(device, d, between);
    deltanet_scan(device, d, between);
    launch(device, "deltanet gate", gate, {dim3(args->value_heads, tiles), THREADS}, d, between);
}
