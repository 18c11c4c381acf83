/* Random text of a chosen length in tokens, made of words that are one token each. The main thread. */
#pragma once

#include "server/bench/load/target.h"

enum { WORDS_MAX = 128 };

struct words {
    const char *items[WORDS_MAX];
    int count;
};

/* Those of a list of common words that the server's /tokenize counts as one token; without that route, all of them. */
void words_choose(struct words *words, const struct target *target);
/* Each word comes after a space. The text depends only on the seed. */
void words_append(struct buffer *text, const struct words *words, uint64_t seed, int count);
