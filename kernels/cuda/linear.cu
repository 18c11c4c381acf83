/* The linear op. A few rows go to our own kernel. More go to cuBLAS, between a kernel for the prologue and one for the
 * epilogue, each a single pass bound by memory. */
#include "kernels/cuda/linear.cuh"

constexpr int THREADS = 256;
constexpr int HELD = 8; /* float4s that a thread of the norm keeps in registers */
constexpr int MAX_NORM_COLUMNS = THREADS * HELD * 4;

/* A block a row. */
static __global__ void __launch_bounds__(THREADS)
    add_and_norm(bf16 *out, const bf16 *in, struct residual_norm norm, int columns)
{
    admit_next_kernel();
    for (int column = threadIdx.x * WARP; column < columns; column += THREADS * WARP)
        prefetch_to_l2(norm.weight + column);
    await_previous_kernel();

    size_t row = (size_t)blockIdx.x * columns;
    float4 x[HELD];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        int column = (i * THREADS + threadIdx.x) * 4;
        x[i] = column < columns ? residual_sum(norm, in, row + column) : float4{};
        squares += dot(x[i], x[i]);
    }
    float scale = rsqrtf(block_sum<THREADS>(squares) / columns + norm.epsilon);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        int column = (i * THREADS + threadIdx.x) * 4;
        if (column >= columns)
            break;
        if (norm.sum)
            *(float4 *)(norm.sum + row + column) = x[i];
        *(uint2 *)(out + row + column) = pack(scale * x[i] * __ldg((const float4 *)(norm.weight + column)));
    }
}

/* A thread a vector of the output. */
static __global__ void swiglu(bf16 *out, int out_stride, const bf16 *gate_up, int rows, int width)
{
    admit_next_kernel();
    await_previous_kernel();
    int index = blockIdx.x * THREADS + threadIdx.x, row_vectors = width / VECTOR;
    int column = index % row_vectors * VECTOR;
    /* Last rows first: those are the ones that the matmul left in L2. */
    int row = rows - 1 - index / row_vectors;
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

static void gemm(struct device *device, void *out, cudaDataType out_type, int out_stride,
                 const struct linear_args *args)
{
    const struct matrix *weight = args->weight;
    const float one = 1, zero = 0;
    cublasStatus_t status =
        cublasGemmEx(device->blas, CUBLAS_OP_T, CUBLAS_OP_N, weight->rows, args->rows, weight->columns, &one,
                     weight->parts[0].data, CUDA_R_16BF, weight->columns, args->in, CUDA_R_16BF, weight->columns, &zero,
                     out, out_type, out_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS)
        device_fail(device, "cuBLAS, %d rows by [%d, %d]: %s", args->rows, weight->rows, weight->columns,
                    cublasGetStatusString(status));
}

static void many_rows_linear(struct device *device, const struct linear_args *args, bf16 *gate_up)
{
    if (args->epilogue != EPILOGUE_SWIGLU) {
        gemm(device, args->out, args->epilogue == EPILOGUE_LOGITS ? CUDA_R_32F : CUDA_R_16BF, args->out_stride, args);
        return;
    }
    int width = args->weight->rows / 2;
    gemm(device, gate_up, CUDA_R_16BF, 2 * width, args);
    launch(device, "swiglu", swiglu, {dim3(divide_up(args->rows * (width / VECTOR), THREADS)), THREADS},
           (bf16 *)args->out, args->out_stride, gate_up, args->rows, width);
}

static bool is_supported(const struct linear_args *args)
{
    const struct matrix *weight = args->weight;
    return weight->part_count == 1 && weight->parts[0].format == FORMAT_BF16 &&
           (!args->norm.weight || weight->columns <= MAX_NORM_COLUMNS) &&
           (args->epilogue != EPILOGUE_SWIGLU || weight->rows % (2 * VECTOR) == 0);
}

/* The workspace holds the normed rows, then the matmul's output before SwiGLU. */
static size_t normed_bytes(int rows, int columns)
{
    constexpr size_t ALIGNMENT = 256;
    return ((size_t)rows * columns * sizeof(bf16) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

size_t cuda_linear_scratch(const struct workload *workload)
{
    int rows = max(workload->rows, workload->logit_rows);
    return normed_bytes(rows, workload->hidden) + (size_t)rows * 2 * workload->ffn * sizeof(bf16);
}

void cuda_linear(struct device *device, const struct linear_args *given)
{
    struct linear_args args = *given;
    int columns = args.weight->columns;
    if (!is_supported(&args)) {
        device_fail(device, "linear has no kernel for this [%d, %d] matrix", args.weight->rows, columns);
        return;
    }
    size_t gate_up_offset = args.norm.weight ? normed_bytes(args.rows, columns) : 0;
    size_t gate_up_bytes = args.epilogue == EPILOGUE_SWIGLU ? (size_t)args.rows * args.weight->rows * sizeof(bf16) : 0;
    char *scratch = (char *)device_scratch(device, gate_up_offset + gate_up_bytes, "linear");
    if (!scratch || !args.rows)
        return;

    device->among_few_rows = few_rows_fit(device, &args);
    if (args.norm.weight && (!device->among_few_rows || args.rows > FEW_ROWS_WITH_NORM)) {
        launch(device, "norm", add_and_norm, {dim3(args.rows), THREADS}, (bf16 *)scratch, (const bf16 *)args.in,
               args.norm, columns);
        args.in = scratch;
        args.norm = {};
    }
    if (device->among_few_rows)
        few_rows_linear(device, &args);
    else
        many_rows_linear(device, &args, (bf16 *)(scratch + gate_up_offset));
}
