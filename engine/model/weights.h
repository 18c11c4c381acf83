/* A model's weights on the device, as sharded for this rank. Read-only after loading. Norms are FP32, and the
 * zero-centred ones have their + 1 folded in. */
#pragma once

#include "engine/model/pieces.h"

#define MTP_PREFIX "mtp."

struct projection {
    struct matrix matrix;
    const struct matrix *next; /* the one that a decode reads after it */
};

struct deltanet {
    int index;                  /* among the DeltaNet layers */
    struct projection in_proj;  /* [q | k | v | z | beta | decay, hidden] */
    struct projection out_proj; /* [hidden, value_heads * 128] */
    const float *conv;          /* [conv_channels, CONV_WIDTH] */
    const float *decay_rate;    /* [value_heads]: -exp(A_log) */
    const float *dt_bias;       /* [value_heads] */
    const float *norm;          /* [128] */
};

struct attention {
    int index;                  /* among the attention layers */
    struct projection in_proj;  /* [(query | gate) for each head | k | v | an indexer's queries | key, hidden] */
    struct projection out_proj; /* [hidden, query_heads * 256] */
    const float *query_norm, *key_norm;             /* [256] */
    const float *index_query_norm, *index_key_norm; /* [indexer.dim], if attention is sparse */
};

struct ffn {
    struct projection gate_up; /* [gate | up, hidden] */
    struct projection down;    /* [hidden, ffn] */
};

struct layer {
    enum layer_kind kind;
    struct connection to_mixer, to_ffn;
    union {
        struct deltanet deltanet;
        struct attention attention;
    };
    union {
        struct ffn ffn;
        struct mixture mixture; /* if the config has experts */
    };
};

/* See struct ngram_args. Every rank holds all of it. */
struct ngram {
    struct matrix key_value; /* [a key for each stream | value, ngram.width] */
    const float *key_norm, *query_norm, *conv_norm, *conv;
};

/* The MTP head, if the config has one in use. Every rank holds all of its first matrices. */
struct mtp {
    const float *token_norm;  /* [hidden] */
    const float *hidden_norm; /* [streams, hidden] */
    struct connection to_head;
    struct matrix fc;                  /* with one stream: [hidden, token | hidden state] */
    struct matrix fc_token, fc_stream; /* with several: [hidden, hidden] each */
    struct layer layer;
    struct matrix keys_values; /* the last rows of its attention's in_proj */
    struct matrix head;        /* the model's, in 4 bits unless it is quantised already */
};

/* It points into itself, so it stays where it was placed. */
struct weights {
    struct matrix embedding; /* [this rank's tokens, hidden] */
    struct layer layers[CONFIG_MAX_LAYERS];
    struct ngram ngram; /* if the config has one */
    struct connection to_head;
    struct projection head; /* like the embedding, whose memory a tied one shares */
    struct mtp mtp;
    float *rotary_frequencies; /* [ROTARY_DIM / 2] */
};

struct weight_source {
    const struct config *config; /* of the whole model */
    const struct tensors *files; /* NULL for seeded weights */
    struct shard shard;
    const struct quantization *quantization; /* NULL if the config has none */
};

/* Quantised weights count as their files hold them. An embedding that is not also the head is in neither, as a step
 * reads next to nothing of it. */
struct weight_reads {
    size_t always_bytes, routed_bytes;
    size_t draft_bytes; /* apart from those: what one row's pass through the MTP head reads */
    int head_rows;
};

/* Checks every tensor's header, and says how much device memory the weights take. */
bool weights_measure(const struct weight_source *source, const struct ops *ops, size_t *bytes, struct error *err);
/* Likewise, but by how a decode step reads them. */
bool weights_measure_reads(const struct weight_source *source, const struct ops *ops, struct weight_reads *reads,
                           struct error *err);
/* False if the MTP head alone is in a format that cannot be loaded. Any other fault is for weights_measure() to name.
 */
bool weights_support_mtp(const struct weight_source *source, const struct ops *ops, struct error *err);
/* `memory` holds what weights_measure() asked for. */
bool weights_load(struct weights *weights, const struct weight_source *source, const struct backend *backend,
                  void *memory, struct error *err);
