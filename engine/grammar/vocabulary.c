#include "engine/grammar/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

enum { MAX_INDEX = (1 << 24) - 1 };

#define TAIL                                                                                                           \
    {                                                                                                                  \
        0x80, 0xBF                                                                                                     \
    }

/* Left out of ASCII: controls, the quote, the backslash, and the "<=>" of tags, which close a raw string. Left out
 * beyond it: the blocks that hold spaces and line ends, which \S and "." treat differently from their neighbours. */
const struct plain_row plain_rows[] = {
    {1, {{' ', '!'}}},
    {1, {{'#', ';'}}},
    {1, {{'?', '['}}},
    {1, {{']', '~'}}},
    {2, {{0xC3, 0xDF}, TAIL}},
    {3, {{0xE0, 0xE0}, {0xA0, 0xBF}, TAIL}},
    {3, {{0xE1, 0xE1}, {0x80, 0x99}, TAIL}},
    {3, {{0xE1, 0xE1}, {0x9B, 0xBF}, TAIL}},
    {3, {{0xE3, 0xE3}, {0x80, 0x80}, {0x81, 0xBF}}},
    {3, {{0xE3, 0xE3}, {0x81, 0xBF}, TAIL}},
    {3, {{0xE4, 0xEC}, TAIL, TAIL}},
    {3, {{0xED, 0xED}, {0x80, 0x9F}, TAIL}},
    {3, {{0xEF, 0xEF}, {0xBC, 0xBF}, TAIL}},
};
const size_t plain_row_count = sizeof plain_rows / sizeof *plain_rows;

struct token {
    const uint8_t *bytes;
    uint32_t length, id;
};

/* The length of the plain character that the bytes start with, or 0. */
static size_t plain_length(const uint8_t *bytes, size_t length)
{
    for (const struct plain_row *row = plain_rows; row < plain_rows + plain_row_count; row++) {
        int at = 0;
        while (at < row->length && (size_t)at < length && bytes[at] >= row->bytes[at].first &&
               bytes[at] <= row->bytes[at].last)
            at++;
        if (at == row->length)
            return (size_t)at;
    }
    return 0;
}

/* Enters the token in the sets of plain tokens, if it is one. */
static bool add_if_plain(struct grammar_vocabulary *vocabulary, struct token token)
{
    int characters = 0;
    for (size_t at = 0, length; at < token.length; at += length)
        if (!(length = plain_length(token.bytes + at, token.length - at)) || ++characters > PLAIN_MAX_CHARACTERS)
            return false;
    token_set_add(vocabulary->up_to[characters], token.id);
    for (const uint8_t *byte = token.bytes; byte < token.bytes + token.length; byte++)
        token_set_add(vocabulary->containing[*byte < ASCII_CHARACTERS ? *byte : WIDE_CHARACTERS], token.id);
    return true;
}

static int compare_tokens(const void *left, const void *right)
{
    const struct token *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, a->length < b->length ? a->length : b->length);
    return order ? order : (int)a->length - (int)b->length;
}

static bool build_trie(struct trie *trie, struct token *tokens, size_t count, uint32_t no_token, struct error *err)
{
    qsort(tokens, count, sizeof *tokens, compare_tokens);
    size_t path[TOKEN_MAX_BYTES], depth = 0;
    for (size_t i = 0; i < count; i++) {
        struct token token = tokens[i];
        /* The last byte always gets a node, so two tokens with the same bytes become siblings. */
        size_t shared = 0;
        while (shared < depth && shared + 1 < token.length && token.bytes[shared] == tokens[i - 1].bytes[shared])
            shared++;
        if (trie->count + token.length > MAX_INDEX)
            return error_set(err, ERROR_UNSUPPORTED, "the vocabulary is too large for structured output");
        trie->nodes = memory_grow(trie->nodes, &trie->capacity, trie->count + token.length, sizeof *trie->nodes);
        for (depth = shared; depth < token.length; depth++) {
            path[depth] = trie->count;
            trie->nodes[trie->count++] = (struct trie_node){
                .byte = token.bytes[depth], .token = depth + 1 == token.length ? token.id : no_token, .depth = depth};
        }
        for (size_t level = 0; level < depth; level++)
            trie->nodes[path[level]].end = trie->count;
        if ((int32_t)depth > trie->longest)
            trie->longest = (int32_t)depth;
    }
    return true;
}

