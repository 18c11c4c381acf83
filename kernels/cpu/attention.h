/* What dense and sparse attention share: a row of the step, its pages, and the softmax of some of its heads. */
#pragma once

#include "kernels/cpu/cpu.h"

enum { PAGE_FLOATS = PAGE_TOKENS * ATTENTION_HEAD_DIM, ROTARY_PAIRS = ROTARY_DIM / 2 };

struct rotation {
    float cosines[ROTARY_PAIRS], sines[ROTARY_PAIRS];
};

/* One row of the step. */
struct token {
    const struct device *device;
    const struct attention_args *args;
    const int32_t *blocks; /* of its sequence's pages */
    int row, position;
    struct rotation rotation;
};

/* One head's softmax over the keys so far, relative to the largest score among them. */
struct running_softmax {
    float values[ATTENTION_HEAD_DIM];
    float largest, total;
};

/* Some of a token's query heads, which share a KV head. */
struct heads {
    _Alignas(CACHE_LINE_BYTES) float queries[MAX_QUERY_GROUP][ATTENTION_HEAD_DIM];
    float products[MAX_QUERY_GROUP][PAGE_TOKENS]; /* with the keys in hand */
    struct running_softmax softmaxes[MAX_QUERY_GROUP];
    const struct token *token;
    int first, count, kv_head;
};

enum half { KEYS, VALUES };

/* How many threads the keys that the step sees are worth. */
int attention_threads(const struct device *device, const struct attention_args *args);

struct rotation rotation_at(const struct attention_args *args, int position);
void rotation_apply(const struct rotation *rotation, float *vector);

struct token token_at(const struct device *device, const struct attention_args *args, const struct segment *segment,
                      int row);
/* Of `count` positions in one page of its sequence: where they lie, or in `room`. */
const float *token_read_rows(const struct token *token, int kv_head, enum half half, int position, int count,
                             float *room);
/* Puts its keys and values in their page. */
void token_store(const struct token *token);

void heads_open(struct heads *heads, const struct token *token, int first, int count);
/* These two take turns, with at most PAGE_TOKENS rows. */
void heads_take_keys(struct heads *heads, const float *keys, int count);
void heads_take_values(struct heads *heads, const float *values, int count);
/* Writes their gated outputs. */
void heads_close(const struct heads *heads);
void heads_write_zeros(const struct attention_args *args, int row, int first, int count);
