/* linear for a batch of up to 128 rows on Hopper, with its epilogue: bound by reading the weights once.
 *
 * The whole matrix is one wave of blocks. A cluster takes a band of its rows, and each block of it a share of the
 * columns. Every block reads its columns of the whole input, so the taller the bands, the less that loads L2. Two
 * threads stream them into a ring, and each group of four warps multiplies 64 of the band's rows. At the end the blocks
 * add up each other's sums.
 *
 * As in linear_few_rows.cu, the weights start before the kernel ahead has ended. */
#include "kernels/cuda/linear.cuh"
#include "kernels/cuda/tile.cuh"

#include <cuda.h>
#include <dlfcn.h>

constexpr int GROUP_THREADS = 4 * WARP, GROUP_ROWS = 64, MAX_GROUPS = 4, STREAMING_WARPS = 2;
constexpr int MAX_THREADS = MAX_GROUPS * GROUP_THREADS + STREAMING_WARPS * WARP;
constexpr int STEP_COLUMNS = PIECE_VECTORS * VECTOR, STEP_BYTES = STEP_COLUMNS * sizeof(bf16);
constexpr int MAX_STAGES = 32, RING_BYTES = 200 << 10;
constexpr int QUAD = 4; /* outputs that a thread finishes at once */
constexpr int MAX_ROWS = 128;

/* A matrix, cut up among the blocks. A band is a run of rows of the top half and then the same run of the bottom half,
 * which is what SwiGLU needs. */
struct cut {
    CUtensorMap map;
    int pairs, band_pairs; /* rows of one half */
    int steps, splits;

    __host__ __device__ int blocks() const
    {
        return divide_up(pairs, band_pairs) * splits;
    }

