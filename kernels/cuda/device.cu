/* The CUDA back end's table, and the entries of it that are calls to the runtime: the device, memory, fences and
 * graphs. One thread at a time. */
#include "kernels/cuda/blas.cuh"
#include "kernels/cuda/courier.cuh"

#include <algorithm>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t MIB = 1 << 20;
constexpr int PORTABLE_SHARED_BYTES = 99 << 10; /* what the smallest cards give a block */
/* What the driver takes by itself: kernels that it loads on first use, and graphs. */
constexpr size_t DRIVER_ALLOWANCE_BYTES = 512 * MIB;
/* An estimate of what an open device holds before any allocation: its context and cuBLAS's handle. */
constexpr size_t CONTEXT_BYTES = 768 * MIB;

void device_fail(struct device *device, const char *format, ...)
{
    if (device->failure[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(device->failure, sizeof device->failure, format, arguments);
    va_end(arguments);
}

bool device_check(struct device *device, cudaError_t status, const char *what)
{
    if (status != cudaSuccess)
        device_fail(device, "%s: %s (%s)", what, cudaGetErrorString(status), cudaGetErrorName(status));
    return status == cudaSuccess;
}

void *device_scratch(struct device *device, size_t bytes, const char *what)
{
    if (bytes <= device->scratch_bytes)
        return device->scratch;
    device_fail(device, "%s needs %zu bytes of workspace, but %zu were reserved", what, bytes, device->scratch_bytes);
    return NULL;
}

static cudaLaunchAttribute overlap_option()
{
    cudaLaunchAttribute option = {};
    option.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    option.val.programmaticStreamSerializationAllowed = 1;
    return option;
}

static cudaLaunchAttribute cluster_option(int blocks)
{
    cudaLaunchAttribute option = {};
    option.id = cudaLaunchAttributeClusterDimension;
    option.val.clusterDim = {(unsigned)blocks, 1, 1};
    return option;
}

void device_launch(struct device *device, const char *what, const void *kernel, launch_shape shape, void **arguments)
{
    if (device->failure[0] || !shape.grid.x || !shape.grid.y || !shape.grid.z)
        return;

    /* Kernels share an SM only if they agree on how its memory is split, and our matmuls need all of it. */
    int split = device->among_few_rows ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault;
    device_check(device, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, split), what);

    cudaLaunchAttribute options[2];
    cudaLaunchConfig_t config = {shape.grid, dim3(shape.threads), shape.shared_bytes, device->stream, options, 0};
    if (device->overlap_next)
        options[config.numAttrs++] = overlap_option();
    if (shape.cluster_blocks > 1)
        options[config.numAttrs++] = cluster_option(shape.cluster_blocks);
    if (shape.shared_bytes > (size_t)device->shared_limit)
        device_fail(device, "%s needs %zu bytes of shared memory, of %d", what, shape.shared_bytes,
                    device->shared_limit);
    if (shape.shared_bytes) {
        cudaFuncAttributes attributes;
        device_check(device, cudaFuncGetAttributes(&attributes, kernel), what);
        /* The limit only grows, since a recorded graph may hold a larger launch of the same kernel. */
        if ((size_t)attributes.maxDynamicSharedSizeBytes < shape.shared_bytes)
            device_check(device,
                         cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
                         what);
    }
    device_check(device, cudaLaunchKernelExC(&config, kernel, arguments), what);
    device->overlap_next = device->can_overlap;
}

static __global__ void do_nothing()
{
}

/* A cluster stays within one of the chip's groups of SMs, whose sizes differ from card to card. */
static void count_clusters(struct device *device)
{
    const char *what = "counting the GPU's clusters";
    device_check(device,
                 cudaFuncSetAttribute(do_nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, device->shared_limit),
                 what);
    device->clusters[1] = device->properties.multiProcessorCount;
    for (int blocks = 2; blocks <= MAX_CLUSTER_BLOCKS; blocks *= 2) {
        cudaLaunchAttribute option = cluster_option(blocks);
        cudaLaunchConfig_t config = {dim3(blocks), dim3(1), (size_t)device->shared_limit, device->stream, &option, 1};
        device_check(device, cudaOccupancyMaxActiveClusters(&device->clusters[blocks], do_nothing, &config), what);
    }
}

/* Tells which of the library's builds the driver chose for this card. */
static __global__ void report_build(bool *overlap, bool *wgmma)
{
    (void)overlap, (void)wgmma;
#if __CUDA_ARCH__ >= 900
    *overlap = true;
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    *wgmma = true;
#endif
}

static bool probe_build(struct device *device, bool *has_hopper_kernels)
{
    bool *features;
    if (!device_check(device, cudaMallocHost(&features, 2 * sizeof *features), "allocating pinned memory"))
        return false;
    features[0] = features[1] = false;
    launch_alone(device, "starting a kernel; CUDA_ARCHS may lack this card", report_build, {1, 1}, &features[0],
                 &features[1]);
    device_check(device, cudaStreamSynchronize(device->stream), "running a kernel");
    device->can_overlap = features[0];
    *has_hopper_kernels = features[1];
    cudaFreeHost(features);
    return !device->failure[0];
}

static bool choose_kernels(struct device *device, bool portable, char warning[DEVICE_MESSAGE_BYTES])
{
    bool has_hopper_kernels;
    device->shared_limit = PORTABLE_SHARED_BYTES;
    if (probe_build(device, &has_hopper_kernels) && !portable) {
        device->shared_limit = device->properties.sharedMemPerBlockOptin;
        if (has_hopper_kernels) {
            device->tries_hopper = true;
            count_clusters(device);
            enable_hopper_kernels(device, warning);
        }
    }
    return !device->failure[0];
}

/* Too few cost far more than too many, and some cards do not report their memory's clock. */
static int bytes_in_flight(const struct device *device)
{
    const cudaDeviceProp &card = device->properties;
    constexpr double LOADED_LATENCY_SECONDS = 2e-6;
    constexpr int LEAST = 32 << 10;
    int kilohertz = 0;
    if (cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device->index) != cudaSuccess)
        cudaGetLastError();
    double bytes_per_second = 2e3 * kilohertz * card.memoryBusWidth / 8;
    return std::max((int)(bytes_per_second * LOADED_LATENCY_SECONDS / card.multiProcessorCount), LEAST);
}

