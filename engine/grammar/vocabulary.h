/* The vocabulary's index. Most tokens are *plain*: a few whole characters, none of which ends or escapes a string. Sets
 * of those are ready as bits, so that inside a string only the other tokens need to be tried one by one. */
#pragma once

#include "engine/grammar/grammar.h"

enum {
    PLAIN_MAX_CHARACTERS = 32,
    TOKEN_MAX_BYTES = 255, /* a longer token is never allowed */
    ASCII_CHARACTERS = 128,
    WIDE_CHARACTERS = 0, /* stands for all the plain characters beyond ASCII, where ASCII's are listed by code */
};

/* Characters whose every byte lies in its range. */
struct plain_row {
    int length;
    struct {
        uint8_t first, last;
    } bytes[3];
};

extern const struct plain_row plain_rows[];
extern const size_t plain_row_count;

/* The nodes are in depth-first order. */
struct trie {
    struct trie_node {
        uint32_t byte : 8, token : 24; /* the vocabulary's size if no token ends here */
        uint32_t depth : 8, end : 24;  /* the bytes before this one; the first node after its descendants */
    } * nodes;
    size_t count, capacity;
    int32_t longest; /* at least the characters of any token */
};

struct grammar_vocabulary {
    const struct tokenizer *tokenizer;
    int32_t size;
    size_t words; /* in a set of tokens; there is a spare bit at `size` */
    struct trie plain, other;
    uint64_t *text;                            /* the tokens in either trie */
    uint64_t *up_to[PLAIN_MAX_CHARACTERS + 1]; /* plain tokens, by their most characters */
    uint64_t *containing[ASCII_CHARACTERS];    /* plain tokens; NULL for a character that is not plain */
};

static inline void token_set_add(uint64_t *set, uint32_t token)
{
    set[token / 64] |= (uint64_t)1 << (token % 64);
}

static inline bool token_set_has(const uint64_t *set, uint32_t token)
{
    return set[token / 64] >> (token % 64) & 1;
}
