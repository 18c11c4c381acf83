#include "engine/model/costs.h"

#include <math.h>

#include "engine/checkpoint/config.h"
#include "engine/model/buffers.h"
#include "engine/model/weights.h"

/* Multiply-adds in the time of reading a byte, from the steps of BF16 models on an H100 and on two AVX2 cores. */
static const double GPU_PRODUCTS_PER_BYTE = 110, CPU_PRODUCTS_PER_BYTE = 2;
/* A CPU takes longer to unpack the 4-bit output matrix than to read it. */
static const double CPU_DRAFT_SLOWDOWN = 2;
/* A draft's row finds the state in registers, and most keys and values in a cache. */
static const double STATE_SHARE_OF_A_DRAFT = 0.1, KV_SHARE_OF_A_DRAFT = 0.5;
/* On a GPU, a quantised weight takes at least a byte's time above a few rows. Above a batch it is also written as BF16
 * and read again. */
enum { FEW_ROWS = 8, BATCH_ROWS = 128, BATCH_BYTES_PER_WEIGHT = 1, SLAB_BYTES_PER_WEIGHT = 4 };

struct step_costs step_costs_of(const struct config *config, const struct weight_reads *reads,
                                const struct capacity *capacity, bool on_host)
{
    double chosen = config->experts ? (double)config->chosen_experts / config->experts : 0;
    double products = config_layer_products(config) + (double)reads->head_rows * config->hidden;
    double state = sizeof(float) * DELTANET_HEAD_DIM * DELTANET_HEAD_DIM * config->value_heads;
    double row_bytes = (double)reads->always_bytes + chosen * (double)reads->routed_bytes;
    double layers_per_token = (double)config_count_layers(config, LAYER_ATTENTION) / PAGE_TOKENS;
    double unpacked = config->quantised && !on_host ? products : 0;
    return (struct step_costs){
        .weights = (double)reads->always_bytes,
        .experts = (double)reads->routed_bytes,
        .unchosen = 1 - chosen,
        .row = products / (on_host ? CPU_PRODUCTS_PER_BYTE : GPU_PRODUCTS_PER_BYTE),
        .stream = state * config_count_layers(config, LAYER_DELTANET),
        .token = (double)layer_scan_bytes(config, capacity) * layers_per_token,
        .gathered = (double)layer_kv_bytes(config, capacity) * layers_per_token,
        .budget = config->indexer.chosen * config->indexer.group_tokens,
        .batch_toll = fmax(0, unpacked * BATCH_BYTES_PER_WEIGHT - row_bytes),
        .slab_toll = unpacked * SLAB_BYTES_PER_WEIGHT,
        .draft_share = (on_host ? CPU_DRAFT_SLOWDOWN : 1) * (double)reads->draft_bytes / row_bytes,
    };
}

static double pass_cost(const struct step_costs *costs, int streams, double context, int depth)
{
    double rows = streams * (1.0 + depth);
    double toll = rows > BATCH_ROWS ? costs->slab_toll : rows > FEW_ROWS ? costs->batch_toll : 0;
    return costs->weights + toll + costs->experts * (1 - pow(costs->unchosen, rows)) + rows * costs->row +
           streams * costs->stream * (1 + depth * STATE_SHARE_OF_A_DRAFT) +
           context * costs->token * (1 + depth * KV_SHARE_OF_A_DRAFT) +
           rows * costs->gathered * fmin(context / streams, costs->budget);
}

double step_cost(const struct step_costs *costs, int streams, double context, int depth)
{
    return pass_cost(costs, streams, context, depth) +
           depth * costs->draft_share * pass_cost(costs, streams, context, 0);
}
