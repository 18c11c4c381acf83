/* Each quant_method has its own keys, so each has a check and a forecast. Any thread. */
#include "engine/checkpoint/quantization.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/gguf_blocks.h"

#define HEAD_MODULE "lm_head"

enum { DEFAULT_INT4_GROUP = 128, MAX_GROUP = 1 << 18 };

static const struct encoding PLAIN = {0};

struct encoding encoding_fp8(int group_rows, int group_columns)
{
    return (struct encoding){FORMAT_FP8, group_rows, group_columns, 8};
}

struct encoding encoding_nvfp4(void)
{
    return (struct encoding){FORMAT_NVFP4, 1, NVFP4_GROUP, 4 + 8.0F / NVFP4_GROUP};
}

struct encoding encoding_int4(int group_columns)
{
    float scale_bits = group_columns == WHOLE_SIDE ? 0 : 16.0F / (float)group_columns;
    return (struct encoding){FORMAT_INT4_G128, 1, group_columns, 4 + scale_bits};
}

struct quantization_method {
    const char *name;
    bool (*check)(const cJSON *settings, struct error *err);
    struct encoding (*expect)(const cJSON *settings, const char *module);
};

static int integer_or(const cJSON *object, const char *key, int absent)
{
    int64_t value = 0;
    return json_to_integer(json_get(object, key), &value) && llabs(value) <= MAX_GROUP ? (int)value : absent;
}

