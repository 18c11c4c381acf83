/* Plans steps for a few runs, and holds the checks that the CPU and the GPU share. The test's thread. */
#include "test/unit/support/runner_rig.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "engine/base/clock.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "kernels/ops.h"

enum { RUN_PAGES = howmany(RUN_MAX_PROMPT + RUN_OUTPUTS, PAGE_TOKENS), PATIENCE_SECONDS = 120 };

struct engine_options run_options(const char *folder)
{
    return (struct engine_options){
        .folder = folder,
        .dummy_weights = true,
        .max_model_len = RUN_PAGES * PAGE_TOKENS,
        .max_num_seqs = RUN_SLOTS,
        .max_num_batched_tokens = RUN_STEP_ROWS,
        .no_prefix_caching = true,
    };
}

struct runner *run_open(const struct ops *ops, struct engine_options options)
{
    log_set_level(LOG_LEVEL_WARNING);
    struct error err = {0};
    struct runner *runner = runner_open_on(ops, &options, &err);
    cr_assert_not_null(runner, "%s", err.message);
    return runner;
}

static int32_t prompt_token(const struct executor *executor, const struct run *run, int position)
{
    return (int32_t)(noise_bits(run->prompt_len, position) % executor->vocab_size);
}

static struct sampling sampling_of(const struct run *run)
{
    return (struct sampling){
        .seed = run->prompt_len,
        .temperature = 1,
        .top_p = 1,
        .frequency_penalty = run->prompt_len % 2 ? 0.5F : 0,
        .repetition_penalty = 1,
        .logprobs = run->unscored ? NO_LOGPROBS : MAX_TOP_LOGPROBS,
    };
}

static void add_prompt_rows(struct step *step, const struct executor *executor, struct run *run, int rows)
{
    for (int row = 0; row < rows; row++) {
        int position = run->computed + row;
        step_tokens(step)[step->rows + row] = prompt_token(executor, run, position);
        if (run->unscored || position + 1 == run->prompt_len)
            continue;
        step_prompt_queries(step)[step->prompt_query_count++] =
            (struct prompt_query){step->rows + row, {prompt_token(executor, run, position + 1), MAX_TOP_LOGPROBS}};
    }
}

/* The slots' pages interleave, from the arena's last block down. */
static void add_pages(struct step *step, const struct executor *executor, int slot, int position, int rows)
{
    for (int page = howmany(position, PAGE_TOKENS); page < howmany(position + rows, PAGE_TOKENS); page++)
        step_page_updates(step)[step->page_update_count++] =
            (struct page_update){slot, page, executor->blocks - 1 - (page * executor->slots + slot)};
}

static void add_segment(struct step *step, const struct executor *executor, struct run *run, int slot, int rows)
{
    enum segment_kind kind = run->computed < run->prompt_len ? SEGMENT_PREFILL : SEGMENT_DECODE;
    if (kind == SEGMENT_PREFILL)
        add_prompt_rows(step, executor, run, rows);
    add_pages(step, executor, slot, run->computed, rows);
    step_segments(step)[step->segment_count++] = (struct segment){
        .kind = kind,
        .slot = slot,
        .first_row = step->rows,
        .rows = rows,
        .position = run->computed,
        .sampling = sampling_of(run),
    };
    step->decodes += kind == SEGMENT_DECODE;
    step->rows += rows;
    run->computed += rows;
    if (run->computed >= run->prompt_len) {
        step->draws++;
        run->drawn++;
    }
}

/* False once all runs are planned. */
static bool plan(struct step *step, const struct executor *executor, struct run *runs, int count, int chunk)
{
    step_clear(step);
    for (int i = 0; i < count; i++)
        if (runs[i].drawn && runs[i].drawn < RUN_OUTPUTS)
            add_segment(step, executor, &runs[i], i, 1);
    for (int i = 0; i < count; i++)
        if (!runs[i].drawn && runs[i].prompt_len - runs[i].computed <= chunk)
            add_segment(step, executor, &runs[i], i, runs[i].prompt_len - runs[i].computed);
    for (int i = 0; i < count; i++)
        if (!runs[i].drawn)
            add_segment(step, executor, &runs[i], i, chunk);
    return step->segment_count > 0;
}

static struct token_score *prompt_score_of(const struct step *step, struct run *runs, int row)
{
    const struct segment *segment = step_segments(step);
    while (row >= segment->first_row + segment->rows)
        segment++;
    return &runs[segment->slot].prompt_scores[segment->position + row - segment->first_row];
}

static void collect(struct executor *executor, const struct step *step, struct run *runs)
{
    struct step_result result;
    struct error err = {0};
    if (!executor->collect(executor, clock_now() + PATIENCE_SECONDS, &result, &err))
        cr_assert_fail("%s", err.message);
    for (int i = 0; i < step->draws; i++) {
        struct run *run = &runs[step_segments(step)[i].slot];
        if (!run->unscored)
            run->output_scores[run->received] = result.scores[i];
        run->outputs[run->received++] = result.tokens[i];
    }
    for (int i = 0; i < step->prompt_query_count; i++)
        *prompt_score_of(step, runs, step_prompt_queries(step)[i].row) = result.prompt_scores[i];
}

