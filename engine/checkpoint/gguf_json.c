/* Restates a GGUF file's metadata as the JSON files of a folder, so that one set of readers checks both. Any thread. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"
#include "engine/checkpoint/gguf.h"

enum token_type { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 };

/* Moves the value, if there is one. */
static void move(cJSON *to, const char *name, struct gguf *gguf, const char *key)
{
    cJSON_AddItemToObject(to, name, cJSON_DetachItemFromObjectCaseSensitive(gguf->metadata, key));
}

static bool require_text(const struct gguf *gguf, const char *key, const char *text, struct error *err)
{
    const char *found = json_get_string(gguf->metadata, key);
    return json_has_text(gguf->metadata, key, text) ||
           error_set(err, ERROR_UNSUPPORTED, "%s is '%s', and only %s is supported", key, found ? found : "", text);
}

static void make_generation_config(cJSON *config, struct gguf *gguf)
{
    move(config, "eos_token_id", gguf, "tokenizer.ggml.eos_token_id");
    move(config, "temperature", gguf, "general.sampling.temp");
    move(config, "top_k", gguf, "general.sampling.top_k");
    move(config, "top_p", gguf, "general.sampling.top_p");
    move(config, "min_p", gguf, "general.sampling.min_p");
    move(config, "repetition_penalty", gguf, "general.sampling.penalty_repeat");
}

static void add_spelling(cJSON *config, const char *name, const struct gguf *gguf, const char *key)
{
    int64_t id = 0;
    if (json_to_integer(json_get(gguf->metadata, key), &id) && id <= INT32_MAX && id >= 0) {
        const cJSON *token = cJSON_GetArrayItem(json_get(gguf->metadata, "tokenizer.ggml.tokens"), (int)id);
        cJSON_AddItemToObject(config, name, cJSON_Duplicate(token, false));
    }
}

static void make_tokenizer_config(cJSON *config, struct gguf *gguf)
{
    add_spelling(config, "eos_token", gguf, "tokenizer.ggml.eos_token_id");
    add_spelling(config, "pad_token", gguf, "tokenizer.ggml.padding_token_id");
    move(config, "add_bos_token", gguf, "tokenizer.ggml.add_bos_token");
    move(config, "add_eos_token", gguf, "tokenizer.ggml.add_eos_token");
    move(config, "chat_template", gguf, "tokenizer.chat_template");
}

static bool add_tokens(cJSON *vocab, cJSON *added, const struct gguf *gguf, struct error *err)
{
    const cJSON *tokens = json_get(gguf->metadata, "tokenizer.ggml.tokens"), *token = NULL;
    const cJSON *type = cJSON_GetArrayItem(json_get(gguf->metadata, "tokenizer.ggml.token_type"), 0);
    int id = 0;
    cJSON_ArrayForEach(token, tokens) {
        int64_t kind = 0;
        if (!cJSON_IsString(token) || !type || !json_to_integer(type, &kind))
            return error_set(err, ERROR_INVALID, "token %d lacks its text or its type", id);
        if (kind == TOKEN_NORMAL) {
            cJSON_AddItemToObject(vocab, token->valuestring, json_new_integer(id));
        } else if (kind == TOKEN_CONTROL || kind == TOKEN_USER_DEFINED) {
            cJSON *entry = cJSON_CreateObject();
            cJSON_AddItemToObject(entry, "id", json_new_integer(id));
            cJSON_AddStringToObject(entry, "content", token->valuestring);
            cJSON_AddBoolToObject(entry, "special", kind == TOKEN_CONTROL);
            cJSON_AddItemToArray(added, entry);
        } else if (kind != TOKEN_UNUSED) {
            return error_set(err, ERROR_UNSUPPORTED, "token %d is of type %d, which is not supported", id, (int)kind);
        }
        type = type->next;
        id++;
    }
    return true;
}

/* What tokenizer.ggml.pre stands for. "qwen2" differs in that combining marks are no letters. */
static cJSON *make_pipeline(const struct gguf *gguf, struct error *err)
{
    bool older = json_has_text(gguf->metadata, "tokenizer.ggml.pre", "qwen2");
    if (!older && !require_text(gguf, "tokenizer.ggml.pre", "qwen35", err))
        return NULL;
    const char *marks = older ? "" : "\\\\p{M}";
    char *text =
        string_format("{\"normalizer\": {\"type\": \"NFC\"}, \"decoder\": {\"type\": \"ByteLevel\"},"
                      " \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": ["
                      "  {\"type\": \"Split\", \"behavior\": \"Isolated\", \"pattern\": {\"Regex\": \""
                      "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?[\\\\p{L}%s]+|\\\\p{N}|"
                      " ?[^\\\\s\\\\p{L}%s\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+\"}},"
                      "  {\"type\": \"ByteLevel\", \"use_regex\": false}]}}",
                      marks, marks);
    cJSON *pipeline = json_parse(text, strlen(text), err);
    free(text);
    return pipeline;
}

static bool add_model(cJSON *tokenizer, struct gguf *gguf, struct error *err)
{
    cJSON *model = cJSON_AddObjectToObject(tokenizer, "model");
    cJSON_AddStringToObject(model, "type", "BPE");
    move(model, "merges", gguf, "tokenizer.ggml.merges");
    return require_text(gguf, "tokenizer.ggml.model", "gpt2", err) &&
           add_tokens(cJSON_AddObjectToObject(model, "vocab"), cJSON_AddArrayToObject(tokenizer, "added_tokens"), gguf,
                      err);
}

static bool make(cJSON **root, struct gguf *gguf, const char *name, struct error *err)
{
    if (strcmp(name, "tokenizer.json") == 0) {
        *root = make_pipeline(gguf, err);
        return *root && add_model(*root, gguf, err);
    }
    *root = cJSON_CreateObject();
    if (strcmp(name, "config.json") == 0)
        return gguf_make_config(*root, gguf, err);
    (strcmp(name, "tokenizer_config.json") == 0 ? make_tokenizer_config : make_generation_config)(*root, gguf);
    return true;
}

cJSON *gguf_make_json(const char *path, const char *name, struct error *err)
{
    struct gguf gguf;
    cJSON *root = NULL;
    bool ok = gguf_open(&gguf, path, err) && (make(&root, &gguf, name, err) || error_wrap(err, "%s", path));
    gguf_close(&gguf);
    if (ok)
        return root;
    cJSON_Delete(root);
    return NULL;
}
