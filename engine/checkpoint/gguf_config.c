/* Restates a GGUF file's description of its model as config.json. Any thread. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/gguf.h"

/* A model has some of these, and each calls for its keys. */
enum feature { ALWAYS = 1, DENSE = 2, EXPERTS = 4, STREAMS = 8, INDEXER = 16, NGRAM = 32 };

static const struct architecture {
    const char *name, *model_type;
    unsigned features;
} architectures[] = {
    {"qwen35", "qwen3_5_text", ALWAYS | DENSE},
    {"qwen35moe", "qwen3_5_moe_text", ALWAYS | EXPERTS},
    {"qwen4exp", "qwen4_exp_text", ALWAYS | EXPERTS | STREAMS | INDEXER},
};

/* A key of the architecture's own. */
static const cJSON *model_value(const struct gguf *gguf, const char *suffix)
{
    char *key = string_format("%s.%s", json_get_string(gguf->metadata, "general.architecture"), suffix);
    const cJSON *value = json_get(gguf->metadata, key);
    free(key);
    return value;
}

static double model_number(const struct gguf *gguf, const char *suffix)
{
    return cJSON_GetNumberValue(model_value(gguf, suffix));
}

static bool copy_sizes(cJSON *config, const struct gguf *gguf, unsigned features, struct error *err)
{
    static const struct {
        const char *name, *key;
        enum feature feature;
    } sizes[] = {
        {"hidden_size", "embedding_length", ALWAYS},
        {"max_position_embeddings", "context_length", ALWAYS},
        {"num_attention_heads", "attention.head_count", ALWAYS},
        {"num_key_value_heads", "attention.head_count_kv", ALWAYS},
        {"head_dim", "attention.key_length", ALWAYS},
        {"rms_norm_eps", "attention.layer_norm_rms_epsilon", ALWAYS},
        {"rope_theta", "rope.freq_base", ALWAYS},
        {"linear_conv_kernel_dim", "ssm.conv_kernel", ALWAYS},
        {"linear_key_head_dim", "ssm.state_size", ALWAYS},
        {"linear_value_head_dim", "ssm.state_size", ALWAYS},
        {"linear_num_key_heads", "ssm.group_count", ALWAYS},
        {"linear_num_value_heads", "ssm.time_step_rank", ALWAYS},
        {"intermediate_size", "feed_forward_length", DENSE},
        {"num_experts", "expert_count", EXPERTS},
        {"num_experts_per_tok", "expert_used_count", EXPERTS},
        {"moe_intermediate_size", "expert_feed_forward_length", EXPERTS},
        {"shared_expert_intermediate_size", "expert_shared_feed_forward_length", EXPERTS},
        {"hc_count", "hyper_connection.count", STREAMS},
        {"hc_lowrank", "hyper_connection.low_rank", STREAMS},
        {"indexer_n_heads", "attention.indexer.head_count", INDEXER},
        {"indexer_head_dim", "attention.indexer.key_length", INDEXER},
        {"indexer_budget", "attention.indexer.top_k", INDEXER},
        {"ngram_size", "ple.ngram_size", NGRAM},
        {"heads_per_ngram", "ple.heads_per_ngram", NGRAM},
        {"ple_conv_kernel_size", "ple.conv_kernel", NGRAM},
        {"eos_token_id", "ple.eos_token_id", NGRAM},
    };
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        if (!(sizes[i].feature & features))
            continue;
        const cJSON *value = model_value(gguf, sizes[i].key);
        if (!cJSON_IsNumber(value))
            return error_set(err, ERROR_INVALID, "%s is missing or not a number", sizes[i].key);
        cJSON_AddItemToObject(config, sizes[i].name, cJSON_Duplicate(value, false));
    }
    return true;
}

static bool block_has(const struct gguf *gguf, int block, const char *start)
{
    size_t count = 0;
    char *prefix = string_format("blk.%d.%s", block, start);
    tensors_under(gguf->tensors, prefix, &count);
    free(prefix);
    return count;
}

