#include "engine/cache/cache.h"

#include <stdlib.h>
#include <sys/param.h>

#include "engine/base/memory.h"
#include "engine/cache/copies.h"

enum {
    SMALL_POOL_DIVISOR = 4, /* leases leave room for a snapshot only if it is at most this share of the blocks */
    UNLEASED_DIVISOR = 32,  /* see cache_shareable_pages() */
};

struct cache {
    const struct executor *executor;
    struct pool slots;
    struct store store;
    struct prefix_tree tree;
    struct shelf shelf;
    struct copy_queue copies;

    struct prefix_node **crossed; /* scratch */
    size_t crossed_capacity;
};

struct cache *cache_new(const struct executor *executor)
{
    struct cache *cache = memory_new(1, sizeof *cache);
    cache->executor = executor;
    pool_init(&cache->slots, executor->slots);
    store_init(&cache->store, executor->blocks, executor->host_blocks);
    cache->shelf =
        (struct shelf){.store = &cache->store, .tree = &cache->tree, .own_pages = executor->limits.snapshot_blocks};
    return cache;
}

size_t cache_free(struct cache *cache)
{
    struct store *store = &cache->store;
    copies_finish(&cache->copies, &cache->shelf, cache->copies.count, NULL);
    shelf_free(&cache->shelf);
    store_finish_transfers(store, store->batches_sent);
    size_t lost = cache->tree.nodes + pool_used(&store->unused_pages) + pool_used(&store->tiers[TIER_DEVICE].blocks) +
                  pool_used(&store->tiers[TIER_HOST].blocks);

    store_free(store);
    pool_free(&cache->slots);
    free(cache->copies.items);
    free(cache->crossed);
    free(cache);
    return lost;
}

int cache_open_path(struct cache *cache, struct cache_path *path, const struct cache_prompt *prompt)
{
    return cache->shelf.own_pages ? path_open(path, &cache->shelf, prompt) : 0;
}

void cache_close_path(struct cache *cache, struct cache_path *path)
{
    path_close(path, &cache->shelf);
}

void cache_distrust(struct cache *cache, const struct cache_path *path)
{
    struct snapshot *snapshot;
    while (path->tip && (snapshot = path_nearest_snapshot(path->tip, path->tip->position)))
        shelf_discard(&cache->shelf, snapshot);
}

/* Leadership: requests that share a prefix leave its prefill to the first of them that runs. */

static bool has_leader(const struct prefix_node *node)
{
    return node->leader && node->leader->prefilled < node->position;
}

static void take_lead(struct cache_lease *lease)
{
    for (struct prefix_node *node = lease->path->tip; node && node->position > lease->start; node = node->parent)
        if (!has_leader(node))
            node->leader = lease;
}

static void give_up_lead(const struct cache_lease *lease)
{
    for (struct prefix_node *node = lease->path->tip; node; node = node->parent)
        if (node->leader == lease)
            node->leader = NULL;
}

/* Whether a running prefill is about to take a snapshot on the path, well past `start`. Tells it so. */
static bool follow_leader(const struct cache_path *path, int start, int limit)
{
    for (const struct prefix_node *node = path->tip; node && node->position >= start + LEAST_SHARED_GAIN;
         node = node->parent) {
        if (node->position <= limit && has_leader(node) && path_wants_snapshot(node)) {
            node->leader->awaited = node->position;
            return true;
        }
    }
    return false;
}

/* Leases. */

/* The host tier is reached only through snapshots. So when leases crowd the pool, they leave room for a few: those of
 * sequences that end, and of one that is preempted. */
int cache_shareable_pages(int blocks, int host_blocks, int snapshot_blocks)
{
    if (!host_blocks || snapshot_blocks > blocks / SMALL_POOL_DIVISOR)
        return blocks;
    return blocks - MAX(snapshot_blocks, blocks / UNLEASED_DIVISOR);
}

/* How many more pages may be leased, by one of `leases` sequences that also needs `pinned` blocks for a moment. */
static int leasable_pages(const struct cache *cache, int leases, int pinned)
{
    const struct executor *executor = cache->executor;
    int shareable = cache_shareable_pages(executor->blocks, executor->host_blocks, cache->shelf.own_pages);
    return MIN(leases > 1 ? shareable : executor->blocks, executor->blocks - pinned) - cache->store.leased;
}

static bool fits(const struct cache *cache, const struct snapshot *source, const struct cache_need *need)
{
    int pages = cache_pages_for(need->length);
    for (int i = cache->shelf.own_pages; source && i < source->page_count; i++)
        pages -= source->pages[i]->leases > 0;
    return pages + need->spare_pages <=
           leasable_pages(cache, cache_slots_used(cache) + 1, source ? cache->shelf.own_pages : 0);
}

