/* The scheduler's policies. In every test the ledger also checks each token and score against the request's own prefix,
 * and the scripted executor checks each step. */
#include <criterion/criterion.h>
#include <limits.h>
#include <string.h>

#include "test/unit/support/scheduler_rig.h"

static struct rig rig;

static void drain_and_close(void)
{
    rig_drain(&rig);
    rig_close(&rig);
}

static struct engine_stats stats(void)
{
    return scheduler_stats(rig.scheduler);
}

static void turn_until_outputs(const struct entry *entry, int outputs)
{
    while (entry->outputs < outputs && !entry->ended)
        rig_turn(&rig);
}

TestSuite(scheduler, .timeout = 120);

Test(scheduler, a_decode_is_enqueued_before_its_token_is_known)
{
    rig_open(&rig, (struct script_options){0});
    struct entry *entry = rig_request(&rig, 10, 5);
    cr_assert_eq(rig_turn(&rig)->decodes, 0);
    cr_assert_eq(entry->outputs, 0);
    cr_assert_eq(rig_turn(&rig)->decodes, 1);
    drain_and_close();
}

Test(scheduler, no_draw_is_planned_past_max_tokens)
{
    rig_open(&rig, (struct script_options){0});
    struct entry *entry = rig_request(&rig, 10, 5);
    rig_drain(&rig);
    cr_assert(entry->end == END_LENGTH && entry->outputs == 5);
    cr_assert_eq(rig.rows, 10 + 4);
    rig_close(&rig);
}

Test(scheduler, output_is_cut_to_the_context)
{
    rig_open(&rig, (struct script_options){.blocks = 2});
    struct entry *entry = rig_request(&rig, 100, INT_MAX);
    rig_drain(&rig);
    cr_assert(entry->end == END_LENGTH && entry->outputs == 28);
    rig_close(&rig);
}

Test(scheduler, the_token_drawn_after_a_stop_is_dropped)
{
    rig_open(&rig, (struct script_options){0});
    struct entry *entry = ledger_add(&rig.ledger, 10, 50);
    entry_stop_at(entry, entry_foresee(entry, 3));
    rig_submit(&rig, entry);
    turn_until_outputs(entry, 4);
    cr_assert(entry->end == END_STOP && entry->outputs == 4);
    cr_assert_eq(stats().slots_used, 1, "the step in flight still names the slot");
    rig_drain(&rig);
    cr_assert(stats().steps == 5 && stats().generated_tokens == 4);
    rig_close(&rig);
}

Test(scheduler, any_of_several_stop_tokens_stops_even_at_max_tokens)
{
    rig_open(&rig, (struct script_options){0});
    struct entry *entry = ledger_add(&rig.ledger, 10, 1);
    entry_stop_at(entry, entry_foresee(entry, 0));
    entry->request.stop_tokens = (int32_t[]){900, 500, 700, 300, entry->stop_token};
    entry->request.stop_token_count = 5;
    rig_submit(&rig, entry);
    rig_drain(&rig);
    cr_assert_eq(entry->end, END_STOP);
    rig_close(&rig);
}

Test(scheduler, a_last_chunk_of_one_token_is_a_prefill)
{
    rig_open(&rig, (struct script_options){.rows = 16});
    rig_request(&rig, 17, 2);
    cr_assert_eq(rig_turn(&rig)->draws, 0);
    const struct step *step = rig_turn(&rig);
    cr_assert(step->rows == 1 && step->draws == 1 && step->decodes == 0);
    cr_assert_eq(step_segments(step)->kind, SEGMENT_PREFILL);
    drain_and_close();
}

Test(scheduler, prefill_fills_a_step_that_no_stream_waits_for)
{
    rig_open(&rig, (struct script_options){.rows = 2048});
    rig.seconds_per_work = 1;
    rig_request(&rig, 4 * 2048, 1);
    for (int i = 0; i < 4; i++)
        cr_assert_eq(rig_turn(&rig)->rows, 2048);
    drain_and_close();
}

