/* Rounds of drafts on the scripted executor, whose ledger checks every token: what is counted, how deep rounds go, when
 * the host waits, and what n-gram lookup offers. */
#include <criterion/criterion.h>

#include "engine/model/buffers.h"
#include "engine/model/weights.h"
#include "test/unit/support/scheduler_rig.h"
#include "test/unit/support/steering_oracle.h"

enum { DRAFTS = 3, LONG = 400, END_THINKING = 7 };

static struct rig rig;

static void open_rig(struct script_options options, bool fixed)
{
    options.speculation = (struct engine_speculation){SPECULATION_MTP, DRAFTS, .fixed = fixed};
    rig_open(&rig, options);
}

static struct engine_stats drained(void)
{
    rig_drain(&rig);
    return scheduler_stats(rig.scheduler);
}

static bool spoils_none(const struct entry *entry, int position)
{
    (void)entry, (void)position;
    return false;
}

Test(speculation, true_drafts_give_four_tokens_a_step_with_two_steps_in_flight_and_no_wait)
{
    open_rig((struct script_options){0}, false);
    rig_request(&rig, 10, 1 + 4 * 25);
    struct engine_stats stats = drained();
    cr_assert(stats.steps == 1 + 25 && stats.rounds == 25 && stats.drafted_tokens == 75);
    for (int i = 0; i < ENGINE_MAX_DRAFTS; i++)
        cr_assert_eq(stats.accepted_tokens[i], i < DRAFTS ? 25 : 0);
    cr_assert(rig.script->most_in_flight == 2 && !rig.script->waiting_steps && !rig.script->shown_steps);
    rig_close(&rig);
}

Test(speculation, guesses_keep_up_with_a_step_in_flight)
{
    open_rig((struct script_options){0}, false);
    rig_draft_from_the_ledger(&rig, spoils_none);
    rig_request(&rig, 10, 1 + 4 * 25);
    cr_assert_eq(drained().steps, 1 + 25);
    cr_assert(rig.script->most_in_flight == 2 && !rig.script->waiting_steps);
    rig_close(&rig);
}

Test(speculation, drafts_that_are_never_accepted_stop_but_for_a_rare_try)
{
    open_rig((struct script_options){.bad_drafts = 1}, false);
    rig_request(&rig, 10, LONG);
    struct engine_stats stats = drained();
    cr_assert_eq(stats.accepted_tokens[0], 0);
    double wasted_steps = (double)stats.drafted_tokens * rig.script->executor.costs.draft_share;
    cr_assert(stats.rounds > 10 && wasted_steps < 0.01 * LONG, "%lu rounds of %lu drafts", stats.rounds,
              stats.drafted_tokens);
    cr_assert_gt(rig.script->steps_by_turns[0], LONG * 9 / 10);
    rig_close(&rig);
}

static bool spoils_the_first_half(const struct entry *entry, int position)
{
    return position - entry->request.prompt_len < LONG / 2;
}

Test(speculation, drafting_resumes_when_drafts_become_good)
{
    open_rig((struct script_options){0}, false);
    rig_draft_from_the_ledger(&rig, spoils_the_first_half);
    rig_request(&rig, 10, LONG);
    cr_assert_lt(drained().steps, LONG / 2 + LONG / 4);
    cr_assert_gt(rig.script->steps_by_turns[DRAFTS + 1], LONG / 20);
    rig_close(&rig);
}

static int depth_at(const struct step_costs *costs, int streams, int context, float rate)
{
    static struct prospect prospects[256];
    for (int i = 0; i < streams; i++)
        prospects[i] = (struct prospect){{30, 30 * rate}, context, MAX_DRAFTS};
    return depth_choose(costs, prospects, streams, MAX_DRAFTS);
}

static int depth_for(int streams, int context, float rate)
{
    static const struct step_costs costs = {1, .row = 1.0 / 220, .stream = 1.0 / 300, .token = 2e-6,
                                            .draft_share = 0.065};
    return depth_at(&costs, streams, context, rate);
}

Test(speculation, drafts_do_not_push_quantised_weights_onto_a_slower_kernel)
{
    struct config config;
    struct error err;
    cr_assert(config_published(&config, "27B", &err));
    struct weight_reads reads = {.always_bytes = 15e9, .draft_bytes = 1e9, .head_rows = config.vocab_size};
    struct capacity capacity = {.activation_format = FORMAT_BF16};
    struct step_costs plain = step_costs_of(&config, &reads, &capacity, false);
    config.quantised = true;
    struct step_costs quantised = step_costs_of(&config, &reads, &capacity, false);
    cr_assert(depth_at(&plain, 4, 100, 0.6F) > 1 && depth_at(&quantised, 4, 100, 0.6F) == 1);
    cr_assert(depth_at(&plain, 64, 100, 0.9F) > 1 && depth_at(&quantised, 64, 100, 0.9F) == 1);
    cr_assert_eq(depth_at(&plain, 1, 100, 0.8F), depth_at(&quantised, 1, 100, 0.8F));
}

