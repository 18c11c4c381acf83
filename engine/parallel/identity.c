#include "engine/parallel/identity.h"

#include <gnutls/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/build.h"
#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/model/shard.h"

/* Hashing all weights would have every host read every other's slices. Training leaves no part of a tensor alone. */
enum { SAMPLE_BYTES = 64 << 20, DIGEST_BYTES = 32, SHOWN_DIGEST_BYTES = 16 };

static void hash_config(gnutls_hash_hd_t hash, const struct config *config)
{
    const double numbers[] = {
        config->layer_count, config->hidden,   config->ffn,         config->vocab_size,  config->max_positions,
        config->query_heads, config->kv_heads, config->key_heads,   config->value_heads, config->output_gate,
        config->tied_head,   config->epsilon,  config->rope_theta,  config->experts,     config->chosen_experts,
        config->mtp,         config->streams,  config->stream_rank,
    };
    gnutls_hash(hash, numbers, sizeof numbers);
    gnutls_hash(hash, &config->indexer, sizeof config->indexer);
    gnutls_hash(hash, &config->ngram, sizeof config->ngram);
    gnutls_hash(hash, config->layer_kinds, config->layer_count * sizeof *config->layer_kinds);
}

static void hash_quantization(gnutls_hash_hd_t hash, const struct quantization *quantization)
{
    if (!quantization->settings)
        return;
    struct buffer text = {0};
    json_print(&text, quantization->settings, JSON_COMPACT);
    gnutls_hash(hash, text.data, text.length);
    buffer_free(&text);
}

/* Every tensor's name, type and shape, and an equal share of the sample from its middle. */
static bool hash_tensors(gnutls_hash_hd_t hash, const struct tensors *files, struct error *err)
{
    size_t count;
    const struct tensor *tensors = tensors_list(files, &count);
    size_t share = SAMPLE_BYTES / MAX(count, 1);
    char *sample = memory_new(share, 1);
    bool ok = true;
    for (const struct tensor *tensor = tensors; ok && tensor < tensors + count; tensor++) {
        size_t bytes = MIN(share, tensor->bytes);
        ok = tensor_read(tensor, (tensor->bytes - bytes) / 2, bytes, sample, err);
        gnutls_hash(hash, tensor->name, strlen(tensor->name) + 1);
        gnutls_hash(hash, tensor->dtype, strlen(tensor->dtype) + 1);
        gnutls_hash(hash, tensor->shape.sizes, tensor->shape.dimensions * sizeof *tensor->shape.sizes);
        gnutls_hash(hash, sample, bytes);
    }
    free(sample);
    return ok;
}

static bool describe_checkpoint(struct buffer *text, const struct model_source *source, struct error *err)
{
    gnutls_hash_hd_t hash;
    int status = gnutls_hash_init(&hash, GNUTLS_DIG_SHA256);
    if (status)
        return error_set(err, ERROR_SYSTEM, "cannot hash the checkpoint: %s", gnutls_strerror(status));
    hash_config(hash, &source->config);
    hash_quantization(hash, &source->quantization);
    bool ok = !source->files || hash_tensors(hash, source->files, err);
    unsigned char digest[DIGEST_BYTES];
    gnutls_hash_deinit(hash, digest);

    buffer_append_text(text, "the checkpoint=");
    for (int i = 0; i < SHOWN_DIGEST_BYTES; i++)
        buffer_printf(text, "%02x", digest[i]);
    buffer_append_byte(text, '\n');
    return ok;
}

static void describe_settings(struct buffer *text, const struct engine_options *options)
{
    static const char *const devices[] = {[DEVICE_AUTO] = "auto", [DEVICE_CUDA] = "cuda", [DEVICE_CPU] = "cpu"};
    static const char *const methods[] = {[SPECULATION_AUTO] = "not given",
                                          [SPECULATION_OFF] = "off",
                                          [SPECULATION_MTP] = "mtp",
                                          [SPECULATION_NGRAM] = "ngram"};
    const struct {
        const char *flag;
        double value; /* 0 if it is left to the engine */
    } numbers[] = {
        {"tensor-parallel-size", options->ranks.size},
        {"nnodes", options->ranks.hosts},
        {"max-model-len", options->max_model_len},
        {"max-num-seqs", options->max_num_seqs},
        {"max-num-batched-tokens", options->max_num_batched_tokens},
        {"gpu-memory-utilization", options->gpu_memory_utilization},
        {"kv-cache-memory-bytes", (double)options->cache_bytes},
        {"kv-offloading-size", (double)options->host_tier_bytes / (1 << 30)},
        {"step-timeout", options->step_timeout},
        {"speculative-config's num_speculative_tokens", options->speculation.drafts},
    };
    const struct {
        const char *flag;
        bool given;
    } switches[] = {
        {"load-format dummy", options->dummy_weights},
        {"kv-offloading-size 0", options->no_host_tier},
        {"no-enable-prefix-caching", options->no_prefix_caching},
        {"enforce-eager", options->enforce_eager},
        {"portable-kernels", options->portable_kernels},
        {"no-fp8-activations", options->no_fp8_activations},
    };
    buffer_printf(text, "--device=%s\n", devices[options->device]);
    buffer_printf(text, "--speculative-config's method=%s\n", methods[options->speculation.method]);
    buffer_printf(text, "--kv-cache-dtype=%s\n", options->fp8_kv_cache ? "fp8" : "auto");
    for (size_t i = 0; i < sizeof switches / sizeof *switches; i++)
        buffer_printf(text, "--%s=%s\n", switches[i].flag, switches[i].given ? "given" : "not given");
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        buffer_printf(text, numbers[i].value > 0 ? "--%s=%.15g\n" : "--%s=not given\n", numbers[i].flag,
                      numbers[i].value);
}

bool identity_make(struct identity *identity, const struct model_source *source, const struct engine_options *options,
                   struct error *err)
{
    struct buffer text = {0};
    buffer_printf(&text, "the version=%s\n", build_id());
    describe_settings(&text, options);
    bool ok = describe_checkpoint(&text, source, err);
    *identity = (struct identity){0};
    snprintf(identity->text, sizeof identity->text, "%s", buffer_text(&text));
    buffer_free(&text);
    return ok;
}

static const char *cut_value(char *line)
{
    strsep(&line, "=");
    return line ? line : "missing";
}

bool identity_compare(const struct identity *first, const struct identity *joining, struct error *err)
{
    struct identity ours = *first, theirs = *joining;
    theirs.text[sizeof theirs.text - 1] = '\0';
    for (char *our_rest = ours.text, *their_rest = theirs.text; our_rest;) {
        char *name = strsep(&our_rest, "\n");
        const char *our_value = cut_value(name), *their_value = cut_value(strsep(&their_rest, "\n"));
        if (strcmp(our_value, their_value) != 0)
            return error_set(err, ERROR_INVALID, "%s is %s on host 0, but %.64s on the joining host", name, our_value,
                             their_value);
    }
    return true;
}
