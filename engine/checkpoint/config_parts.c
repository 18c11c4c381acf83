/* Reads the keys of the residual streams, the n-gram embedding and the indexer. Any thread. */
#include <sys/param.h>

#include "engine/base/json.h"
#include "engine/checkpoint/config_keys.h"

/* What transformers assumes where a key is absent. */
enum { DEFAULT_STREAMS = 4, DEFAULT_RANK = 320, DEFAULT_NGRAM = 3, DEFAULT_HEADS_EACH = 8, DEFAULT_TAPS = 4 };
enum { DEFAULT_HEAD_ROWS = 20000000 };

/* `value` comes with its default, which must lie in the range too. */
static bool read_optional(const cJSON *text, const char *key, int least, int most, int *value, struct error *err)
{
    const cJSON *node = json_get(text, key);
    int64_t number = *value;
    if ((node && !json_to_integer(node, &number)) || number < least || number > most)
        return error_set(err, ERROR_UNSUPPORTED, "%s must be a whole number from %d to %d", key, least, most);
    *value = (int)number;
    return true;
}

static bool read_streams(struct config *config, const cJSON *text, struct error *err)
{
    config->streams = DEFAULT_STREAMS;
    config->stream_rank = DEFAULT_RANK;
    return read_optional(text, "hc_count", 2, MIN(MAX_STREAMS, MAX_STREAM_VALUES / config->hidden), &config->streams,
                         err) &&
           (!json_get(text, "hc_lowrank") || config_read_multiple(text, "hc_lowrank", MAX_NORM_COLUMNS,
                                                                  CONFIG_WIDTH_MULTIPLE, &config->stream_rank, err));
}

static bool read_indexer(struct indexer_shape *indexer, const cJSON *text, struct error *err)
{
    int keys = 0, budget = 0;
    if (!config_read_count(text, "indexer_n_heads", MAX_INDEX_HEADS, &indexer->heads, err) ||
        !config_read_count(text, "indexer_kv_heads", 1, &keys, err) ||
        !config_read_multiple(text, "indexer_head_dim", MAX_INDEX_DIM, CONFIG_WIDTH_MULTIPLE, &indexer->dim, err) ||
        !config_read_count(text, "indexer_compress_ratio", PAGE_TOKENS, &indexer->group_tokens, err) ||
        !config_read_multiple(text, "indexer_budget", MAX_CHOSEN_GROUPS * indexer->group_tokens, indexer->group_tokens,
                              &budget, err))
        return false;
    indexer->chosen = budget / indexer->group_tokens;
    return indexer->dim >= ROTARY_DIM ||
           error_set(err, ERROR_INVALID, "indexer_head_dim (%d) must hold the %d rotary dimensions", indexer->dim,
                     ROTARY_DIM);
}

static bool read_ngram_layer(struct config *config, const cJSON *layers, struct error *err)
{
    int64_t number = 0;
    if (cJSON_GetArraySize(layers) > 1)
        return error_set(err, ERROR_UNSUPPORTED, "ple_layer_ids lists %d layers, and only one is supported",
                         cJSON_GetArraySize(layers));
    if (!cJSON_IsArray(layers) || !json_to_integer(layers->child, &number) || number < 1 ||
        number > config->layer_count || config->layer_kinds[number - 1] != LAYER_DELTANET)
        return error_set(err, ERROR_INVALID, "ple_layer_ids must list a linear_attention layer, counted from 1");
    config->ngram.layer = (int)number - 1;
    return true;
}

static bool read_end_token(struct config *config, const cJSON *text, struct error *err)
{
    const cJSON *node = json_get(text, "eos_token_id");
    int64_t token = 0;
    if (!json_to_integer(cJSON_IsArray(node) ? node->child : node, &token) || token < 0 || token >= config->vocab_size)
        return error_set(err, ERROR_INVALID, "eos_token_id must be a token's id, since the n-gram embedding hashes it");
    config->ngram.end_token = (int)token;
    return true;
}

static bool read_ngram(struct config *config, const cJSON *text, struct error *err)
{
    const cJSON *layers = json_get(text, "ple_layer_ids");
    if (!layers || (cJSON_IsArray(layers) && !layers->child))
        return true;
    struct ngram_config *ngram = &config->ngram;
    *ngram = (struct ngram_config){.width = config->hidden,
                                   .longest = DEFAULT_NGRAM,
                                   .heads_each = DEFAULT_HEADS_EACH,
                                   .taps = DEFAULT_TAPS,
                                   .head_rows = DEFAULT_HEAD_ROWS};
    if (!read_ngram_layer(config, layers, err) || !read_end_token(config, text, err) ||
        !read_optional(text, "ngram_size", 2, MAX_NGRAM, &ngram->longest, err) ||
        !read_optional(text, "heads_per_ngram", 1, MAX_NGRAM_HEADS / (ngram->longest - 1), &ngram->heads_each, err) ||
        !read_optional(text, "ple_conv_kernel_size", 2, 1 + MAX_NGRAM_WINDOW / ngram->longest, &ngram->taps, err) ||
        !read_optional(text, "ple_embed_dim", 1, MAX_NORM_COLUMNS, &ngram->width, err) ||
        !read_optional(text, "ngram_vocab_size_base", 1, config_most_head_rows(config), &ngram->head_rows, err))
        return false;
    if (ngram->width % CONFIG_WIDTH_MULTIPLE || ngram->width % config_ngram_heads(config))
        return error_set(err, ERROR_UNSUPPORTED, "ple_embed_dim (%d) must be a multiple of %d, and of the %d heads",
                         ngram->width, CONFIG_WIDTH_MULTIPLE, config_ngram_heads(config));
    return true;
}

bool config_read_parts(struct config *config, const cJSON *text, struct error *err)
{
    return read_streams(config, text, err) && read_indexer(&config->indexer, text, err) &&
           read_ngram(config, text, err);
}
