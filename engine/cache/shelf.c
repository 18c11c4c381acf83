#include "engine/cache/shelf.h"

#include <stdlib.h>
#include <sys/param.h>

#include "engine/base/memory.h"

enum {
    RESERVE_DIVISOR = 8,    /* with a host tier, this share of the device's blocks is kept free */
    BACKLOG_BLOCKS = 512,   /* of unfinished transfers, from which the bus counts as behind */
    TOKENS_PER_TRANSFER = 8 /* fetching a block takes about as long as prefilling this many */
};

/* A tier's clock advances by one for each time that all of its blocks have been handed out. */
static double tier_clock(const struct shelf *shelf, enum tier tier)
{
    return (double)shelf->store->tiers[tier].taken / store_size(shelf->store, tier);
}

int shelf_gain(const struct prefix_node *node)
{
    const struct prefix_node *above = node->parent;
    while (above && !above->snapshot)
        above = above->parent;
    return node->position - (above ? above->position : 0);
}

/* The lowest goes first: the last use, plus a credit below 1 for the tokens saved per byte. */
static double rank_of(const struct shelf *shelf, const struct snapshot *snapshot, enum tier tier)
{
    double gain = shelf_gain(snapshot->node);
    return snapshot->in[tier].used_at + gain / (gain + shelf->own_pages * PAGE_TOKENS);
}

static void enter_tier(struct shelf *shelf, struct snapshot *snapshot, enum tier tier)
{
    snapshot->in[tier] =
        (struct residence){.present = true, .used_at = tier_clock(shelf, tier), .rank.owner = snapshot};
    shelf->counts[tier]++;
}

/* These two take a pinned snapshot. */
static void copy_to_tier(struct shelf *shelf, struct snapshot *snapshot, enum tier tier)
{
    for (int i = 0; i < snapshot->page_count; i++)
        store_hold(shelf->store, snapshot->pages[i], tier);
    enter_tier(shelf, snapshot, tier);
}

static void leave_tier(struct shelf *shelf, struct snapshot *snapshot, enum tier tier)
{
    for (int i = 0; i < snapshot->page_count; i++)
        store_drop(shelf->store, snapshot->pages[i], tier);
    snapshot->in[tier].present = false;
    shelf->counts[tier]--;
}

static void leave_node(struct shelf *shelf, struct snapshot *snapshot)
{
    if (!snapshot->node)
        return;
    snapshot->node->snapshot = NULL;
    prefix_tree_release(shelf->tree, snapshot->node);
    snapshot->node = NULL;
}

void shelf_pin(struct shelf *shelf, struct snapshot *snapshot)
{
    if (snapshot->pins++)
        return;
    for (enum tier tier = 0; tier < TIERS; tier++)
        if (snapshot->in[tier].present)
            heap_remove(&shelf->order[tier], &snapshot->in[tier].rank);
}

void shelf_unpin(struct shelf *shelf, struct snapshot *snapshot)
{
    if (--snapshot->pins)
        return;
    if (!snapshot->in[TIER_DEVICE].present && !snapshot->in[TIER_HOST].present)
        leave_node(shelf, snapshot);
    for (enum tier tier = 0; tier < TIERS; tier++) {
        if (!snapshot->in[tier].present)
            continue;
        if (snapshot->node) {
            snapshot->in[tier].rank.key = rank_of(shelf, snapshot, tier);
            heap_add(&shelf->order[tier], &snapshot->in[tier].rank);
        } else {
            leave_tier(shelf, snapshot, tier);
        }
    }
    if (!snapshot->node)
        free(snapshot);
}

void shelf_touch(struct shelf *shelf, struct snapshot *snapshot)
{
    shelf_pin(shelf, snapshot);
    for (enum tier tier = 0; tier < TIERS; tier++)
        if (snapshot->in[tier].present)
            snapshot->in[tier].used_at = tier_clock(shelf, tier);
    shelf_unpin(shelf, snapshot);
}

void shelf_discard(struct shelf *shelf, struct snapshot *snapshot)
{
    shelf_pin(shelf, snapshot);
    leave_node(shelf, snapshot);
    shelf_unpin(shelf, snapshot);
}

void shelf_free(struct shelf *shelf)
{
    for (enum tier tier = 0; tier < TIERS; tier++) {
        struct heap *order = &shelf->order[tier];
        while (order->count)
            shelf_discard(shelf, order->items[order->count - 1]->owner);
        heap_free(order);
    }
}

/* The tier's next to go, pinned, or NULL. A rank may be stale, since a snapshot gains when one above it goes. */
static struct snapshot *pin_victim(struct shelf *shelf, enum tier tier)
{
    while (shelf->order[tier].count) {
        struct snapshot *snapshot = shelf->order[tier].items[0]->owner;
        shelf_pin(shelf, snapshot);
        if (rank_of(shelf, snapshot, tier) <= snapshot->in[tier].rank.key)
            return snapshot;
        shelf_unpin(shelf, snapshot);
    }
    return NULL;
}

static bool drop_one(struct shelf *shelf, enum tier tier)
{
    struct snapshot *victim = pin_victim(shelf, tier);
    if (!victim)
        return false;
    leave_tier(shelf, victim, tier);
    shelf_unpin(shelf, victim);
    return true;
}

static int blocks_to_copy(const struct snapshot *snapshot, enum tier tier)
{
    int blocks = 0;
    for (int i = 0; i < snapshot->page_count && !snapshot->in[tier].present; i++)
        blocks += snapshot->pages[i]->blocks[tier] == NO_BLOCK;
    return blocks;
}

