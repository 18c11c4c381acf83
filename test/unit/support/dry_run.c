#include "test/unit/support/dry_run.h"

#include <math.h>
#include <stdlib.h>

#include "engine/base/clock.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"

enum { CONTEXT = 262144, VOCAB_SIZE = 248320, ROWS = 8192 };

static const double FIXED_STEP_SECONDS = 0.008, ROW_SECONDS = 25e-6;

void dry_run_open(struct dry_run *run, int blocks, int host_blocks)
{
    struct step_limits limits = {
        .segments = DRY_RUN_SLOTS,
        .rows = ROWS,
        .page_updates = 8 * CONTEXT / PAGE_TOKENS,
        .history_updates = VOCAB_SIZE,
        .snapshot_blocks = DRY_RUN_SNAPSHOT_BLOCKS,
        .captures = DRY_RUN_SLOTS / 2,
        .transfers = blocks,
    };
    *run = (struct dry_run){
        .executor = {limits, DRY_RUN_SLOTS, blocks, host_blocks, .context_len = CONTEXT, .vocab_size = VOCAB_SIZE,
                     .attention_parity = 80000},
        .tokens = memory_new(limits.segments, sizeof(int32_t)),
        .faults = memory_new(step_most_copies(&limits), sizeof(int32_t)),
    };
    run->scheduler = scheduler_new(&run->executor, &run->events);
}

void dry_run_close(struct dry_run *run)
{
    scheduler_abort(run->scheduler, &(struct error){ERROR_UNAVAILABLE, "the dry run is over"});
    scheduler_free(run->scheduler);
    event_list_free(&run->events);
    free(run->tokens);
    free(run->faults);
    free(run->batch_ends);
}

void dry_run_submit(struct dry_run *run, struct engine_request request)
{
    request.sampling.top_p = request.sampling.repetition_penalty = 1;
    request.logprobs = request.prompt_logprobs = ENGINE_NO_LOGPROBS;
    struct error err;
    struct sequence *sequence = sequence_new(&request, &run->executor, &err);
    if (!sequence) {
        log_error("%s", err.message);
        abort();
    }
    scheduler_add(run->scheduler, sequence);
}

static void send_batch(struct dry_run *run, int blocks)
{
    double start = fmax(run->now, run->batches ? run->batch_ends[run->batches - 1] : 0);
    run->batch_ends = memory_grow(run->batch_ends, &run->batch_capacity, run->batches + 1, sizeof start);
    run->batch_ends[run->batches++] = start + blocks * run->block_seconds;
}

static void complete(struct dry_run *run)
{
    const struct step *step = run->in_flight[run->completed++ % STEPS_IN_FLIGHT];
    const struct segment *segments = step_segments(step);
    for (int i = 0; run->draw && i < step->draws; i++)
        run->tokens[i] = run->draw(segments[i].sampling.seed, segments[i].position + segments[i].rows);
    run->prefilled += step->rows - step->decodes;
    if (step->transfer_count)
        send_batch(run, step->transfer_count);
    double seconds = FIXED_STEP_SECONDS + step->rows * ROW_SECONDS;
    run->now += seconds;
    struct step_result result = {.tokens = run->tokens, .faults = run->faults};
    scheduler_complete(run->scheduler, &result, seconds);
}

void dry_run_turn(struct dry_run *run)
{
    while (run->batches_done < run->batches && run->batch_ends[run->batches_done] <= run->now)
        run->batches_done++;
    double start = clock_now();
    scheduler_finish_transfers(run->scheduler, run->batches_done);
    const struct step *step = scheduler_plan(run->scheduler);
    run->plan_seconds = clock_now() - start;
    if (step)
        run->in_flight[run->planned++ % STEPS_IN_FLIGHT] = step;
    if (run->planned - run->completed >= (step ? STEPS_IN_FLIGHT : 1))
        complete(run);
    else if (!step && run->batches_done < run->batches)
        run->now = run->batch_ends[run->batches_done];
}
