/* Reads config.json, nested or flat, and refuses what the forward pass would compute wrongly. Any thread. */
#include "engine/checkpoint/config.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/check.h"
#include "engine/checkpoint/config_keys.h"
#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/quantization.h"

/* What transformers assumes where a key is absent. */
enum { DEFAULT_ATTENTION_INTERVAL = 4 };
static const double DEFAULT_ROTARY_FACTOR = 0.25;
static const double DEFAULT_EPSILON = 1e-6;

static bool is_text(const cJSON *node, const char *text)
{
    return cJSON_IsString(node) && strcmp(node->valuestring, text) == 0;
}

/* A member of `first`, or else of `second`. */
static const cJSON *get_either(const cJSON *first, const cJSON *second, const char *key)
{
    const cJSON *node = json_get(first, key);
    return node ? node : json_get(second, key);
}

bool config_read_count(const cJSON *object, const char *key, int most, int *count, struct error *err)
{
    const cJSON *node = json_get(object, key);
    int64_t value = 0;
    if (!node)
        return error_set(err, ERROR_INVALID, "%s is missing", key);
    if (!json_to_integer(node, &value) || value < 1 || value > most)
        return error_set(err, ERROR_INVALID, "%s must be a whole number from 1 to %d", key, most);
    *count = (int)value;
    return true;
}

static bool has_parts(const cJSON *root)
{
    const cJSON *type = json_get(root, "model_type");
    return is_text(type, "qwen4_exp") || is_text(type, "qwen4_exp_text");
}

static bool is_mixture(const cJSON *root)
{
    const cJSON *type = json_get(root, "model_type");
    return is_text(type, "qwen3_5_moe") || is_text(type, "qwen3_5_moe_text") || has_parts(root);
}

static bool check_family(const cJSON *root, struct error *err)
{
    const char *type = json_get_string(root, "model_type");
    if (!type)
        return error_set(err, ERROR_INVALID, "model_type is missing");
    if (strcmp(type, "qwen3_5") != 0 && strcmp(type, "qwen3_5_text") != 0 && !is_mixture(root))
        return error_set(err, ERROR_UNSUPPORTED,
                         "model_type '%s' is another family; deltad runs Qwen3.5, 3.6 and 3.8 (qwen3_5, qwen4_exp)",
                         type);
    return true;
}

/* The kernels are built for these. */
static bool check_head_sizes(const cJSON *text, struct error *err)
{
    static const struct {
        const char *key;
        int size;
    } fixed[] = {
        {"head_dim", ATTENTION_HEAD_DIM},
        {"linear_key_head_dim", DELTANET_HEAD_DIM},
        {"linear_value_head_dim", DELTANET_HEAD_DIM},
        {"linear_conv_kernel_dim", CONV_WIDTH},
    };
    for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++) {
        int size = 0;
        if (!config_read_count(text, fixed[i].key, MAX_WIDTH, &size, err))
            return false;
        if (size != fixed[i].size)
            return error_set(err, ERROR_UNSUPPORTED, "%s is %d, and only %d is supported", fixed[i].key, size,
                             fixed[i].size);
    }
    return true;
}

static bool check_variants(const cJSON *text, struct error *err)
{
    const cJSON *activation = json_get(text, "hidden_act");
    if (activation && !is_text(activation, "silu") && !is_text(activation, "swish"))
        return error_set(err, ERROR_UNSUPPORTED, "hidden_act must be silu");
    const cJSON *bias = json_get(text, "attention_bias");
    if (bias && !cJSON_IsFalse(bias))
        return error_set(err, ERROR_UNSUPPORTED, "attention_bias is set, and biases are not supported");
    if (cJSON_IsFalse(json_get(text, "attn_output_gate")))
        return error_set(err, ERROR_UNSUPPORTED, "attn_output_gate is false, and only gated attention is supported");
    return true;
}