/* This makes no context. */
static bool identify(struct device *device, int index)
{
    const cudaDeviceProp &card = device->properties;
    device->index = index;
    if (device_check(device, cudaGetDeviceProperties(&device->properties, index), "reading the GPU's properties") &&
        card.major < 8)
        device_fail(device, "the %s is sm_%d%d, and deltad needs sm_80 or later", card.name, card.major, card.minor);
    return !device->failure[0];
}

static bool start(struct device *device)
{
    device->bytes_in_flight = bytes_in_flight(device);
    if (!device_check(device, cudaSetDevice(device->index), "choosing the GPU") ||
        !device_check(device, cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking), "opening the GPU"))
        return false;
    for (cudaEvent_t &fence : device->fences)
        device_check(device, cudaEventCreateWithFlags(&fence, cudaEventDisableTiming), "creating an event");
    return blas_open(device);
}

static void stop(struct device *device)
{
    communicator_close(device->communicator);
    cudaStreamSynchronize(device->stream);
    courier_close(device->courier);
    blas_close(device->blas);
    for (cudaEvent_t fence : device->fences)
        if (fence)
            cudaEventDestroy(fence);
    cudaStreamDestroy(device->stream);
    cudaFree(device->scratch);
}

/* Without a stream there is nothing to release, and even cudaFree(NULL) would make a context. */
static void cuda_close(struct device *device)
{
    if (device->stream)
        stop(device);
    free(device);
}

static enum open_status refuse(struct device **device, char message[DEVICE_MESSAGE_BYTES])
{
    snprintf(message, DEVICE_MESSAGE_BYTES, "%s", *device ? (*device)->failure : "out of host memory");
    if (*device)
        cuda_close(*device);
    *device = NULL;
    return OPEN_FAILED;
}

static enum open_status cuda_survey(struct device **found, int index, char message[DEVICE_MESSAGE_BYTES])
{
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess) {
        cudaDriverGetVersion(&driver);
        snprintf(message, DEVICE_MESSAGE_BYTES, "%s (the driver supports CUDA %d.%d; this build uses %d.%d)",
                 cudaGetErrorString(status), driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                 CUDART_VERSION % 1000 / 10);
        bool no_driver = (!driver || status == cudaErrorStubLibrary) && access("/dev/nvidiactl", F_OK) != 0;
        if (no_driver)
            snprintf(message, DEVICE_MESSAGE_BYTES, "no NVIDIA driver is loaded");
        return no_driver || status == cudaErrorNoDevice ? OPEN_ABSENT : OPEN_FAILED;
    }

    if (index >= count) {
        snprintf(message, DEVICE_MESSAGE_BYTES, "%d GPU%s", count, count == 1 ? "" : "s");
        return OPEN_TOO_FEW;
    }

    *found = (struct device *)calloc(1, sizeof **found);
    message[0] = '\0';
    return *found && identify(*found, index) ? OPEN_OK : refuse(found, message);
}