/* Cards from a fifth to twice the speed of an H100 on the 9B. */
Test(scheduler, beside_a_stream_steps_stay_short_and_chunks_large_on_any_card)
{
    enum { RAMP_STEPS = 16 }; /* while the budget first grows */
    static const double seconds_per_row[] = {12e-6, 24e-6, 120e-6};
    for (size_t i = 0; i < sizeof seconds_per_row / sizeof *seconds_per_row; i++) {
        rig_open(&rig, (struct script_options){.rows = 8192, .blocks = 2048, .attention_parity = 80000});
        rig.seconds_per_work = seconds_per_row[i];
        struct entry *stream = rig_request(&rig, 10, 1000);
        turn_until_outputs(stream, 1);
        struct entry *cold = rig_request(&rig, 100000, 1);
        turn_until_outputs(cold, 1);

        double least_seconds = seconds_per_row[i] * 100000 * (1 + 50000 / 80000.0);
        cr_assert(!stream->ended && rig.longest_beside_decodes < 0.1);
        cr_assert_lt(stream->outputs, RAMP_STEPS + least_seconds / 0.07);
        drain_and_close();
    }
}

/* The host may be late to see one step end, and then finds the next one nearly done. */
Test(scheduler, a_large_step_that_seemed_short_does_not_make_streams_wait)
{
    static const double seeming_seconds_per_row[] = {0, 9e-6};
    for (size_t i = 0; i < sizeof seeming_seconds_per_row / sizeof *seeming_seconds_per_row; i++) {
        rig_open(&rig, (struct script_options){.rows = 8192, .blocks = 1024, .attention_parity = 80000});
        rig.seconds_per_work = seeming_seconds_per_row[i];
        turn_until_outputs(rig_request(&rig, 8192, 1), 1);

        rig.seconds_per_work = 24e-6;
        turn_until_outputs(rig_request(&rig, 10, 1000), 2);
        turn_until_outputs(rig_request(&rig, 30000, 1), 1);
        cr_assert_lt(rig.longest_beside_decodes, 0.15);
        drain_and_close();
    }
}

Test(scheduler, a_stream_flows_while_a_long_prompt_is_scored)
{
    rig_open(&rig, (struct script_options){.rows = 8192, .blocks = 1024, .attention_parity = 80000});
    rig.seconds_per_work = 24e-6;
    struct entry *stream = rig_request(&rig, 10, 1000);
    rig_request(&rig, 20000, 1);
    turn_until_outputs(rig.ledger.entries[1], 1); /* The budget has grown on rows that cost less. */
    struct entry *scored = ledger_add(&rig.ledger, 12000, 1);
    scored->request.prompt_logprobs = 1;
    rig_submit(&rig, scored);
    while (!scored->ended) {
        int before = stream->outputs;
        rig_turn(&rig);
        cr_assert_eq(stream->outputs, before + 1);
    }
    cr_assert_lt(rig.longest_beside_decodes, 0.15);
    drain_and_close();
}

Test(scheduler, many_choices_on_few_slots_hold_up_neither_a_stream_nor_a_later_request)
{
    enum { CHOICES = 128, OUTPUTS = 10 };
    rig_open(&rig, (struct script_options){.slots = 4, .snapshot_blocks = 2});
    struct entry *stream = rig_request(&rig, 10, 2000);
    turn_until_outputs(stream, 1);
    struct entry *first = rig_request(&rig, 100, OUTPUTS), *last = first;
    for (int i = 1; i < CHOICES; i++) {
        last = ledger_fork(&rig.ledger, first, 100, 100, OUTPUTS);
        last->sibling = i;
        rig_submit(&rig, last);
    }
    turn_until_outputs(first, 2);

    struct entry *later = rig_request(&rig, 10, 1);
    int turns = 0;
    for (int before = stream->outputs; !later->ended; turns++) {
        cr_assert_eq(stream->outputs, before + turns);
        rig_turn(&rig);
    }
    cr_assert_lt(turns, 3 * OUTPUTS);
    turn_until_outputs(last, OUTPUTS);
    cr_assert_lt(stream->outputs, CHOICES * (OUTPUTS + 3) / 3, "the choices keep the other slots busy");
    drain_and_close();
}

