/* Encoding: cut out the added tokens, normalize the text between them, split it into words and merge within each. */
#include "engine/tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"
#include "engine/tokenizer/nfc.h"
#include "engine/tokenizer/parts.h"

/* Positions within a word are 32 bits, and normalizing can triple its length. */
enum { MAX_TEXT_BYTES = INT32_MAX / 4 };

struct encoding {
    const struct tokenizer *tokenizer;
    bool escaped;
    struct buffer unescaped, normalized;
    struct bpe_workspace workspace;
    struct token_list *tokens;
};

void token_list_append(struct token_list *tokens, int32_t id)
{
    tokens->ids = memory_grow(tokens->ids, &tokens->capacity, tokens->count + 1, sizeof *tokens->ids);
    tokens->ids[tokens->count++] = id;
}

bool token_list_has(const struct token_list *tokens, int32_t id)
{
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] == id)
            return true;
    return false;
}

static void encode_word(void *context, const char *word, size_t length)
{
    struct encoding *encoding = context;
    bpe_encode(&encoding->tokenizer->bpe, &encoding->workspace, word, (int32_t)length, encoding->tokens);
}

static bool encode_ordinary(struct encoding *encoding, const char *text, size_t length, struct error *err)
{
    if (!length)
        return true;
    if (encoding->escaped) {
        buffer_truncate(&encoding->unescaped, 0);
        tokenizer_unescape(text, length, &encoding->unescaped);
        text = buffer_text(&encoding->unescaped);
        length = encoding->unescaped.length;
    }
    if (encoding->tokenizer->normalizes) {
        buffer_truncate(&encoding->normalized, 0);
        nfc_append(&encoding->normalized, text, length);
        text = encoding->normalized.data;
        length = encoding->normalized.length;
    }
    return splitter_run(encoding->tokenizer->splitter, text, length, encode_word, encoding, err);
}

static bool encode_text(struct encoding *encoding, const char *text, size_t length, struct error *err)
{
    size_t start = 0;
    for (size_t at = 0; at < length;) {
        size_t matched;
        int32_t id = vocabulary_match_added(&encoding->tokenizer->vocabulary, text + at, length - at, &matched);
        if (id < 0) {
            at++;
            continue;
        }
        if (!encode_ordinary(encoding, text + start, at - start, err))
            return false;
        token_list_append(encoding->tokens, id);
        at += matched;
        start = at;
    }
    return encode_ordinary(encoding, text + start, length - start, err);
}

static bool encode(struct encoding encoding, const char *text, size_t length, struct error *err)
{
    if (length > MAX_TEXT_BYTES)
        return error_set(err, ERROR_TOO_LONG, "the text has %zu bytes; the tokenizer takes %d", length, MAX_TEXT_BYTES);
    size_t valid = utf8_valid_length(text, length);
    if (valid < length)
        return error_set(err, ERROR_INVALID, "the text is not UTF-8 at byte %zu", valid);

    bool encoded = encode_text(&encoding, text, length, err);
    buffer_free(&encoding.unescaped);
    buffer_free(&encoding.normalized);
    bpe_workspace_free(&encoding.workspace);
    return encoded;
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length, struct token_list *tokens,
                      struct error *err)
{
    return encode((struct encoding){.tokenizer = tokenizer, .tokens = tokens}, text, length, err);
}

bool tokenizer_encode_escaped(const struct tokenizer *tokenizer, const char *text, size_t length,
                              struct token_list *tokens, struct error *err)
{
    return encode((struct encoding){.tokenizer = tokenizer, .escaped = true, .tokens = tokens}, text, length, err);
}

static struct vocabulary_entry find_entry(const struct tokenizer *tokenizer, int32_t id)
{
    return id >= 0 && id < tokenizer_size(tokenizer) ? tokenizer->vocabulary.entries[id] : (struct vocabulary_entry){0};
}

const char *tokenizer_bytes(const struct tokenizer *tokenizer, int32_t id, size_t *length)
{
    struct vocabulary_entry entry = find_entry(tokenizer, id);
    *length = entry.length;
    return tokenizer->vocabulary.bytes.data + entry.offset;
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t id)
{
    return find_entry(tokenizer, id).special;
}

int32_t tokenizer_find_added(const struct tokenizer *tokenizer, const char *text)
{
    size_t length = strlen(text), matched;
    int32_t id = vocabulary_match_added(&tokenizer->vocabulary, text, length, &matched);
    return matched == length ? id : -1;
}

int32_t tokenizer_size(const struct tokenizer *tokenizer)
{
    return (int32_t)tokenizer->vocabulary.size;
}

void tokenizer_close(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    vocabulary_free(&tokenizer->vocabulary);
    splitter_close(tokenizer->splitter);
    bpe_free(&tokenizer->bpe);
    free(tokenizer);
}
