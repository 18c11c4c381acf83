/* Hands out consecutive parts of one allocation. With no base it only measures, so the code that places things in
 * memory is also the code that says how much they need. */
#pragma once

#include <stddef.h>
#include <sys/param.h>

enum { REGION_ALIGNMENT = 256 };

struct region {
    char *base;
    size_t used;
};

/* Directly after the previous part. */
static inline void *region_extend(struct region *region, size_t count, size_t size)
{
    size_t offset = region->used;
    region->used += count * size;
    return region->base ? region->base + offset : NULL;
}

static inline void *region_take(struct region *region, size_t count, size_t size)
{
    region->used = roundup(region->used, REGION_ALIGNMENT);
    return region_extend(region, count, size);
}

static inline double gibibytes(size_t bytes)
{
    return (double)bytes / (1 << 30);
}
