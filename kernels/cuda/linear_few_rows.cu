/* linear for up to 8 rows, with its epilogue and, for the fewest, its prologue: bound by reading the weights once.
 *
 * Each SM gets one block and an equal share of the matrix's rows, in bands of 8. One warp streams the bands, a unit of
 * columns at a time, into a ring in shared memory. Eight warps share out each unit's columns and multiply them by the
 * input, which the block holds whole.
 *
 * The streaming warp keeps the memory bus busy between kernels. It needs no input, so it fills the ring while the
 * kernel before ends and the prologue runs. On Hopper it then asks L2 for the start of a large next matrix. The
 * warps add up their sums only once for a group of bands, so that they soon catch up with a full ring. */
#include "kernels/cuda/linear.cuh"

constexpr int WARPS = 8, CONSUMERS = WARPS * WARP, THREADS = CONSUMERS + WARP;
constexpr int MAX_ROWS = 8;
constexpr int BAND_PAIRS = 4, BAND_ROWS = 2 * BAND_PAIRS;
constexpr int STEP_COLUMNS = 128, STEP_BYTES = STEP_COLUMNS * sizeof(bf16); /* that a warp multiplies at once */
constexpr int ROW_PADDING = 16;                         /* bytes; it puts neighbouring rows in different banks */
constexpr int UNIT_STEPS = 10, PORTABLE_UNIT_STEPS = 5; /* at most */
constexpr int GROUP_BANDS = 8, GROUP_ROWS = GROUP_BANDS * BAND_ROWS;
constexpr int MIN_WINDOW = 2, MIN_STAGES = 3, MAX_STAGES = 16, RING_BYTES = 132 << 10;
constexpr int NEXT_BYTES = 32 << 10;                          /* that a block prefetches of the next matrix */
constexpr int HELD = FEW_ROWS_NORM_COLUMNS / (4 * CONSUMERS); /* float4s of the prologue in a thread */

/* A matrix, cut up among the blocks. A row of its top half and the same row of its bottom half go together as a pair,
 * which is what SwiGLU needs. A band has its four top rows first. */
struct stream {
    const char *data;
    int row_bytes, unit_bytes; /* of one row */
    int pairs, pairs_each, pairs_extra;

    /* The blocks take turns with full bands, so that together they read one stretch of memory. They share the rest. */
    __device__ int first_pair(int band) const
    {
        int full_bands = pairs_each / BAND_PAIRS;
        if (band < full_bands)
            return (band * gridDim.x + blockIdx.x) * BAND_PAIRS;
        return full_bands * BAND_PAIRS * gridDim.x + blockIdx.x * (pairs_each % BAND_PAIRS) +
               min((int)blockIdx.x, pairs_extra);
    }

    __device__ int block_pairs() const
    {
        return pairs_each + ((int)blockIdx.x < pairs_extra);
    }

    __host__ __device__ int stage_bytes() const
    {
        return BAND_ROWS * (unit_bytes + ROW_PADDING);
    }
};

struct problem {
    void *out;
    const bf16 *in;
    stream weights, next;
    struct residual_norm norm;
    enum epilogue epilogue;
    int rows, columns, out_stride;
    int stages, window;
    bool has_next;
};

/* The ring follows this in shared memory, then the input, and then its rows' partial sums. */
struct __align__(CACHE_LINE_BYTES) shared
{
    uint64_t filled[MAX_STAGES], drained[MAX_STAGES];
    float squares[MAX_ROWS][WARPS], scales[MAX_ROWS];
};

/* For one row of the input, each warp's part of a group's sums. */
struct partial_sums {
    float parts[WARPS][GROUP_ROWS];
};

/* Some of a band's columns. */
struct unit {
    const stream &matrix;
    const char *start;
    int pairs, bytes;

    /* Calls `visit` with the place in the band and the address of each of its rows. */
    template <typename Visit>
    __device__ void for_each_row(Visit visit) const
    {
#pragma unroll
        for (int pair = 0; pair < BAND_PAIRS; pair++)
            if (pair < pairs) {
                const char *top = start + pair * matrix.row_bytes;
                visit(pair, top);
                visit(BAND_PAIRS + pair, top + (size_t)matrix.pairs * matrix.row_bytes);
            }
    }
};