static const char *after(const char *text, const char *prefix)
{
    return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* As Python's re.match(). A pattern that does not compile matches nothing. */
static bool matches_regex(const char *pattern, const char *module)
{
    int status = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &status, &offset, NULL);
    if (!code)
        return false;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    status = pcre2_match(code, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return status >= 0;
}

/* The makers name modules by a regular expression, a glob, or some of the parts of a path. */
static bool names(const char *entry, const char *module)
{
    if (!entry || !entry[0])
        return false;
    if (after(entry, "re:"))
        return matches_regex(after(entry, "re:"), module);
    if (strchr(entry, '*'))
        return fnmatch(entry, module, 0) == 0;
    for (const char *at = strstr(module, entry); at; at = strstr(at + 1, entry)) {
        const char *end = at + strlen(entry);
        if ((at == module || at[-1] == '.') && (end[-1] == '.' || *end == '.' || *end == '\0'))
            return true;
    }
    return false;
}

/* The first item of a list, or member of an object, that names the module. */
static const cJSON *find_listed(const cJSON *object, const char *key, const char *module)
{
    const cJSON *list = json_get(object, key), *entry = NULL;
    cJSON_ArrayForEach(entry, list) {
        if (names(entry->string ? entry->string : cJSON_GetStringValue(entry), module))
            return entry;
    }
    return NULL;
}

/* `allowed` is like "a or b". An absent key passes. */
static bool check_word(const cJSON *object, const char *key, const char *allowed, struct error *err)
{
    const char *word = json_get_string(object, key);
    if (!word)
        return true;
    for (const char *at = allowed; at; at = after(strstr(at, " or "), " or "))
        if (strcspn(at, " ") == strlen(word) && strncasecmp(at, word, strlen(word)) == 0)
            return true;
    return error_set(err, ERROR_UNSUPPORTED, "%s is '%s', and only %s is supported", key, word, allowed);
}

static bool check_block(const cJSON *object, const char *key, struct error *err)
{
    const cJSON *sides = json_get(object, key), *side = NULL;
    cJSON_ArrayForEach(side, sides) {
        if (cJSON_GetNumberValue(side) != FP8_BLOCK)
            return error_set(err, ERROR_UNSUPPORTED, "%s must be [%d, %d]", key, FP8_BLOCK, FP8_BLOCK);
    }
    return true;
}

static bool check_fp8(const cJSON *settings, struct error *err)
{
    return check_word(settings, "fmt", "e4m3", err) && check_block(settings, "weight_block_size", err);
}

static struct encoding expect_fp8(const cJSON *settings, const char *module)
{
    if (strcmp(module, HEAD_MODULE) == 0 || find_listed(settings, "modules_to_not_convert", module) ||
        find_listed(settings, "ignored_layers", module))
        return PLAIN;
    return json_get(settings, "weight_block_size") ? encoding_fp8(FP8_BLOCK, FP8_BLOCK)
                                                   : encoding_fp8(WHOLE_SIDE, WHOLE_SIDE);
}

static bool check_modelopt(const cJSON *settings, struct error *err)
{
    const char *algorithms = "FP8 or FP8_PER_CHANNEL_PER_TOKEN or NVFP4 or W4A16_NVFP4 or MIXED_PRECISION";
    const cJSON *layers = json_get(settings, "quantized_layers"), *layer = NULL;
    cJSON_ArrayForEach(layer, layers) {
        if (layer->string && !check_word(layer, "quant_algo", algorithms, err))
            return error_wrap(err, "%s", layer->string);
    }
    return check_word(settings, "quant_algo", algorithms, err);
}

static struct encoding expect_modelopt(const cJSON *settings, const char *module)
{
    bool mixed = json_get(settings, "quantized_layers");
    const char *algorithm =
        json_get_string(mixed ? find_listed(settings, "quantized_layers", module) : settings, "quant_algo");
    if (!algorithm || find_listed(settings, "ignore", module) || find_listed(settings, "exclude_modules", module))
        return PLAIN;
    return strstr(algorithm, "NVFP4") ? encoding_nvfp4() : encoding_fp8(WHOLE_SIDE, WHOLE_SIDE);
}

static struct encoding int4_groups(const cJSON *object, int absent)
{
    int group = integer_or(object, "group_size", absent);
    return encoding_int4(group > 0 ? group : WHOLE_SIDE);
}

static bool check_compressed_weights(const cJSON *weights, struct error *err)
{
    int bits = integer_or(weights, "num_bits", 0);
    bool floats = json_has_text(weights, "type", "float");
    if (bits != 4 && !(bits == 8 && floats))
        return error_set(err, ERROR_UNSUPPORTED,
                         "num_bits is %d of type %s, and only FP8, NVFP4 and int4 are supported", bits,
                         floats ? "float" : "int");
    if (json_has_text(weights, "actorder", "group") || json_has_text(weights, "actorder", "dynamic") ||
        cJSON_IsTrue(json_get(weights, "actorder")))
        return error_set(err, ERROR_UNSUPPORTED, "actorder reorders the groups, and act-order is not supported");
    return check_block(weights, "block_structure", err);
}

static bool check_compressed(const cJSON *settings, struct error *err)
{
    const char *formats = "float-quantized or naive-quantized or pack-quantized or nvfp4-pack-quantized or "
                          "mixed-precision";
    if (cJSON_GetArraySize(json_get(settings, "transform_config")))
        return error_set(err, ERROR_UNSUPPORTED, "transform_config is set, and rotated weights are not supported");
    const cJSON *groups = json_get(settings, "config_groups"), *group = NULL;
    cJSON_ArrayForEach(group, groups) {
        const cJSON *weights = json_get(group, "weights");
        if (weights && !(check_compressed_weights(weights, err) && check_word(group, "format", formats, err)))
            return error_wrap(err, "%s", group->string ? group->string : "config_groups");
    }
    return check_word(settings, "format", formats, err) &&
           check_word(json_get(settings, "sparsity_config"), "format", "dense", err);
}

/* Here a module's name does not stand for those inside it. */
static bool lists_exactly(const cJSON *object, const char *key, const char *module)
{
    const cJSON *list = json_get(object, key), *entry = NULL;
    cJSON_ArrayForEach(entry, list) {
        const char *text = cJSON_GetStringValue(entry);
        if (after(text, "re:") ? names(text, module) : text && strcmp(text, module) == 0)
            return true;
    }
    return false;
}

/* Of the first group that has the target. */
static const cJSON *targeted_weights(const cJSON *settings, const char *target)
{
    const cJSON *groups = json_get(settings, "config_groups"), *group = NULL;
    cJSON_ArrayForEach(group, groups) {
        if (find_listed(group, "targets", target))
            return json_get(group, "weights");
    }
    return NULL;
}

static struct encoding expect_compressed(const cJSON *settings, const char *module)
{
    const cJSON *named = targeted_weights(settings, module),
                *weights = named ? named : targeted_weights(settings, "Linear");
    if (!weights || lists_exactly(settings, "ignore", module))
        return PLAIN;
    if (!json_has_text(weights, "type", "float"))
        return int4_groups(weights, WHOLE_SIDE);
    if (integer_or(weights, "num_bits", 0) == 4)
        return encoding_nvfp4();
    return json_get(weights, "block_structure") ? encoding_fp8(FP8_BLOCK, FP8_BLOCK)
                                                : encoding_fp8(WHOLE_SIDE, WHOLE_SIDE);
}

static bool check_bits(const cJSON *settings, struct error *err)
{
    int bits = integer_or(settings, "bits", 4);
    return bits == 4 || error_set(err, ERROR_UNSUPPORTED, "bits is %d, and only 4 is supported", bits);
}

static bool check_gptq(const cJSON *settings, struct error *err)
{
    if (cJSON_IsTrue(json_get(settings, "desc_act")) && !cJSON_IsTrue(json_get(settings, "static_groups")) &&
        int4_groups(settings, DEFAULT_INT4_GROUP).group_columns != WHOLE_SIDE)
        return error_set(err, ERROR_UNSUPPORTED, "desc_act is true, and act-order is not supported");
    if (json_get(settings, "rotation"))
        return error_set(err, ERROR_UNSUPPORTED, "rotation is set, and rotated weights are not supported");
    return check_bits(settings, err) && check_word(settings, "checkpoint_format", "gptq or gptq_v2", err) &&
           check_word(settings, "format", "gptq or gptq_v2", err);
}

static bool check_awq(const cJSON *settings, struct error *err)
{
    return check_bits(settings, err) && check_word(settings, "version", "gemm", err);
}

static bool check_auto_round(const cJSON *settings, struct error *err)
{
    if (!json_get_string(settings, "packing_format"))
        return error_set(err, ERROR_INVALID, "packing_format is missing");
    return check_bits(settings, err) && check_word(settings, "data_type", "int", err) &&
           check_word(settings, "packing_format", "auto_round:auto_gptq or auto_round:auto_awq", err);
}

static struct encoding expect_int4(const cJSON *settings, const char *module)
{
    const cJSON *rules = json_get(settings, "dynamic"), *rule = NULL;
    cJSON_ArrayForEach(rule, rules) {
        if (after(rule->string, "-:") && matches_regex(after(rule->string, "-:"), module))
            return PLAIN;
    }
    if ((strcmp(module, HEAD_MODULE) == 0 && !cJSON_IsTrue(json_get(settings, HEAD_MODULE))) ||
        find_listed(settings, "modules_to_not_convert", module) ||
        integer_or(find_listed(settings, "extra_config", module), "bits", 4) != 4)
        return PLAIN;
    return int4_groups(settings, DEFAULT_INT4_GROUP);
}

static const struct quantization_method methods[] = {
    {"fp8", check_fp8, expect_fp8},
    {"modelopt", check_modelopt, expect_modelopt},
    {"compressed-tensors", check_compressed, expect_compressed},
    {"gptq", check_gptq, expect_int4},
    {"awq", check_awq, expect_int4},
    {"auto-round", check_auto_round, expect_int4},
};

static bool read_method(struct quantization *quantization, struct error *err)
{
    const cJSON *settings = quantization->settings;
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++)
        if (json_has_text(settings, "quant_method", methods[i].name))
            quantization->method = &methods[i];
    const char *name = json_get_string(settings, "quant_method");
    if (!quantization->method)
        return error_set(err, ERROR_UNSUPPORTED,
                         "quant_method is '%s', and only fp8, modelopt, compressed-tensors, gptq, awq and auto-round "
                         "are supported",
                         name ? name : "");
    quantization->zeros_less_one =
        !json_has_text(settings, "checkpoint_format", "gptq_v2") && !json_has_text(settings, "format", "gptq_v2");
    quantization->asymmetric = cJSON_IsFalse(json_get(settings, "sym"));
    return quantization->method->check(settings, err);
}

