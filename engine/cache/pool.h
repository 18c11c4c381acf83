/* The free numbers out of a fixed range: state slots, or blocks of the arena. The engine thread only. */
#pragma once

#include <stdint.h>

/* A stack: what was given back last is taken first, so memory that is touched lazily stays small. */
struct pool {
    int32_t *items;
    int available, size;
};

void pool_init(struct pool *pool, int size);
void pool_free(struct pool *pool);

/* One must be available. */
int32_t pool_take(struct pool *pool);
void pool_give(struct pool *pool, int32_t item);
int pool_used(const struct pool *pool);
