/* The snapshots: their lives, and which of them gives way when blocks are short. The engine thread only.
 *
 * A snapshot is all that a sequence needs to go on from a prefix. It has pages of its own, for the recurrent state and
 * a copy of the unfinished KV page, and it shares the full KV pages before that. None of them changes again.
 *
 * - A snapshot is in a tier wholly or not at all: it holds every one of its pages there. So snapshots do not depend on
 *   each other, any of them can be evicted, and a KV page lasts as long as some snapshot can use it.
 * - A pinned snapshot stays where it is. An unpinned one is in the eviction order of each tier that it is in.
 * - It leaves its node when it is in no tier or is discarded, and is freed once it is also unpinned. */
#pragma once

#include "engine/cache/heap.h"
#include "engine/cache/prefix_tree.h"
#include "engine/cache/store.h"

struct residence {
    bool present;
    double used_at; /* by the tier's clock */
    struct heap_item rank;
};

struct snapshot {
    struct prefix_node *node; /* NULL once discarded */
    bool confirmed;           /* its step has run, and its state is finite */
    int pins;
    struct residence in[TIERS];
    int page_count;
    struct page *pages[]; /* its own, then the shared ones */
};

struct shelf {
    struct store *store;
    struct prefix_tree *tree;
    int own_pages; /* of each snapshot */
    struct heap order[TIERS];
    int counts[TIERS];
    double host_pays_until; /* by the device's clock */
};

/* No snapshot may be pinned. */
void shelf_free(struct shelf *shelf);

/* A pinned, unconfirmed snapshot at the node, over a sequence's pages. NULL if there is no room. */
struct snapshot *shelf_add(struct shelf *shelf, struct prefix_node *node, struct page *const *sequence_pages);
void shelf_pin(struct shelf *shelf, struct snapshot *snapshot);
void shelf_unpin(struct shelf *shelf, struct snapshot *snapshot);
/* Counts as a use. */
void shelf_touch(struct shelf *shelf, struct snapshot *snapshot);
void shelf_discard(struct shelf *shelf, struct snapshot *snapshot);

/* Evicts until the device has `blocks` free, beyond what it takes to fetch `wanted` (pinned, or NULL). False if it has
 * not yet: blocks are on their way to the host, or pinned. */
bool shelf_make_room(struct shelf *shelf, int blocks, const struct snapshot *wanted);
/* The blocks that shelf_fetch() takes. NULL takes none. */
int shelf_blocks_to_fetch(const struct snapshot *snapshot);
/* Brings a pinned snapshot to the device. Returns the batch of transfers after which it is there. */
uint64_t shelf_fetch(struct shelf *shelf, struct snapshot *snapshot);
/* Demotes ahead of need, so that hardly anyone has to wait for a transfer. */
void shelf_demote_ahead(struct shelf *shelf);

/* Counts the host tier as serving, for one turnover of the device. Every fetch does. */
void shelf_expect_fetches(struct shelf *shelf);
/* While it is serving: the blocks that a new sequence should leave free, for the snapshots of those that run. */
int shelf_headroom(const struct shelf *shelf);
/* Frees `blocks` by dropping, where waiting for demotions would slow down traffic that the host tier is not serving.
 * Unless the device is `crowded` with other requests, that takes a long queue on the bus. */
void shelf_spare_a_wait(struct shelf *shelf, int blocks, bool crowded);

/* The tokens that a snapshot at the node saves over the nearest one above it. */
int shelf_gain(const struct prefix_node *node);
