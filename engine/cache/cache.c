#include "engine/cache/cache.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "engine/cache/pool.h"
#include "kernels/batch.h"

struct cache {
    struct pool slots, blocks;
};

struct cache *cache_new(int slots, int blocks)
{
    struct cache *cache = memory_new(1, sizeof *cache);
    pool_init(&cache->slots, slots);
    pool_init(&cache->blocks, blocks);
    return cache;
}

void cache_free(struct cache *cache)
{
    pool_free(&cache->slots);
    pool_free(&cache->blocks);
    free(cache);
}

bool cache_acquire(struct cache *cache, struct cache_lease *lease, int length, int spare_pages)
{
    if (!cache->slots.available || cache_pages_for(length) + spare_pages > cache->blocks.available)
        return false;
    *lease = (struct cache_lease){.slot = pool_take(&cache->slots)};
    return cache_extend(cache, lease, length);
}

bool cache_extend(struct cache *cache, struct cache_lease *lease, int length)
{
    int pages = cache_pages_for(length);
    if (pages - lease->pages > cache->blocks.available)
        return false;
    lease->blocks = memory_grow(lease->blocks, &lease->capacity, pages, sizeof *lease->blocks);
    while (lease->pages < pages)
        lease->blocks[lease->pages++] = pool_take(&cache->blocks);
    return true;
}

void cache_release(struct cache *cache, struct cache_lease *lease)
{
    while (lease->pages)
        pool_give(&cache->blocks, lease->blocks[--lease->pages]);
    pool_give(&cache->slots, lease->slot);
    free(lease->blocks);
    *lease = (struct cache_lease){.slot = NO_SLOT};
}

int cache_pages_for(int length)
{
    return (length + PAGE_TOKENS - 1) / PAGE_TOKENS;
}

int cache_slots_used(const struct cache *cache)
{
    return pool_used(&cache->slots);
}

int cache_pages_used(const struct cache *cache)
{
    return pool_used(&cache->blocks);
}
