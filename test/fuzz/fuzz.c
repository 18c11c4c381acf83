#include "test/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/log.h"
#include "engine/base/utf8.h"

static struct tokenizer *tokenizer;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    log_set_level(LOG_LEVEL_ERROR);
    struct error err;
    tokenizer = tokenizer_open(FUZZ_MODEL, &err);
    if (!tokenizer) {
        log_error("%s; run this from the repository's root", err.message);
        exit(EXIT_FAILURE);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_one((const char *)data, size);
    return 0;
}

void fuzz_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

void require_explained(const struct error *err)
{
    require(err->kind == ERROR_INVALID || err->kind == ERROR_UNSUPPORTED || err->kind == ERROR_TOO_LONG ||
            err->kind == ERROR_NOT_FOUND);
    require(err->message[0]);
}

void require_utf8(const char *bytes, size_t length)
{
    require(utf8_valid_length(bytes, length) == length);
}

void require_json(const char *bytes, size_t length)
{
    struct error err;
    cJSON *tree = json_parse(bytes, length, &err);
    if (!tree)
        fprintf(stderr, "%s:\n%.*s\n", err.message, (int)length, bytes);
    require(tree);
    require_utf8(bytes, length);
    cJSON_Delete(tree);
}

void require_same(const struct buffer *a, const struct buffer *b)
{
    bool same = a->length == b->length && memcmp(buffer_text(a), buffer_text(b), a->length) == 0;
    if (!same)
        fprintf(stderr, "one:\n%s\nthe other:\n%s\n", buffer_text(a), buffer_text(b));
    require(same);
}

cJSON *fuzz_parse_object(const char *bytes, size_t length)
{
    struct error err;
    cJSON *tree = json_parse(bytes, length, &err);
    if (cJSON_IsObject(tree))
        return tree;
    cJSON_Delete(tree);
    return NULL;
}

bool fuzz_switch(const cJSON *object, const char *key)
{
    return cJSON_IsTrue(json_get(object, key));
}

const cJSON *fuzz_array(const cJSON *object, const char *key)
{
    return cJSON_IsArray(json_get(object, key)) ? json_get(object, key) : NULL;
}

int fuzz_count(const cJSON *object, const char *key, int most)
{
    int64_t value;
    return json_to_integer(json_get(object, key), &value) && value >= 0 && value <= most ? (int)value : 0;
}

const struct tokenizer *fuzz_tokenizer(void)
{
    return tokenizer;
}

static void append_text(const char *held, struct token_list *tokens)
{
    struct error err;
    struct buffer text = {0};
    json_append_string(&text, held);
    require(tokenizer_encode(tokenizer, buffer_text(&text), text.length, tokens, &err));
    buffer_free(&text);
}

void fuzz_read_tokens(const cJSON *pieces, struct token_list *tokens)
{
    const cJSON *piece;
    cJSON_ArrayForEach(piece, pieces) {
        int64_t id;
        if (cJSON_IsString(piece))
            append_text(piece->valuestring, tokens);
        else if (json_to_integer(piece, &id) && id >= 0 && id < tokenizer_size(tokenizer))
            token_list_append(tokens, (int32_t)id);
    }
}