    __host__ __device__ int step_bytes() const
    {
        return 2 * band_pairs * STEP_BYTES;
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

struct problem {
    cut weights;
    CUtensorMap input;
    void *out;
    enum epilogue epilogue;
    int rows, out_stride;
    int stages, stage_bytes; /* a stage is a step of the band, then of the input */
    int window;
};

/* The ring follows this in shared memory. At the end the block's sums take its place. */
struct __align__(PIECE_BYTES) barriers
{
    uint64_t has_band[MAX_STAGES], has_input[MAX_STAGES], drained[MAX_STAGES];
};

/* Of the sums, which are [input rows, band rows]. The padding spreads a warp's stores over the banks. */
static __host__ __device__ int sums_stride(const cut &c)
{
    return 2 * c.band_pairs + QUAD;
}

/* One thread. */
DEVICE void stream_band(barriers &b, char *ring, const problem &p)
{
    share mine = share_of(p.weights);
    ring_cursor cursor;
    ring_pacer pacer = {p.window, p.stages};
    for (int step = mine.first_step; step < mine.first_step + mine.steps; step++, cursor.advance(p.stages)) {
        pacer.await_room(b.has_band);
        if (cursor.lap)
            barrier_wait(&b.drained[cursor.stage], cursor.lap - 1);
        barrier_expect(&b.has_band[cursor.stage], p.weights.step_bytes());
        copy_box(ring + cursor.stage * p.stage_bytes, &p.weights.map, step * STEP_COLUMNS, mine.first_pair,
                 &b.has_band[cursor.stage], read_once());
    }
}

/* One thread. */
DEVICE void stream_input(barriers &b, char *ring, const problem &p)
{
    share mine = share_of(p.weights);
    prefetch_map(&p.input);
    await_previous_kernel();
    admit_next_kernel();
    ring_cursor cursor;
    for (int step = mine.first_step; step < mine.first_step + mine.steps; step++, cursor.advance(p.stages)) {
        if (cursor.lap)
            barrier_wait(&b.drained[cursor.stage], cursor.lap - 1);
        barrier_expect(&b.has_input[cursor.stage], p.stage_bytes - p.weights.step_bytes());
        copy_box(ring + cursor.stage * p.stage_bytes + p.weights.step_bytes(), &p.input, step * STEP_COLUMNS, 0,
                 &b.has_input[cursor.stage], read_again());
    }
}

/* The last group may read past the band. The sums of those rows are dropped. */
template <int N>
DEVICE void consume(float (&sums)[N][4], barriers &b, const char *ring, const problem &p)
{
    await_previous_kernel();
    admit_next_kernel();
    int steps = share_of(p.weights).steps, group = uniform(threadIdx.x / GROUP_THREADS);
    ring_cursor cursor;
    wgmma_pin(sums);
    for (int step = 0, last_stage = 0; step < steps; step++, last_stage = cursor.stage, cursor.advance(p.stages)) {
        const char *stage = ring + cursor.stage * p.stage_bytes;
        uint64_t band = wgmma_operand(stage + group * GROUP_ROWS * STEP_BYTES, PIECE_BYTES, PIECE_BYTES);
        uint64_t input = wgmma_operand(stage + p.weights.step_bytes(), PIECE_BYTES, PIECE_BYTES);
        barrier_wait(&b.has_input[cursor.stage], cursor.lap);
        barrier_wait(&b.has_band[cursor.stage], cursor.lap);
        wgmma_begin();
#pragma unroll
        for (int vector = 0; vector < PIECE_VECTORS; vector += MMA_DEPTH / VECTOR)
            wgmma_dot(sums, band + vector, input + vector, true);
        wgmma_commit();
        wgmma_wait<1>();
        if (step && lane_index() == 0)
            barrier_arrive(&b.drained[last_stage]);
    }
    wgmma_wait<0>();
    wgmma_pin(sums);
}

template <int N>
DEVICE void store_sums(float *to, const float (&sums)[N][4], const problem &p)
{
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int band_row = warp_index() * MMA_DEPTH + fragment_row(i);
            if (band_row < 2 * p.weights.band_pairs)
                to[fragment_column(n, i) * sums_stride(p.weights) + band_row] = sums[n][i];
        }
}

DEVICE void store_outputs(const problem &p, int row, int pair, float4 top, float4 bottom)
{
    size_t index = (size_t)row * p.out_stride + pair;
    if (p.epilogue == EPILOGUE_SWIGLU) {
        *(uint2 *)((bf16 *)p.out + index) = pack(float4{silu(top.x), silu(top.y), silu(top.z), silu(top.w)} * bottom);
    } else if (p.epilogue == EPILOGUE_LOGITS) {
        *(float4 *)((float *)p.out + index) = top;
        *(float4 *)((float *)p.out + index + p.weights.pairs) = bottom;
    } else {
        *(uint2 *)((bf16 *)p.out + index) = pack(top);
        *(uint2 *)((bf16 *)p.out + index + p.weights.pairs) = pack(bottom);
    }
}

/* The cluster's threads share out the band's outputs. */
DEVICE void finish_band(const float *sums, const problem &p)
{
    const cut &c = p.weights;
    int first_pair = share_of(c).first_pair, quads = min(c.band_pairs, c.pairs - first_pair) / QUAD;
    int each = divide_up(p.rows * quads, c.splits), first = blockIdx.x % c.splits * each;
    for (int i = first + threadIdx.x; i < min(first + each, p.rows * quads); i += blockDim.x) {
        int row = i / quads, pair = i % quads * QUAD;
        const float *place = sums + row * sums_stride(c) + pair;
        float4 top = {}, bottom = {};
#pragma unroll
        for (int split = 0; split < MAX_CLUSTER_BLOCKS; split++)
            if (split < c.splits) {
                top = top + load_from_cluster(place, split);
                bottom = bottom + load_from_cluster(place + c.band_pairs, split);
            }
        store_outputs(p, row, first_pair + pair, top, bottom);
    }
}

/* The last two warps stream. */
template <int ROWS>
static __global__ void __launch_bounds__(MAX_THREADS, 1) batch_rows(const __grid_constant__ problem p)
{
    extern __shared__ barriers memory[];
    char *ring = (char *)(memory + 1);
    int consumer_warps = blockDim.x / WARP - STREAMING_WARPS, warp = uniform(warp_index());
    if (threadIdx.x < p.stages) {
        barrier_init(&memory->has_band[threadIdx.x], 1);
        barrier_init(&memory->has_input[threadIdx.x], 1);
        barrier_init(&memory->drained[threadIdx.x], consumer_warps);
        fence_async_proxy();
    }
    __syncthreads();

    float sums[ROWS / 8][4] = {};
    if (warp < consumer_warps) {
        consume(sums, *memory, ring, p);
        sync_named(1, consumer_warps * WARP);
        store_sums((float *)ring, sums, p);
    } else if (elect_one_lane()) {
        if (warp == consumer_warps)
            stream_band(*memory, ring, p);
        else
            stream_input(*memory, ring, p);
    }
    __syncwarp();
    sync_cluster();
    finish_band((const float *)ring, p);
    __syncwarp();
    outlast_cluster_reads();
}

static int padded_rows(int rows)
{
    return rows <= 16 ? 16 : rows <= 32 ? 32 : rows <= 64 ? 64 : 128;
}

static auto kernel_for(int rows)
{
    return rows <= 16 ? batch_rows<16> : rows <= 32 ? batch_rows<32> : rows <= 64 ? batch_rows<64> : batch_rows<128>;
}

/* Below this height, reading the input and issuing steps take longer than reading the band. */
static int wanted_band_rows(int rows)
{
    return max(80, 3 * rows);
}

/* All but the map. It has no splits if the kernel cannot take the matrix. */
static cut plan_cut(const struct device *device, const struct matrix *matrix, int rows)
{
    cut best = {};
    if (matrix->rows % (2 * QUAD) || matrix->columns % STEP_COLUMNS)
        return best;
    int pairs = matrix->rows / 2, steps = matrix->columns / STEP_COLUMNS;
    for (int splits = 1; splits <= min(steps, MAX_CLUSTER_BLOCKS) && device->clusters[splits]; splits *= 2) {
        int band_pairs = divide_up(pairs, device->clusters[splits] * QUAD) * QUAD;
        if (2 * band_pairs > MAX_GROUPS * GROUP_ROWS || 2 * best.band_pairs >= wanted_band_rows(rows))
            break;
        best = {{}, pairs, band_pairs, steps, splits};
    }
    return best;
}

/* A box is one step's columns of `box_rows` rows of each layer. What lies outside the data arrives as zeros. */
static CUtensorMap map_of(struct device *device, const void *data, int layers, int rows, int columns, int box_rows)
{
    /* The library does not link to the driver, so that it also loads where there is none. */
    static const auto encode =
        (decltype(&cuTensorMapEncodeTiled))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled");
    const cuuint64_t sizes[] = {(cuuint64_t)columns, (cuuint64_t)rows, (cuuint64_t)layers};
    const cuuint64_t strides[] = {columns * sizeof(bf16), sizeof(bf16) * rows * columns};
    const cuuint32_t box[] = {STEP_COLUMNS, (cuuint32_t)box_rows, (cuuint32_t)layers}, dense[] = {1, 1, 1};
    CUtensorMap map = {};
    CUresult status = !encode ? CUDA_ERROR_NOT_FOUND
                              : encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, (void *)data, sizes, strides, box,
                                       dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                       CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
        device_fail(device, "describing a [%d, %d] matrix to the copy engine: driver error %d", layers * rows, columns,
                    status);
    return map;
}

bool batch_rows_fit(const struct device *device, const struct linear_args *args)
{
    return device->hopper.batch_linear && args->rows <= MAX_ROWS && plan_cut(device, args->weight, args->rows).splits;
}

void batch_rows_linear(struct device *device, const struct linear_args *args)
{
    int rows = padded_rows(args->rows);
    cut weights = plan_cut(device, args->weight, args->rows);
    weights.map =
        map_of(device, args->weight->parts[0].data, 2, weights.pairs, args->weight->columns, weights.band_pairs);
    int stage_bytes = weights.step_bytes() + rows * STEP_BYTES;
    int stages = min(RING_BYTES / stage_bytes, MAX_STAGES);
    int window_bytes = device->bytes_in_flight * 7 / 5; /* a box's short rows take longer than whole ones */
    problem p = {
        .weights = weights,
        .input = map_of(device, args->in, 1, args->rows, args->weight->columns, rows),
        .out = args->out,
        .epilogue = args->epilogue,
        .rows = args->rows,
        .out_stride = args->out_stride,
        .stages = stages,
        .stage_bytes = stage_bytes,
        .window = min(divide_up(window_bytes, weights.step_bytes()), stages),
    };

    int ring_bytes = p.stages * p.stage_bytes + GROUP_ROWS * STEP_BYTES;
    int sums_bytes = rows * sums_stride(p.weights) * sizeof(float);
    int threads = divide_up(2 * p.weights.band_pairs, GROUP_ROWS) * GROUP_THREADS + STREAMING_WARPS * WARP;
    launch(device, "linear", kernel_for(rows),
           {dim3(p.weights.blocks()), threads, claim_whole_sm(device, sizeof(barriers) + max(ring_bytes, sums_bytes)),
            p.weights.splits},
           p);
}
