/* The FP8 product, with its epilogue: bound by the tensor cores.
 *
 * Clusters of two blocks take turns with tiles of 128 pairs of the weights' rows, by 256 input rows. Each block
 * multiplies half of those input rows, and fetches half of the weights for both. One thread fetches, and each of two
 * groups of four warps takes 64 pairs.
 *
 * The tensor cores add FP8 products with few bits, so they sum only over a step. Those sums are then added up in FP32,
 * each times its weights' scale, while the other group has the tensor cores. An input row's scale waits until the end.
 */
#include "kernels/cuda/fp8_gemm.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/tile.cuh"
#include "kernels/quantised.h"

constexpr int GROUPS = 2, GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WARP, THREADS = (GROUPS + 1) * GROUP_THREADS;
constexpr int GROUP_PAIRS = 64, TILE_PAIRS = GROUPS * GROUP_PAIRS;
constexpr int CLUSTER_BLOCKS = 2, BLOCK_ROWS = FP8_TILE_ROWS / CLUSTER_BLOCKS, N = BLOCK_ROWS / 8;
constexpr int STEP_COLUMNS = QUANTISED_STEP_COLUMNS, PRODUCT_COLUMNS = 32, STAGES = 4;
constexpr int BLOCK_STEPS = QUANTISED_BLOCK_COLUMNS / STEP_COLUMNS;
constexpr int PANEL_TILES =
    8; /* of the input; they meet all the weights before the next panel does, and so stay in L2 */
constexpr int FETCHER_REGISTERS = 40, GROUP_REGISTERS = 232;

struct gemm_problem {
    CUtensorMap weights, in, out;
    const char *rows; /* of the weights, for their scales */
    const float *input_scales;
    int row_bytes, pairs, steps;
    int weight_tiles, input_tiles, tiles;
    bool swiglu;
};

struct __align__(PIECE_BYTES) gemm_memory
{
    struct {
        uint8_t weights[2][TILE_PAIRS][STEP_COLUMNS], in[BLOCK_ROWS][STEP_COLUMNS];
    } ring[STAGES];
    swizzled<BLOCK_ROWS, GROUP_PAIRS> results[GROUPS];
    uint64_t filled[STAGES], drained[STAGES];
};

/* The block's part of one of its cluster's tiles. */
struct tile_place {
    int number, first_pair, first_row;

    __device__ tile_place(const gemm_problem &p, int tile) : number(tile)
    {
        int panel_size = PANEL_TILES * p.weight_tiles, inside = min(tile, p.tiles - 1), place = inside % panel_size;
        int first = inside / panel_size * PANEL_TILES, width = min(PANEL_TILES, p.input_tiles - first);
        first_pair = place / width * TILE_PAIRS;
        first_row = (first + place % width) * FP8_TILE_ROWS + blockIdx.x % CLUSTER_BLOCKS * BLOCK_ROWS;
    }

    __device__ explicit tile_place(const gemm_problem &p) : tile_place(p, blockIdx.x / CLUSTER_BLOCKS)
    {
    }

    __device__ tile_place next(const gemm_problem &p) const
    {
        return tile_place(p, number + gridDim.x / CLUSTER_BLOCKS);
    }
};

/* One thread. */
DEVICE void fetch_tiles(gemm_memory &memory, const gemm_problem &p)
{
    int half = blockIdx.x % CLUSTER_BLOCKS;
    ring_cursor cursor;
    for (tile_place at(p); at.number < p.tiles; at = at.next(p))
        for (int step = 0; step < p.steps; step++, cursor.advance(STAGES)) {
            auto &stage = memory.ring[cursor.stage];
            uint64_t *filled = &memory.filled[cursor.stage];
            if (cursor.lap)
                barrier_wait(&memory.drained[cursor.stage], cursor.lap - 1);
            barrier_expect(filled, sizeof stage);
            copy_box_to_cluster(stage.weights[half], &p.weights,
                                {quantised_step_offset(FORMAT_FP8, step * STEP_COLUMNS), at.first_pair, half}, filled,
                                CLUSTER_BLOCKS);
            copy_box(stage.in, &p.in, {step * STEP_COLUMNS, at.first_row, 0}, filled, read_again());
        }
}

