/* A blend of up to 8 rows in two kernels, bound by latency and by reading its two matrices once.
 *
 * Each kernel holds its whole matrix in registers, and loads it while the kernels before it still run. A block of the
 * first takes 16 rows of `down` over a span of one stream. It leaves the norm's scale to the second, and so waits for
 * no other block. A block of the second takes a few columns of the output, and so those rows of `up` for every stream.
 */
#include "kernels/cuda/streams.cuh"

constexpr int STREAMS = 4, MAX_ROWS = 8, MAX_BLEND_RANK = 320;
constexpr int WARPS = 10, THREADS = WARPS * WARP;
constexpr int BLOCKS = 2; /* for an SM; it holds the registers down, so that these fit beside their neighbours */
constexpr int BAND_ROWS = 16, QUAD = 4, RUN_COLUMNS = QUAD * VECTOR;
constexpr int ROW_PADDING = RUN_COLUMNS; /* it puts neighbouring rows in different banks */

constexpr int LOWER_RUNS = 4, SPAN_COLUMNS = WARPS * LOWER_RUNS * RUN_COLUMNS, SPANS = 2; /* of a stream */
constexpr int SPAN_THREADS = SPAN_COLUMNS / VECTOR, SPAN_WARPS = SPAN_THREADS / WARP;
constexpr int HALVES = 2, RAISE_RUNS = MAX_BLEND_RANK / HALVES / RUN_COLUMNS; /* two warps share a band of `up` */
constexpr int RAISE_ROWS = WARPS / HALVES * BAND_ROWS, RAISE_COLUMNS = RAISE_ROWS / STREAMS;
static_assert(THREADS == MAX_BLEND_RANK && THREADS % SPAN_THREADS == 0 && SPAN_THREADS % WARP == 0);

/* A warp's 16 rows of a matrix, over RUNS runs of columns. A quad of lanes has a row of each half, a vector each. That
 * shuffles a run's columns within mma(), as it does the input's. */
template <int RUNS>
struct held_band {
    uint4 top[RUNS], bottom[RUNS];

    /* `row_at` gives a row of the band. Columns from `end` on are zero. */
    template <typename RowAt>
    __device__ held_band(RowAt row_at, int first, int end)
    {
        const bf16 *upper = row_at(lane_index() / QUAD), *lower = row_at(lane_index() / QUAD + BAND_ROWS / 2);
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            int column = first + run * RUN_COLUMNS + lane_index() % QUAD * VECTOR;
            top[run] = column < end ? __ldcs((const uint4 *)(upper + column)) : uint4{};
            bottom[run] = column < end ? __ldcs((const uint4 *)(lower + column)) : uint4{};
        }
    }

    /* The input rows that nobody wrote spoil only their own products. */
    template <int STRIDE>
    __device__ void multiply(float (*products)[MAX_ROWS], const bf16 (&in)[MAX_ROWS][STRIDE], int first) const
    {
        int quad = lane_index() / QUAD, lane = lane_index() % QUAD;
        float sums[4] = {};
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            uint4 x = *(const uint4 *)&in[quad][first + run * RUN_COLUMNS + lane * VECTOR];
            mma(sums, {top[run].x, bottom[run].x, top[run].y, bottom[run].y}, x.x, x.y);
            mma(sums, {top[run].z, bottom[run].z, top[run].w, bottom[run].w}, x.z, x.w);
        }
        *(float2 *)&products[quad][2 * lane] = {sums[0], sums[1]};
        *(float2 *)&products[quad + BAND_ROWS / 2][2 * lane] = {sums[2], sums[3]};
    }
};

/* What the first kernel leaves of one row. Like the normed values in the blend's space, the shares lack their scale. */
struct lowered_row {
    float squares[STREAMS][SPANS];
    float shares[STREAMS][SPANS][MAX_BLEND_RANK + STREAMS]; /* of each of down's outputs */
};

static __global__ void __launch_bounds__(THREADS, BLOCKS)
    lower(const __grid_constant__ blend b, const bf16 *down, int outputs, lowered_row *lowered)
{
    __shared__ __align__(16) bf16 weighted[MAX_ROWS][SPAN_COLUMNS + ROW_PADDING];
    __shared__ __align__(16) float products[WARPS][BAND_ROWS][MAX_ROWS];
    __shared__ float squares[MAX_ROWS][SPAN_WARPS];
    admit_next_kernel();
    int first = blockIdx.x * BAND_ROWS, stream = blockIdx.y, span = blockIdx.z;
    int own = threadIdx.x % SPAN_THREADS * VECTOR, column = span * SPAN_COLUMNS + own;
    int warp_first = warp_index() * LOWER_RUNS * RUN_COLUMNS;
    auto row_at = [&](int i) { return down + (min(first + i, outputs - 1) * STREAMS + stream) * b.in.hidden; };
    const held_band<LOWER_RUNS> band(row_at, span * SPAN_COLUMNS + warp_first, b.in.hidden);
    float norm[VECTOR];
    b.load_norm(norm, stream, column);
    await_previous_kernel();

#pragma unroll 1
    for (int row = threadIdx.x / SPAN_THREADS; row < b.rows; row += THREADS / SPAN_THREADS) {
        float x[VECTOR];
        b.gather(x, row, stream, column, first == 0);
        if (float sum = warp_sum(sum_of_squares(x)); lane_index() == 0)
            squares[row][warp_index() % SPAN_WARPS] = sum;
        multiply(x, norm);
        *(uint4 *)&weighted[row][own] = pack(x);
        if (first == 0)
            b.store_normed(row, stream, column, x);
    }
    __syncthreads();
    band.multiply(products[warp_index()], weighted, warp_first);
    __syncthreads();

    int row = threadIdx.x / BAND_ROWS, i = threadIdx.x % BAND_ROWS;
    if (row >= b.rows || first + i >= outputs)
        return;
    float share = 0, sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        share += products[warp][i][row], sum += warp < SPAN_WARPS ? squares[row][warp] : 0;
    lowered[row].shares[stream][span][first + i] = share;
    if (first + i == 0)
        lowered[row].squares[stream][span] = sum;
}

