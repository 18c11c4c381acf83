#include "engine/cache/heap.h"

#include <stdlib.h>

#include "engine/base/memory.h"

static void put(struct heap *heap, size_t index, struct heap_item *item)
{
    heap->items[index] = item;
    item->index = index;
}

/* Moves the hole at `index` up or down to where the item belongs, and puts it there. */
static void settle(struct heap *heap, size_t index, struct heap_item *item)
{
    for (; index && item->key < heap->items[(index - 1) / 2]->key; index = (index - 1) / 2)
        put(heap, index, heap->items[(index - 1) / 2]);
    for (size_t child = 2 * index + 1; child < heap->count; child = 2 * index + 1) {
        child += child + 1 < heap->count && heap->items[child + 1]->key < heap->items[child]->key;
        if (item->key <= heap->items[child]->key)
            break;
        put(heap, index, heap->items[child]);
        index = child;
    }
    put(heap, index, item);
}

void heap_add(struct heap *heap, struct heap_item *item)
{
    heap->items = memory_grow(heap->items, &heap->capacity, heap->count + 1, sizeof(struct heap_item *));
    settle(heap, heap->count++, item);
}

void heap_remove(struct heap *heap, const struct heap_item *item)
{
    struct heap_item *last = heap->items[--heap->count];
    if (last != item)
        settle(heap, item->index, last);
}

void heap_free(struct heap *heap)
{
    free(heap->items);
}
