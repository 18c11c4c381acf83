/* An executor with no model. Like a device it keeps cursors, a page table, slot states, page contents, snapshots, a
 * host tier and penalty histories, and it draws a hash of all that it reads there, so any fault in them changes the
 * tokens. A step that breaks the executor's contract aborts the test. */
#pragma once

#include "engine/model/executor.h"
#include "test/unit/support/scripted_model.h"

/* A zero takes a roomy default. */
struct script_options {
    int slots, blocks, rows;
    int page_updates, history_updates;
    int captures;
    double attention_parity;
    bool synchronous;

    /* These stay zero. */
    int snapshot_blocks; /* at least 2, or no caching */
    int host_blocks;
    struct engine_speculation speculation;
    int turn_draws;
    int bad_drafts;     /* its head gets one draft in so many wrong; 0 is none */
    int transfer_polls; /* that a step's transfers stay unfinished for */
};

struct script {
    struct executor executor;
    int enqueued, collected; /* steps */
    int most_in_flight;
    int ruled_steps, waiting_steps; /* the second had the step before collected between their halves */
    int shown_steps, cut_runs;
    int steps_by_turns[MAX_TURNS + 1];
    int transfer_polls, bad_drafts;
    long copies[COPY_CAPTURE + 1]; /* by kind */
    long blocks_to_host, blocks_from_host;
    double last_deadline;

    int failing_step; /* from 1: collecting it reports a device error */
    int hanging_step; /* from 1: it never completes */
    /* Called as collect() starts to wait for step `collected + 1`. */
    void (*on_collect)(struct script *script);

    struct script_device *device;
};

struct script *script_new(struct script_options options);
void script_free(struct script *script);
bool script_transferring(const struct script *script);
/* Puts a NaN into a slot's state. */
void script_corrupt(struct script *script, int slot);