static int blocks_soon_free(const struct shelf *shelf, enum tier tier)
{
    return store_available(shelf->store, tier) + shelf->store->tiers[tier].leaving;
}

static bool worth_demoting(const struct shelf *shelf, const struct snapshot *snapshot)
{
    return snapshot->node->position >= shelf->own_pages * TOKENS_PER_TRANSFER &&
           snapshot->page_count <= store_size(shelf->store, TIER_HOST);
}

static bool make_room_on_host(struct shelf *shelf, const struct snapshot *snapshot)
{
    while (blocks_soon_free(shelf, TIER_HOST) < blocks_to_copy(snapshot, TIER_HOST))
        if (!drop_one(shelf, TIER_HOST))
            return false;
    return store_available(shelf->store, TIER_HOST) >= blocks_to_copy(snapshot, TIER_HOST);
}

static bool demote_one(struct shelf *shelf)
{
    struct snapshot *victim = pin_victim(shelf, TIER_DEVICE);
    if (!victim)
        return false;
    if (!victim->in[TIER_HOST].present && worth_demoting(shelf, victim) && make_room_on_host(shelf, victim))
        copy_to_tier(shelf, victim, TIER_HOST);
    leave_tier(shelf, victim, TIER_DEVICE);
    shelf_unpin(shelf, victim);
    return true;
}

int shelf_blocks_to_fetch(const struct snapshot *snapshot)
{
    return snapshot ? blocks_to_copy(snapshot, TIER_DEVICE) : 0;
}

bool shelf_make_room(struct shelf *shelf, int blocks, const struct snapshot *wanted)
{
    while (blocks_soon_free(shelf, TIER_DEVICE) < blocks + shelf_blocks_to_fetch(wanted))
        if (!demote_one(shelf))
            return false;
    return store_available(shelf->store, TIER_DEVICE) >= blocks + shelf_blocks_to_fetch(wanted);
}

void shelf_expect_fetches(struct shelf *shelf)
{
    shelf->host_pays_until = tier_clock(shelf, TIER_DEVICE) + 1;
}

uint64_t shelf_fetch(struct shelf *shelf, struct snapshot *snapshot)
{
    if (!snapshot->in[TIER_DEVICE].present) {
        copy_to_tier(shelf, snapshot, TIER_DEVICE);
        shelf_expect_fetches(shelf);
    }
    uint64_t arrival = 0;
    for (int i = 0; i < snapshot->page_count; i++)
        arrival = MAX(arrival, snapshot->pages[i]->arrival);
    return arrival;
}

static int reserve_blocks(const struct shelf *shelf)
{
    return store_size(shelf->store, TIER_HOST) ? store_size(shelf->store, TIER_DEVICE) / RESERVE_DIVISOR : 0;
}

static bool bus_is_behind(const struct shelf *shelf)
{
    return shelf->store->transfer_count >= BACKLOG_BLOCKS;
}

void shelf_demote_ahead(struct shelf *shelf)
{
    while (blocks_soon_free(shelf, TIER_DEVICE) < reserve_blocks(shelf) && !bus_is_behind(shelf))
        if (!demote_one(shelf))
            return;
}

static void drop_until_free(struct shelf *shelf, int blocks)
{
    while (store_available(shelf->store, TIER_DEVICE) < blocks)
        if (!drop_one(shelf, TIER_DEVICE))
            return;
}

static bool host_pays(const struct shelf *shelf)
{
    return tier_clock(shelf, TIER_DEVICE) < shelf->host_pays_until;
}

int shelf_headroom(const struct shelf *shelf)
{
    return host_pays(shelf) ? reserve_blocks(shelf) / 2 : 0;
}

/* The reserve is there for a need of its size, so one that finds it spent has outrun the bus. */
void shelf_spare_a_wait(struct shelf *shelf, int blocks, bool crowded)
{
    if (!host_pays(shelf) && blocks <= reserve_blocks(shelf) && (crowded || bus_is_behind(shelf)))
        drop_until_free(shelf, blocks);
}

/* A state is there to be had now or never, so this drops where others would demote and wait. */
static bool make_room_at_once(struct shelf *shelf)
{
    const struct store *store = shelf->store;
    if (store->leased + shelf->own_pages > store_size(store, TIER_DEVICE))
        return false;
    drop_until_free(shelf, shelf->own_pages);
    return store_available(store, TIER_DEVICE) >= shelf->own_pages;
}

struct snapshot *shelf_add(struct shelf *shelf, struct prefix_node *node, struct page *const *sequence_pages)
{
    if (!make_room_at_once(shelf))
        return NULL;
    int shared = node->position / PAGE_TOKENS;
    struct snapshot *snapshot = memory_new(1, sizeof *snapshot + (shelf->own_pages + shared) * sizeof(struct page *));
    *snapshot = (struct snapshot){.node = node, .pins = 1};
    while (snapshot->page_count < shelf->own_pages)
        snapshot->pages[snapshot->page_count++] = store_new_page(shelf->store);
    for (int i = 0; i < shared; i++) {
        store_hold(shelf->store, sequence_pages[i], TIER_DEVICE);
        snapshot->pages[snapshot->page_count++] = sequence_pages[i];
    }
    enter_tier(shelf, snapshot, TIER_DEVICE);
    node->snapshot = snapshot;
    node->holds++;
    return snapshot;
}
