#include "engine/cache/pool.h"

#include <stdlib.h>

#include "engine/base/memory.h"

void pool_init(struct pool *pool, int size)
{
    *pool = (struct pool){.items = memory_new(size, sizeof *pool->items), .size = size};
    for (int32_t item = size - 1; item >= 0; item--)
        pool_give(pool, item);
}

void pool_free(struct pool *pool)
{
    free(pool->items);
}

int32_t pool_take(struct pool *pool)
{
    return pool->items[--pool->available];
}

void pool_give(struct pool *pool, int32_t item)
{
    pool->items[pool->available++] = item;
}

int pool_used(const struct pool *pool)
{
    return pool->size - pool->available;
}
