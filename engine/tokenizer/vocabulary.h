/* Each token's bytes, and the added tokens, which are matched whole. Read-only once filled. A zeroed one is empty. */
#pragma once

#include <stdint.h>

#include "engine/base/buffer.h"

enum { VOCABULARY_MAX_SIZE = 1 << 24 };

struct vocabulary {
    struct buffer bytes;
    struct vocabulary_entry {
        size_t offset, length;
        bool special;
    } * entries; /* by id */
    size_t size, capacity;
    int32_t *added;
    size_t added_count, added_capacity;
    bool starts_added[UINT8_MAX + 1]; /* by first byte */
};

/* Both refuse an empty token, and an id that is out of range or already stands for other bytes. */
bool vocabulary_define(struct vocabulary *vocabulary, int64_t id, const struct buffer *bytes, struct error *err);
bool vocabulary_define_added(struct vocabulary *vocabulary, int64_t id, const struct buffer *bytes, bool special,
                             struct error *err);
void vocabulary_free(struct vocabulary *vocabulary);

/* The longest added token that `text` starts with, and its length; or -1. */
int32_t vocabulary_match_added(const struct vocabulary *vocabulary, const char *text, size_t length, size_t *matched);