/* Goes through the block's units until `visit` returns false. */
template <typename Visit>
DEVICE void for_each_unit(const stream &matrix, Visit visit)
{
    for (int band = 0, left = matrix.block_pairs(); left > 0; band++, left -= BAND_PAIRS) {
        const char *start = matrix.data + (size_t)matrix.first_pair(band) * matrix.row_bytes;
        for (int offset = 0; offset < matrix.row_bytes; offset += matrix.unit_bytes)
            if (!visit(unit{matrix, start + offset, min(left, BAND_PAIRS),
                            min(matrix.unit_bytes, matrix.row_bytes - offset)}))
                return;
    }
}

/* The two ways for the streaming warp to fetch. A unit's barrier completes once it has landed. */
struct portable {
    static constexpr int ARRIVALS = WARP;

    DEVICE void fetch(char *stage, const unit &u, uint64_t *filled)
    {
        int stride = u.matrix.unit_bytes + ROW_PADDING;
        for (int offset = lane_index() * sizeof(uint4); offset < u.bytes; offset += WARP * sizeof(uint4))
            u.for_each_row(
                [&](int row, const char *from) { copy_async(stage + row * stride + offset, from + offset); });
        barrier_arrive_after_copies(filled);
    }

    DEVICE void finish(const problem &)
    {
        copy_wait_all();
    }
};

struct hopper {
    static constexpr int ARRIVALS = 1;

    DEVICE void fetch(char *stage, const unit &u, uint64_t *filled)
    {
        int stride = u.matrix.unit_bytes + ROW_PADDING;
        if (elect_one_lane()) {
            barrier_expect(filled, 2 * u.pairs * u.bytes);
            u.for_each_row([&](int row, const char *from) {
                copy_bulk(stage + row * stride, from, u.bytes, filled, read_once());
            });
        }
    }

    DEVICE void finish(const problem &p)
    {
        int left = NEXT_BYTES;
        if (p.has_next && elect_one_lane())
            for_each_unit(p.next, [&](const unit &u) {
                u.for_each_row([&](int, const char *from) { prefetch_bulk_to_l2(from, u.bytes, read_once()); });
                left -= 2 * u.pairs * u.bytes;
                return left > 0;
            });
    }
};

template <typename Path>
DEVICE void produce(shared &memory, char *ring, const problem &p)
{
    ring_cursor cursor;
    ring_pacer pacer = {p.window, p.stages};
    for_each_unit(p.weights, [&](const unit &u) {
        pacer.await_room(memory.filled);
        if (cursor.lap)
            barrier_wait(&memory.drained[cursor.stage], cursor.lap - 1);
        Path::fetch(ring + cursor.stage * p.weights.stage_bytes(), u, &memory.filled[cursor.stage]);
        cursor.advance(p.stages);
        return true;
    });
    Path::finish(p);
}

DEVICE void sync_consumers()
{
    sync_named(1, CONSUMERS);
}

DEVICE void load_input(char *input, const problem &p)
{
    int row_bytes = p.weights.row_bytes;
    await_previous_kernel();
    for (int row = 0; row < p.rows; row++)
        for (int offset = threadIdx.x * sizeof(uint4); offset < row_bytes; offset += CONSUMERS * sizeof(uint4))
            copy_async(input + row * (row_bytes + ROW_PADDING) + offset, (const char *)p.in + row * row_bytes + offset);
    copy_wait_all();
}

/* Stores x * weight. The norm's own scale commutes with the matmul, so it waits in `squares` for the epilogue. */
DEVICE void load_normed_input(char *input, shared &memory, const problem &p)
{
    float4 weight[HELD];
    load_row_share<CONSUMERS>(weight, p.norm.weight, p.columns);
    await_previous_kernel();
    for (int row = 0; row < p.rows; row++) {
        float4 x[HELD];
        float squares = add_residual<CONSUMERS>(x, p.norm, p.in, row, p.columns, blockIdx.x == gridDim.x - 1);
        store_row_share<CONSUMERS, HELD>((uint2 *)(input + row * (p.weights.row_bytes + ROW_PADDING)), p.columns,
                                         [&](int i) { return pack(x[i] * weight[i]); });
        squares = warp_sum(squares);
        if (lane_index() == 0)
            memory.squares[row][warp_index()] = squares;
    }
}

