/* The linear op. A few rows go to linear_few_rows.cu, and on Hopper a batch goes to linear_batch.cu. The rest go to
 * cuBLAS, and quantised weights to quantised.cu or linear_fp8.cu. Here are the kernels for a prologue or an epilogue
 * that is not fused, each a single pass bound by memory. */
#include "kernels/cuda/blas.cuh"
#include "kernels/cuda/linear.cuh"
#include "kernels/quantised.h"

constexpr int THREADS = 256;

/* A block a row. Each thread holds HELD float4s of it. */
template <int HELD>
static __global__ void __launch_bounds__(THREADS)
    add_and_norm(bf16 *out, const bf16 *in, struct residual_norm norm, int columns)
{
    admit_next_kernel();
    int row = last_first(blockIdx.x, gridDim.x);
    float4 weight[HELD], x[HELD];
    load_row_share<THREADS>(weight, norm.weight, columns);
    await_previous_kernel();
    float squares = add_residual<THREADS>(x, norm, in, row, columns, true);
    float scale = rsqrtf(block_sum<THREADS>(squares) / columns + norm.epsilon);
    store_row_share<THREADS, HELD>((uint2 *)(out + (size_t)row * columns), columns,
                                   [&](int i) { return pack(scale * x[i] * weight[i]); });
}

/* The fewer registers a block takes, the more rows an SM has in flight. */
static auto norm_kernel(int columns)
{
    int held = divide_up(columns, 4 * THREADS);
    return held <= 1   ? add_and_norm<1>
           : held <= 3 ? add_and_norm<3>
           : held <= 5 ? add_and_norm<5>
                       : add_and_norm<MAX_NORM_COLUMNS / (4 * THREADS)>;
}

void norm_rows(struct device *device, bf16 *out, const bf16 *in, struct residual_norm norm, int rows, int columns)
{
    launch(device, "norm", norm_kernel(columns), {dim3(rows), THREADS}, out, in, norm, columns);
}

/* A thread a vector of the output. */
static __global__ void swiglu(bf16 *out, int out_stride, const bf16 *gate_up, int rows, int width)
{
    admit_next_kernel();
    await_previous_kernel();
    int index = blockIdx.x * THREADS + threadIdx.x, row_vectors = width / VECTOR;
    int column = index % row_vectors * VECTOR;
    int row = last_first(index / row_vectors, rows);
    if (row < 0)
        return;

    float gate[VECTOR], up[VECTOR];
    unpack(gate, *(const uint4 *)(gate_up + (size_t)row * 2 * width + column));
    unpack(up, *(const uint4 *)(gate_up + (size_t)row * 2 * width + width + column));
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        up[i] *= silu(gate[i]);
    *(uint4 *)(out + (size_t)row * out_stride + column) = pack(up);
}

void swiglu_rows(struct device *device, const struct linear_args *args, const bf16 *gate_up)
{
    int width = args->weight->rows / 2;
    launch(device, "swiglu", swiglu, {dim3(divide_up(args->rows * (width / VECTOR), THREADS)), THREADS},
           (bf16 *)args->out, args->out_stride, gate_up, args->rows, width);
}

void many_rows_linear(struct device *device, const struct linear_args *args, bf16 *gate_up)
{
    if (args->epilogue != EPILOGUE_SWIGLU) {
        blas_multiply(device, args->out, args->epilogue == EPILOGUE_LOGITS ? CUDA_R_32F : CUDA_R_16BF, args->out_stride,
                      args);
        return;
    }
    blas_multiply(device, gate_up, CUDA_R_16BF, args->weight->rows, args);
    swiglu_rows(device, args, gate_up);
}

void run_prologue(struct device *device, struct linear_args *args, bf16 *normed)
{
    norm_rows(device, normed, (const bf16 *)args->in, args->norm, args->rows, args->weight->columns);
    args->in = normed;
    args->norm = {};
}

static bool is_supported(const struct linear_args *args)
{
    const struct matrix *weight = args->weight;
    for (int i = 0; i < weight->part_count; i++)
        if (weight->parts[i].format != FORMAT_BF16 && !format_is_quantised(weight->parts[i].format))
            return false;
    return (matrix_is_quantised(weight) ? quantised_columns_fit(weight->columns) : weight->part_count == 1) &&
           (!args->norm.weight || weight->columns <= MAX_NORM_COLUMNS) &&
           (args->epilogue != EPILOGUE_SWIGLU || weight->rows % (2 * VECTOR) == 0);
}

static size_t aligned_bytes(int rows, int columns)
{
    constexpr size_t ALIGNMENT = 256;
    return ((size_t)rows * columns * sizeof(bf16) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

size_t cuda_linear_scratch(const struct workload *workload)
{
    int rows = max(workload->rows, workload->logit_rows);
    int mixer_width = max(workload->value_heads * DELTANET_HEAD_DIM, workload->query_heads * ATTENTION_HEAD_DIM);
    return aligned_bytes(rows, workload->hidden) + aligned_bytes(rows, 2 * workload->ffn) +
           quantised_slab_bytes(workload->quantised) +
           (workload->fp8_input ? fp8_input_bytes(rows, max(workload->hidden, mixer_width)) : 0);
}

void cuda_linear(struct device *device, const struct linear_args *given)
{
    struct linear_args args = *given;
    int columns = args.weight->columns;
    if (!is_supported(&args)) {
        device_fail(device, "linear has no kernel for this [%d, %d] matrix", args.weight->rows, columns);
        return;
    }
    bool quantised = matrix_is_quantised(args.weight), fp8 = fp8_linear_fits(device, &args);
    size_t gate_up_offset = args.norm.weight ? aligned_bytes(args.rows, columns) : 0;
    size_t slab_offset =
        gate_up_offset + (args.epilogue == EPILOGUE_SWIGLU ? aligned_bytes(args.rows, args.weight->rows) : 0);
    size_t dealt_bytes = aligned_bytes(BATCH_ROWS, columns);
    size_t slab_bytes = fp8         ? fp8_input_bytes(args.rows, columns)
                        : quantised ? max(quantised_slab_bytes(false), dealt_bytes)
                                    : 0;
    char *scratch = (char *)device_scratch(device, slab_offset + slab_bytes, "linear");
    if (!scratch || !args.rows)
        return;
    if (quantised) {
        linear_scratch parts = {(bf16 *)scratch, (bf16 *)(scratch + gate_up_offset), scratch + slab_offset};
        if (fp8)
            fp8_linear(device, &args, parts);
        else
            quantised_linear(device, args, parts);
        return;
    }
    if (args.next && matrix_is_quantised(args.next))
        args.next = NULL;

    bool batch = batch_rows_fit(device, &args);
    bool few = few_rows_fit(device, &args) && (!batch || args.rows <= FEW_ROWS_WITH_NORM);
    device->among_few_rows = few || batch;
    bool fuses_norm = few && args.rows <= FEW_ROWS_WITH_NORM && columns <= FEW_ROWS_NORM_COLUMNS;
    if (args.norm.weight && !fuses_norm)
        run_prologue(device, &args, (bf16 *)scratch);
    if (few)
        few_rows_linear(device, &args);
    else if (batch)
        batch_rows_linear(device, &args);
    else
        many_rows_linear(device, &args, (bf16 *)(scratch + gate_up_offset));
}
