/* Chooses, loads and runs cuBLAS's kernels. One thread at a time.
 *
 * Left to itself cuBLAS chooses among over a hundred kernels by the number of rows, and loads each on first use. A load
 * waits for all that the GPU has queued, which held back the tokens of two steps. So the choice is made here, for a
 * ladder of sizes, and a call takes that of the next size up. */
#include "kernels/cuda/blas.cuh"

#include <algorithm>
#include <cublasLt.h>
#include <map>
#include <string.h>
#include <tuple>

constexpr int LEAST_RUNG = 8, RUNGS_PER_DOUBLING = 32;
constexpr uintptr_t FULL_ALIGNMENT = 16;

/* All that the choice depends on, but the rows. */
typedef std::tuple<int, int, cudaDataType, int, uint32_t, uint32_t, uint32_t> blas_shape;
/* By the most rows that it is for. */
typedef std::map<int, cublasLtMatmulAlgo_t> ladder;

struct blas {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t product;
    cublasLtMatmulPreference_t preference;
    void *workspace;
    std::map<blas_shape, ladder> ladders;
};

struct problem {
    void *out;
    const void *in, *weight;
    cudaDataType out_type;
    int out_stride, rows, outputs, columns;
};

/* cuBLAS's matrices are column-major. */
struct layouts {
    cublasLtMatrixLayoutOpaque_t weight, in, out;

    layouts(const problem &p, int rows)
    {
        cublasLtMatrixLayoutInit(&weight, CUDA_R_16BF, p.columns, p.outputs, p.columns);
        cublasLtMatrixLayoutInit(&in, CUDA_R_16BF, p.columns, rows, p.columns);
        cublasLtMatrixLayoutInit(&out, p.out_type, p.outputs, rows, p.out_stride);
    }
};

static bool check_setup(struct device *device, cublasStatus_t status)
{
    if (status != CUBLAS_STATUS_SUCCESS)
        device_fail(device, "setting up cuBLAS: %s", cublasLtGetStatusString(status));
    return status == CUBLAS_STATUS_SUCCESS;
}

static bool check(struct device *device, const problem &p, int rows, cublasStatus_t status)
{
    if (status != CUBLAS_STATUS_SUCCESS)
        device_fail(device, "cuBLAS, %d rows by [%d, %d]: %s", rows, p.outputs, p.columns,
                    cublasLtGetStatusString(status));
    return status == CUBLAS_STATUS_SUCCESS;
}

template <typename T>
static bool prefer(struct device *device, cublasLtMatmulPreferenceAttributes_t name, T value)
{
    return check_setup(device,
                       cublasLtMatmulPreferenceSetAttribute(device->blas->preference, name, &value, sizeof value));
}

/* Partial sums stay in FP32. */
bool blas_open(struct device *device)
{
    struct blas *blas = device->blas = new struct blas();
    const cublasOperation_t transposed = CUBLAS_OP_T;
    return check_setup(device, cublasLtCreate(&blas->handle)) &&
           check_setup(device, cublasLtMatmulDescCreate(&blas->product, CUBLAS_COMPUTE_32F, CUDA_R_32F)) &&
           check_setup(device, cublasLtMatmulDescSetAttribute(blas->product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                                              sizeof transposed)) &&
           check_setup(device, cublasLtMatmulPreferenceCreate(&blas->preference)) &&
           prefer<uint32_t>(device, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

bool blas_reserve(struct device *device)
{
    return device_check(device, cudaMalloc(&device->blas->workspace, BLAS_WORKSPACE_BYTES), "allocating for cuBLAS") &&
           prefer<uint64_t>(device, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, BLAS_WORKSPACE_BYTES);
}

void blas_close(struct blas *blas)
{
    if (!blas)
        return;
    if (blas->preference)
        cublasLtMatmulPreferenceDestroy(blas->preference);
    if (blas->product)
        cublasLtMatmulDescDestroy(blas->product);
    if (blas->handle)
        cublasLtDestroy(blas->handle);
    cudaFree(blas->workspace);
    delete blas;
}

static uint32_t alignment(const void *address)
{
    uintptr_t bits = (uintptr_t)address | FULL_ALIGNMENT;
    return bits & -bits;
}

static int next_rung(int rows)
{
    int step = LEAST_RUNG;
    while (2 * step * RUNGS_PER_DOUBLING <= rows)
        step *= 2;
    return rows + step;
}

static bool choose(struct device *device, const problem &p, int rows, cublasLtMatmulAlgo_t *kernel)
{
    const struct blas *blas = device->blas;
    layouts l(p, rows);
    cublasLtMatmulHeuristicResult_t best = {};
    int found = 0;
    bool ok = prefer(device, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.weight)) &&
              prefer(device, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.in)) &&
              prefer(device, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(p.out)) &&
              prefer(device, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(p.out)) &&
              check(device, p, rows,
                    cublasLtMatmulAlgoGetHeuristic(blas->handle, blas->product, &l.weight, &l.in, &l.out, &l.out,
                                                   blas->preference, 1, &best, &found));
    *kernel = best.algo;
    return ok && check(device, p, rows, found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
}

static cublasStatus_t run(struct device *device, const problem &p, int rows, const cublasLtMatmulAlgo_t &kernel)
{
    const struct blas *blas = device->blas;
    const float one = 1, zero = 0;
    layouts l(p, rows);
    return cublasLtMatmul(blas->handle, blas->product, &one, p.weight, &l.weight, p.in, &l.in, &zero, p.out, &l.out,
                          p.out, &l.out, &kernel, blas->workspace, blas->workspace ? BLAS_WORKSPACE_BYTES : 0,
                          device->stream);
}

static bool has_kernel(const ladder &rungs, const cublasLtMatmulAlgo_t &kernel)
{
    return std::any_of(rungs.begin(), rungs.end(),
                       [&](const auto &rung) { return memcmp(&rung.second, &kernel, sizeof kernel) == 0; });
}

/* A kernel is loaded by running it on the problem's first rows. */
static bool extend(struct device *device, ladder &rungs, const problem &p)
{
    for (int rows = rungs.empty() ? 0 : rungs.rbegin()->first; rows < p.rows;) {
        rows = next_rung(rows);
        cublasLtMatmulAlgo_t kernel;
        if (!choose(device, p, rows, &kernel) ||
            (rows < p.rows && !has_kernel(rungs, kernel) && !check(device, p, rows, run(device, p, rows, kernel))))
            return false;
        rungs[rows] = kernel;
    }
    return true;
}

void blas_multiply(struct device *device, void *out, cudaDataType out_type, int out_stride,
                   const struct linear_args *args)
{
    const struct matrix *weight = args->weight;
    problem p = {out, args->in, weight->parts[0].data, out_type, out_stride, args->rows, weight->rows, weight->columns};
    ladder &rungs = device->blas->ladders[{p.outputs, p.columns, out_type, out_stride, alignment(p.weight),
                                           alignment(p.in), alignment(out)}];
    if (!p.rows || !extend(device, rungs, p))
        return;
    cublasLtMatmulAlgo_t kernel = rungs.lower_bound(p.rows)->second;
    cublasStatus_t status = run(device, p, p.rows, kernel);
    /* cuBLAS does not promise that a kernel takes fewer rows than it was chosen for. */
    bool refused = status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE;
    if (refused && choose(device, p, p.rows, &kernel))
        status = run(device, p, p.rows, kernel);
    check(device, p, p.rows, status);
}
