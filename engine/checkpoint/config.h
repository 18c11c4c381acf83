/* A model's shape, from its config.json or by its published name. Plain data; any thread. */
#pragma once

#include <cjson/cJSON.h>

#include "engine/base/error.h"
#include "kernels/ngram.h"

enum {
    CONFIG_MAX_LAYERS = 256,
    CONFIG_WIDTH_MULTIPLE = 8, /* of the columns of every matrix */
};

enum layer_kind { LAYER_DELTANET, LAYER_ATTENTION };

/* The hashed n-gram embedding: see struct ngram_args. */
struct ngram_config {
    int width; /* of all heads' rows together; 0 if the model has none */
    int layer; /* that it comes before */
    int longest, heads_each, taps;
    int end_token;
    int head_rows; /* at least; where there are files, they decide */
};

struct config {
    int layer_count;
    enum layer_kind layer_kinds[CONFIG_MAX_LAYERS];
    int hidden, vocab_size;
    int ffn;                     /* the width of the dense block, or of each expert and the shared one */
    int experts, chosen_experts; /* 0 for a dense model */
    int max_positions;
    int query_heads, kv_heads;    /* of attention */
    int key_heads, value_heads;   /* of DeltaNet */
    enum gate output_gate;        /* of DeltaNet */
    int streams, stream_rank;     /* 0 for a single residual stream: see struct connection */
    struct indexer_shape indexer; /* all zero unless attention is sparse */
    struct ngram_config ngram;
    float epsilon, rope_theta;
    bool quantised; /* some matrix is; model_source_open() finds out */
    bool tied_head; /* the embedding is also the output matrix */
    bool mtp;       /* it has an MTP head; once a model is open, whether that is in use */
};

/* Both refuse, by its key, whatever deltad cannot run. */
bool config_read(struct config *config, const char *folder, struct error *err);
bool config_from_json(struct config *config, const cJSON *root, struct error *err);

#define CONFIG_PUBLISHED_SIZES "0.8B, 2B, 4B, 9B, 27B, 35B-A3B, 122B-A10B, 397B-A17B, 2.4T-A95B or Flash-Next"

/* `name` is like "4B", "Qwen3.5-4B" or "Qwen/Qwen3.5-4B". */
bool config_published(struct config *config, const char *name, struct error *err);

/* Makes the last of every `interval` layers attention, and the others DeltaNet. */
static inline void config_attend_every(struct config *config, int interval)
{
    for (int layer = 0; layer < config->layer_count; layer++)
        config->layer_kinds[layer] = (layer + 1) % interval ? LAYER_DELTANET : LAYER_ATTENTION;
}

static inline int config_count_layers(const struct config *config, enum layer_kind kind)
{
    int count = 0;
    for (int layer = 0; layer < config->layer_count; layer++)
        count += config->layer_kinds[layer] == kind;
    return count;
}

/* The layers that keep keys and values. The MTP head's comes last. */
static inline int config_kv_layers(const struct config *config)
{
    return config_count_layers(config, LAYER_ATTENTION) + config->mtp;
}

/* q | k | v */
static inline int config_conv_channels(const struct config *config)
{
    return (2 * config->key_heads + config->value_heads) * DELTANET_HEAD_DIM;
}

/* The rows of a DeltaNet layer's fused input projection: q | k | v | z | beta | decay. */
static inline int config_deltanet_inputs(const struct config *config)
{
    return config_conv_channels(config) + config->value_heads * (DELTANET_HEAD_DIM + 2);
}

/* An indexer's queries | its key. */
static inline int config_indexer_inputs(const struct config *config)
{
    return (config->indexer.heads + 1) * config->indexer.dim;
}

/* The rows of an attention layer's fused input projection: (query | gate) for each head | k | v | an indexer's. */
static inline int config_attention_inputs(const struct config *config)
{
    return 2 * (config->query_heads + config->kv_heads) * ATTENTION_HEAD_DIM + config_indexer_inputs(config);
}

/* The values of a row of the hidden state, in all its streams. */
static inline int config_state_width(const struct config *config)
{
    return config->streams ? config->streams * config->hidden : config->hidden;
}

static inline bool config_has_ngram_before(const struct config *config, int layer)
{
    return config->ngram.width && config->ngram.layer == layer;
}

static inline int config_ngram_heads(const struct config *config)
{
    return (config->ngram.longest - 1) * config->ngram.heads_each;
}

/* It leaves room for the primes above it, in a table whose rows an int counts. */
static inline int config_most_head_rows(const struct config *config)
{
    return INT32_MAX / 2 / config_ngram_heads(config);
}

/* The width of all the feed-forward blocks that a token passes through in one layer. */
static inline int config_active_ffn(const struct config *config)
{
    return (config->chosen_experts + 1) * config->ffn;
}

/* What a device is given by steps of up to `rows`, with one prefill and one row of logits. */
struct workload config_workload(const struct config *config, int rows);
/* The multiply-adds of one row in the layers' matmuls. */
double config_layer_products(const struct config *config);
/* The position at which a prefill row's attention takes as long as its matmuls. */
double config_attention_parity(const struct config *config);
