/* A min-heap of items that live inside their owners. A zeroed one is empty. The engine thread only. */
#pragma once

#include <stddef.h>

struct heap_item {
    double key; /* fixed while the item is in a heap */
    void *owner;
    size_t index;
};

struct heap {
    struct heap_item **items; /* the least is first */
    size_t count, capacity;
};

void heap_add(struct heap *heap, struct heap_item *item);
void heap_remove(struct heap *heap, const struct heap_item *item);
void heap_free(struct heap *heap);