DEVICE float norm_scale(const shared &memory, const problem &p, int row)
{
    if (!p.norm.weight)
        return 1;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        sum += memory.squares[row][warp];
    return rsqrtf(sum / p.columns + p.norm.epsilon);
}

/* The band's 8 rows fill a product's 16 twice over, with two runs of 16 columns. So each run takes a product of its own
 * with the input, of which one half counts. */
DEVICE void multiply_step(float (&sums)[2][4], const char *weights, const char *input)
{
    constexpr int PAIR_BYTES = 32 * sizeof(bf16), PAIRS = STEP_BYTES / PAIR_BYTES;
    uint4 w[PAIRS], x[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        w[i] = load_matrices(weights + i * PAIR_BYTES);
        x[i] = load_matrices(input + i * PAIR_BYTES);
    }
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        mma(sums[0], w[i], x[i].x, x[i].y);
        mma(sums[1], w[i], x[i].z, x[i].w);
    }
}

/* A thread an output. */
DEVICE void finish_group(const partial_sums *partials, int group, const shared &memory, const problem &p)
{
    int place = threadIdx.x % GROUP_ROWS, band = group * GROUP_BANDS + place / BAND_ROWS, pair = place % BAND_PAIRS;
    bool bottom = place % BAND_ROWS >= BAND_PAIRS, swiglu = p.epilogue == EPILOGUE_SWIGLU;
    bool inside = band * BAND_PAIRS + pair < p.weights.block_pairs();
    int column = (bottom ? p.weights.pairs : 0) + p.weights.first_pair(band) + pair;
    for (int row = threadIdx.x / GROUP_ROWS; row < p.rows; row += CONSUMERS / GROUP_ROWS) {
        float value = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            value += partials[row].parts[warp][place];
        value *= memory.scales[row];
        if (swiglu)
            value = silu(value) * __shfl_xor_sync(ALL_LANES, value, BAND_PAIRS);
        if (!inside || (swiglu && bottom))
            continue;
        size_t index = (size_t)row * p.out_stride + column;
        if (p.epilogue == EPILOGUE_LOGITS)
            ((float *)p.out)[index] = value;
        else
            ((bf16 *)p.out)[index] = (bf16)value;
    }
}

/* Lane l has row l / 4 of the band, for input rows 2 * (l % 4) and the next. */
DEVICE void keep_band(partial_sums *partials, int band, const float (&sums)[2][4], int rows)
{
    int place = band % GROUP_BANDS * BAND_ROWS + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (int row = lane_index() % 4 * 2 + i; row < rows)
            partials[row].parts[warp_index()][place] = sums[0][i] + sums[1][2 + i];
}

DEVICE void consume(shared &memory, const char *ring, char *input, const problem &p)
{
    const stream &matrix = p.weights;
    partial_sums *partials = (partial_sums *)(input + p.rows * (matrix.row_bytes + ROW_PADDING));
    /* Each lane's address for load_matrices(). The input's missing rows repeat its last, and their sums are dropped. */
    int lane = lane_index(), warp = warp_index(), vector = lane / 8;
    ring += lane % 8 * (matrix.unit_bytes + ROW_PADDING) + (vector % 2 * 2 + vector / 2) * sizeof(uint4);
    input += min(lane % 8, p.rows - 1) * (matrix.row_bytes + ROW_PADDING) + vector * sizeof(uint4);

    ring_cursor cursor;
    for (int band = 0, bands = divide_up(matrix.block_pairs(), BAND_PAIRS); band < bands; band++) {
        float sums[2][4] = {};
        for (int start = 0; start < matrix.row_bytes; start += matrix.unit_bytes, cursor.advance(p.stages)) {
            int bytes = min(matrix.unit_bytes, matrix.row_bytes - start);
            barrier_wait(&memory.filled[cursor.stage], cursor.lap);
#pragma unroll 1
            for (int offset = warp * STEP_BYTES; offset < bytes; offset += WARPS * STEP_BYTES)
                multiply_step(sums, ring + cursor.stage * matrix.stage_bytes() + offset, input + start + offset);
            barrier_arrive(&memory.drained[cursor.stage]);
        }
        if (band && band % GROUP_BANDS == 0)
            sync_consumers();
        keep_band(partials, band, sums, p.rows);
        if (band % GROUP_BANDS == GROUP_BANDS - 1 || band == bands - 1) {
            sync_consumers();
            finish_group(partials, band / GROUP_BANDS, memory, p);
        }
    }
}