/* A file that announces a draft layer and has none is often mended by hand, and half of that would drop a layer. */
static bool check_blocks(const struct gguf *gguf, int layers, struct error *err)
{
    if (!block_has(gguf, 0, ""))
        return error_set(err, ERROR_INVALID, "there is no tensor of blk.0; is this a lone draft head?");
    if (block_has(gguf, layers, "") && !block_has(gguf, layers, "nextn."))
        return error_set(err, ERROR_INVALID,
                         "block_count less nextn_predict_layers is %d, but blk.%d is a further layer and no draft head",
                         layers, layers);
    return true;
}

/* The tensors tell each layer's kind. */
static bool add_layers(cJSON *config, const struct gguf *gguf, struct error *err)
{
    const cJSON *drafts = model_value(gguf, "nextn_predict_layers");
    double count = model_number(gguf, "block_count") - (drafts ? cJSON_GetNumberValue(drafts) : 0);
    if (!(count >= 1 && count <= CONFIG_MAX_LAYERS))
        return error_set(err, ERROR_INVALID, "block_count must give 1 to %d layers", CONFIG_MAX_LAYERS);
    cJSON_AddItemToObject(config, "num_hidden_layers", json_new_integer((int)count));
    cJSON_AddItemToObject(config, "mtp_num_hidden_layers",
                          drafts ? cJSON_Duplicate(drafts, false) : json_new_integer(0));
    cJSON *types = cJSON_AddArrayToObject(config, "layer_types");
    for (int layer = 0; layer < (int)count; layer++)
        cJSON_AddItemToArray(
            types, cJSON_CreateString(block_has(gguf, layer, "attn_q_norm.") ? "full_attention" : "linear_attention"));
    return check_blocks(gguf, (int)count, err);
}

/* The ratio is given for each layer, or once for all. llama.cpp attends densely where it is 0. */
static bool add_indexer(cJSON *config, const struct gguf *gguf, struct error *err)
{
    const cJSON *ratios = model_value(gguf, "attention.compress_ratios"), *type = NULL;
    int64_t common = 0;
    int layer = 0;
    cJSON_ArrayForEach(type, json_get(config, "layer_types")) {
        const cJSON *own = cJSON_IsArray(ratios) ? cJSON_GetArrayItem(ratios, layer) : ratios;
        int64_t ratio = 0;
        if (strcmp(type->valuestring, "full_attention") == 0) {
            if (!json_to_integer(own, &ratio) || ratio < 1 || (common && ratio != common))
                return error_set(err, ERROR_UNSUPPORTED,
                                 "attention.compress_ratios must give all attention layers one ratio above 0, and "
                                 "does not for blk.%d",
                                 layer);
            common = ratio;
        }
        layer++;
    }
    cJSON_AddItemToObject(config, "indexer_compress_ratio", json_new_integer(common));
    cJSON_AddItemToObject(config, "indexer_kv_heads", json_new_integer(1));
    return true;
}

/* The hash's constants stay where they are, and are read as tensors. */
static bool add_ngram(cJSON *config, const struct gguf *gguf, struct error *err)
{
    const cJSON *layers = model_value(gguf, "ple.layers"), *sizes = model_value(gguf, "ple.head_vocab_sizes");
    int64_t layer = 0;
    if (!cJSON_IsArray(layers) || cJSON_GetArraySize(layers) != 1 || !json_to_integer(layers->child, &layer) ||
        layer < 0 || layer >= CONFIG_MAX_LAYERS)
        return error_set(err, ERROR_UNSUPPORTED, "ple.layers must list one layer");
    cJSON_AddItemToArray(cJSON_AddArrayToObject(config, "ple_layer_ids"), json_new_integer(layer + 1));

    double heads = (model_number(gguf, "ple.ngram_size") - 1) * model_number(gguf, "ple.heads_per_ngram");
    double width = heads * model_number(gguf, "embedding_length_per_layer_input");
    if (!(width >= 1 && width <= MAX_NORM_COLUMNS))
        return error_set(err, ERROR_UNSUPPORTED,
                         "embedding_length_per_layer_input, times the n-gram heads, must be from 1 to %d",
                         MAX_NORM_COLUMNS);
    cJSON_AddItemToObject(config, "ple_embed_dim", json_new_integer((int)width));
    cJSON_AddItemToObject(config, "ngram_vocab_size_base", cJSON_Duplicate(cJSON_GetArrayItem(sizes, 0), false));
    return true;
}

