/* The scripted executor's memory, which scripted_executor.c computes on and scripted_copies.c copies. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "test/unit/support/scripted_executor.h"

#define require(condition) ((condition) ? (void)0 : broken_contract(#condition))

struct slot {
    struct cursor cursor;
    struct context context;            /* after the last row */
    struct context past[2 * LOG_RING]; /* by the count of rows before */
    int reached;                       /* the most rows that it has had, some of which may have been taken back */
    bool has_drawn;
    int32_t *pages;
    int32_t history[SCRIPT_VOCAB];
    int last_step; /* that named it */
};

struct block {
    uint64_t rows[PAGE_TOKENS];
    int last_step;
};

struct pending_step {
    const struct step *step;
    uint64_t checksum;
    int32_t *row_tokens; /* of the decodes or verifies */
    int32_t *tokens, *runs;
    struct token_score *scores, *prompt_scores;
    int32_t *faults;
};

/* A transfer ruins its target when it starts, and reads its source only when it ends. */
struct pending_transfer {
    struct block *to;
    const struct block *from;
    uint64_t batch;
};

struct script_device {
    struct step_checker *checker; /* as on another rank, which must take every step that the scheduler plans */
    struct slot *slots;
    struct block *blocks, *host_blocks;
    struct pending_step pending[STEPS_IN_FLIGHT];
    const struct step *unfinished;

    struct pending_transfer *transfers;
    size_t transfer_count, transfer_capacity;
    uint64_t batches_started, batches_done;
    int polls;
};

_Noreturn static inline void broken_contract(const char *condition)
{
    fprintf(stderr, "a step broke the executor's contract: %s\n", condition);
    abort();
}

static inline struct context *context_at(struct slot *slot, int length)
{
    return &slot->past[length % (2 * LOG_RING)];
}

/* A block that is about to start a new life. */
struct block *script_fresh_block(struct script *script, int32_t index);
/* As the step's copy of that index. */
void script_write_snapshot(struct script *script, const struct pending_step *pending, int index,
                           struct context context);
/* What comes before a step's rows: saves, then transfers, then restores. */
void script_run_copies(struct script *script, const struct pending_step *pending);
bool script_poll_transfers(struct executor *executor, uint64_t *done, struct error *err);
