/* Random arrivals and cancels on tiny pools. The ledger checks that every request ends once, with exactly the tokens
 * and scores of its own prefix; the scripted executor checks every step; closing the rig checks for leaks. */
#include <criterion/criterion.h>

#include "engine/base/log.h"
#include "kernels/noise.h"
#include "test/unit/support/scheduler_rig.h"

enum { WORLDS = 300, REQUESTS_PER_WORLD = 60 };

struct dice {
    uint64_t seed, rolls;
};

struct tally {
    uint64_t ends[END_ERROR + 1];
    uint64_t preemptions;
};

static int roll(struct dice *dice, int low, int high)
{
    return low + (int)(noise_bits(dice->seed, dice->rolls++) % (high - low + 1));
}

static bool one_in(struct dice *dice, int chances)
{
    return roll(dice, 1, chances) == 1;
}

static struct script_options random_options(struct dice *dice)
{
    struct script_options options = {0};
    options.slots = roll(dice, 1, 8);
    options.blocks = roll(dice, 1, 10);
    options.rows = roll(dice, 1, one_in(dice, 4) ? 8 : 200);
    options.page_updates = roll(dice, 0, 2);
    options.history_updates = one_in(dice, 2) ? SCRIPT_VOCAB : 0;
    options.synchronous = one_in(dice, 4);
    return options;
}

/* Often next to the edge of a page. */
static int random_prompt_len(struct dice *dice, int context_len)
{
    if (one_in(dice, 2))
        return roll(dice, 1, PAGE_TOKENS);
    int length = roll(dice, 1, context_len / PAGE_TOKENS) * PAGE_TOKENS - 2;
    length += one_in(dice, 2) ? roll(dice, 0, 3) : -roll(dice, 0, PAGE_TOKENS - 3);
    return length < context_len ? length : context_len;
}

static void submit_random_request(struct rig *rig, struct dice *dice)
{
    int context_len = rig->ledger.context_len;
    int prompt_len = random_prompt_len(dice, context_len);
    int max_tokens = prompt_len == context_len ? 0 : roll(dice, 0, one_in(dice, 3) ? 3 : 250);
    struct entry *entry = ledger_add(&rig->ledger, prompt_len, max_tokens);
    if (one_in(dice, 3))
        entry_stop_at(entry, roll(dice, 0, SCRIPT_VOCAB - 1));
    if (one_in(dice, 3))
        entry->request.sampling.presence_penalty = 1;
    if (one_in(dice, 4))
        entry->request.logprobs = roll(dice, 0, ENGINE_MAX_TOP_LOGPROBS);
    if (one_in(dice, 4))
        entry->request.prompt_logprobs = roll(dice, 0, ENGINE_MAX_TOP_LOGPROBS);
    if (one_in(dice, 30))
        entry->tokens[roll(dice, 0, prompt_len - 1)] = SCRIPT_BAD_TOKEN;
    rig_submit(rig, entry);
}

static bool has_bad_token(const struct entry *entry)
{
    for (int i = 0; i < entry->request.prompt_len; i++)
        if (entry->tokens[i] == SCRIPT_BAD_TOKEN)
            return true;
    return false;
}

static void check_ends(const struct rig *rig, const bool *cancelled, struct tally *tally)
{
    uint64_t outputs = 0;
    for (int id = 0; id < rig->ledger.count; id++) {
        const struct entry *entry = rig->ledger.entries[id];
        if ((entry->end == END_CANCELLED) != cancelled[id] || (entry->end == END_ERROR && !has_bad_token(entry)))
            cr_assert_fail("request %d has the wrong end, %d", id, entry->end);
        tally->ends[entry->end]++;
        outputs += entry->outputs;
    }
    struct engine_stats stats = scheduler_stats(rig->scheduler);
    cr_assert_eq(stats.generated_tokens, outputs);
    tally->preemptions += stats.preemptions;
}

static void run_world(uint64_t seed, struct tally *tally)
{
    struct dice dice = {.seed = seed};
    struct rig rig;
    rig_open(&rig, random_options(&dice));
    bool cancelled[REQUESTS_PER_WORLD] = {0};
    int turns_per_arrival = roll(&dice, 1, 80);
    while (rig.ledger.count < REQUESTS_PER_WORLD) {
        if (one_in(&dice, turns_per_arrival))
            submit_random_request(&rig, &dice);
        if (rig.ledger.count && one_in(&dice, turns_per_arrival)) {
            int id = roll(&dice, 0, rig.ledger.count - 1);
            cancelled[id] |= !rig.ledger.entries[id]->ended;
            scheduler_cancel(rig.scheduler, id);
        }
        rig_turn(&rig);
    }
    rig_drain(&rig);
    check_ends(&rig, cancelled, tally);
    rig_close(&rig);
}

Test(scheduler_random, every_request_ends_once_with_its_own_tokens_and_nothing_leaks, .timeout = 600)
{
    log_set_level(LOG_LEVEL_ERROR + 1); /* each bad token would be logged */
    struct tally tally = {0};
    for (uint64_t seed = 0; seed < WORLDS; seed++)
        run_world(seed, &tally);
    for (int end = END_STOP; end <= END_ERROR; end++)
        cr_assert_gt(tally.ends[end], WORLDS, "too few requests had end %d to show anything", end);
    cr_assert_gt(tally.preemptions, WORLDS);
}
