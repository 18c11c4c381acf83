/* Who holds which state slot and which blocks of the arena. It deals in numbers; the executor owns the memory. The
 * engine thread only. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct cache;

/* What one running sequence holds. Only the cache writes to it. */
struct cache_lease {
    int32_t slot;
    int32_t *blocks; /* [pages], in the order of the sequence */
    int pages;
    size_t capacity;
};

struct cache *cache_new(int slots, int blocks);
void cache_free(struct cache *cache);

/* Takes a slot and pages for `length` tokens, if that leaves `spare_pages` for others. All or nothing. */
bool cache_acquire(struct cache *cache, struct cache_lease *lease, int length, int spare_pages);
/* Adds pages until the lease holds `length` tokens. All or nothing. */
bool cache_extend(struct cache *cache, struct cache_lease *lease, int length);
/* No step in flight may name the lease's slot or pages. */
void cache_release(struct cache *cache, struct cache_lease *lease);

int cache_pages_for(int length);
int cache_slots_used(const struct cache *cache);
int cache_pages_used(const struct cache *cache);
