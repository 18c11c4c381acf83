/* The host side's view of one GPU: its stream, its workspace, and how a kernel is launched on it. */
#pragma once

#include <cuda_runtime.h>

#include "kernels/ops.h"

constexpr int MAX_CLUSTER_BLOCKS = 4;

struct device {
    int index;
    cudaDeviceProp properties;
    cudaStream_t stream;
    cudaEvent_t fences[DEVICE_FENCES];
    struct blas *blas;
    struct courier *courier;
    struct communicator *communicator; /* NULL until it joins */
    char *scratch;                     /* an op's own, from its first kernel to its last */
    size_t scratch_bytes;

    struct {
        bool linear, batch_linear, quantised_linear, fp8_linear, deltanet, attention, fp8_attention, mixture;
    } hopper;                             /* which ops use their Hopper kernel */
    bool tries_hopper;                    /* the card and the build have them, and they are wanted */
    int shared_limit;                     /* bytes for one block */
    int bytes_in_flight;                  /* for each SM, to keep the memory bus full */
    bool can_overlap;                     /* the kernels were compiled with await_previous_kernel() */
    bool overlap_next;                    /* the next kernel may start before the last has ended */
    bool among_few_rows;                  /* the last matmul was one of our own kernels */
    int clusters[MAX_CLUSTER_BLOCKS + 1]; /* by size, a power of two: how many run at once with an SM for each block */
    char failure[DEVICE_MESSAGE_BYTES];
};

/* Keeps the first failure. */
void device_fail(struct device *device, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool device_check(struct device *device, cudaError_t status, const char *what);
/* The start of the workspace, or NULL after a failure if it is smaller than `bytes`. */
void *device_scratch(struct device *device, size_t bytes, const char *what);

/* Both try Hopper kernels, and add to `warning` those that they leave off: first those of every model, and then, before
 * the workspace is taken, those that only this workload has a use for. */
void enable_hopper_kernels(struct device *device, char warning[DEVICE_MESSAGE_BYTES]);
void enable_workload_kernels(struct device *device, const struct workload *workload,
                             char warning[DEVICE_MESSAGE_BYTES]);

/* False, after device_fail(), if a collective has failed in the background. */
bool communicator_check(struct device *device);
/* Also ends any collective that is still waiting for other ranks. Harmless on NULL. */
void communicator_close(struct communicator *communicator);

struct launch_shape {
    dim3 grid;
    int threads;
    size_t shared_bytes = 0;
    int cluster_blocks = 1;
};

void device_launch(struct device *device, const char *what, const void *kernel, launch_shape shape, void **arguments);

template <typename T>
struct exactly {
    typedef T type;
};

/* For a kernel that calls await_previous_kernel(). */
template <typename... Parameters>
static void launch(struct device *device, const char *what, void (*kernel)(Parameters...), launch_shape shape,
                   typename exactly<Parameters>::type... arguments)
{
    void *addresses[] = {&arguments...};
    device_launch(device, what, (const void *)kernel, shape, addresses);
}

/* For a kernel that overlaps neither of its neighbours. */
template <typename... Parameters>
static void launch_alone(struct device *device, const char *what, void (*kernel)(Parameters...), launch_shape shape,
                         typename exactly<Parameters>::type... arguments)
{
    device->overlap_next = false;
    launch(device, what, kernel, shape, arguments...);
    device->overlap_next = false;
}

/* For a few words to pinned memory, since handing over to the copy engine and back takes longer than they do. False if
 * the copy is not of that kind. */
bool download_by_kernel(struct device *device, void *to, const void *from, size_t bytes);

/* Entries of the table, and the workspace that they need. */
void cuda_upload(struct device *device, void *to, const void *from, size_t bytes);
void cuda_download(struct device *device, void *to, const void *from, size_t bytes);
void cuda_fill(struct device *device, void *to, int byte, size_t bytes);
void cuda_fill_random(struct device *device, void *to, enum format format, size_t count, struct noise_window window);
void cuda_read(struct device *device, const void *memory, size_t bytes);
void cuda_begin(struct device *device, const struct begin_args *args);
void cuda_deltanet_save(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                        int count);
void cuda_deltanet_restore(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                           int count);
void cuda_embed(struct device *device, void *out, const struct matrix *table, int first_token,
                const struct batch *batch);
void cuda_linear(struct device *device, const struct linear_args *args);
void cuda_mixture(struct device *device, const struct mixture_args *args);
void cuda_deltanet_prefill(struct device *device, const struct deltanet_args *args);
void cuda_deltanet_decode(struct device *device, const struct deltanet_args *args);
void cuda_attention_prefill(struct device *device, const struct attention_args *args);
void cuda_attention_decode(struct device *device, const struct attention_args *args);
void cuda_deltanet_verify(struct device *device, const struct deltanet_args *args, int turns);
void cuda_attention_store(struct device *device, const struct attention_args *args);
void cuda_sparse_prefill(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
void cuda_sparse_decode(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
void cuda_sparse_store(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
void cuda_open_round(struct device *device, const struct round_args *args);
void cuda_pair(struct device *device, const struct pair_args *args);
void cuda_accept(struct device *device, const struct accept_args *args);
void cuda_round_matrix(struct device *device, void *to, const struct matrix *from);
void cuda_blend(struct device *device, const struct blend_args *args);
void cuda_pair_streams(struct device *device, const struct stream_pair_args *args);
void cuda_ngram_embed(struct device *device, const struct ngram_args *args);
void cuda_ngram_add(struct device *device, const struct ngram_args *args);
void cuda_ngram_copy(struct device *device, const struct ngram_args *args, const struct state_copy *copies, int count,
                     bool restores);
void cuda_select(struct device *device, const struct select_args *args);
void cuda_sample(struct device *device, const struct sample_args *args);
void cuda_nominate(struct device *device, const struct election_args *args);
void cuda_elect(struct device *device, const struct election_args *args);
void cuda_score(struct device *device, const struct score_args *args);
bool cuda_join(struct device *device, struct peers *peers);
void cuda_all_reduce(struct device *device, void *activations, size_t count);
void cuda_all_gather(struct device *device, void *parts, size_t bytes);

size_t cuda_linear_scratch(const struct workload *workload);
size_t cuda_mixture_scratch(const struct workload *workload);
size_t cuda_deltanet_prefill_scratch(const struct workload *workload);
size_t cuda_attention_decode_scratch(const struct device *device, const struct workload *workload);
size_t cuda_sparse_scratch(const struct device *device, const struct workload *workload);
size_t cuda_sample_scratch(const struct workload *workload);
