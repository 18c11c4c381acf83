#include "engine/cache/copies.h"

#include <string.h>

#include "engine/base/memory.h"

struct planned_copy {
    struct snapshot_copy copy;
    struct snapshot *snapshot;
    struct page *page;
};

void copies_add(struct copy_queue *queue, struct shelf *shelf, struct snapshot_copy copy, struct snapshot *snapshot,
                struct page *page)
{
    copy.page = page ? page->blocks[TIER_DEVICE] : NO_BLOCK;
    if (page)
        store_hold(shelf->store, page, TIER_DEVICE);
    queue->items = memory_grow(queue->items, &queue->capacity, queue->count + 1, sizeof *queue->items);
    queue->items[queue->count++] = (struct planned_copy){copy, snapshot, page};
    queue->unsent_captures += copy.kind == COPY_CAPTURE;
}

void copies_send(struct copy_queue *queue, const struct shelf *shelf, struct step *step)
{
    for (; queue->sent < queue->count; queue->sent++) {
        const struct planned_copy *planned = &queue->items[queue->sent];
        int32_t *blocks = step_snapshot_blocks(step, step->copy_count);
        for (int i = 0; i < shelf->own_pages; i++)
            blocks[i] = planned->snapshot->pages[i]->blocks[TIER_DEVICE];
        step_copies(step)[step->copy_count++] = planned->copy;
    }
    queue->unsent_captures = 0;
}

void copies_finish(struct copy_queue *queue, struct shelf *shelf, size_t count, const int32_t *faults)
{
    if (!count)
        return;
    for (size_t i = 0; i < count; i++) {
        const struct planned_copy *planned = &queue->items[i];
        if (faults && !faults[i])
            planned->snapshot->confirmed = true;
        else
            shelf_discard(shelf, planned->snapshot);
        shelf_unpin(shelf, planned->snapshot);
        if (planned->page)
            store_drop(shelf->store, planned->page, TIER_DEVICE);
    }
    queue->count -= count;
    queue->sent -= count;
    memmove(queue->items, queue->items + count, queue->count * sizeof *queue->items);
}
