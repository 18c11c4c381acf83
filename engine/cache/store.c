#include "engine/cache/store.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

struct page_transfer {
    struct page *page;
    enum tier to;
    uint64_t batch;
};

void store_init(struct store *store, int device_blocks, int host_blocks)
{
    *store = (struct store){.pages = memory_new(device_blocks + host_blocks, sizeof *store->pages)};
    pool_init(&store->tiers[TIER_DEVICE].blocks, device_blocks);
    pool_init(&store->tiers[TIER_HOST].blocks, host_blocks);
    pool_init(&store->unused_pages, device_blocks + host_blocks);
}

void store_free(struct store *store)
{
    for (enum tier tier = 0; tier < TIERS; tier++)
        pool_free(&store->tiers[tier].blocks);
    pool_free(&store->unused_pages);
    free(store->pages);
    free(store->transfers);
}

static int32_t take_block(struct store *store, enum tier tier)
{
    store->tiers[tier].taken++;
    return pool_take(&store->tiers[tier].blocks);
}

struct page *store_new_page(struct store *store)
{
    struct page *page = &store->pages[pool_take(&store->unused_pages)];
    *page = (struct page){.blocks = {take_block(store, TIER_DEVICE), NO_BLOCK}, .holds = {[TIER_DEVICE] = 1}};
    return page;
}

static void start_transfer(struct store *store, struct page *page, enum tier to)
{
    uint64_t batch = store->batches_sent + 1;
    page->blocks[to] = take_block(store, to);
    page->transfers++;
    if (to == TIER_DEVICE)
        page->arrival = batch;
    store->transfers =
        memory_grow(store->transfers, &store->transfer_capacity, store->transfer_count + 1, sizeof *store->transfers);
    store->transfers[store->transfer_count++] = (struct page_transfer){page, to, batch};
}

void store_hold(struct store *store, struct page *page, enum tier tier)
{
    if (page->blocks[tier] == NO_BLOCK)
        start_transfer(store, page, tier);
    else if (!page->holds[tier])
        store->tiers[tier].leaving--;
    page->holds[tier]++;
}

static void free_leaving_blocks(struct store *store, struct page *page)
{
    if (page->transfers)
        return;
    for (enum tier tier = 0; tier < TIERS; tier++) {
        if (page->holds[tier] || page->blocks[tier] == NO_BLOCK)
            continue;
        pool_give(&store->tiers[tier].blocks, page->blocks[tier]);
        page->blocks[tier] = NO_BLOCK;
        store->tiers[tier].leaving--;
    }
    if (!page->holds[TIER_DEVICE] && !page->holds[TIER_HOST])
        pool_give(&store->unused_pages, (int32_t)(page - store->pages));
}

void store_drop(struct store *store, struct page *page, enum tier tier)
{
    if (--page->holds[tier])
        return;
    store->tiers[tier].leaving++;
    free_leaving_blocks(store, page);
}

void store_lease(struct store *store, struct page *page)
{
    store->leased += page->leases++ == 0;
}

void store_end_lease(struct store *store, struct page *page)
{
    store->leased -= --page->leases == 0;
    store_drop(store, page, TIER_DEVICE);
}

void store_send_transfers(struct store *store, struct step *step)
{
    struct block_transfer *sent = step_transfers(step);
    while (store->transfers_sent < store->transfer_count) {
        const struct page_transfer *transfer = &store->transfers[store->transfers_sent++];
        sent[step->transfer_count++] = (struct block_transfer){
            .block = transfer->page->blocks[TIER_DEVICE],
            .host_block = transfer->page->blocks[TIER_HOST],
            .to_host = transfer->to == TIER_HOST,
        };
    }
    store->batches_sent += step->transfer_count > 0;
}

void store_finish_transfers(struct store *store, uint64_t batches_done)
{
    store->batches_done = batches_done;
    size_t finished = 0;
    while (finished < store->transfers_sent && store->transfers[finished].batch <= batches_done) {
        struct page *page = store->transfers[finished++].page;
        page->transfers--;
        free_leaving_blocks(store, page);
    }
    if (!finished)
        return;
    store->transfer_count -= finished;
    store->transfers_sent -= finished;
    memmove(store->transfers, store->transfers + finished, store->transfer_count * sizeof *store->transfers);
}