static enum open_status cuda_open(struct device **opened, int index, bool portable, char message[DEVICE_MESSAGE_BYTES])
{
    enum open_status status = cuda_survey(opened, index, message);
    if (status != OPEN_OK)
        return status;
    return start(*opened) && choose_kernels(*opened, portable, message) ? OPEN_OK : refuse(opened, message);
}

static const char *cuda_describe(struct device *device)
{
    return device->properties.name;
}

static void cuda_memory(struct device *device, size_t *free_bytes, size_t *total_bytes)
{
    *total_bytes = device->properties.totalGlobalMem;
    *free_bytes = *total_bytes - std::min(*total_bytes, CONTEXT_BYTES);
    if (device->stream)
        device_check(device, cudaMemGetInfo(free_bytes, total_bytes), "reading the GPU's free memory");
}

static void *cuda_allocate(struct device *device, size_t bytes)
{
    void *memory = NULL;
    cudaError_t status = cudaMalloc(&memory, std::max(bytes, (size_t)1));
    if (status == cudaErrorMemoryAllocation)
        cudaGetLastError();
    else
        device_check(device, status, "allocating GPU memory");
    return status == cudaSuccess ? memory : NULL;
}

static void cuda_release(struct device *device, void *memory)
{
    device_check(device, cudaFree(memory), "freeing GPU memory");
}

static size_t scratch_bytes(const struct device *device, const struct workload *workload)
{
    return std::max({cuda_linear_scratch(workload), cuda_mixture_scratch(workload),
                     cuda_deltanet_prefill_scratch(workload), cuda_attention_decode_scratch(device, workload),
                     cuda_sparse_scratch(device, workload), cuda_sample_scratch(workload)});
}

static size_t cuda_workspace_bytes(struct device *device, const struct workload *workload)
{
    return scratch_bytes(device, workload) + BLAS_WORKSPACE_BYTES + DRIVER_ALLOWANCE_BYTES;
}

static bool cuda_reserve(struct device *device, const struct workload *workload, char warning[DEVICE_MESSAGE_BYTES])
{
    if (device->tries_hopper)
        enable_workload_kernels(device, workload, warning);
    device->scratch_bytes = scratch_bytes(device, workload);
    return !device->failure[0] &&
           device_check(device, courier_open(&device->courier, device->index), "preparing for transfers") &&
           device_check(device, cudaMalloc(&device->scratch, device->scratch_bytes), "allocating the workspace") &&
           blas_reserve(device);
}

static void *cuda_allocate_staging(struct device *, size_t bytes)
{
    void *memory = NULL;
    if (cudaMallocHost(&memory, std::max(bytes, (size_t)1)) == cudaSuccess)
        return memory;
    cudaGetLastError();
    return NULL;
}

static void cuda_release_staging(struct device *device, void *memory)
{
    device_check(device, cudaFreeHost(memory), "freeing pinned memory");
}

void cuda_upload(struct device *device, void *to, const void *from, size_t bytes)
{
    device_check(device, cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, device->stream),
                 "copying to the GPU");
    device->overlap_next = false;
}

void cuda_download(struct device *device, void *to, const void *from, size_t bytes)
{
    if (download_by_kernel(device, to, from, bytes))
        return;
    device_check(device, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, device->stream),
                 "copying from the GPU");
    device->overlap_next = false;
}

static void cuda_copy(struct device *device, void *to, const void *from, size_t bytes)
{
    device_check(device, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, device->stream),
                 "copying on the GPU");
    device->overlap_next = false;
}

static void cuda_copy_rows(struct device *device, const struct row_copy *copy)
{
    device_check(device,
                 cudaMemcpy2DAsync(copy->to, copy->to_stride, copy->from, copy->from_stride, copy->width, copy->rows,
                                   cudaMemcpyDeviceToDevice, device->stream),
                 "copying rows on the GPU");
    device->overlap_next = false;
}

static void cuda_transfer(struct device *device, const struct transfer *transfers, int count)
{
    device_check(device, courier_send(device->courier, device->stream, transfers, count), "starting a transfer");
    device->overlap_next = false;
}

static uint64_t cuda_transfers_done(struct device *device)
{
    uint64_t done;
    device_check(device, courier_progress(device->courier, &done), "a transfer failed");
    return done;
}

void cuda_fill(struct device *device, void *to, int byte, size_t bytes)
{
    device_check(device, cudaMemsetAsync(to, byte, bytes, device->stream), "filling GPU memory");
    device->overlap_next = false;
}

