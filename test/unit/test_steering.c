/* Steering on the scripted executor. The ledger also checks every token against the steering oracle. */
#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#include "test/unit/support/assert_error.h"
#include "test/unit/support/scheduler_rig.h"
#include "test/unit/support/steering_oracle.h"

enum { PROMPT = 10, STOP = 5, END_THINKING = 7, STRONG = 100 };

static struct rig rig;
static const int32_t closing[] = {20, END_THINKING, 21};
static const struct engine_reasoning unlimited = {.open = true, .end_token = END_THINKING};

static void set_up(void)
{
    rig_open(&rig, (struct script_options){.blocks = 8, .snapshot_blocks = 2, .host_blocks = 16});
}

static void tear_down(void)
{
    rig_close(&rig);
}

TestSuite(steering, .init = set_up, .fini = tear_down, .timeout = 120);

#define BIASES(...)                                                                                                    \
    .biases = (struct engine_bias[]){__VA_ARGS__},                                                                     \
    .bias_count = sizeof((struct engine_bias[]){__VA_ARGS__}) / sizeof(struct engine_bias)

static struct engine_reasoning budget_of(int tokens)
{
    return (struct engine_reasoning){true, END_THINKING, tokens, closing, sizeof closing / sizeof *closing};
}

static struct entry *submit(int max_tokens, int32_t stop, struct engine_steering steering)
{
    struct entry *entry = ledger_add(&rig.ledger, PROMPT, max_tokens);
    entry->request.steering = steering;
    if (stop != NO_TOKEN)
        entry_stop_at(entry, stop);
    rig_submit(&rig, entry);
    return entry;
}

static struct entry *run(int max_tokens, int32_t stop, struct engine_steering steering)
{
    struct entry *entry = submit(max_tokens, stop, steering);
    rig_drain(&rig);
    return entry;
}

static int32_t output(const struct entry *entry, int index)
{
    return entry->tokens[PROMPT + index];
}

static void assert_text(const struct entry *entry, int first, const char *text)
{
    for (int i = 0; text[i]; i++)
        cr_assert_eq(output(entry, first + i), CHARACTER_TOKEN(text[i]), "at %d of %s", i, text);
}

Test(steering, biases_in_any_order_raise_and_ban_tokens)
{
    struct entry *entry =
        run(200, NO_TOKEN, (struct engine_steering){BIASES({60, STRONG}, {30, -INFINITY}, {3, STRONG}, {0, -1})});
    int threes = 0;
    for (int i = 0; i < entry->outputs; i++) {
        cr_assert(output(entry, i) == 3 || output(entry, i) == 60);
        threes += output(entry, i) == 3;
    }
    cr_assert(0 < threes && threes < 200);
}

Test(steering, a_stop_token_waits_for_min_tokens_whatever_its_bias)
{
    for (int least = 0; least < 4; least++) {
        struct entry *entry = run(9, STOP, (struct engine_steering){BIASES({STOP, STRONG}), .min_tokens = least});
        cr_assert(entry->end == END_STOP && entry->outputs == least + 1);
    }
    cr_assert_eq(run(9, STOP, (struct engine_steering){BIASES({STOP, STRONG}), .min_tokens = 9})->end, END_LENGTH);
}

Test(steering, a_spent_budget_forces_the_closing_over_any_bias)
{
    for (int budget = 0; budget < 4; budget++) {
        struct engine_steering steering = {BIASES({1, STRONG}, {END_THINKING, -INFINITY}),
                                           .reasoning = budget_of(budget)};
        struct entry *entry = run(10, NO_TOKEN, steering);
        cr_assert_arr_eq(entry->tokens + PROMPT + budget, closing, sizeof closing);
        cr_assert_eq(output(entry, budget + 3), 1);
    }
}

Test(steering, nothing_is_forced_if_the_budgets_last_token_ends_the_reasoning)
{
    struct engine_steering steering = {BIASES({END_THINKING, STRONG}), .reasoning = budget_of(1)};
    cr_assert_eq(output(run(3, NO_TOKEN, steering), 1), END_THINKING);
}

Test(steering, a_grammar_holds_from_the_first_token_and_stops_only_when_complete)
{
    struct engine_steering steering = {BIASES({STOP, 2 * STRONG}, {CHARACTER_TOKEN('b'), STRONG}),
                                       .grammar = oracle_grammar()};
    struct entry *entry = run(50, STOP, steering);
    assert_text(entry, 0, "[bbbbbb]");
    cr_assert(entry->end == END_STOP && entry->outputs == 9);
}

Test(steering, a_grammar_starts_after_the_reasoning_which_no_stop_token_ends)
{
    struct engine_steering steering = {BIASES({STOP, 2 * STRONG}, {END_THINKING, STRONG}), .reasoning = unlimited,
                                       .grammar = oracle_grammar()};
    struct entry *drawn = run(50, STOP, steering);
    cr_assert_eq(output(drawn, 0), END_THINKING);
    assert_text(drawn, 1, "[");

    steering.reasoning = budget_of(0);
    assert_text(run(50, STOP, steering), 3, "[");
}

Test(steering, a_grammar_that_can_only_end_wins_over_min_tokens)
{
    struct entry *entry = run(50, STOP, (struct engine_steering){.min_tokens = 50, .grammar = oracle_grammar()});
    assert_text(entry, entry->outputs - 3, "]!");
    cr_assert_eq(entry->end, END_STOP);
}