static bool is_added(const struct tokenizer *tokenizer, struct token token)
{
    char text[TOKEN_MAX_BYTES + 1];
    memcpy(text, token.bytes, token.length);
    text[token.length] = '\0';
    return tokenizer_find_added(tokenizer, text) == (int32_t)token.id;
}

/* With a token for each byte, whatever can be completed in bytes can be completed in tokens. */
static bool check_single_bytes(const bool *present, struct error *err)
{
    for (int byte = 0; byte <= 0xF4; byte++)
        if (!present[byte] && byte != 0xC0 && byte != 0xC1)
            return error_set(err, ERROR_UNSUPPORTED, "structured output needs a token for the byte 0x%02X", byte);
    return true;
}

static bool index_tokens(struct grammar_vocabulary *vocabulary, struct error *err)
{
    size_t size = (size_t)vocabulary->size, plain_count = 0, first_other = size;
    struct token *tokens = memory_new(size, sizeof *tokens);
    bool present[UINT8_MAX + 1] = {false};
    for (int32_t id = 0; id < vocabulary->size; id++) {
        size_t length;
        const char *bytes = tokenizer_bytes(vocabulary->tokenizer, id, &length);
        struct token token = {(const uint8_t *)bytes, (uint32_t)length, (uint32_t)id};
        if (!length || length > TOKEN_MAX_BYTES || is_added(vocabulary->tokenizer, token))
            continue;
        present[token.bytes[0]] |= length == 1;
        token_set_add(vocabulary->text, token.id);
        tokens[add_if_plain(vocabulary, token) ? plain_count++ : --first_other] = token;
    }
    bool built = check_single_bytes(present, err) && build_trie(&vocabulary->plain, tokens, plain_count, size, err) &&
                 build_trie(&vocabulary->other, tokens + first_other, size - first_other, size, err);
    free(tokens);
    vocabulary->plain.longest = PLAIN_MAX_CHARACTERS;
    for (int characters = 1; characters <= PLAIN_MAX_CHARACTERS; characters++)
        for (size_t i = 0; i < vocabulary->words; i++)
            vocabulary->up_to[characters][i] |= vocabulary->up_to[characters - 1][i];
    return built;
}

struct grammar_vocabulary *grammar_vocabulary_new(const struct tokenizer *tokenizer, struct error *err)
{
    struct grammar_vocabulary *vocabulary = memory_new(1, sizeof *vocabulary);
    vocabulary->tokenizer = tokenizer;
    vocabulary->size = tokenizer_size(tokenizer) < MAX_INDEX ? tokenizer_size(tokenizer) : MAX_INDEX;
    vocabulary->words = (size_t)vocabulary->size / 64 + 1;
    vocabulary->text = memory_new(vocabulary->words, sizeof(uint64_t));
    for (int characters = 0; characters <= PLAIN_MAX_CHARACTERS; characters++)
        vocabulary->up_to[characters] = memory_new(vocabulary->words, sizeof(uint64_t));
    for (int character = 0; character < ASCII_CHARACTERS; character++)
        if (character == WIDE_CHARACTERS || plain_length(&(uint8_t){character}, 1))
            vocabulary->containing[character] = memory_new(vocabulary->words, sizeof(uint64_t));
    if (index_tokens(vocabulary, err))
        return vocabulary;
    grammar_vocabulary_free(vocabulary);
    return NULL;
}

void grammar_vocabulary_free(struct grammar_vocabulary *vocabulary)
{
    if (!vocabulary)
        return;
    free(vocabulary->plain.nodes);
    free(vocabulary->other.nodes);
    free(vocabulary->text);
    for (int characters = 0; characters <= PLAIN_MAX_CHARACTERS; characters++)
        free(vocabulary->up_to[characters]);
    for (int character = 0; character < ASCII_CHARACTERS; character++)
        free(vocabulary->containing[character]);
    free(vocabulary);
}