void run_together(struct runner *runner, struct run *runs, int count, int chunk)
{
    struct executor *executor = runner_executor(runner);
    struct step *steps[STEPS_IN_FLIGHT];
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        steps[i] = step_new(&executor->limits);

    int enqueued = 0;
    int collected = 0;
    do {
        struct step *next = steps[enqueued % STEPS_IN_FLIGHT];
        if (enqueued - collected < STEPS_IN_FLIGHT && plan(next, executor, runs, count, chunk)) {
            executor->forward(executor, next);
            executor->finish(executor, next);
            enqueued++;
        } else {
            collect(executor, steps[collected++ % STEPS_IN_FLIGHT], runs);
        }
    } while (collected < enqueued);

    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        free(steps[i]);
}

struct run run_alone(struct runner *runner, int prompt_len, int chunk)
{
    struct run run = {.prompt_len = prompt_len};
    run_together(runner, &run, 1, chunk);
    return run;
}

static bool same_score(const struct token_score *actual, const struct token_score *expected)
{
    bool same = isfinite(actual->logprob) && actual->logprob == expected->logprob && actual->rank >= 1 &&
                actual->rank == expected->rank;
    for (int i = 0; i < MAX_TOP_LOGPROBS; i++)
        same &=
            actual->top_tokens[i] == expected->top_tokens[i] && actual->top_logprobs[i] == expected->top_logprobs[i];
    return same;
}

static void assert_same_scores(const struct token_score *actual, const struct token_score *expected, int count,
                               const char *part, int prompt_len)
{
    for (int i = 0; i < count; i++)
        if (!same_score(&actual[i], &expected[i]))
            cr_assert_fail("with a prompt of %d tokens, %s score %d differs: %.9g against %.9g", prompt_len, part, i,
                           actual[i].logprob, expected[i].logprob);
}

void assert_same_run(const struct run *actual, const struct run *expected)
{
    int prompt_len = actual->prompt_len;
    cr_assert(actual->received == RUN_OUTPUTS && expected->received == RUN_OUTPUTS);
    assert_same_scores(actual->prompt_scores, expected->prompt_scores, prompt_len - 1, "prompt", prompt_len);
    assert_same_scores(actual->output_scores, expected->output_scores, RUN_OUTPUTS, "output", prompt_len);
    cr_assert_arr_eq(actual->outputs, expected->outputs, sizeof actual->outputs);
}

static const struct ops *inner_ops;
static int filling;

static void *allocate_filled(struct device *device, size_t bytes)
{
    void *memory = inner_ops->allocate(device, bytes);
    if (memory)
        inner_ops->fill(device, memory, filling, bytes);
    return memory;
}

/* Three runs, so that their decodes are padded. Warm-up leaves alone the blocks that they use, and all slots but the
 * first. */
static void run_on_filled_memory(const struct ops *ops, const char *folder, int byte, struct run *runs)
{
    struct ops filled = *ops;
    filled.allocate = allocate_filled;
    inner_ops = ops;
    filling = byte;
    struct runner *runner = run_open(&filled, run_options(folder));
    run_together(runner, runs, 3, RUN_MAX_PROMPT);
    runner_close(runner);
}

void check_memory_content_is_ignored(const struct ops *ops, const char *folder)
{
    static const int lengths[] = {1, 17, 65};
    for (int first = 0; first < 3; first++) {
        struct run clean[3] = {0};
        struct run poisoned[3] = {0};
        for (int i = 0; i < 3; i++)
            clean[i].prompt_len = poisoned[i].prompt_len = lengths[(first + i) % 3];
        run_on_filled_memory(ops, folder, 0, clean);
        run_on_filled_memory(ops, folder, 0xFF, poisoned);
        for (int i = 0; i < 3; i++)
            assert_same_run(&poisoned[i], &clean[i]);
    }
}

void check_slot_forgets_its_last_occupant(const struct ops *ops, const char *folder)
{
    static const int lengths[] = {1, 100};
    struct engine_options options = run_options(folder);
    options.max_num_seqs = 1;
    for (int i = 0; i < 2; i++) {
        struct runner *runner = run_open(ops, options);
        struct run fresh = run_alone(runner, lengths[i], RUN_MAX_PROMPT);
        run_alone(runner, 131, RUN_MAX_PROMPT);
        struct run later = run_alone(runner, lengths[i], RUN_MAX_PROMPT);
        assert_same_run(&later, &fresh);
        runner_close(runner);
    }
}

/* The shortest prompts, and those that end near the edge of a page or of a chunk. */
static bool is_edge_length(int length, int chunk)
{
    return length <= 20 || (length >= PAGE_TOKENS - 2 && length <= PAGE_TOKENS + 12) ||
           (length >= chunk - 2 && length <= chunk + 12);
}

void check_graphs_agree_with_eager_steps(const struct ops *ops, const char *folder)
{
    enum { CHUNK = 96 };
    struct engine_options options = run_options(folder);
    struct run *replayed = memory_new(RUN_MAX_PROMPT, sizeof *replayed);
    struct runner *runner = run_open(ops, options);
    for (int length = 1; length < RUN_MAX_PROMPT; length++)
        if (is_edge_length(length, CHUNK))
            replayed[length] = run_alone(runner, length, CHUNK);
    runner_close(runner);

    /* In the opposite order, so that each follows another occupant. */
    options.enforce_eager = true;
    runner = run_open(ops, options);
    for (int length = RUN_MAX_PROMPT - 1; length > 0; length--) {
        if (is_edge_length(length, CHUNK)) {
            struct run eager = run_alone(runner, length, CHUNK);
            assert_same_run(&replayed[length], &eager);
        }
    }
    runner_close(runner);
    free(replayed);
}
