/* The two limits that speed is stated against, measured on the device for one rank's share of a model with BF16
 * weights. Each call opens the device by itself and needs most of its memory, so call them while no engine is open. One
 * thread. */
#pragma once

#include "engine/engine.h"

/* A decode step cannot end before it has read each weight that it uses, and each stream's keys, values and recurrent
 * state. */
struct decode_limit {
    enum device_choice device; /* the one that the options led to */
    double read_rate;          /* bytes a second */
    size_t weight_bytes;       /* less the routed experts */
    int layers, experts;
    size_t expert_bytes;      /* of one expert in every layer */
    size_t state_bytes;       /* of one stream */
    size_t kv_token_bytes;    /* of one token */
    int attended_tokens;      /* at most, if attention is sparse; else 0 */
    size_t index_token_bytes; /* one token's share of the keys that an indexer scores */
};

bool limits_measure_decode(struct decode_limit *limit, const struct engine_options *options, struct error *err);

/* Tokens a second, of all streams together, if a step uses `mean_experts` distinct ones in a layer. */
double limits_decode_rate(const struct decode_limit *limit, int streams, double mean_context, double mean_experts);

/* Tokens a second through the layers' weight matmuls alone, `tokens` at a time. The experts that a token uses count as
 * one dense block of their total width. */
bool limits_measure_prefill(double *rate, int tokens, const struct engine_options *options, struct error *err);
