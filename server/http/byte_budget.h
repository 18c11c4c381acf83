/* The memory that request bodies and unsent replies take together. Any thread. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

struct byte_budget {
    size_t limit;
    atomic_size_t used;
};

/* Counts the bytes in any case, and returns whether the total is within the limit. */
static inline bool byte_budget_charge(struct byte_budget *budget, size_t bytes)
{
    return atomic_fetch_add(&budget->used, bytes) + bytes <= budget->limit;
}

static inline void byte_budget_refund(struct byte_budget *budget, size_t bytes)
{
    atomic_fetch_sub(&budget->used, bytes);
}
