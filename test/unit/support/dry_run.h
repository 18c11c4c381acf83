/* A scheduler whose steps nobody runs, at the sizes of the 9B on an 80 GB card: for counting and timing its plans. Two
 * steps are in flight, and a step's transfers take one more, or as long as the bus needs. */
#pragma once

#include "engine/scheduler/scheduler.h"

struct dry_run {
    struct executor executor;
    struct scheduler *scheduler;
    struct event_list events; /* the caller clears them */
    /* The token at a position of the request with this seed. NULL gives 0. */
    int32_t (*draw)(uint64_t seed, int position);
    double block_seconds; /* on the bus; 0 at first */

    long prefilled;      /* rows */
    double plan_seconds; /* of the last turn */

    const struct step *in_flight[STEPS_IN_FLIGHT];
    uint64_t planned, completed;
    double now, *batch_ends; /* by a clock that only steps and transfers advance */
    size_t batches, batches_done, batch_capacity;
    int32_t *tokens, *faults;
};

enum { DRY_RUN_BLOCKS = 20000, DRY_RUN_HOST_BLOCKS = 16000, DRY_RUN_SNAPSHOT_BLOCKS = 26, DRY_RUN_SLOTS = 256 };

void dry_run_open(struct dry_run *run, int blocks, int host_blocks);
void dry_run_close(struct dry_run *run);
/* Only its id, prompt, max_tokens, boundaries and seed need to be set. */
void dry_run_submit(struct dry_run *run, struct engine_request request);
void dry_run_turn(struct dry_run *run);
