/* linear for a batch of rows and quantised weights on Hopper, with its epilogue: bound by unpacking the weights.
 *
 * The blocks share out the matrix as band.cuh says. One warp fills a ring with a step of the band and of the input at a
 * time. (The copy engine is slow with rows as short and as unaligned as the band's.) Each other warp unpacks 16 rows
 * into registers, rounded to BF16, and wgmma multiplies them from there. A lane holds an octet where wgmma expects
 * other columns, so a small kernel first reorders the input's to match. */
#include "kernels/cuda/band.cuh"
#include "kernels/cuda/quantised.cuh"

constexpr int MAX_PASSES = 3; /* over the weights; with more, unpacking them once for cuBLAS is as fast */
constexpr int DEALING_THREADS = 256;
/* A block's header arrives with its first step. With more stages it could replace one that is still in use. */
constexpr int HEADERS = 2, MIN_STAGES = 3, MAX_STAGES = (HEADERS - 1) * BLOCK_STEPS + 1;

template <int ROWS>
using input_step = swizzled<ROWS, STEP_COLUMNS>;

/* A thread a vector. Vector v of a run gets pair v of each of its octets, and the rows that are missing get zeros. */
template <int ROWS>
static __global__ void __launch_bounds__(DEALING_THREADS) deal_input(void *to, const bf16 *in, int rows, int columns)
{
    constexpr int ROW_VECTORS = input_step<ROWS>::ROW_VECTORS, OCTET_PAIRS = OCTET / 2;
    admit_next_kernel();
    await_previous_kernel();
    int index = blockIdx.y * DEALING_THREADS + threadIdx.x, row = index / ROW_VECTORS, vector = index % ROW_VECTORS;
    int run_column = blockIdx.x * STEP_COLUMNS + vector / RUN_OCTETS * RUN_COLUMNS;
    const uint32_t *pair = (const uint32_t *)(in + row * columns + run_column) + vector % RUN_OCTETS;
    ((input_step<ROWS> *)to)[blockIdx.x].vectors[input_step<ROWS>::index(row, vector)] =
        row < rows ? uint4{pair[0], pair[OCTET_PAIRS], pair[2 * OCTET_PAIRS], pair[3 * OCTET_PAIRS]} : uint4{};
}

struct hopper_problem {
    cut weights;
    outputs out;
    const char *data;
    const void *in; /* dealt */
    int row_bytes, rows, stages;
};

/* The ring of inputs follows this in shared memory, then that of codes, and the headers. At the end the block's sums
 * take their place. */
struct __align__(PIECE_BYTES) hopper_barriers
{
    uint64_t filled[MAX_STAGES], drained[MAX_STAGES];
};

FORMAT_FACT int codes_stride(enum format format)
{
    return padded_stride(format, step_code_bytes(format));
}

template <enum format FORMAT, int ROWS>
struct band_ring {
    static constexpr int STRIDE = codes_stride(FORMAT), HEADER_STRIDE = quantised_header_bytes(FORMAT);
    const hopper_problem &p;
    hopper_barriers &barriers;
    share mine = share_of(p.weights);

    __device__ input_step<ROWS> *input(int stage) const
    {
        return (input_step<ROWS> *)(&barriers + 1) + stage;
    }

    __device__ char *codes(int stage) const
    {
        return (char *)input(p.stages) + stage * p.weights.groups() * GROUP_ROWS * STRIDE;
    }

    __device__ char *header(int step) const
    {
        return codes(p.stages) +
               (unsigned)step / BLOCK_STEPS % HEADERS * p.weights.groups() * GROUP_ROWS * HEADER_STRIDE;
    }

    /* A warp, for these three. */
    template <int BYTES>
    __device__ void copy_rows(char *to, int stride, int offset) const
    {
        constexpr int VECTORS = BYTES / sizeof(uint4), AT_ONCE = WARP / VECTORS;
        const cut &c = p.weights;
        int first = lane_index() / VECTORS, own = lane_index() % VECTORS * sizeof(uint4);
        int pairs = first < AT_ONCE ? min(c.band_pairs, c.pairs - mine.first_pair) : 0;
        const char *top = p.data + (size_t)(mine.first_pair + first) * p.row_bytes + offset + own;
        const char *bottom = top + (size_t)c.pairs * p.row_bytes;
        to += first * stride + own;
#pragma unroll 2
        for (int pair = first; pair < pairs; pair += AT_ONCE) {
            copy_async_with_neighbours(to, top);
            copy_async_with_neighbours(to + c.band_pairs * stride, bottom);
            to += AT_ONCE * stride, top += AT_ONCE * p.row_bytes, bottom += AT_ONCE * p.row_bytes;
        }
    }

    __device__ void fetch_weights(int stage, int step) const
    {
        if (step == mine.first_step || step % BLOCK_STEPS == 0)
            copy_rows<HEADER_STRIDE>(header(step), HEADER_STRIDE, step / BLOCK_STEPS * quantised_block_bytes(FORMAT));
        copy_rows<step_code_bytes(FORMAT)>(codes(stage), STRIDE, quantised_step_offset(FORMAT, step * STEP_COLUMNS));
        barrier_arrive_after_copies(&barriers.filled[stage]);
    }