Test(speculation, depth_falls_with_acceptance_load_and_context_down_to_none)
{
    cr_assert(depth_for(1, 100, 0.95F) == MAX_DRAFTS && depth_for(1, 100, 0.5F) == 3 && depth_for(1, 100, 0.05F) == 0);
    cr_assert(depth_for(1, 100, 0.4F) > depth_for(32, 100, 0.4F) && depth_for(256, 100, 0.4F) == 0);
    cr_assert(depth_for(8, 100, 0.4F) > 0 && depth_for(8, 200000, 0.4F) == 0);
}

Test(speculation, a_prefill_keeps_half_of_the_rows_beside_rounds)
{
    enum { ROWS = 14, STREAMS = 4 };
    open_rig((struct script_options){.rows = ROWS}, true);
    for (int i = 0; i < STREAMS; i++)
        rig_request(&rig, 1, LONG);
    rig_turn(&rig);
    rig_request(&rig, 100, 1);
    const struct step *step = rig_turn(&rig);
    cr_assert(step->turns == 2 && step->rows == ROWS && step_segments(step)[STREAMS].rows == ROWS - 2 * STREAMS);
    rig_drain(&rig);
    rig_close(&rig);
}

Test(speculation, biases_alone_need_no_wait)
{
    static const struct engine_bias bias = {5, 0.3F};
    open_rig((struct script_options){0}, true);
    struct entry *entry = ledger_add(&rig.ledger, 10, 60);
    entry->request.steering = (struct engine_steering){.biases = &bias, .bias_count = 1};
    rig_submit(&rig, entry);
    cr_assert_gt(drained().accepted_tokens[DRAFTS - 1], 0);
    cr_assert(rig.script->ruled_steps && !rig.script->waiting_steps && !rig.script->shown_steps);
    rig_close(&rig);
}

/* The reasoning's end is drawn, or forced by the budget, in each turn of a run that is accepted whole. */
Test(speculation, the_grammar_holds_from_the_end_of_the_reasoning_wherever_that_falls_in_a_run)
{
    static const int32_t closing[] = {END_THINKING};
    for (int i = 0; i < 2 * 2 * (DRAFTS + 1); i++) {
        int index = 1 + i / 2;
        open_rig((struct script_options){0}, true);
        rig_draft_from_the_ledger(&rig, spoils_none);
        struct entry *entry = ledger_add(&rig.ledger, 10, 40);
        struct engine_reasoning *reasoning = &entry->request.steering.reasoning;
        *reasoning =
            (struct engine_reasoning){true, i % 2 ? END_THINKING : entry_foresee(entry, index), index, closing, i % 2};
        entry->request.steering.grammar = oracle_grammar();
        rig_submit(&rig, entry);
        struct engine_stats stats = drained();
        cr_assert(entry->end == END_STOP && entry->tokens[10 + index] == reasoning->end_token, "case %d", i);
        cr_assert_eq(entry->tokens[10 + index + 1], CHARACTER_TOKEN('['));
        cr_assert_eq(stats.rounds, (uint64_t)(entry->outputs - 1 + DRAFTS) / (DRAFTS + 1));
        cr_assert_gt(rig.script->shown_steps, 0);
        rig_close(&rig);
    }
}

#define TOKENS(...) (int32_t[]){__VA_ARGS__}, (int)(sizeof(int32_t[]){__VA_ARGS__} / sizeof(int32_t))

static void assert_lookup(const int32_t *tokens, int length, const int32_t *expected, int count)
{
    static const struct engine_speculation settings = {.shortest_lookup = 2, .longest_lookup = 3};
    int32_t guessed[MAX_GUESSED_TOKENS];
    cr_assert_eq(drafter_for(SPECULATION_NGRAM)->guess(&settings, tokens, length, guessed, count ? count : 1), count);
    cr_assert(!count || memcmp(guessed, expected, count * sizeof *guessed) == 0);
}

Test(speculation, lookup_continues_the_latest_of_the_longest_matches)
{
    assert_lookup(TOKENS(1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3), TOKENS(4, 5, 9));
    assert_lookup(TOKENS(2, 3, 4, 2, 3, 6, 7, 2, 3), TOKENS(6, 7));
    assert_lookup(TOKENS(0, 1, 2, 3, 4, 1, 2, 3, 5, 0, 1, 2, 3), TOKENS(5, 0));
    assert_lookup(TOKENS(1, 2, 1, 2), TOKENS(1, 2, 1, 2, 1));
    assert_lookup(TOKENS(8, 8, 8), TOKENS(8, 8));
    assert_lookup(TOKENS(1, 2, 3, 4, 2), NULL, 0);
    assert_lookup(TOKENS(1), NULL, 0);
}