static bool read_sizes(struct config *config, const cJSON *text, struct error *err)
{
    return config_read_count(text, "num_hidden_layers", CONFIG_MAX_LAYERS, &config->layer_count, err) &&
           config_read_count(text, "vocab_size", MAX_VOCAB, &config->vocab_size, err) &&
           config_read_count(text, "max_position_embeddings", MAX_POSITIONS, &config->max_positions, err) &&
           config_read_count(text, "num_attention_heads", MAX_HEADS, &config->query_heads, err) &&
           config_read_count(text, "num_key_value_heads", MAX_HEADS, &config->kv_heads, err) &&
           config_read_count(text, "linear_num_key_heads", MAX_HEADS, &config->key_heads, err) &&
           config_read_count(text, "linear_num_value_heads", MAX_HEADS, &config->value_heads, err);
}

bool config_read_multiple(const cJSON *object, const char *key, int most, int multiple, int *width, struct error *err)
{
    return config_read_count(object, key, most, width, err) &&
           (*width % multiple == 0 ||
            error_set(err, ERROR_UNSUPPORTED, "%s (%d) must be a multiple of %d", key, *width, multiple));
}

static bool read_dense(struct config *config, const cJSON *text, struct error *err)
{
    return config_read_multiple(text, "hidden_size", MAX_WIDTH, CONFIG_WIDTH_MULTIPLE, &config->hidden, err) &&
           config_read_multiple(text, "intermediate_size", MAX_FFN, CONFIG_WIDTH_MULTIPLE, &config->ffn, err);
}

static bool read_mixture(struct config *config, const cJSON *text, struct error *err)
{
    int shared = 0;
    if (!config_read_multiple(text, "hidden_size", MAX_WIDTH, 2 * CONFIG_WIDTH_MULTIPLE, &config->hidden, err) ||
        !config_read_multiple(text, "moe_intermediate_size", MAX_WIDTH, CONFIG_WIDTH_MULTIPLE, &config->ffn, err) ||
        !config_read_count(text, "shared_expert_intermediate_size", MAX_WIDTH, &shared, err) ||
        !config_read_count(text, "num_experts", MAX_EXPERTS, &config->experts, err) ||
        !config_read_count(text, "num_experts_per_tok", MIN(config->experts, MAX_CHOSEN_EXPERTS),
                           &config->chosen_experts, err))
        return false;
    if (shared != config->ffn)
        return error_set(err, ERROR_UNSUPPORTED,
                         "shared_expert_intermediate_size (%d) must equal moe_intermediate_size (%d)", shared,
                         config->ffn);
    if (cJSON_IsFalse(json_get(text, "norm_topk_prob")))
        return error_set(err, ERROR_UNSUPPORTED, "norm_topk_prob is false, and only normalised routing is supported");
    if (cJSON_GetArraySize(json_get(text, "mlp_only_layers")))
        return error_set(err, ERROR_UNSUPPORTED,
                         "mlp_only_layers lists dense layers, and every layer must have experts");
    return true;
}

static bool check_sizes(const struct config *config, struct error *err)
{
    if (config->hidden > MAX_NORM_COLUMNS)
        return error_set(err, ERROR_UNSUPPORTED, "hidden_size is %d, and at most %d is supported", config->hidden,
                         MAX_NORM_COLUMNS);
    if (config->query_heads % config->kv_heads || config->query_heads / config->kv_heads > MAX_QUERY_GROUP)
        return error_set(err, ERROR_UNSUPPORTED,
                         "num_attention_heads (%d) must be 1 to %d times num_key_value_heads (%d)", config->query_heads,
                         MAX_QUERY_GROUP, config->kv_heads);
    if (config->value_heads % config->key_heads)
        return error_set(err, ERROR_INVALID,
                         "linear_num_value_heads (%d) must be a multiple of linear_num_key_heads (%d)",
                         config->value_heads, config->key_heads);
    return true;
}