template <typename Path>
static __global__ void __launch_bounds__(THREADS, 3) few_rows(const __grid_constant__ problem p)
{
    extern __shared__ shared memory[];
    char *ring = (char *)(memory + 1), *input = ring + p.stages * p.weights.stage_bytes();
    if (threadIdx.x < p.stages) {
        barrier_init(&memory->filled[threadIdx.x], Path::ARRIVALS);
        barrier_init(&memory->drained[threadIdx.x], CONSUMERS);
        fence_async_proxy();
    }
    __syncthreads();

    if (uniform(warp_index()) == WARPS) {
        produce<Path>(*memory, ring, p);
        return;
    }
    if (p.norm.weight)
        load_normed_input(input, *memory, p);
    else
        load_input(input, p);
    admit_next_kernel();
    sync_consumers();
    if (int row = CONSUMERS - 1 - threadIdx.x; row < p.rows)
        memory->scales[row] = norm_scale(*memory, p, row);
    consume(*memory, ring, input, p);
}

static bool can_stream(const struct matrix *matrix)
{
    return matrix->columns % STEP_COLUMNS == 0 && matrix->rows % 2 == 0;
}

static stream stream_of(const struct device *device, const struct matrix *matrix)
{
    int steps = matrix->columns / STEP_COLUMNS;
    int units = divide_up(steps, device->hopper.linear ? UNIT_STEPS : PORTABLE_UNIT_STEPS);
    int pairs = matrix->rows / 2, blocks = device->properties.multiProcessorCount;
    return {
        .data = (const char *)matrix->parts[0].data,
        .row_bytes = steps * STEP_BYTES,
        .unit_bytes = divide_up(steps, units) * STEP_BYTES,
        .pairs = pairs,
        .pairs_each = pairs / blocks,
        .pairs_extra = pairs % blocks,
    };
}

static int bytes_beside_ring(const stream &weights, int rows)
{
    return sizeof(shared) + rows * (weights.row_bytes + ROW_PADDING + sizeof(partial_sums));
}

static int stage_count(const struct device *device, const stream &weights, int rows)
{
    int bytes = min(RING_BYTES, device->shared_limit - bytes_beside_ring(weights, rows));
    return min(bytes / weights.stage_bytes(), MAX_STAGES);
}

/* A small matrix is bound by latency, which a prefetch's queue would add to. */
static bool is_worth_prefetching(const struct device *device, const struct matrix *matrix)
{
    size_t rings_bytes = (size_t)RING_BYTES * device->properties.multiProcessorCount;
    return matrix && can_stream(matrix) && (size_t)matrix->rows * matrix->columns * sizeof(bf16) > rings_bytes;
}

bool few_rows_fit(const struct device *device, const struct linear_args *args)
{
    return args->rows <= MAX_ROWS && can_stream(args->weight) &&
           stage_count(device, stream_of(device, args->weight), args->rows) >= MIN_STAGES;
}

void few_rows_linear(struct device *device, const struct linear_args *args)
{
    stream weights = stream_of(device, args->weight);
    bool has_next = is_worth_prefetching(device, args->next);
    int stages = stage_count(device, weights, args->rows);
    problem p = {
        .out = args->out,
        .in = (const bf16 *)args->in,
        .weights = weights,
        .next = has_next ? stream_of(device, args->next) : stream{},
        .norm = args->norm,
        .epilogue = args->epilogue,
        .rows = args->rows,
        .columns = args->weight->columns,
        .out_stride = args->out_stride,
        .stages = stages,
        .window = min(max(device->bytes_in_flight / weights.stage_bytes(), MIN_WINDOW), stages),
        .has_next = has_next,
    };
    size_t bytes = claim_whole_sm(device, bytes_beside_ring(weights, args->rows) + stages * weights.stage_bytes());
    launch(device, "linear", device->hopper.linear ? few_rows<hopper> : few_rows<portable>,
           {dim3(device->properties.multiProcessorCount), THREADS, bytes}, p);
}