Test(scheduler, a_device_too_slow_for_the_target_still_prefills_a_tile_a_step)
{
    rig_open(&rig, (struct script_options){0});
    rig.seconds_per_work = 1;
    turn_until_outputs(rig_request(&rig, 10, 100), 2);
    rig_request(&rig, 10 * TILE_ROWS, 1);
    for (int i = 0; i < 5; i++)
        cr_assert_geq(rig_turn(&rig)->rows, TILE_ROWS);
    cr_assert_leq(rig_turn(&rig)->rows, 1 + TILE_ROWS);
    drain_and_close();
}

Test(scheduler, a_short_prompt_passes_a_long_one)
{
    rig_open(&rig, (struct script_options){0});
    struct entry *cold = rig_request(&rig, 10000, 1);
    rig_request(&rig, 4000, 1);
    rig_turn(&rig);
    struct entry *brief = rig_request(&rig, 100, 1);
    for (int i = 0; i < 3; i++)
        rig_turn(&rig);
    cr_assert(brief->ended && !cold->ended);
    drain_and_close();
}

Test(scheduler, a_long_prompt_keeps_half_the_rows_in_a_flood_of_short_ones)
{
    rig_open(&rig, (struct script_options){.rows = 128});
    struct entry *cold = rig_request(&rig, 100 * 64, 1);
    for (int i = 0; i < 101; i++) {
        rig_request(&rig, 40, 1);
        rig_request(&rig, 40, 1);
        rig_turn(&rig);
    }
    cr_assert(cold->ended);
    drain_and_close();
}

Test(scheduler, equal_prompts_are_prefilled_one_after_another)
{
    rig_open(&rig, (struct script_options){.rows = 128});
    for (int i = 0; i < 3; i++)
        rig_request(&rig, 256, 1);
    for (int i = 0; i < 6; i++)
        cr_assert_eq(rig_turn(&rig)->segment_count, 1);
    drain_and_close();
}

Test(scheduler, small_requests_overtake_one_that_does_not_fit_but_not_forever)
{
    rig_open(&rig, (struct script_options){.blocks = 10});
    struct entry *holder = rig_request(&rig, 4 * PAGE_TOKENS, 200);
    struct entry *large = rig_request(&rig, 9 * PAGE_TOKENS, 1);
    struct entry *small[40];
    for (int i = 0; i < 40; i++)
        small[i] = rig_request(&rig, 10, 2);
    rig_drain(&rig);
    cr_assert_lt(small[15]->end_event, holder->end_event);
    cr_assert_gt(small[16]->first_token_event, holder->end_event);
    cr_assert_lt(large->end_event, small[39]->first_token_event);
    cr_assert_gt(large->queue_seconds, holder->queue_seconds);
    rig_close(&rig);
}

Test(scheduler, admission_reserves_nothing_for_max_tokens)
{
    rig_open(&rig, (struct script_options){.blocks = 8});
    for (int i = 0; i < 4; i++)
        rig_request(&rig, 10, 500);
    rig_turn(&rig);
    cr_assert(stats().running == 4 && stats().pages_used == 4);
    drain_and_close();
}

Test(scheduler, the_youngest_is_preempted_once_and_resumes_where_it_was)
{
    rig_open(&rig, (struct script_options){.blocks = 5});
    struct entry *old = rig_request(&rig, 60, 200);
    struct entry *young = ledger_add(&rig.ledger, 50, 200);
    young->request.sampling.frequency_penalty = 0.5F;
    young->request.logprobs = young->request.prompt_logprobs = 3;
    rig_submit(&rig, young);

    while (!stats().preemptions && !old->ended)
        rig_turn(&rig);
    int outputs = young->outputs;
    cr_assert(outputs > 0 && stats().running == 1 && stats().waiting == 1);
    turn_until_outputs(old, 200);
    cr_assert_eq(young->outputs, outputs);

    rig_drain(&rig);
    cr_assert(young->outputs == 200 && young->prompt_scores == 49);
    cr_assert(stats().preemptions == 1 && stats().prompt_tokens == 110 && stats().generated_tokens == 400);
    rig_close(&rig);
}

