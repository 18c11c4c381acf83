/* The linear op on FP8 tensor cores, for many rows and FP8 weights. A pass bound by memory rounds the input, as part of
 * the prologue if there is one. */
#include "kernels/cuda/fp8.cuh"
#include "kernels/cuda/fp8_gemm.cuh"

constexpr int THREADS = 256, PASS_COLUMNS = 4 * THREADS;

/* A block's row, as load_row_share() deals it out. */
template <int HELD, typename Value>
DEVICE void store_rounded(fp8_input to, int row, Value value)
{
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        largest = max(largest, largest_bits(value(i)));
    float scale = fp8_scale(block_max<THREADS>(largest));
    if (threadIdx.x == 0)
        to.scales[row] = scale;
    store_row_share<THREADS, HELD>((uint32_t *)(to.codes + (size_t)row * to.columns), to.columns,
                                   [&](int i) { return encode_four(value(i), scale); });
}

/* A block a row. `normed` gets it in BF16 as well, and may be NULL. */
template <int HELD>
static __global__ void __launch_bounds__(THREADS)
    norm_and_round(fp8_input to, bf16 *normed, const bf16 *in, struct residual_norm norm)
{
    admit_next_kernel();
    int row = last_first(blockIdx.x, gridDim.x);
    float4 weight[HELD], x[HELD];
    load_row_share<THREADS>(weight, norm.weight, to.columns);
    await_previous_kernel();
    float squares = add_residual<THREADS>(x, norm, in, row, to.columns, true);
    float scale = rsqrtf(block_sum<THREADS>(squares) / to.columns + norm.epsilon);
    auto value = [&](int i) { return scale * x[i] * weight[i]; };
    store_rounded<HELD>(to, row, value);
    if (normed)
        store_row_share<THREADS, HELD>((uint2 *)(normed + (size_t)row * to.columns), to.columns,
                                       [&](int i) { return pack(value(i)); });
}

/* A block a row. */
template <int HELD>
static __global__ void __launch_bounds__(THREADS) round_input(fp8_input to, const bf16 *in)
{
    admit_next_kernel();
    await_previous_kernel();
    int row = last_first(blockIdx.x, gridDim.x);
    uint2 x[HELD];
    load_row_share<THREADS>(x, in + (size_t)row * to.columns, to.columns);
    store_rounded<HELD>(to, row, [&](int i) { return unpack(x[i]); });
}

size_t fp8_input_bytes(int rows, int columns)
{
    return (size_t)rows * columns + divide_up(rows, FP8_TILE_ROWS) * FP8_TILE_ROWS * sizeof(float);
}

bool fp8_linear_fits(const struct device *device, const struct linear_args *args)
{
    const struct matrix *matrix = args->weight;
    const struct matrix_part *parts = matrix->parts;
    bool wanted =
        device->hopper.fp8_linear && args->fp8_input && args->epilogue != EPILOGUE_LOGITS && args->rows > BATCH_ROWS;
    bool tail_fits = matrix->part_count == 2 && parts[1].format == FORMAT_BF16 && args->epilogue != EPILOGUE_SWIGLU;
    return wanted && parts[0].format == FORMAT_FP8 && (matrix->part_count == 1 || tail_fits) &&
           matrix->columns % QUANTISED_STEP_COLUMNS == 0 && parts[0].rows % (2 * VECTOR) == 0;
}

static void round_rows(struct device *device, fp8_input to, bf16 *normed, const struct linear_args *args)
{
    const bf16 *in = (const bf16 *)args->in;
    int held = divide_up(to.columns, PASS_COLUMNS);
    auto with_norm = held <= 3   ? norm_and_round<3>
                     : held <= 5 ? norm_and_round<5>
                                 : norm_and_round<MAX_NORM_COLUMNS / PASS_COLUMNS>;
    auto plain = held <= 6    ? round_input<6>
                 : held <= 17 ? round_input<17>
                              : round_input<QUANTISED_MAX_COLUMNS / PASS_COLUMNS>;
    if (args->norm.weight)
        launch(device, "norm to FP8", with_norm, {dim3(args->rows), THREADS}, to, normed, in, args->norm);
    else
        launch(device, "round to FP8", plain, {dim3(args->rows), THREADS}, to, in);
}

void fp8_linear(struct device *device, const struct linear_args *args, struct linear_scratch scratch)
{
    const struct matrix *matrix = args->weight;
    bool has_tail = matrix->part_count > 1;
    float *scales = (float *)(scratch.slab + (size_t)args->rows * matrix->columns);
    fp8_input in = {(uint8_t *)scratch.slab, scales, args->rows, matrix->columns};

    device->among_few_rows = false;
    round_rows(device, in, has_tail ? scratch.normed : NULL, args);
    fp8_gemm(device, {args->out, args->out_stride, args->epilogue}, in, matrix->parts[0]);
    if (has_tail) {
        struct matrix tail = {matrix->parts[1].rows, matrix->columns, 1, {matrix->parts[1]}};
        struct linear_args rest = {};
        rest.out = (bf16 *)args->out + matrix->parts[0].rows;
        rest.out_stride = args->out_stride;
        rest.in = args->norm.weight ? scratch.normed : args->in;
        rest.rows = args->rows;
        rest.weight = &tail;
        many_rows_linear(device, &rest, NULL);
    }
}