static bool read_listed_layers(struct config *config, const cJSON *types, bool sparse, struct error *err)
{
    if (!cJSON_IsArray(types) || cJSON_GetArraySize(types) != config->layer_count)
        return error_set(err, ERROR_INVALID, "layer_types must list num_hidden_layers (%d) layers",
                         config->layer_count);
    int layer = 0;
    const cJSON *type = NULL;
    cJSON_ArrayForEach(type, types) {
        bool attention = is_text(type, "full_attention") || (sparse && is_text(type, "qwen_sparse_attention"));
        if (!attention && !is_text(type, "linear_attention"))
            return error_set(err, ERROR_UNSUPPORTED, "layer_types[%d] must be linear_attention or full_attention",
                             layer);
        config->layer_kinds[layer++] = attention ? LAYER_ATTENTION : LAYER_DELTANET;
    }
    return true;
}

static bool read_periodic_layers(struct config *config, const cJSON *text, struct error *err)
{
    const char *key = "full_attention_interval";
    int interval = DEFAULT_ATTENTION_INTERVAL;
    if (json_get(text, key) && !config_read_count(text, key, CONFIG_MAX_LAYERS, &interval, err))
        return false;
    config_attend_every(config, interval);
    return true;
}

static bool read_layers(struct config *config, const cJSON *text, bool sparse, struct error *err)
{
    const cJSON *types = json_get(text, "layer_types");
    if (!(types ? read_listed_layers(config, types, sparse, err) : read_periodic_layers(config, text, err)))
        return false;
    if (!config_count_layers(config, LAYER_ATTENTION) || !config_count_layers(config, LAYER_DELTANET))
        return error_set(err, ERROR_UNSUPPORTED, "layer_types must hold both linear_attention and full_attention");
    return true;
}

/* NaN, which fails every range check, if the node is something else than a number. */
static double number_or(const cJSON *node, double absent)
{
    return node ? cJSON_GetNumberValue(node) : absent;
}

static bool check_rope_type(const cJSON *text, const char *key, struct error *err)
{
    const cJSON *rope = json_get(text, key);
    const cJSON *type = json_get(rope, "rope_type") ? json_get(rope, "rope_type") : json_get(rope, "type");
    if (type && !is_text(type, "default"))
        return error_set(err, ERROR_UNSUPPORTED, "%s asks for RoPE scaling '%s', which is not supported yet", key,
                         cJSON_IsString(type) ? type->valuestring : "?");
    return true;
}

static bool read_rope(struct config *config, const cJSON *text, struct error *err)
{
    if (!check_rope_type(text, "rope_parameters", err) || !check_rope_type(text, "rope_scaling", err))
        return false;
    const cJSON *rope = json_get(text, "rope_parameters");
    double factor = number_or(get_either(rope, text, "partial_rotary_factor"), DEFAULT_ROTARY_FACTOR);
    if (factor * ATTENTION_HEAD_DIM != ROTARY_DIM)
        return error_set(err, ERROR_UNSUPPORTED, "partial_rotary_factor must be %g",
                         (double)ROTARY_DIM / ATTENTION_HEAD_DIM);
    config->rope_theta = (float)number_or(get_either(rope, text, "rope_theta"), NAN);
    if (!isfinite(config->rope_theta) || config->rope_theta <= 1)
        return error_set(err, ERROR_INVALID, "rope_theta must be a number above 1");
    return true;
}

static bool read_options(struct config *config, const cJSON *root, const cJSON *text, struct error *err)
{
    config->epsilon = (float)number_or(json_get(text, "rms_norm_eps"), DEFAULT_EPSILON);
    if (!(config->epsilon > 0 && config->epsilon < 1))
        return error_set(err, ERROR_INVALID, "rms_norm_eps must be a number between 0 and 1");

    const cJSON *gate = json_get(text, "output_gate_type");
    config->output_gate = is_text(gate, "sigmoid") ? GATE_SIGMOID : GATE_SILU;
    if (gate && config->output_gate == GATE_SILU && !is_text(gate, "swish") && !is_text(gate, "silu"))
        return error_set(err, ERROR_UNSUPPORTED, "output_gate_type must be swish or sigmoid");

    const cJSON *tied = get_either(root, text, "tie_word_embeddings");
    if (tied && !cJSON_IsBool(tied))
        return error_set(err, ERROR_INVALID, "tie_word_embeddings must be true or false");
    config->tied_head = cJSON_IsTrue(tied);
    config->mtp = number_or(json_get(text, "mtp_num_hidden_layers"), 0) > 0;
    return true;
}

