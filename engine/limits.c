/* Times a read of memory and the layers' matmuls, on seeded data: zeros draw less power and so run faster. One thread.
 */
#include "engine/limits.h"

#include <stdlib.h>

#include "engine/base/clock.h"
#include "engine/base/memory.h"
#include "engine/model/buffers.h"
#include "engine/model/region.h"
#include "engine/model/source.h"
#include "engine/model/weights.h"
#include "kernels/fp8.h"

enum { MEBIBYTE = 1 << 20, GPU_READ_MEBIBYTES = 8192, HOST_READ_MEBIBYTES = 1024, SEED = 1, FENCE = 0 };

static const double ROUND_SECONDS = 0.1;

/* Something to time, and the memory that it works in. */
struct trial {
    struct backend backend;
    struct model_source source;
    struct shard shard;
    struct config config; /* the shard's */
    void (*enqueue)(const struct trial *trial);
    char *memory;
    size_t bytes;

    struct weights weights;
    void *in, *out;
    int tokens;
    bool fp8_input;
};

static bool trial_open(struct trial *trial, const struct engine_options *options, struct error *err)
{
    trial->shard.size = ranks_in_all(&options->ranks);
    if (!model_source_open(&trial->source, options, err))
        return false;
    trial->source.config.mtp = false; /* the limits are those of plain steps */
    return shard_config(&trial->config, &trial->source.config, trial->shard.size, err) &&
           backend_open(&trial->backend, options, 0, err);
}

static size_t free_bytes(const struct backend *backend)
{
    size_t available, total;
    backend->ops->memory(backend->device, &available, &total);
    return available;
}

static bool trial_allocate(struct trial *trial, const struct workload *workload, size_t bytes, struct error *err)
{
    const struct backend *backend = &trial->backend;
    size_t needed = bytes + backend->ops->workspace_bytes(backend->device, workload), available = free_bytes(backend);
    if (needed <= available && backend_reserve(backend, workload))
        trial->memory = backend->ops->allocate(backend->device, bytes);
    trial->bytes = bytes;
    return trial->memory || error_set(err, ERROR_INVALID, "measuring the limit takes %.2f GiB, and %.2f are free",
                                      gibibytes(needed), gibibytes(available));
}

static void trial_free(struct trial *trial)
{
    if (trial->memory)
        trial->backend.ops->release(trial->backend.device, trial->memory);
    backend_close(&trial->backend);
    model_source_close(&trial->source);
    free(trial);
}

static bool time_round(const struct trial *trial, int passes, double *pass_seconds, struct error *err)
{
    if (!backend_drain(&trial->backend, FENCE, err))
        return false;
    double start = clock_now();
    for (int i = 0; i < passes; i++)
        trial->enqueue(trial);
    bool ok = backend_drain(&trial->backend, FENCE, err);
    *pass_seconds = (clock_now() - start) / passes;
    return ok;
}

/* The median of three rounds, after a pass that warms up and says how many passes fill a round. */
static bool time_pass(const struct trial *trial, double *seconds, struct error *err)
{
    double first, rounds[3];
    if (!time_round(trial, 1, &first, err))
        return false;
    for (size_t i = 0; i < sizeof rounds / sizeof *rounds; i++)
        if (!time_round(trial, (int)ceil(ROUND_SECONDS / first), &rounds[i], err))
            return false;
    *seconds = fmax(fmin(rounds[0], rounds[1]), fmin(fmax(rounds[0], rounds[1]), rounds[2]));
    return true;
}

static void enqueue_read(const struct trial *trial)
{
    trial->backend.ops->read(trial->backend.device, trial->memory, trial->bytes);
}

static bool measure_read_rate(struct trial *trial, double *rate, struct error *err)
{
    const struct backend *backend = &trial->backend;
    size_t wanted = backend_is_host(backend) ? HOST_READ_MEBIBYTES : GPU_READ_MEBIBYTES;
    size_t bytes = MIN(wanted, 1 + free_bytes(backend) / 2 / MEBIBYTE) * MEBIBYTE;
    struct workload workload = config_workload(&trial->config, 1);
    if (!trial_allocate(trial, &workload, bytes, err))
        return false;
    backend->ops->fill_random(backend->device, trial->memory, FORMAT_F32, bytes / sizeof(float),
                              noise_between(SEED, -1, 1));

    double seconds;
    trial->enqueue = enqueue_read;
    if (!time_pass(trial, &seconds, err))
        return false;
    *rate = (double)bytes / seconds;
    return true;
}

static bool count_decode_bytes(const struct trial *trial, enum kv_format kv_format, struct decode_limit *limit,
                               struct error *err)
{
    const struct config *config = &trial->config;
    const struct ops *ops = trial->backend.ops;
    struct weight_source source = {&trial->source.config, trial->source.files, trial->shard,
                                   &trial->source.quantization};
    struct weight_reads reads;
    if (!weights_measure_reads(&source, ops, &reads, err))
        return false;
    limit->weight_bytes = reads.always_bytes;
    limit->expert_bytes = config->experts ? reads.routed_bytes / config->experts : 0;
    limit->layers = config->layer_count;
    limit->experts = config->experts;

