/* linear for up to 16 rows, with its prologue and epilogue: bound by reading the weights once.
 *
 * Each SM gets one block and an equal share of the matrix's rows. The block holds all of the input in shared memory.
 * Its weights are cut into units of 8 rows by UNIT_COLUMNS; each warp streams an equal run of units through a ring of
 * its own, so the main loop has no block barrier. The tensor cores take the input as their 16-row operand.
 *
 * The ring also keeps the memory bus busy between kernels. A block admits the next kernel as it asks for its last
 * weights, and a block fills its ring before it waits for its input. */
#include "kernels/cuda/linear.cuh"

#ifndef T_WARPS
#define T_WARPS 8
#endif
#ifndef T_STAGES
#define T_STAGES 5
#endif
#ifndef T_COLUMNS
#define T_COLUMNS 128
#endif
#ifndef T_AHEAD
#define T_AHEAD 0
#endif
#ifndef T_ADMIT
#define T_ADMIT 0
#endif
constexpr int WARPS = T_WARPS, THREADS = WARPS * WARP;
constexpr int STAGES = T_STAGES;
constexpr int UNIT_ROWS = 8, UNIT_COLUMNS = T_COLUMNS, ROW_VECTORS = UNIT_COLUMNS / VECTOR;
constexpr int MAX_ROWS = 16;
constexpr int MAX_BANDS = 40;    /* of 8 matrix rows, in one block; a taller matrix takes more blocks than SMs */
constexpr int INPUT_PADDING = 4; /* vectors; it puts neighbouring rows in different banks */
constexpr int HELD = 5;          /* float4s of the prologue that a thread loads at once */

struct unit {
    uint4 vectors[UNIT_ROWS][ROW_VECTORS];

    __device__ uint4 &at(int row, int vector)
    {
        return vectors[row][vector ^ (row % 2 * 4)];
    }
};

struct problem {
    void *out;
    const bf16 *in, *weight;
    struct residual_norm norm;
    enum epilogue epilogue;
    int rows, columns, outputs, out_stride;
};

/* A block's part of the work. With SwiGLU its matrix rows alternate between gate and up. */
struct share {
    int first_output, outputs;
    int matrix_rows;
    int band_units, warp_units, units;
};

/* Counts through units, a band of 8 rows at a time. */
struct place {
    int band, step;

    __device__ void advance(const share &share)
    {
        if (++step == share.band_units)
            step = 0, band++;
    }
};

__host__ __device__ static int input_stride(int columns)
{
    return divide_up(columns, UNIT_COLUMNS) * ROW_VECTORS + INPUT_PADDING;
}

__host__ __device__ static int rows_per_output(enum epilogue epilogue)
{
    return epilogue == EPILOGUE_SWIGLU ? 2 : 1;
}

DEVICE share share_of_block(const problem &p)
{
    int each = p.outputs / gridDim.x, extra = p.outputs % gridDim.x;
    share s;
    s.first_output = blockIdx.x * each + min((int)blockIdx.x, extra);
    s.outputs = each + ((int)blockIdx.x < extra);
    s.matrix_rows = s.outputs * rows_per_output(p.epilogue);
    s.band_units = divide_up(p.columns, UNIT_COLUMNS);
    s.units = divide_up(s.matrix_rows, UNIT_ROWS) * s.band_units;
    s.warp_units = divide_up(s.units, WARPS);
    return s;
}

DEVICE const bf16 *matrix_row(const problem &p, const share &s, int row)
{
    int index = s.first_output + (p.epilogue == EPILOGUE_SWIGLU ? row / 2 + row % 2 * p.outputs : row);
    return p.weight + (size_t)index * p.columns;
}

DEVICE void fetch_unit(unit *to, const problem &p, const share &s, place from)
{
#pragma unroll
    for (int first = 0; first < UNIT_ROWS * ROW_VECTORS; first += WARP) {
        int row = (first + lane_index()) / ROW_VECTORS, vector = (first + lane_index()) % ROW_VECTORS;
        int block_row = from.band * UNIT_ROWS + row, column = from.step * UNIT_COLUMNS + vector * VECTOR;
        bool inside = block_row < s.matrix_rows && column < p.columns;
        copy_async(&to->at(row, vector), inside ? matrix_row(p, s, block_row) + column : p.weight, inside);
    }
}

DEVICE void prefetch_unit(const problem &p, const share &s, place from)
{
    constexpr int LINE = CACHE_LINE_BYTES / sizeof(bf16), ROW_LINES = UNIT_COLUMNS / LINE;
    int row = lane_index() / ROW_LINES, block_row = from.band * UNIT_ROWS + row;
    int column = from.step * UNIT_COLUMNS + lane_index() % ROW_LINES * LINE;
    if (row < UNIT_ROWS && block_row < s.matrix_rows && column < p.columns)
        prefetch_to_l2(matrix_row(p, s, block_row) + column);
}