static void add_page(struct cache *cache, struct cache_lease *lease, struct page *page)
{
    lease->pages = memory_grow(lease->pages, &lease->page_capacity, lease->page_count + 1, sizeof(struct page *));
    lease->pages[lease->page_count++] = page;
    store_lease(&cache->store, page);
}

static void start_from(struct cache *cache, struct cache_lease *lease, struct snapshot *source)
{
    lease->source = source;
    lease->start = lease->prefilled = source->node->position;
    lease->from_host = !source->in[TIER_DEVICE].present;
    lease->arrival = shelf_fetch(&cache->shelf, source);
    shelf_touch(&cache->shelf, source);
    for (int i = cache->shelf.own_pages; i < source->page_count; i++) {
        store_hold(&cache->store, source->pages[i], TIER_DEVICE);
        add_page(cache, lease, source->pages[i]);
    }
}

/* A lone client's last request may still hold a slot when its next one arrives. */
static bool is_crowded(const struct cache *cache)
{
    return cache_slots_used(cache) > 1;
}

/* A snapshot cannot wait for room, and drops what is in its way. So with a host tier, the room is made beforehand. */
static int blocks_for_snapshots(const struct cache *cache, int snapshots)
{
    return cache->executor->host_blocks ? snapshots * cache->shelf.own_pages : 0;
}

/* It waits for the `extra` blocks only while more are on their way. */
static bool make_room(struct cache *cache, int pages, int extra, const struct snapshot *source)
{
    const struct store *store = &cache->store;
    if (shelf_make_room(&cache->shelf, pages + extra, source))
        return true;
    bool more_to_come = store->tiers[TIER_DEVICE].leaving || (!is_crowded(cache) && cache->copies.count);
    return !more_to_come && store_available(store, TIER_DEVICE) >= pages + shelf_blocks_to_fetch(source);
}

/* Those that the prefill is to take, and the one at the end. */
static int snapshots_to_come(const struct cache_path *path, int start)
{
    int count = 1;
    for (const struct prefix_node *node = path->tip; node && node->position > start; node = node->parent)
        count += path_wants_snapshot(node);
    return count;
}

enum cache_answer cache_acquire(struct cache *cache, struct cache_lease *lease, struct cache_path *path,
                                const struct cache_need *need)
{
    /* A sequence that fills the pool by itself leaves no room for a snapshot to start from. */
    bool may_reuse = cache_pages_for(need->length) + cache->shelf.own_pages <= cache->executor->blocks;
    int limit = may_reuse ? need->reuse_limit : 0;
    struct snapshot *source = path_nearest_snapshot(path->tip, limit);
    int start = source ? source->node->position : 0;
    if ((source && !source->confirmed) || follow_leader(path, start, limit))
        return CACHE_FOLLOW;
    if (!fits(cache, source, need))
        return CACHE_FULL;

    if (source)
        shelf_pin(&cache->shelf, source);
    int pages = cache_pages_for(need->length) - start / PAGE_TOKENS;
    int extra = blocks_for_snapshots(cache, snapshots_to_come(path, start));
    if (!shelf_blocks_to_fetch(source))
        shelf_spare_a_wait(&cache->shelf, pages + extra, is_crowded(cache));
    if (!make_room(cache, pages, MAX(extra, shelf_headroom(&cache->shelf)), source)) {
        if (source)
            shelf_unpin(&cache->shelf, source);
        return CACHE_SOON;
    }
    *lease = (struct cache_lease){.slot = pool_take(&cache->slots), .path = path};
    if (source)
        start_from(cache, lease, source);
    while (lease->page_count < cache_pages_for(need->length))
        add_page(cache, lease, store_new_page(&cache->store));
    take_lead(lease);
    return CACHE_GRANTED;
}

enum cache_answer cache_extend(struct cache *cache, struct cache_lease *lease, int length)
{
    if (cache_pages_for(length) <= lease->page_count)
        return CACHE_GRANTED;
    if (leasable_pages(cache, cache_slots_used(cache), 0) < 1) {
        shelf_expect_fetches(&cache->shelf); /* of the sequence that is to be preempted */
        return CACHE_FULL;
    }
    shelf_spare_a_wait(&cache->shelf, 1, is_crowded(cache));
    if (!make_room(cache, 1, is_crowded(cache) ? 0 : blocks_for_snapshots(cache, 1), NULL))
        return CACHE_SOON;
    add_page(cache, lease, store_new_page(&cache->store));
    return CACHE_GRANTED;
}