static const struct architecture *find_architecture(const struct gguf *gguf, struct error *err)
{
    for (size_t i = 0; i < sizeof architectures / sizeof *architectures; i++)
        if (json_has_text(gguf->metadata, "general.architecture", architectures[i].name))
            return &architectures[i];
    const char *name = json_get_string(gguf->metadata, "general.architecture");
    error_format(err, ERROR_UNSUPPORTED,
                 "general.architecture is '%s', and only qwen35, qwen35moe and qwen4exp are supported",
                 name ? name : "");
    return NULL;
}

/* Such a file has ordinary names, shapes and types, so only its keys show that it would run as noise. */
static bool check_not_rotated(const struct gguf *gguf, struct error *err)
{
    const char *start = "prism.hadamard.";
    const cJSON *value = NULL;
    cJSON_ArrayForEach(value, gguf->metadata) {
        if (strncmp(value->string, start, strlen(start)) == 0)
            return error_set(err, ERROR_UNSUPPORTED, "%s says that the weights are rotated, which is not supported",
                             value->string);
    }
    return true;
}

bool gguf_make_config(cJSON *config, const struct gguf *gguf, struct error *err)
{
    const struct architecture *architecture = find_architecture(gguf, err);
    if (!architecture || !check_not_rotated(gguf, err))
        return false;
    if (cJSON_IsFalse(model_value(gguf, "ssm.v_head_reordered")))
        return error_set(err, ERROR_UNSUPPORTED,
                         "ssm.v_head_reordered is false, and only llama.cpp's order is supported");
    const struct tensor *embedding = tensors_find(gguf->tensors, "token_embd.weight");
    if (!embedding)
        return error_set(err, ERROR_INVALID, "tensor token_embd.weight is missing");
    if (!cJSON_IsNumber(model_value(gguf, "rope.dimension_count")))
        return error_set(err, ERROR_INVALID, "rope.dimension_count is missing or not a number");

    cJSON_AddStringToObject(config, "model_type", architecture->model_type);
    cJSON_AddItemToObject(config, "vocab_size", json_new_integer(embedding->shape.sizes[0]));
    cJSON_AddBoolToObject(config, "tie_word_embeddings", !tensors_find(gguf->tensors, "output.weight"));
    cJSON_AddNumberToObject(config, "partial_rotary_factor",
                            model_number(gguf, "rope.dimension_count") / ATTENTION_HEAD_DIM);
    const char *scaling = cJSON_GetStringValue(model_value(gguf, "rope.scaling.type"));
    if (scaling && strcmp(scaling, "none") != 0)
        cJSON_AddStringToObject(cJSON_AddObjectToObject(config, "rope_scaling"), "type", scaling);

    unsigned features = architecture->features;
    if (features & STREAMS) {
        cJSON_AddStringToObject(config, "output_gate_type", "sigmoid"); /* No key says so. */
        features |= model_value(gguf, "ple.layers") ? NGRAM : 0;
    }
    return copy_sizes(config, gguf, features, err) && add_layers(config, gguf, err) &&
           (!(features & INDEXER) || add_indexer(config, gguf, err)) &&
           (!(features & NGRAM) || add_ngram(config, gguf, err));
}
