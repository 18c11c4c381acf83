/* Block-sparse attention: what its ops take beside a struct attention_args, and the arithmetic of positions that both
 * back ends share. Any thread, on the host or the device.
 *
 * An indexer cuts a sequence into groups of tokens. A whole group's key is the mean of its tokens' raw keys, normed and
 * then rotated to the position of its first token. A row's score for a group is the sum over the indexer's heads of
 * relu(query . key). The row attends to the `chosen` best of the whole groups that it can see, among equals the
 * earliest, and to the tokens after the last whole one. With `hides_first`, all that starts at position 1, in prefills
 * too, and the output at position 0 is zero.
 *
 * The indexer keeps nothing outside the pages. A token's raw key is in its own page, and a group's key in that of its
 * last token. So what copies, shares or cuts short the keys and values does the same to these. */
#pragma once

#include <stdbool.h>

#include "kernels/batch.h"
#include "kernels/matrix.h"

enum {
    MAX_INDEX_HEADS = 8,
    MAX_INDEX_DIM = 128, /* a page has room for keys this wide */
    MAX_CHOSEN_GROUPS = 8192,
};

struct indexer_shape {
    int heads;
    int dim;          /* a multiple of 8, from ROTARY_DIM to MAX_INDEX_DIM */
    int group_tokens; /* from 1 to PAGE_TOKENS */
    int chosen;       /* groups; 0 in a workload without sparse attention */
};

struct indexer_args {
    struct indexer_shape shape;
    const void *in; /* [rows, in_stride]: a query for each head | the raw key, which is all that a store reads */
    int in_stride;
    const float *query_norm, *key_norm; /* [dim], with the + 1 folded in */
    void *pages; /* this layer's index_page_bytes() of arena block 0, on a multiple of 16 bytes */

    /* Only for a prefill: the batch's segments and tiles in host memory, read during the call. */
    const struct segment *host_segments;
    const struct tile *host_tiles;
};

/* A page holds PAGE_TOKENS raw keys, and then at most this many groups' keys. */
EVERYWHERE int index_page_groups(const struct indexer_shape *shape)
{
    return (PAGE_TOKENS + shape->group_tokens - 1) / shape->group_tokens;
}

/* Whatever the format of the keys and values, and on every rank. */
EVERYWHERE size_t index_page_bytes(const struct indexer_shape *shape, enum format activation_format)
{
    return format_bytes(activation_format) * MAX_INDEX_DIM * (PAGE_TOKENS + index_page_groups(shape));
}

/* Which of its page's keys is that of the group that ends at this position. */
EVERYWHERE int index_group_row(const struct indexer_shape *shape, int last_position)
{
    return PAGE_TOKENS + last_position % PAGE_TOKENS / shape->group_tokens;
}

/* What the row at one position can see. */
struct sight {
    int origin; /* the position of the first group's first token */
    int groups; /* whole ones */
    int tail;   /* tokens after those */
};

EVERYWHERE struct sight sight_at(const struct indexer_shape *shape, bool hides_first, int position)
{
    int origin = hides_first, tokens = position + 1 - origin;
    struct sight sight = {origin, tokens / shape->group_tokens, tokens % shape->group_tokens};
    return sight;
}

EVERYWHERE bool sight_ends_a_group(struct sight sight)
{
    return sight.groups && !sight.tail;
}

/* The position of one of a group's tokens. The tail counts as the group after the whole ones. */
EVERYWHERE int sight_position(const struct indexer_shape *shape, struct sight sight, int group, int token)
{
    return sight.origin + group * shape->group_tokens + token;
}

/* How many tokens the row attends to. */
EVERYWHERE int sight_tokens(const struct indexer_shape *shape, struct sight sight)
{
    return (sight.groups < shape->chosen ? sight.groups : shape->chosen) * shape->group_tokens + sight.tail;
}