    __device__ void fetch_input(int stage, int step) const
    {
        if (elect_one_lane()) {
            barrier_expect(&barriers.filled[stage], sizeof *input(0));
            copy_bulk(input(stage), (const input_step<ROWS> *)p.in + step, sizeof *input(0), &barriers.filled[stage]);
        }
    }
};

/* A warp. The first weights start before the kernel ahead has ended. */
template <enum format FORMAT, int ROWS>
DEVICE void stream_band(const band_ring<FORMAT, ROWS> &ring)
{
    for (int i = 0; i < min(ring.p.stages, ring.mine.steps); i++)
        ring.fetch_weights(i, ring.mine.first_step + i);
    await_previous_kernel();
    admit_next_kernel();
    ring_cursor cursor;
    for (int i = 0; i < ring.mine.steps; i++, cursor.advance(ring.p.stages)) {
        if (cursor.lap) {
            barrier_wait(&ring.barriers.drained[cursor.stage], cursor.lap - 1);
            ring.fetch_weights(cursor.stage, ring.mine.first_step + i);
        }
        ring.fetch_input(cursor.stage, ring.mine.first_step + i);
    }
    copy_wait_all();
}

template <enum format FORMAT, int ROWS>
DEVICE void multiply_band(float (&sums)[ROWS / 8][4], const band_ring<FORMAT, ROWS> &ring)
{
    constexpr int STRIDE = band_ring<FORMAT, ROWS>::STRIDE, HEADER_STRIDE = band_ring<FORMAT, ROWS>::HEADER_STRIDE;
    int warp = uniform(warp_index()), stages = ring.p.stages, end = ring.mine.first_step + ring.mine.steps;
    ring_cursor cursor;
    wgmma_pin(sums);
#pragma unroll 1
    for (int step = ring.mine.first_step; step < end; step++, cursor.advance(stages)) {
        const char *header = ring.header(step) + warp * MMA_DEPTH * HEADER_STRIDE;
        const char *codes = ring.codes(cursor.stage) + warp * MMA_DEPTH * STRIDE;
        uint64_t input = ring.input(cursor.stage)->operand();
        barrier_wait(&ring.barriers.filled[cursor.stage], cursor.lap);
        step_row<FORMAT> upper(header, HEADER_STRIDE, step % BLOCK_STEPS, codes, STRIDE);
        step_row<FORMAT> lower(header + 8 * HEADER_STRIDE, HEADER_STRIDE, step % BLOCK_STEPS, codes + 8 * STRIDE,
                               STRIDE);
#pragma unroll
        for (int run = 0; run < STEP_RUNS; run++) {
            uint4 a = upper.weights(run), b = lower.weights(run);
            wgmma_begin();
            wgmma_dot(sums, {a.x, b.x, a.y, b.y}, input + input_step<ROWS>::index(0, run * RUN_OCTETS), true);
            wgmma_dot(sums, {a.z, b.z, a.w, b.w}, input + input_step<ROWS>::index(0, run * RUN_OCTETS + 2), true);
            wgmma_commit();
            wgmma_wait<1>();
        }
        wgmma_wait<0>();
        barrier_arrive(&ring.barriers.drained[cursor.stage]);
    }
    wgmma_pin(sums);
}

/* For element i of the thread's fragments. */
template <enum format FORMAT>
DEVICE float missing_band_scale(const hopper_problem &p, int i)
{
    const cut &c = p.weights;
    int band_row = warp_index() * MMA_DEPTH + fragment_row(i), columns = c.steps * STEP_COLUMNS;
    int pair = min(share_of(c).first_pair + band_row % c.band_pairs, c.pairs - 1);
    int row = band_row < c.band_pairs ? pair : c.pairs + pair;
    return missing_scale<FORMAT>(p.data + (size_t)row * p.row_bytes, columns);
}

template <enum format FORMAT, int ROWS>
DEVICE void consume_band(float *block_sums, const band_ring<FORMAT, ROWS> &ring)
{
    float scales[] = {missing_band_scale<FORMAT>(ring.p, 0), missing_band_scale<FORMAT>(ring.p, 2)};
    await_previous_kernel();
    admit_next_kernel();
    float sums[ROWS / 8][4] = {};
    multiply_band(sums, ring);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
        sums[i / 4][i % 4] *= scales[i % 4 / 2];
    sync_named(1, blockDim.x - WARP);
    store_sums(block_sums, sums, ring.p.weights);
}

/* As many as have registers enough. */
constexpr int most_groups(int padded_rows)
{
    return padded_rows <= 32 ? 5 : padded_rows <= 64 ? 4 : 3;
}