/* The weights' scales for a block of steps, in the two rows of each half that four lanes share. Each holds a step's. */
struct block_scales {
    float held[2][2];

    __device__ block_scales(const gemm_problem &p, int first_pair, int first_step)
    {
        int pair = first_pair + warp_index() * MMA_DEPTH + fragment_row(0);
        int offset = quantised_scale_offset(FORMAT_FP8, (first_step + lane_index() % BLOCK_STEPS) * STEP_COLUMNS);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = i / 2 * p.pairs + min(pair + i % 2 * 8, p.pairs - 1);
            held[i / 2][i % 2] = *(const float *)(p.rows + (size_t)row * p.row_bytes + offset);
        }
    }

    __device__ float of(int half, int row, int step) const
    {
        return __shfl_sync(ALL_LANES, held[half][row], step, BLOCK_STEPS);
    }
};

/* The scales of the block's input rows, shared out among a warp. */
struct input_scales {
    float2 held[2];

    __device__ input_scales(const gemm_problem &p, int first_row)
    {
        const float2 *first = (const float2 *)(p.input_scales + first_row) + lane_index();
        held[0] = first[0], held[1] = first[WARP];
    }

    /* For element i of fragment n. */
    __device__ float of(int n, int i) const
    {
        int pair = fragment_column(n % 8, 0) / 2;
        return __shfl_sync(ALL_LANES, i % 2 ? held[n / 8].y : held[n / 8].x, pair);
    }
};

DEVICE void multiply_step(float (&sums)[2][N][4], gemm_memory &memory, ring_cursor cursor, int group,
                          const block_scales &scales, int step)
{
    const auto &stage = memory.ring[cursor.stage];
    uint64_t in = wgmma_operand(stage.in, PIECE_BYTES, PIECE_BYTES);
    float unscaled[N][4];
    barrier_wait(&memory.filled[cursor.stage], cursor.lap);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint64_t weights = wgmma_operand(stage.weights[half][group * GROUP_PAIRS], PIECE_BYTES, PIECE_BYTES);
        wgmma_pin(unscaled);
        wgmma_begin();
#pragma unroll
        for (int vector = 0; vector < PIECE_VECTORS; vector += PRODUCT_COLUMNS / sizeof(uint4))
            wgmma_dot_fp8(unscaled, weights + vector, in + vector, vector > 0);
        wgmma_commit();
        float row_scales[] = {scales.of(half, 0, step), scales.of(half, 1, step)};
        wgmma_wait<0>();
        wgmma_pin(unscaled);
        if (half && lane_index() < CLUSTER_BLOCKS)
            barrier_arrive_in_cluster(&memory.drained[cursor.stage], lane_index());
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            sums[half][i / 4][i % 4] += unscaled[i / 4][i % 4] * row_scales[i % 4 / 2];
    }
}

/* A group. It turns the sums in shared memory, from where the copy engine takes them during the next tile. */
DEVICE void store_half(gemm_memory &memory, int group, const float (&sums)[N][4], int3 corner, const gemm_problem &p)
{
    bool leads = threadIdx.x % GROUP_THREADS == 0;
    if (leads)
        store_box_await_reads();
    sync_named(1 + group, GROUP_THREADS);
#pragma unroll
    for (int square = 0; square < N / 2; square++)
        memory.results[group].set_square_transposed(square, warp_index() % GROUP_WARPS, as_left(sums, square));
    fence_async_proxy();
    sync_named(1 + group, GROUP_THREADS);
    if (leads)
        store_box(&p.out, corner, &memory.results[group]);
}

DEVICE void finish_tile(float (&sums)[2][N][4], gemm_memory &memory, int group, tile_place at,
                        const input_scales &scales, const gemm_problem &p)
{
#pragma unroll
    for (int n = 0; n < N; n++) {
        float row_scales[] = {scales.of(n, 0), scales.of(n, 1)};
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[i / 4][n][i % 4] *= row_scales[i % 2];
    }
    if (p.swiglu)
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            sums[0][i / 4][i % 4] = silu(sums[0][i / 4][i % 4]) * sums[1][i / 4][i % 4];
    store_half(memory, group, sums[0], {at.first_pair + group * GROUP_PAIRS, 0, at.first_row}, p);
    if (!p.swiglu)
        store_half(memory, group, sums[1], {at.first_pair + group * GROUP_PAIRS, 1, at.first_row}, p);
}