Test(steering, a_finished_grammar_ends_a_request_that_has_no_usable_stop_token)
{
    const int32_t stops[] = {NO_TOKEN, SCRIPT_VOCAB};
    for (int i = 0; i < 2; i++) {
        struct entry *entry = run(50, stops[i], (struct engine_steering){.grammar = oracle_grammar()});
        assert_text(entry, entry->outputs - 2, "]!");
        cr_assert_eq(entry->end, END_STOP);
    }
}

Test(steering, a_draw_with_no_token_left_ends_that_request_alone)
{
    struct entry *free_running = submit(30, NO_TOKEN, (struct engine_steering){0});
    struct entry *stuck =
        run(30, STOP, (struct engine_steering){BIASES({CHARACTER_TOKEN(']'), -INFINITY}), .grammar = oracle_grammar()});
    cr_assert(stuck->end == END_ERROR && stuck->error.kind == ERROR_INVALID);
    assert_mentions(&stuck->error, "after 7 output tokens none can follow: logit_bias bans");
    cr_assert(free_running->end == END_LENGTH && !scheduler_stats(rig.scheduler).corrupted);
}

Test(steering, only_a_rule_that_depends_on_the_last_token_waits_for_it)
{
    run(20, STOP, (struct engine_steering){.reasoning = unlimited});
    cr_assert_eq(rig.script->ruled_steps, 0);
    run(20, STOP, (struct engine_steering){BIASES({STOP, STRONG}), .min_tokens = 20});
    cr_assert(rig.script->ruled_steps == 20 && rig.script->waiting_steps == 0);

    run(40, NO_TOKEN, (struct engine_steering){BIASES({END_THINKING, -INFINITY}), .reasoning = budget_of(10)});
    cr_assert_eq(rig.script->waiting_steps, 4, "the closing's tokens, and the one after them");
}

Test(steering, preemption_loses_no_place_in_the_budget_or_the_grammar)
{
    /* The pages run out at 2 each, so the budgets put that before, in and after the closing. */
    for (int before = -2; before < 8; before++) {
        uint64_t preemptions = scheduler_stats(rig.scheduler).preemptions;
        int budget = 2 * PAGE_TOKENS - PROMPT - before;
        struct engine_steering steering = {BIASES({END_THINKING, -INFINITY}, {CHARACTER_TOKEN('a'), STRONG}),
                                           .reasoning = budget_of(budget), .grammar = oracle_grammar()};
        struct entry *youngest = NULL;
        for (int i = 0; i < 4; i++)
            youngest = submit(200, STOP, steering);
        rig_drain(&rig);
        assert_text(youngest, budget + 3, "[aaaaaa]");
        cr_assert_gt(scheduler_stats(rig.scheduler).preemptions, preemptions);
    }
}

Test(steering, many_choices_share_a_prompt_and_a_grammar_but_not_their_place_in_it)
{
    enum { CHOICES = 128 };
    struct engine_steering steering = {.min_tokens = 3, .reasoning = budget_of(2), .grammar = oracle_grammar()};
    const struct entry *first = submit(50, STOP, steering);
    for (int i = 1; i < CHOICES; i++) {
        struct entry *choice = ledger_fork(&rig.ledger, first, PROMPT, PROMPT, 50);
        choice->request.steering = steering;
        choice->sibling = i;
        entry_stop_at(choice, STOP);
        rig_submit(&rig, choice);
    }
    rig_drain(&rig);
    int other_lengths = 0;
    for (int i = 0; i < CHOICES; i++) {
        cr_assert_eq(rig.ledger.entries[i]->end, END_STOP);
        other_lengths += rig.ledger.entries[i]->outputs != first->outputs;
    }
    cr_assert(other_lengths > 0 && scheduler_stats(rig.scheduler).cached_tokens > 0);
}

static void assert_refused(struct engine_steering steering, const char *message)
{
    struct engine_request request = rig.ledger.entries[0]->request;
    request.steering = steering;
    struct error err;
    cr_assert_null(sequence_new(&request, &rig.script->executor, &err), "accepted, instead of: %s", message);
    cr_assert_eq(err.kind, ERROR_INVALID);
    assert_mentions(&err, message);
}

Test(steering, a_bad_setting_is_refused_by_name)
{
    run(5, STOP, (struct engine_steering){0});
    assert_refused((struct engine_steering){.min_tokens = 6}, "min_tokens is 6; it must be from 0 to max_tokens");
    assert_refused((struct engine_steering){.min_tokens = -1}, "min_tokens is -1");
    assert_refused((struct engine_steering){.bias_count = ENGINE_MAX_BIASES + 1}, "logit_bias has 1025 tokens");
    assert_refused((struct engine_steering){BIASES({SCRIPT_VOCAB, 1})}, "logit_bias has token id 97");
    assert_refused((struct engine_steering){BIASES({4, NAN})}, "logit_bias of token 4 is nan");
    assert_refused((struct engine_steering){BIASES({4, INFINITY})}, "logit_bias of token 4 is inf");
    assert_refused((struct engine_steering){BIASES({4, 1}, {2, 1}, {4, 2})}, "logit_bias has token 4 twice");
    assert_refused((struct engine_steering){.reasoning = budget_of(-1)}, "thinking budget is -1");
    assert_refused((struct engine_steering){.reasoning = {true, -1}}, "the reasoning's end has token id -1");
}