static bool read_settings(struct quantization *quantization, const cJSON *root, struct error *err)
{
    if (json_get(root, "quantization"))
        return error_set(err, ERROR_UNSUPPORTED, "quantization is set as MLX does it, and MLX files are not supported");
    quantization->settings = json_get(root, "quantization_config");
    quantization->nested = json_get(root, "text_config");
    if (!quantization->settings)
        quantization->settings = json_get(json_get(root, "text_config"), "quantization_config");
    return !quantization->settings || read_method(quantization, err) || error_wrap(err, "quantization_config");
}

bool quantization_check(const cJSON *root, struct error *err)
{
    return read_settings(&(struct quantization){0}, root, err);
}

bool quantization_open(struct quantization *quantization, const char *folder, struct error *err)
{
    char *path = string_format("%s/config.json", folder);
    *quantization = (struct quantization){.root = folder_read_json(folder, "config.json", err)};
    bool ok =
        quantization->root && (read_settings(quantization, quantization->root, err) || error_wrap(err, "%s", path));
    free(path);
    if (!ok)
        quantization_close(quantization);
    return ok;
}

bool quantization_named(struct quantization *quantization, const char *name, struct error *err)
{
    const struct block_type *type = block_type_named(name);
    *quantization = (struct quantization){.names_all = type};
    if (type)
        quantization->named = block_type_encoding(type);
    else if (strcasecmp(name, "FP8") == 0)
        quantization->named = encoding_fp8(FP8_BLOCK, FP8_BLOCK);
    else if (strcasecmp(name, "NVFP4") == 0)
        quantization->named = encoding_nvfp4();
    else if (strcasecmp(name, "int4") == 0)
        quantization->named = encoding_int4(DEFAULT_INT4_GROUP);
    else if (strcasecmp(name, "BF16") != 0)
        return error_set(err, ERROR_INVALID,
                         "no format is called '%s'; there are BF16, FP8, NVFP4, int4, " GGUF_BLOCK_TYPES, name);
    return true;
}

