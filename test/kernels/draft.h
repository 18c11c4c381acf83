/* A batch being put together on the host, and its place on the device. One thread. */
#pragma once

#include "kernels/speculation.h"
#include "test/kernels/stage.h"

enum { DRAFT_MAX_UPDATES = 16384, DRAFT_MAX_SNAPSHOTS = 10 };

struct draft {
    struct batch batch; /* its pointers stay the same from step to step, as a graph needs */
    int slots;
    int cut; /* if not 0, a tile ends after every so many rows of a prefill, and takes the next snapshot */
    struct segment segments[STAGE_MAX_SEGMENTS];
    struct tile tiles[STAGE_MAX_TILES];
    struct page_update page_updates[DRAFT_MAX_UPDATES];
    struct history_update history_updates[DRAFT_MAX_UPDATES];
    struct begin_args begin;
    struct round_args round; /* with turns, the decodes are verifies */
};

/* Its cursors, page table and history start as poison. Release it with free(). */
struct draft *draft_new(struct stage *stage, int slots, int max_pages, int vocab_size);
/* Empties the step; the slots' bookkeeping stays. */
void draft_reset(struct draft *draft);

/* In the order of struct segment. Both start greedy. */
struct segment *draft_add_decode(struct draft *draft, int slot);
struct segment *draft_add_prefill(struct draft *draft, int slot, int position, int rows, bool draws);
/* Makes verifies of the decodes, which are all that the step has so far. Each starts with one row. */
void draft_take_turns(struct draft *draft, int turns);
void draft_add_page(struct draft *draft, struct page_update update);
void draft_add_history(struct draft *draft, struct history_update update);

/* `cursors` has one for each slot. */
void draft_set_cursors(struct stage *stage, const struct draft *draft, const struct cursor *cursors);
/* Uploads the step and calls begin(), and open_round() if it has verifies. */
void draft_begin(struct stage *stage, struct draft *draft);
/* All of its round's lines, as a batch. */
struct batch draft_lines(const struct draft *draft);