    limit->state_bytes = sizeof(float) * config_count_layers(config, LAYER_DELTANET) * config->value_heads *
                         DELTANET_HEAD_DIM * DELTANET_HEAD_DIM;
    limit->kv_token_bytes = kv_page_bytes(kv_format, ops->activation_format) / PAGE_TOKENS * config->kv_heads *
                            config_count_layers(config, LAYER_ATTENTION);
    const struct indexer_shape *indexer = &config->indexer;
    limit->attended_tokens = indexer->chosen * indexer->group_tokens;
    limit->index_token_bytes = format_bytes(ops->activation_format) * indexer->dim *
                               config_count_layers(config, LAYER_ATTENTION) / MAX(indexer->group_tokens, 1);
    return true;
}

bool limits_measure_decode(struct decode_limit *limit, const struct engine_options *options, struct error *err)
{
    struct trial *trial = memory_new(1, sizeof *trial);
    bool ok = trial_open(trial, options, err) &&
              count_decode_bytes(trial, options->fp8_kv_cache ? KV_FP8 : KV_ACTIVATIONS, limit, err) &&
              measure_read_rate(trial, &limit->read_rate, err);
    if (ok)
        limit->device = backend_is_host(&trial->backend) ? DEVICE_CPU : DEVICE_CUDA;
    trial_free(trial);
    return ok;
}

double limits_decode_rate(const struct decode_limit *limit, int streams, double mean_context, double mean_experts)
{
    double weight_bytes = (double)limit->weight_bytes + mean_experts * (double)limit->expert_bytes;
    double attended = limit->attended_tokens ? fmin(mean_context, limit->attended_tokens) : mean_context;
    double stream_bytes = (double)limit->state_bytes + attended * (double)limit->kv_token_bytes +
                          mean_context * (double)limit->index_token_bytes;
    return streams * limit->read_rate / (weight_bytes + streams * stream_bytes);
}

static void enqueue_matmul(const struct trial *trial, const struct matrix *matrix)
{
    struct linear_args args = {
        .out = trial->out,
        .out_stride = padded_stride(matrix->rows),
        .in = trial->in,
        .rows = trial->tokens,
        .weight = matrix,
        .fp8_input = trial->fp8_input,
    };
    trial->backend.ops->linear(trial->backend.device, &args);
}

static void enqueue_connection(const struct trial *trial, const struct connection *connection)
{
    if (!trial->config.streams)
        return;
    enqueue_matmul(trial, &connection->down);
    enqueue_matmul(trial, &connection->up);
}

static void enqueue_layers(const struct trial *trial)
{
    for (int i = 0; i < trial->config.layer_count; i++) {
        const struct layer *layer = &trial->weights.layers[i];
        bool attends = layer->kind == LAYER_ATTENTION;
        enqueue_matmul(trial, attends ? &layer->attention.in_proj.matrix : &layer->deltanet.in_proj.matrix);
        enqueue_matmul(trial, attends ? &layer->attention.out_proj.matrix : &layer->deltanet.out_proj.matrix);
        enqueue_matmul(trial, &layer->ffn.gate_up.matrix);
        enqueue_matmul(trial, &layer->ffn.down.matrix);
        enqueue_connection(trial, &layer->to_mixer);
        enqueue_connection(trial, &layer->to_ffn);
    }
}

/* No matrix of a layer has more rows or columns. */
static int widest_side(const struct config *config)
{
    int mixer = MAX(config_deltanet_inputs(config), config_attention_inputs(config));
    return padded_stride(
        MAX(MAX(mixer, 2 * config->ffn), MAX(config_state_width(config), config->stream_rank + config->streams)));
}

static void make_dense(struct config *config)
{
    config->ffn = config_active_ffn(config);
    config->experts = config->chosen_experts = 0;
}

static bool load_layers(struct trial *trial, struct error *err)
{
    make_dense(&trial->source.config);
    if (!shard_config(&trial->config, &trial->source.config, trial->shard.size, err))
        return false;
    const struct backend *backend = &trial->backend;
    enum format format = backend->ops->activation_format;
    struct weight_source source = {&trial->source.config, NULL, trial->shard, &trial->source.quantization};
    struct workload workload = config_workload(&trial->config, trial->tokens);
    size_t values = (size_t)trial->tokens * widest_side(&trial->config), weight_bytes;
    size_t row_bytes = roundup(values * format_bytes(format), REGION_ALIGNMENT);
    if (!weights_measure(&source, backend->ops, &weight_bytes, err) ||
        !trial_allocate(trial, &workload, 2 * row_bytes + weight_bytes, err))
        return false;

    trial->in = trial->memory;
    trial->out = trial->memory + row_bytes;
    backend->ops->fill_random(backend->device, trial->in, format, values, noise_between(SEED, -1, 1));
    return weights_load(&trial->weights, &source, backend, trial->memory + 2 * row_bytes, err);
}

bool limits_measure_prefill(double *rate, int tokens, const struct engine_options *options, struct error *err)
{
    struct trial *trial = memory_new(1, sizeof *trial);
    trial->tokens = tokens;
    trial->fp8_input = !options->no_fp8_activations;
    trial->enqueue = enqueue_layers;
    double seconds;
    bool ok = trial_open(trial, options, err) && load_layers(trial, err) && time_pass(trial, &seconds, err);
    if (ok)
        *rate = tokens / seconds;
    trial_free(trial);
    return ok;
}