void cache_release(struct cache *cache, struct cache_lease *lease)
{
    give_up_lead(lease);
    if (lease->source)
        shelf_unpin(&cache->shelf, lease->source);
    while (lease->page_count)
        store_end_lease(&cache->store, lease->pages[--lease->page_count]);
    pool_give(&cache->slots, lease->slot);
    free(lease->pages);
    *lease = (struct cache_lease){.slot = NO_SLOT};
}

/* Between slots and snapshots. */

static void plan_copy(struct cache *cache, const struct cache_lease *lease, struct snapshot_copy copy,
                      struct snapshot *snapshot)
{
    copy.slot = lease->slot;
    struct page *unfinished = copy.position % PAGE_TOKENS ? lease->pages[copy.position / PAGE_TOKENS] : NULL;
    copies_add(&cache->copies, &cache->shelf, copy, snapshot, unfinished);
}

static void take_snapshot(struct cache *cache, const struct cache_lease *lease, struct prefix_node *node,
                          struct snapshot_copy copy)
{
    struct snapshot *snapshot = shelf_add(&cache->shelf, node, lease->pages);
    copy.position = node->position;
    if (snapshot)
        plan_copy(cache, lease, copy, snapshot);
}

bool cache_restore(struct cache *cache, struct cache_lease *lease)
{
    if (lease->arrival > cache->store.batches_done)
        return false;
    if (lease->source)
        plan_copy(cache, lease, (struct snapshot_copy){.kind = COPY_RESTORE, .position = lease->start}, lease->source);
    lease->source = NULL;
    return true;
}

/* Lists the nodes after the prefilled tokens and up to `end`, deepest first. They are held, since an eviction could
 * take away a fork. */
static size_t hold_crossed_nodes(struct cache *cache, const struct cache_lease *lease, int end)
{
    size_t count = 0;
    for (struct prefix_node *node = lease->path->tip; node && node->position > lease->prefilled; node = node->parent) {
        if (node->position > end)
            continue;
        cache->crossed = memory_grow(cache->crossed, &cache->crossed_capacity, count + 1, sizeof(struct prefix_node *));
        cache->crossed[count++] = node;
        node->holds++;
    }
    return count;
}

int cache_prefill(struct cache *cache, struct cache_lease *lease, int rows)
{
    int begin = lease->prefilled, end = begin + rows;
    for (size_t i = hold_crossed_nodes(cache, lease, end); i--;) {
        struct prefix_node *node = cache->crossed[i];
        if (node->position <= end && path_wants_snapshot(node)) {
            if (cache->copies.unsent_captures < cache->executor->limits.captures)
                take_snapshot(cache, lease, node, (struct snapshot_copy){.kind = COPY_CAPTURE});
            else
                end = node->position - 1;
        }
        prefix_tree_release(&cache->tree, node);
    }
    lease->prefilled = end;
    return end - begin;
}

void cache_save(struct cache *cache, struct cache_lease *lease, const int32_t *tokens, int length, bool drawn)
{
    if (!lease->path->tip)
        return;
    struct prefix_node *node = path_reach(lease->path, &cache->shelf, tokens, length);
    if (!node->snapshot && shelf_gain(node) >= LEAST_GAIN)
        take_snapshot(cache, lease, node, (struct snapshot_copy){.kind = COPY_SAVE, .drawn = drawn});
    prefix_tree_release(&cache->tree, node);
}

/* Steps. */

void cache_fill_step(struct cache *cache, struct step *step)
{
    shelf_demote_ahead(&cache->shelf);
    copies_send(&cache->copies, &cache->shelf, step);
    store_send_transfers(&cache->store, step);
}

void cache_complete_step(struct cache *cache, const struct step *step, const struct step_result *result)
{
    copies_finish(&cache->copies, &cache->shelf, step->copy_count, result ? result->faults : NULL);
}

void cache_finish_transfers(struct cache *cache, uint64_t batches_done)
{
    store_finish_transfers(&cache->store, batches_done);
}

bool cache_busy(const struct cache *cache)
{
    return cache->copies.count || cache->store.transfer_count;
}

int cache_pages_for(int length)
{
    return howmany(length, PAGE_TOKENS);
}

int cache_slots_used(const struct cache *cache)
{
    return pool_used(&cache->slots);
}

static struct engine_tier_stats count_tier(const struct cache *cache, enum tier tier)
{
    return (struct engine_tier_stats){
        .snapshots = cache->shelf.counts[tier],
        .blocks_used = pool_used(&cache->store.tiers[tier].blocks),
    };
}

void cache_count(const struct cache *cache, struct engine_stats *stats)
{
    stats->slots_used = cache_slots_used(cache);
    stats->pages_used = cache->store.leased;
    stats->device = count_tier(cache, TIER_DEVICE);
    stats->host = count_tier(cache, TIER_HOST);
    stats->tree_nodes = cache->tree.nodes;
}