static void cuda_signal(struct device *device, int fence)
{
    device_check(device, cudaEventRecord(device->fences[fence], device->stream), "recording an event");
    device->overlap_next = false;
}

static enum fence_status cuda_poll(struct device *device, int fence)
{
    if (device->failure[0])
        return FENCE_FAILED;
    cudaError_t status = cudaEventQuery(device->fences[fence]);
    if (status == cudaErrorNotReady)
        return communicator_check(device) ? FENCE_PENDING : FENCE_FAILED;
    return device_check(device, status, "a kernel failed") ? FENCE_REACHED : FENCE_FAILED;
}

static const char *cuda_failure(struct device *device)
{
    return device->failure[0] ? device->failure : NULL;
}

static void cuda_graph_begin(struct device *device)
{
    device_check(device, cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeThreadLocal), "recording a graph");
    device->overlap_next = false;
}

static struct graph *cuda_graph_end(struct device *device)
{
    cudaGraph_t recorded;
    cudaGraphExec_t graph = NULL;
    device->overlap_next = false;
    if (!device_check(device, cudaStreamEndCapture(device->stream, &recorded), "recording a graph"))
        return NULL;
    if (device_check(device, cudaGraphInstantiate(&graph, recorded), "building a graph"))
        device_check(device, cudaGraphUpload(graph, device->stream), "uploading a graph");
    cudaGraphDestroy(recorded);
    return (struct graph *)graph;
}

static void cuda_graph_launch(struct device *device, struct graph *graph)
{
    device_check(device, cudaGraphLaunch((cudaGraphExec_t)graph, device->stream), "replaying a graph");
    device->overlap_next = false;
}

static void cuda_graph_release(struct device *device, struct graph *graph)
{
    if (graph)
        device_check(device, cudaGraphExecDestroy((cudaGraphExec_t)graph), "freeing a graph");
}

extern "C" __attribute__((visibility("default"))) const struct ops cuda_ops = {
    .name = "cuda",
    .activation_format = FORMAT_BF16,
    .matrix_format = {FORMAT_BF16, FORMAT_BF16, FORMAT_BF16},
    .open = cuda_open,
    .survey = cuda_survey,
    .close = cuda_close,
    .describe = cuda_describe,
    .memory = cuda_memory,
    .workspace_bytes = cuda_workspace_bytes,
    .join = cuda_join,
    .reserve = cuda_reserve,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .allocate_staging = cuda_allocate_staging,
    .release_staging = cuda_release_staging,
    .upload = cuda_upload,
    .download = cuda_download,
    .copy = cuda_copy,
    .copy_rows = cuda_copy_rows,
    .transfer = cuda_transfer,
    .transfers_done = cuda_transfers_done,
    .fill = cuda_fill,
    .fill_random = cuda_fill_random,
    .round_matrix = cuda_round_matrix,
    .read = cuda_read,
    .signal = cuda_signal,
    .poll = cuda_poll,
    .failure = cuda_failure,
    .graph_begin = cuda_graph_begin,
    .graph_end = cuda_graph_end,
    .graph_launch = cuda_graph_launch,
    .graph_release = cuda_graph_release,
    .begin = cuda_begin,
    .open_round = cuda_open_round,
    .deltanet_save = cuda_deltanet_save,
    .deltanet_restore = cuda_deltanet_restore,
    .ngram_copy = cuda_ngram_copy,
    .embed = cuda_embed,
    .linear = cuda_linear,
    .mixture = cuda_mixture,
    .blend = cuda_blend,
    .ngram_embed = cuda_ngram_embed,
    .ngram_add = cuda_ngram_add,
    .deltanet_prefill = cuda_deltanet_prefill,
    .deltanet_decode = cuda_deltanet_decode,
    .attention_prefill = cuda_attention_prefill,
    .attention_decode = cuda_attention_decode,
    .deltanet_verify = cuda_deltanet_verify,
    .attention_store = cuda_attention_store,
    .sparse_prefill = cuda_sparse_prefill,
    .sparse_decode = cuda_sparse_decode,
    .sparse_store = cuda_sparse_store,
    .pair = cuda_pair,
    .pair_streams = cuda_pair_streams,
    .accept = cuda_accept,
    .select = cuda_select,
    .sample = cuda_sample,
    .nominate = cuda_nominate,
    .elect = cuda_elect,
    .score = cuda_score,
    .all_reduce = cuda_all_reduce,
    .all_gather = cuda_all_gather,
};
