/* Which block holds which page, on the device and on the host. It deals in numbers; the executor owns the memory. The
 * engine thread only.
 *
 * A page is one block's worth of content: 64 tokens of KV, or a piece of a snapshot. It has a block in a tier for as
 * long as someone holds it there or an unfinished transfer names it, and it ceases to exist with its last block. Only a
 * page that will never be written again may be held in a second tier, so its two blocks cannot differ. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "engine/cache/pool.h"
#include "engine/model/step.h"

enum tier { TIER_DEVICE, TIER_HOST, TIERS };

struct page {
    int32_t blocks[TIERS]; /* or NO_BLOCK */
    int32_t holds[TIERS];
    int32_t leases;    /* of the holds on the device, those of running sequences */
    int32_t transfers; /* unfinished */
    uint64_t arrival;  /* the batch of transfers that fills its block on the device; 0 if none did */
};

struct store_tier {
    struct pool blocks;
    int leaving;    /* blocks that only a transfer keeps */
    uint64_t taken; /* blocks, ever */
};

/* Others only read it. */
struct store {
    struct store_tier tiers[TIERS];
    int leased; /* pages with a lease: the blocks that no eviction frees */
    struct page *pages;
    struct pool unused_pages;

    /* A step's transfers are a batch. Batches count from 1, and finish in order. */
    struct page_transfer *transfers; /* the unfinished ones, oldest first */
    size_t transfer_count, transfers_sent, transfer_capacity;
    uint64_t batches_sent, batches_done;
};

void store_init(struct store *store, int device_blocks, int host_blocks);
void store_free(struct store *store);

/* A new page, held once on the device, where a block must be free. */
struct page *store_new_page(struct store *store);
/* If the page has no block in the tier, one must be free, and a transfer will fill it. */
void store_hold(struct store *store, struct page *page, enum tier tier);
void store_drop(struct store *store, struct page *page, enum tier tier);
/* These two turn a hold on the device into a running sequence's, and end it. */
void store_lease(struct store *store, struct page *page);
void store_end_lease(struct store *store, struct page *page);

/* Moves the transfers that no step has carried yet into this one. */
void store_send_transfers(struct store *store, struct step *step);
void store_finish_transfers(struct store *store, uint64_t batches_done);

static inline int store_available(const struct store *store, enum tier tier)
{
    return store->tiers[tier].blocks.available;
}

static inline int store_size(const struct store *store, enum tier tier)
{
    return store->tiers[tier].blocks.size;
}
