/* A request's path through the prefix tree, from its arrival to its end, and where on it snapshots belong. The engine
 * thread only.
 *
 * A snapshot is wanted at a node that a request has marked, and at one where prefixes part. Whichever prefill crosses
 * such a node first takes it, no matter who wanted it. */
#pragma once

#include "engine/cache/shelf.h"

struct cache_prompt {
    const int32_t *tokens;
    int length;
    const int *boundaries; /* ascending */
    int boundary_count;
    const char *salt;
};

/* It holds its tip and its marks. With caching off it stays zeroed, which is an empty path. */
struct cache_path {
    struct prefix_node *tip; /* before the prompt's last token, whose row must be computed for its logits */
    struct prefix_node **marks;
    size_t mark_count, mark_capacity;
};

/* Returns how many of the prompt's tokens the tree already had. */
int path_open(struct cache_path *path, struct shelf *shelf, const struct cache_prompt *prompt);
void path_close(struct cache_path *path, struct shelf *shelf);
/* The held node of a prefix of the request's own tokens. The tip moves there if it lies beyond. */
struct prefix_node *path_reach(struct cache_path *path, struct shelf *shelf, const int32_t *tokens, int length);

/* The deepest snapshot at or above the node, and no further than `limit` tokens in; or NULL. */
struct snapshot *path_nearest_snapshot(const struct prefix_node *node, int limit);
/* Whether a snapshot is wanted at the node, and would save enough to earn its blocks. */
bool path_wants_snapshot(const struct prefix_node *node);

enum {
    LEAST_GAIN = 8,         /* tokens, for any snapshot */
    LEAST_SHARED_GAIN = 32, /* for one at a mere fork, or one that a request waits for */
};
