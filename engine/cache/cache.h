/* The cache as the scheduler sees it: state slots, KV pages and the prefixes that are kept for later requests. It deals
 * in numbers, and tells the executor what to copy through the steps. The engine thread only.
 *
 *   cache    leases: what a running sequence holds, and where it starts from
 *   path     where a request wants snapshots         copies       slot <-> snapshot, in steps
 *   shelf    snapshots and their eviction            prefix_tree  tokens
 *   store    pages, their blocks in two tiers, and transfers
 *
 * Blocks belong to pages, and pages are held by leases, snapshots and copies in flight; nothing else keeps memory.
 *
 * - A sequence writes only into pages that it made itself. It shares one only once it is full, and its unfinished page
 *   is copied, into a snapshot and out of it.
 * - A snapshot is used only once it is confirmed, so a state that is not finite never reaches another request.
 * - A snapshot is optional: without room it is skipped. Whatever is not leased can be evicted, so whether a sequence
 *   fits depends on the leases alone. */
#pragma once

#include "engine/cache/path.h"
#include "engine/engine.h"
#include "engine/model/executor.h"

struct cache;

/* What one running sequence holds. Only the cache writes to it, and it must not move. */
struct cache_lease {
    int32_t slot;
    struct page **pages; /* in the order of the sequence */
    int page_count;
    size_t page_capacity;

    struct cache_path *path;
    int start;               /* tokens that came from the cache */
    bool from_host;          /* they had to be fetched */
    struct snapshot *source; /* pinned until its restore is planned */
    uint64_t arrival;        /* the batch of transfers after which that can be */
    int prefilled;           /* how far its prefill is planned */
    int awaited;             /* the position of a snapshot that another request last waited for it to take */
};

struct cache_need {
    int length;      /* tokens that need pages now */
    int reuse_limit; /* the most that may come from the cache */
    int spare_pages; /* to be left for others */
};

enum cache_answer {
    CACHE_GRANTED,
    CACHE_FOLLOW, /* a snapshot that is worth waiting for is under way */
    CACHE_SOON,   /* it fits, once the transfers and steps in flight are done */
    CACHE_FULL,   /* it does not fit until another lease ends */
};

struct cache *cache_new(const struct executor *executor);
/* Every lease and path must be closed. Returns the blocks, pages and nodes that were lost, which is 0. */
size_t cache_free(struct cache *cache);

/* Returns how many of the prompt's tokens the cache has seen, whether or not it can start from there. */
int cache_open_path(struct cache *cache, struct cache_path *path, const struct cache_prompt *prompt);
/* After its lease is released. */
void cache_close_path(struct cache *cache, struct cache_path *path);
/* Discards every snapshot on the path. */
void cache_distrust(struct cache *cache, const struct cache_path *path);

/* Takes a slot, which must be free, and pages, starting from the deepest snapshot on the path. All or nothing. */
enum cache_answer cache_acquire(struct cache *cache, struct cache_lease *lease, struct cache_path *path,
                                const struct cache_need *need);
/* Whether the slot can run from `lease->start` in the step being planned. Call it until it can. */
bool cache_restore(struct cache *cache, struct cache_lease *lease);
/* Adds a page if the lease does not hold `length` tokens yet. */
enum cache_answer cache_extend(struct cache *cache, struct cache_lease *lease, int length);
/* The step being planned prefills the lease's next `rows`: takes the snapshots wanted among them. Returns the rows,
 * fewer if the step can take no more snapshots. */
int cache_prefill(struct cache *cache, struct cache_lease *lease, int rows);
/* Keeps the slot's state after `length` of the sequence's tokens, as its last act: see COPY_SAVE. */
void cache_save(struct cache *cache, struct cache_lease *lease, const int32_t *tokens, int length, bool drawn);
/* No segment in flight may name the lease's slot or pages. */
void cache_release(struct cache *cache, struct cache_lease *lease);

/* Adds the copies and transfers planned since the last call. */
void cache_fill_step(struct cache *cache, struct step *step);
/* Steps complete in order. With no result, the step was abandoned. */
void cache_complete_step(struct cache *cache, const struct step *step, const struct step_result *result);
void cache_finish_transfers(struct cache *cache, uint64_t batches_done);
/* Whether a copy or a transfer is unfinished. */
bool cache_busy(const struct cache *cache);

int cache_pages_for(int length);
int cache_slots_used(const struct cache *cache);
/* The pages that leases may take together, while there is more than one. */
int cache_shareable_pages(int blocks, int host_blocks, int snapshot_blocks);
/* Fills in what the cache counts. */
void cache_count(const struct cache *cache, struct engine_stats *stats);
