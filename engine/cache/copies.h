/* The copies between slots and snapshots, from their planning until their step has run. Each keeps its snapshot pinned
 * and its KV page held. The engine thread only. */
#pragma once

#include "engine/cache/shelf.h"

/* A zeroed one is empty. */
struct copy_queue {
    struct planned_copy *items; /* oldest first */
    size_t count, sent, capacity;
    int unsent_captures;
};

/* Takes over a pin of the snapshot. `page` is the sequence's unfinished KV page at the copy's position, or NULL. */
void copies_add(struct copy_queue *queue, struct shelf *shelf, struct snapshot_copy copy, struct snapshot *snapshot,
                struct page *page);
/* Moves the copies that no step has carried yet into this one. */
void copies_send(struct copy_queue *queue, const struct shelf *shelf, struct step *step);
/* The oldest `count` have run. A snapshot with a fault is discarded, and so are all if `faults` is NULL. */
void copies_finish(struct copy_queue *queue, struct shelf *shelf, size_t count, const int32_t *faults);