void quantization_close(struct quantization *quantization)
{
    cJSON_Delete(quantization->root);
    tensors_close(quantization->gguf);
    *quantization = (struct quantization){0};
}

static struct encoding expect_gguf(const struct tensors *gguf, const char *module)
{
    char *name = string_format("%s.weight", module);
    const struct tensor *tensor = tensors_find(gguf, name);
    const struct block_type *type = tensor ? block_type_named(tensor->dtype) : NULL;
    free(name);
    return type ? block_type_encoding(type) : PLAIN;
}

struct encoding quantization_expect(const struct quantization *quantization, const char *module)
{
    if (quantization->gguf)
        return expect_gguf(quantization->gguf, module);
    if (quantization->only_experts)
        return fnmatch("*.mlp.*", module, 0) == 0 && !strstr(module, "shared_expert") ? quantization->named : PLAIN;
    if (quantization->names_all)
        return quantization->named;
    if (fnmatch("*embed_tokens", module, 0) == 0)
        return PLAIN;
    if (quantization->method)
        return quantization->method->expect(quantization->settings, module);
    bool spared = strcmp(module, HEAD_MODULE) == 0 || fnmatch("*.in_proj_[ab]", module, 0) == 0 ||
                  strstr(module, "hyper_connection") || strstr(module, ".indexer.");
    return spared ? PLAIN : quantization->named;
}