Test(scheduler, a_prompt_preempted_halfway_is_scored_once)
{
    rig_open(&rig, (struct script_options){.blocks = 10, .rows = 4});
    rig_request(&rig, 60, 150);
    struct entry *scored = ledger_add(&rig.ledger, 8 * PAGE_TOKENS, 0);
    scored->request.prompt_logprobs = 1;
    rig_submit(&rig, scored);
    while (!stats().preemptions && !scored->ended)
        rig_turn(&rig);
    cr_assert(scored->prompt_scores > 0 && !scored->ended);
    rig_drain(&rig);
    cr_assert_eq(scored->prompt_scores, 8 * PAGE_TOKENS - 1);
    rig_close(&rig);
}

Test(scheduler, a_crowded_pool_does_not_thrash)
{
    enum { REQUESTS = 64, PROMPT = 100, OUTPUT = 300 };
    rig_open(&rig, (struct script_options){.slots = 16, .blocks = 32});
    for (int i = 0; i < REQUESTS; i++)
        rig_request(&rig, PROMPT, OUTPUT);
    rig_drain(&rig);
    cr_assert(stats().preemptions > 0 && stats().preemptions <= REQUESTS);
    cr_assert_lt(rig.rows, 3 * REQUESTS * (PROMPT + OUTPUT) / 2);
    rig_close(&rig);
}

Test(scheduler, a_prompt_that_fills_the_context_can_be_scored)
{
    rig_open(&rig, (struct script_options){.blocks = 3});
    struct entry *entry = ledger_add(&rig.ledger, 3 * PAGE_TOKENS, 0);
    entry->request.prompt_logprobs = ENGINE_MAX_TOP_LOGPROBS;
    rig_submit(&rig, entry);
    rig_drain(&rig);
    cr_assert(entry->end == END_LENGTH && entry->prompt_scores == 3 * PAGE_TOKENS - 1 && !entry->outputs);
    rig_close(&rig);
}

Test(scheduler, histories_that_do_not_fit_one_step_take_turns)
{
    rig_open(&rig, (struct script_options){.rows = 512, .history_updates = SCRIPT_VOCAB});
    for (int i = 0; i < 3; i++) {
        struct entry *entry = ledger_add(&rig.ledger, 100, 10);
        entry->request.sampling.repetition_penalty = 1.1F;
        rig_submit(&rig, entry);
    }
    for (int i = 1; i <= 3; i++)
        cr_assert_eq(rig_turn(&rig)->draws, i);
    drain_and_close();
}

Test(scheduler, a_bad_logit_ends_that_request_alone)
{
    rig_open(&rig, (struct script_options){0});
    struct entry *healthy = rig_request(&rig, 20, 30);
    struct entry *drawn = ledger_add(&rig.ledger, 20, 30);
    struct entry *scored = ledger_add(&rig.ledger, 20, 0);
    drawn->tokens[7] = scored->tokens[7] = SCRIPT_BAD_TOKEN;
    scored->request.prompt_logprobs = 0;
    rig_submit(&rig, drawn);
    rig_submit(&rig, scored);
    rig_drain(&rig);

    cr_assert(drawn->end == END_ERROR && drawn->error.kind == ERROR_DEVICE && !drawn->outputs);
    cr_assert(strstr(drawn->error.message, "position 20"));
    cr_assert(scored->end == END_ERROR && scored->prompt_scores == 7);
    cr_assert(strstr(scored->error.message, "position 8"));
    cr_assert_eq(healthy->end, END_LENGTH);
    rig_close(&rig);
}

Test(scheduler, thousands_can_be_cancelled_in_the_queue_and_twice)
{
    enum { REQUESTS = 20000 };
    rig_open(&rig, (struct script_options){0});
    for (int i = 0; i < REQUESTS; i++)
        rig_request(&rig, 3, 2);
    for (int id = 2 * REQUESTS; id > 1; id--)
        scheduler_cancel(rig.scheduler, id / 2);
    rig_drain(&rig);
    cr_assert_eq(rig.ledger.entries[0]->end, END_LENGTH);
    cr_assert_eq(rig.ledger.entries[1]->end, END_CANCELLED);
    cr_assert_eq(stats().prompt_tokens, 3);
    rig_close(&rig);
}