DEVICE void load_input(uint4 *input, const problem &p)
{
    int stride = input_stride(p.columns);
    for (int row = 0; row < p.rows; row++)
        for (int vector = threadIdx.x; vector < stride - INPUT_PADDING; vector += THREADS) {
            bool inside = vector * VECTOR < p.columns;
            copy_async(&input[row * stride + vector], p.in + (inside ? row * p.columns + vector * VECTOR : 0), inside);
        }
    copy_commit();
    copy_wait<0>();
}

/* Stores x * weight. The norm's own scale commutes with the matmul, so it waits in `squares` for the epilogue. */
DEVICE void load_normed_input(uint4 *input, float (*squares)[WARPS], const problem &p)
{
    int stride = input_stride(p.columns), padded_columns = (stride - INPUT_PADDING) * VECTOR;
    for (int row = 0; row < p.rows; row++) {
        float sum = 0;
        for (int first = threadIdx.x * 4; first < padded_columns; first += HELD * THREADS * 4) {
            float4 x[HELD] = {}, weight[HELD] = {};
#pragma unroll
            for (int i = 0, column = first; i < HELD; i++, column += THREADS * 4)
                if (column < p.columns) {
                    x[i] = residual_sum(p.norm, p.in, row * p.columns + column);
                    weight[i] = *(const float4 *)(p.norm.weight + column);
                }
#pragma unroll
            for (int i = 0, column = first; i < HELD; i++, column += THREADS * 4) {
                sum += dot(x[i], x[i]);
                if (column < padded_columns)
                    ((uint2 *)&input[row * stride])[column / 4] = pack(x[i] * weight[i]);
                if (column < p.columns && p.norm.sum && blockIdx.x == gridDim.x - 1)
                    *(float4 *)(p.norm.sum + row * p.columns + column) = x[i];
            }
        }
        sum = warp_sum(sum);
        if (lane_index() == 0)
            squares[row][warp_index()] = sum;
    }
}

/* A dot product does not mind the order of its terms, so both operands are read as plain 16-byte vectors. */
DEVICE void multiply_unit(float (&sums)[2][4], unit *weights, const uint4 *input, const problem &p)
{
    int row = lane_index() / 4, stride = input_stride(p.columns);
#pragma unroll
    for (int first = 0; first < ROW_VECTORS; first += 4) {
        int vector = first + lane_index() % 4;
        uint4 w = weights->at(row, vector);
        uint4 top = row < p.rows ? input[row * stride + vector] : uint4{};
        uint4 bottom = row + 8 < p.rows ? input[(row + 8) * stride + vector] : uint4{};
        mma(sums[0], {top.x, bottom.x, top.y, bottom.y}, w.x, w.y);
        mma(sums[1], {top.z, bottom.z, top.w, bottom.w}, w.z, w.w);
    }
}

/* Warps take their units in order, so band + warp numbers the pairs that meet, without collisions. */
DEVICE float *partial_sums(float *partials, const problem &p, int band, int warp, int row)
{
    return partials + ((band + warp) * p.rows + row) * UNIT_ROWS;
}

DEVICE void flush_sums(float *partials, float (&sums)[2][4], const problem &p, int band)
{
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = lane_index() / 4 + i / 2 * 8;
        if (row < p.rows)
            partial_sums(partials, p, band, warp_index(), row)[lane_index() % 4 * 2 + i % 2] = sums[0][i] + sums[1][i];
        sums[0][i] = sums[1][i] = 0;
    }
}

DEVICE float total(float *partials, const problem &p, const share &s, int row, int block_row)
{
    int band = block_row / UNIT_ROWS, last_warp = ((band + 1) * s.band_units - 1) / s.warp_units;
    float sum = 0;
    for (int warp = band * s.band_units / s.warp_units; warp <= last_warp; warp++)
        sum += partial_sums(partials, p, band, warp, row)[block_row % UNIT_ROWS];
    return sum;
}

DEVICE float norm_scale(const float (*squares)[WARPS], const problem &p, int row)
{
    if (!p.norm.weight)
        return 1;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        sum += squares[row][warp];
    return rsqrtf(sum / p.columns + p.norm.epsilon);
}