DEVICE float norm_scale(const blend &b, const lowered_row &lowered, int stream)
{
    static_assert(SPANS == 2);
    return rsqrtf((lowered.squares[stream][0] + lowered.squares[stream][1]) / b.in.hidden + b.epsilon);
}

/* One of down's outputs, over the number of streams. */
DEVICE float lowered_output(const blend &b, const lowered_row &lowered, int output)
{
    float sum = 0;
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++)
        sum += norm_scale(b, lowered, stream) * (lowered.shares[stream][0][output] + lowered.shares[stream][1][output]);
    return sum / STREAMS;
}

static __global__ void __launch_bounds__(THREADS, BLOCKS)
    raise_and_average(const __grid_constant__ blend b, const bf16 *up, const lowered_row *lowered)
{
    __shared__ __align__(16) bf16 activated[MAX_ROWS][MAX_BLEND_RANK + ROW_PADDING];
    __shared__ __align__(16) float mixes[HALVES][RAISE_ROWS][MAX_ROWS];
    admit_next_kernel();
    int first = blockIdx.x * RAISE_COLUMNS, hidden = b.in.hidden;
    int half = warp_index() % HALVES, band_first = warp_index() / HALVES * BAND_ROWS;
    auto row_at = [&](int i) {
        int stream = (band_first + i) / RAISE_COLUMNS, column = first + (band_first + i) % RAISE_COLUMNS;
        return up + (stream * hidden + min(column, hidden - 1)) * b.rank;
    };
    const held_band<RAISE_RUNS> band(row_at, half * RAISE_RUNS * RUN_COLUMNS, b.rank);
    await_previous_kernel();

    int row = min((int)threadIdx.x / RAISE_COLUMNS, b.rows - 1), own = threadIdx.x % RAISE_COLUMNS;
    const bf16 *weighted = (const bf16 *)b.work.normed + row * b.width() + min(first + own, hidden - 1);
    float normed[STREAMS];
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++)
        normed[stream] = norm_scale(b, lowered[row], stream) * (float)weighted[stream * hidden];
#pragma unroll 2
    for (int i = 0; i < b.rows; i++)
        activated[i][threadIdx.x] =
            bf16(threadIdx.x < b.rank ? silu(lowered_output(b, lowered[i], threadIdx.x)) : 0.0F);
    __syncthreads();
    band.multiply(mixes[half] + band_first, activated, half * RAISE_RUNS * RUN_COLUMNS);
    __syncthreads();

    if (threadIdx.x < b.rows * RAISE_COLUMNS && first + own < hidden) {
        float sum = 0;
#pragma unroll
        for (int stream = 0, i = own; stream < STREAMS; stream++, i += RAISE_COLUMNS)
            sum += sigmoid(mixes[0][i][row] + mixes[1][i][row]) * normed[stream];
        ((bf16 *)b.out)[row * hidden + first + own] = bf16(sum / STREAMS);
    }
    if (int gain = THREADS - 1 - threadIdx.x; b.has_gains && blockIdx.x == 0 && gain < b.rows * STREAMS)
        b.gains[gain] = 2 * sigmoid(lowered_output(b, lowered[gain / STREAMS], b.rank + gain % STREAMS));
}

static bool is_bf16(const struct matrix &matrix)
{
    return matrix.part_count == 1 && matrix.parts[0].format == FORMAT_BF16;
}

bool blend_few_rows(struct device *device, const blend &b)
{
    const struct matrix &down = b.weights->down, &up = b.weights->up;
    if (b.rows > MAX_ROWS || b.in.count != STREAMS || b.rank > MAX_BLEND_RANK || b.in.hidden > SPANS * SPAN_COLUMNS ||
        !is_bf16(down) || !is_bf16(up))
        return false;
    auto lowered = (lowered_row *)device_scratch(device, b.rows * sizeof(lowered_row), "a blend");
    device->among_few_rows = true;
    launch(device, "lowering streams", lower, {dim3(divide_up(down.rows, BAND_ROWS), STREAMS, SPANS), THREADS}, b,
           (const bf16 *)down.parts[0].data, down.rows, lowered);
    launch(device, "raising streams", raise_and_average, {dim3(divide_up(b.in.hidden, RAISE_COLUMNS)), THREADS}, b,
           (const bf16 *)up.parts[0].data, lowered);
    return true;
}