/* A group. Scales are loaded long before their use, since a wait for them would idle the tensor cores. */
DEVICE void multiply_tiles(gemm_memory &memory, int group, const gemm_problem &p)
{
    ring_cursor cursor;
    tile_place at(p);
    block_scales coming(p, at.first_pair, 0);
    while (at.number < p.tiles) {
        tile_place next = at.next(p);
        input_scales of_input(p, at.first_row);
        float sums[2][N][4] = {};
        for (int first = 0, end = 0; first < p.steps; first = end) {
            end = min(first + BLOCK_STEPS, p.steps);
            block_scales scales = coming;
            coming = block_scales(p, end < p.steps ? at.first_pair : next.first_pair, end < p.steps ? end : 0);
#pragma unroll 1
            for (int step = first; step < end; step++, cursor.advance(STAGES))
                multiply_step(sums, memory, cursor, group, scales, step);
        }
        finish_tile(sums, memory, group, at, of_input, p);
        at = next;
    }
    store_box_await_reads();
}

static __global__ void __launch_bounds__(THREADS, 1) fp8_product(const __grid_constant__ gemm_problem p)
{
    extern __shared__ gemm_memory memory[];
    if (threadIdx.x < STAGES) {
        barrier_init(&memory->filled[threadIdx.x], 1);
        barrier_init(&memory->drained[threadIdx.x], CLUSTER_BLOCKS * GROUPS * GROUP_WARPS);
        fence_async_proxy();
    }
    __syncwarp();
    sync_cluster();
    await_previous_kernel();
    admit_next_kernel();

    if (int group = uniform(threadIdx.x / GROUP_THREADS); group == GROUPS) {
        registers_give_up<FETCHER_REGISTERS>();
        if (uniform(warp_index()) == GROUPS * GROUP_WARPS && elect_one_lane())
            fetch_tiles(*memory, p);
    } else {
        registers_claim<GROUP_REGISTERS>();
        multiply_tiles(*memory, group, p);
    }
    __syncwarp();
    outlast_cluster_reads();
}

void fp8_gemm(struct device *device, outputs out, fp8_input in, const struct matrix_part &weights)
{
    int pairs = weights.rows / 2;
    bool swiglu = out.epilogue == EPILOGUE_SWIGLU;
    size_t row_bytes = format_row_bytes(FORMAT_FP8, in.columns), columns = in.columns;
    gemm_problem p = {
        .weights = tensor_map(device, weights.data, {(int)row_bytes, STEP_COLUMNS, 1}, {pairs, TILE_PAIRS, row_bytes},
                              {2, 1, pairs * row_bytes}, true),
        .in = tensor_map(device, in.codes, {in.columns, STEP_COLUMNS, 1}, {in.rows, BLOCK_ROWS, columns},
                         {1, 1, in.rows * columns}, true),
        .out =
            tensor_map(device, out.data, {pairs, GROUP_PAIRS, sizeof(bf16)}, {swiglu ? 1 : 2, 1, pairs * sizeof(bf16)},
                       {in.rows, BLOCK_ROWS, out.stride * sizeof(bf16)}, true),
        .rows = (const char *)weights.data,
        .input_scales = in.scales,
        .row_bytes = (int)row_bytes,
        .pairs = pairs,
        .steps = in.columns / STEP_COLUMNS,
        .weight_tiles = divide_up(pairs, TILE_PAIRS),
        .input_tiles = divide_up(in.rows, FP8_TILE_ROWS),
        .tiles = divide_up(pairs, TILE_PAIRS) * divide_up(in.rows, FP8_TILE_ROWS),
        .swiglu = swiglu,
    };
    int clusters = min(device->clusters[CLUSTER_BLOCKS], p.tiles);
    launch(device, "FP8 linear", fp8_product,
           {dim3(clusters * CLUSTER_BLOCKS), THREADS, sizeof(gemm_memory), CLUSTER_BLOCKS}, p);
}