DEVICE void write_outputs(float *partials, const float (*squares)[WARPS], const problem &p, const share &s)
{
    for (int i = threadIdx.x; i < p.rows * s.outputs; i += THREADS) {
        int row = i / s.outputs, output = i % s.outputs;
        float scale = norm_scale(squares, p, row);
        float value = scale * total(partials, p, s, row, output * rows_per_output(p.epilogue));
        if (p.epilogue == EPILOGUE_SWIGLU)
            value = silu(value) * scale * total(partials, p, s, row, 2 * output + 1);

        size_t index = (size_t)row * p.out_stride + s.first_output + output;
        if (p.epilogue == EPILOGUE_LOGITS)
            ((float *)p.out)[index] = value;
        else
            ((bf16 *)p.out)[index] = (bf16)value;
    }
}

/* Shared memory holds the rings, then the input, then the partial sums. */
static __global__ void __launch_bounds__(THREADS, 1024 / THREADS) few_rows(const __grid_constant__ problem p)
{
    extern __shared__ __align__(CACHE_LINE_BYTES) uint4 memory[];
    __shared__ float squares[FEW_ROWS_WITH_NORM][WARPS];
    unit *ring = (unit *)memory + warp_index() * STAGES;
    uint4 *input = (uint4 *)((unit *)memory + WARPS * STAGES);
    float *partials = (float *)(input + p.rows * input_stride(p.columns));

    share s = share_of_block(p);
    int first = warp_index() * s.warp_units, count = min(s.warp_units, s.units - first);
    place reading = {first / s.band_units, first % s.band_units}, fetching = reading;
    auto fetch = [&](int index, int stage) {
        if (index < count) {
            fetch_unit(&ring[stage], p, s, fetching);
            fetching.advance(s);
        }
        copy_commit();
    };

    if (p.norm.weight && threadIdx.x * WARP < p.columns)
        prefetch_to_l2(p.norm.weight + threadIdx.x * WARP);
    for (int stage = 0; stage < STAGES; stage++)
        fetch(stage, stage);
    place ahead = fetching;
    for (int index = STAGES; index < min(STAGES + T_AHEAD, count); index++, ahead.advance(s))
        prefetch_unit(p, s, ahead);

    await_previous_kernel();
    if (p.norm.weight)
        load_normed_input(input, squares, p);
    else
        load_input(input, p);
    __syncthreads();

    float sums[2][4] = {};
    for (int index = 0, stage = 0; index < count; index++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        if (index + STAGES + T_ADMIT >= count)
            admit_next_kernel();
        copy_wait<STAGES - 1>();
        __syncwarp();
        multiply_unit(sums, &ring[stage], input + reading.step * ROW_VECTORS, p);
        __syncwarp();
        fetch(index + STAGES, stage);
        if (reading.step + 1 == s.band_units || index + 1 == count)
            flush_sums(partials, sums, p, reading.band);
        reading.advance(s);
    }
    admit_next_kernel();
    __syncthreads();
    write_outputs(partials, squares, p, s);
}

static launch_shape shape_for(const struct device *device, const struct linear_args *args)
{
    int sms = device->properties.multiProcessorCount, matrix_rows = args->weight->rows;
    int outputs = matrix_rows / rows_per_output(args->epilogue);
    int blocks = min(sms * divide_up(matrix_rows, sms * MAX_BANDS * UNIT_ROWS), outputs);
    int bands = divide_up(divide_up(outputs, blocks) * rows_per_output(args->epilogue), UNIT_ROWS);
    size_t row_bytes =
        input_stride(args->weight->columns) * sizeof(uint4) + (bands + WARPS) * UNIT_ROWS * sizeof(float);
    return {dim3(blocks), THREADS, WARPS * STAGES * sizeof(unit) + args->rows * row_bytes};
}

bool few_rows_fit(const struct device *device, const struct linear_args *args)
{
    constexpr size_t STATIC_BYTES = FEW_ROWS_WITH_NORM * WARPS * sizeof(float);
#ifndef T_MAX_ROWS
#define T_MAX_ROWS MAX_ROWS
#endif
    return args->rows <= T_MAX_ROWS &&
           shape_for(device, args).shared_bytes + STATIC_BYTES <= device->properties.sharedMemPerBlockOptin;
}

void few_rows_linear(struct device *device, const struct linear_args *args)
{
    problem p = {
        .out = args->out,
        .in = (const bf16 *)args->in,
        .weight = (const bf16 *)args->weight->parts[0].data,
        .norm = args->norm,
        .epilogue = args->epilogue,
        .rows = args->rows,
        .columns = args->weight->columns,
        .outputs = args->weight->rows / rows_per_output(args->epilogue),
        .out_stride = args->out_stride,
    };
    launch(device, "linear", few_rows, shape_for(device, args), p);
}