bool config_from_json(struct config *config, const cJSON *root, struct error *err)
{
    const cJSON *nested = json_get(root, "text_config");
    const cJSON *text = nested ? nested : root;
    *config = (struct config){0};
    return check_family(root, err) && quantization_check(root, err) && check_head_sizes(text, err) &&
           check_variants(text, err) && check_rope_type(root, "rope_scaling", err) && read_sizes(config, text, err) &&
           (is_mixture(root) ? read_mixture : read_dense)(config, text, err) && check_sizes(config, err) &&
           read_layers(config, text, has_parts(root), err) && read_rope(config, text, err) &&
           read_options(config, root, text, err) && (!has_parts(root) || config_read_parts(config, text, err));
}

bool config_read(struct config *config, const char *folder, struct error *err)
{
    if (!folder_check(folder, err))
        return false;
    char *path = string_format("%s/config.json", folder);
    cJSON *root = folder_read_json(folder, "config.json", err);
    bool ok = root && (config_from_json(config, root, err) || error_wrap(err, "%s", path));
    cJSON_Delete(root);
    free(path);
    return ok;
}

bool checkpoint_check(const char *folder, struct error *err)
{
    struct config config;
    return config_read(&config, folder, err);
}

struct workload config_workload(const struct config *config, int rows)
{
    return (struct workload){
        .rows = rows,
        .segments = 1,
        .tiles = howmany(rows, TILE_ROWS),
        .logit_rows = 1,
        .hidden = config->hidden,
        .ffn = config->ffn,
        .experts = config->experts,
        .chosen_experts = config->chosen_experts,
        .expert_width = config->experts ? config->ffn : 0,
        .key_heads = config->key_heads,
        .value_heads = config->value_heads,
        .query_heads = config->query_heads,
        .kv_heads = config->kv_heads,
        .indexer = config->indexer,
        .max_pages = howmany(rows, PAGE_TOKENS),
        .vocab_size = config->vocab_size,
        .quantised = config->quantised || config->mtp,
        .fp8_input = config->quantised,
    };
}

double config_layer_products(const struct config *config)
{
    int deltanets = config_count_layers(config, LAYER_DELTANET), attentions = config->layer_count - deltanets;
    double widths = 3.0 * config_active_ffn(config) * config->layer_count +
                    (double)deltanets * (config_deltanet_inputs(config) + config->value_heads * DELTANET_HEAD_DIM) +
                    (double)attentions * (config_attention_inputs(config) + config->query_heads * ATTENTION_HEAD_DIM);
    double blends = 2.0 * config->layer_count * 2 * config->stream_rank * config->streams;
    return (widths + blends) * config->hidden;
}

double config_attention_parity(const struct config *config)
{
    const double attention_efficiency = 0.75; /* its arithmetic rate, over that of a large matmul */
    const struct indexer_shape *indexer = &config->indexer;
    double products = config_layer_products(config), layers = config_count_layers(config, LAYER_ATTENTION);
    double attending = 2.0 * config->query_heads * ATTENTION_HEAD_DIM * layers; /* for each position */
    if (!indexer->chosen)
        return attention_efficiency * products / attending;
    /* Beyond its budget, only the scoring of groups grows. */
    double scoring = (double)indexer->heads * indexer->dim / indexer->group_tokens * layers;
    return (attention_efficiency * products + attending * indexer->chosen * indexer->group_tokens) / scoring;
}