/* The last warp streams. */
template <enum format FORMAT, int ROWS>
static __global__ void __launch_bounds__(most_groups(ROWS) * GROUP_THREADS + WARP, 1)
    quantised_batch_hopper(const __grid_constant__ hopper_problem p)
{
    if constexpr (BUILD_HAS_HOPPER) {
        extern __shared__ hopper_barriers barriers[];
        float *sums = (float *)(barriers + 1);
        band_ring<FORMAT, ROWS> ring = {p, *barriers};
        if (threadIdx.x < p.stages) {
            barrier_init(&barriers->filled[threadIdx.x], WARP + 1);
            barrier_init(&barriers->drained[threadIdx.x], blockDim.x - WARP);
            fence_async_proxy();
        }
        __syncthreads();
        if (uniform(threadIdx.x / GROUP_THREADS) < p.weights.groups())
            consume_band(sums, ring);
        else
            stream_band(ring);
        finish_band(p.out, p.rows, sums, p.weights);
    }
}

static int ring_bytes(enum format format, int padded_rows, int groups, int stages)
{
    int row_bytes = stages * codes_stride(format) + HEADERS * quantised_header_bytes(format);
    return stages * padded_rows * STEP_COLUMNS * sizeof(bf16) + groups * GROUP_ROWS * row_bytes;
}

static int stage_count(const struct device *device, enum format format, int padded_rows, int groups)
{
    int stages = MAX_STAGES;
    while (ring_bytes(format, padded_rows, groups, stages) > device->shared_limit - (int)sizeof(hopper_barriers))
        stages--;
    return stages;
}

/* In the time that a group takes for a step. */
static float cut_cost(const cut &c, int waves)
{
    constexpr float INPUT_STEP = 0.5, START_AND_END = 10, SPLIT = 2;
    return waves * ((c.groups() + INPUT_STEP) * divide_up(c.steps, c.splits) + START_AND_END + SPLIT * c.splits);
}

static cut plan_cut(const struct device *device, const struct matrix *matrix, int padded_rows)
{
    int pairs = matrix->rows / 2, steps = matrix->columns / STEP_COLUMNS;
    cut best = {};
    float least = INFINITY;
    for (int splits = 1; splits <= min(steps, MAX_CLUSTER_BLOCKS) && device->clusters[splits]; splits *= 2)
        for (int groups = 1; groups <= most_groups(padded_rows); groups++) {
            int waves = divide_up(pairs, device->clusters[splits] * groups * GROUP_ROWS / 2);
            cut c = {pairs, divide_up(pairs, waves * device->clusters[splits] * QUAD) * QUAD, steps, splits};
            if (stage_count(device, matrix->parts[0].format, padded_rows, groups) >= MIN_STAGES &&
                cut_cost(c, waves) < least)
                best = c, least = cut_cost(c, waves);
        }
    return best;
}

template <int ROWS>
static void multiply_rows(struct device *device, const struct linear_args &args, void *dealt)
{
    const struct matrix *matrix = args.weight;
    enum format format = matrix->parts[0].format;
    cut c = plan_cut(device, matrix, ROWS);
    hopper_problem p = {
        .weights = c,
        .out = {args.out, args.out_stride, args.epilogue},
        .data = (const char *)matrix->parts[0].data,
        .in = dealt,
        .row_bytes = (int)format_row_bytes(format, matrix->columns),
        .rows = args.rows,
        .stages = stage_count(device, format, ROWS, c.groups()),
    };
    int bytes = max(ring_bytes(format, ROWS, c.groups(), p.stages), ROWS * c.sums_stride() * (int)sizeof(float));
    auto kernel = with_format(format, [](auto known) { return quantised_batch_hopper<known.value, ROWS>; });
    launch(device, "deal the input", deal_input<ROWS>,
           {dim3(c.steps, input_step<ROWS>::VECTORS / DEALING_THREADS), DEALING_THREADS}, dealt, (const bf16 *)args.in,
           args.rows, matrix->columns);
    launch(device, "quantised linear", kernel,
           {dim3(c.blocks()), c.groups() * GROUP_THREADS + WARP,
            claim_whole_sm(device, sizeof(hopper_barriers) + bytes), c.splits},
           p);
}

bool quantised_hopper_fit(const struct device *device, const struct linear_args *args)
{
    return device->hopper.quantised_linear && args->weight->part_count == 1 && first_part_has_steps(args->weight) &&
           args->weight->rows % (2 * QUAD) == 0 && (uintptr_t)args->out % (QUAD * output_bytes(args->epilogue)) == 0 &&
           args->rows <= MAX_PASSES * BATCH_ROWS;
}

void quantised_hopper_linear(struct device *device, const struct linear_args *args, void *dealt)
{
    for (int first = 0; first < args->rows; first += BATCH_ROWS) {
        struct linear_args pass = *args;
        pass.in = (const bf16 *)args->in + (size_t)first * args->weight->columns;
        pass.out = (char *)args->out + (size_t)first * args->out_stride * output_bytes(args->epilogue);
        pass.rows = min(args->rows - first, BATCH_ROWS);
        auto multiply = pass.rows <= 32 ? multiply_rows<32> : pass.rows <= 64 ? multiply_rows<64> : multiply_rows<128>;
        multiply(device, pass, dealt);
    }
}
