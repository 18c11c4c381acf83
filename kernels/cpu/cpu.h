/* What the files of the CPU back end share. An op runs at once, on the calling thread and its OpenMP team.
 *
 * Each output is summed by one thread in an order that depends only on the model's shapes and the token's position. So
 * its bits do not depend on the batch, the chunking or the number of threads. */
#pragma once

#include "kernels/cpu/vector.h"
#include "kernels/ops.h"

/* A token that may still be drawn. */
struct candidate {
    int32_t token;
    float logit;
    float weight; /* what it counts for in the filter being applied */
};

struct device {
    const struct vector_ops *vector;
    int threads;
    char description[DEVICE_MESSAGE_BYTES];
    char failure[DEVICE_MESSAGE_BYTES];
    uint64_t transfers_done;

    float *normed; /* a linear's input after its prologue */
    size_t normed_floats;
    char *mixture_space;
    size_t mixture_bytes;
    struct candidate *candidates; /* [threads, vocab_size] */
    int vocab_size;

    struct peers *peers; /* NULL until it joins */
    float *addends;      /* [ranks, a run of an all-reduce] */
};

/* Waking the team costs more than this many multiply-adds. */
enum { CPU_PARALLEL_WORK = 1 << 17 };

static inline int cpu_threads_for(const struct device *device, size_t work)
{
    return work < CPU_PARALLEL_WORK ? 1 : device->threads;
}

static inline int cpu_min(int a, int b)
{
    return a < b ? a : b;
}

static inline float cpu_sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static inline float cpu_silu(float x)
{
    return x * cpu_sigmoid(x);
}

static inline float cpu_sum_of_squares(const struct device *device, const float *x, int count)
{
    float sum;
    device->vector->multiply(&(struct product){
        .out = &sum, .in = x, .rows = 1, .weight = x, .format = FORMAT_F32, .outputs = 1, .columns = count});
    return sum;
}

/* out = rms(x) * weight; `out` may be `x`. */
static inline void cpu_rms_norm(const struct device *device, float *out, const float *x, const float *weight, int count,
                                float epsilon)
{
    float scale = 1 / sqrtf(cpu_sum_of_squares(device, x, count) / (float)count + epsilon);
    for (int i = 0; i < count; i++)
        out[i] = x[i] * scale * weight[i];
}

void cpu_fail(struct device *device, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The vector's multiply() for weights in any format. Quantised ones give the bits that their decoded values would. */
void cpu_multiply(const struct device *device, const struct product *product);

void cpu_begin(struct device *device, const struct begin_args *args);
void cpu_deltanet_save(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                       int count);
void cpu_deltanet_restore(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                          int count);
void cpu_embed(struct device *device, void *out, const struct matrix *table, int first_token,
               const struct batch *batch);
void cpu_linear(struct device *device, const struct linear_args *args);
void cpu_mixture(struct device *device, const struct mixture_args *args);
size_t cpu_mixture_bytes(const struct workload *workload);
void cpu_deltanet_prefill(struct device *device, const struct deltanet_args *args);
void cpu_deltanet_decode(struct device *device, const struct deltanet_args *args);
void cpu_attention_prefill(struct device *device, const struct attention_args *args);
void cpu_attention_decode(struct device *device, const struct attention_args *args);
void cpu_deltanet_verify(struct device *device, const struct deltanet_args *args, int turns);
void cpu_attention_store(struct device *device, const struct attention_args *args);
void cpu_sparse_prefill(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
void cpu_sparse_decode(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
void cpu_sparse_store(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
void cpu_open_round(struct device *device, const struct round_args *args);
void cpu_pair(struct device *device, const struct pair_args *args);
void cpu_accept(struct device *device, const struct accept_args *args);
void cpu_round_matrix(struct device *device, void *to, const struct matrix *from);
void cpu_blend(struct device *device, const struct blend_args *args);
void cpu_pair_streams(struct device *device, const struct stream_pair_args *args);
void cpu_ngram_embed(struct device *device, const struct ngram_args *args);
void cpu_ngram_add(struct device *device, const struct ngram_args *args);
void cpu_ngram_copy(struct device *device, const struct ngram_args *args, const struct state_copy *copies, int count,
                    bool restores);
void cpu_select(struct device *device, const struct select_args *args);
void cpu_sample(struct device *device, const struct sample_args *args);
void cpu_nominate(struct device *device, const struct election_args *args);
void cpu_elect(struct device *device, const struct election_args *args);
void cpu_score(struct device *device, const struct score_args *args);
bool cpu_join(struct device *device, struct peers *peers);
void cpu_all_reduce(struct device *device, void *activations, size_t count);
void cpu_all_gather(struct device *device, void *parts, size_t bytes);
