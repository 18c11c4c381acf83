/* linear for a batch of up to 128 rows on Hopper, with its epilogue: bound by reading the weights once.
 *
 * The whole matrix is one wave of blocks, cut as band.cuh says. Every block reads its columns of the whole input, so
 * the taller the bands, the less that loads L2. Two threads stream both into a ring.
 *
 * As in linear_few_rows.cu, the weights start before the kernel ahead has ended. */
#include "kernels/cuda/band.cuh"
#include "kernels/cuda/tensor_map.cuh"

constexpr int MAX_GROUPS = 4, STREAMING_WARPS = 2;
constexpr int MAX_THREADS = MAX_GROUPS * GROUP_THREADS + STREAMING_WARPS * WARP;
constexpr int STEP_COLUMNS = PIECE_VECTORS * VECTOR, STEP_BYTES = STEP_COLUMNS * sizeof(bf16);
constexpr int MAX_STAGES = 32, RING_BYTES = 200 << 10;

static __host__ __device__ int step_bytes(const cut &c)
{
    return 2 * c.band_pairs * STEP_BYTES;
}

struct problem {
    CUtensorMap band, input;
    cut weights;
    outputs out;
    int rows;
    int stages, stage_bytes; /* a stage is a step of the band, then of the input */
    int window;
};

/* The ring follows this in shared memory. At the end the block's sums take its place. */
struct __align__(PIECE_BYTES) barriers
{
    uint64_t has_band[MAX_STAGES], has_input[MAX_STAGES], drained[MAX_STAGES];
};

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
        barrier_expect(&b.has_band[cursor.stage], step_bytes(p.weights));
        copy_box(ring + cursor.stage * p.stage_bytes, &p.band, {step * STEP_COLUMNS, mine.first_pair, 0},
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
        barrier_expect(&b.has_input[cursor.stage], p.stage_bytes - step_bytes(p.weights));
        copy_box(ring + cursor.stage * p.stage_bytes + step_bytes(p.weights), &p.input, {step * STEP_COLUMNS, 0, 0},
                 &b.has_input[cursor.stage], read_again());
    }
}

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
        uint64_t input = wgmma_operand(stage + step_bytes(p.weights), PIECE_BYTES, PIECE_BYTES);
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
        store_sums((float *)ring, sums, p.weights);
    } else if (elect_one_lane()) {
        if (warp == consumer_warps)
            stream_band(*memory, ring, p);
        else
            stream_input(*memory, ring, p);
    }
    finish_band(p.out, p.rows, (const float *)ring, p.weights);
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

/* It has no splits if the kernel cannot take the matrix. */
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
        best = {pairs, band_pairs, steps, splits};
    }
    return best;
}

/* A box is one step's columns of `box_rows` rows of each layer. */
static CUtensorMap map_of(struct device *device, const void *data, int layers, int rows, int columns, int box_rows)
{
    size_t row_bytes = columns * sizeof(bf16);
    return tensor_map(device, data, {columns, STEP_COLUMNS, sizeof(bf16)}, {rows, box_rows, row_bytes},
                      {layers, layers, rows * row_bytes}, true);
}

bool batch_rows_fit(const struct device *device, const struct linear_args *args)
{
    return device->hopper.batch_linear && args->rows <= BATCH_ROWS && plan_cut(device, args->weight, args->rows).splits;
}

void batch_rows_linear(struct device *device, const struct linear_args *args)
{
    int rows = padded_rows(args->rows);
    cut weights = plan_cut(device, args->weight, args->rows);
    int stage_bytes = step_bytes(weights) + rows * STEP_BYTES;
    int stages = min(RING_BYTES / stage_bytes, MAX_STAGES);
    int window_bytes = device->bytes_in_flight * 7 / 5; /* a box's short rows take longer than whole ones */
    problem p = {
        .band =
            map_of(device, args->weight->parts[0].data, 2, weights.pairs, args->weight->columns, weights.band_pairs),
        .input = map_of(device, args->in, 1, args->rows, args->weight->columns, rows),
        .weights = weights,
        .out = {args->out, args->out_stride, args->epilogue},
        .rows = args->rows,
        .stages = stages,
        .stage_bytes = stage_bytes,
        .window = min(divide_up(window_bytes, step_bytes(weights)), stages),
    };

    int ring_bytes = p.stages * p.stage_bytes + GROUP_ROWS * STEP_BYTES;
    int sums_bytes = rows * weights.sums_stride() * sizeof(float);
    int threads = weights.groups() * GROUP_THREADS + STREAMING_WARPS * WARP;
    launch(device, "linear", kernel_for(rows),
           {dim3(p.weights.blocks()), threads, claim_whole_sm(device, sizeof(barriers) + max(ring_bytes, sums_bytes)),
            p.weights.splits},
           p);
}
