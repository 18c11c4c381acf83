/* Times the planning of steps with 256 running sequences and 100,000 nodes in the prefix tree. The pool is full, so
 * every new snapshot evicts one, and each sequence that ends is followed by the next turn of its conversation.
 * The same steps are replayed, and each counts with its best time, so that the slowest is not the machine's noise. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/memory.h"
#include "kernels/noise.h"
#include "test/unit/support/dry_run.h"

enum {
    NODES = 100000,
    BLOCKS = NODES * (DRY_RUN_SNAPSHOT_BLOCKS + 2),
    FILLER_LEN = 300,
    HISTORY_LEN = 8000,
    TURN_LEN = 200,
    MOST_OUTPUT = 400,
    WARM_UP_STEPS = 3000,
    TIMED_STEPS = 5000,
    REPLAYS = 5,
    LONGEST = 60000,
};

struct conversation {
    int32_t tokens[LONGEST];
    int length;
};

static struct dry_run run;
static struct conversation *conversations;
static uint64_t requests, rolls;

static int roll(int limit)
{
    return (int)(noise_bits(1, rolls++) % limit);
}

/* The first tokens come from a few choices each, so that the prompts form a deep tree. */
static void submit_filler(void)
{
    enum { BRANCHING_TOKENS = 12, CHOICES = 3 };
    int32_t tokens[FILLER_LEN];
    for (int i = 0; i < FILLER_LEN; i++)
        tokens[i] = roll(i < BRANCHING_TOKENS ? CHOICES : run.executor.vocab_size);
    dry_run_submit(
        &run, (struct engine_request){.id = requests++, .prompt = tokens, .prompt_len = FILLER_LEN, .max_tokens = 1});
}

static void fill_cache(void)
{
    while (scheduler_stats(run.scheduler).host.snapshots < DRY_RUN_SLOTS) {
        for (int i = 0; i < DRY_RUN_SLOTS; i++)
            submit_filler();
        while (!scheduler_idle(run.scheduler))
            dry_run_turn(&run);
        event_list_clear(&run.events);
    }
}

/* A request's id names its conversation. Every output token is 0. */
static void submit_turn(int index, int added)
{
    struct conversation *conversation = &conversations[index];
    while (added--)
        conversation->tokens[conversation->length++] = roll(run.executor.vocab_size);
    int header = conversation->length - 2, max_tokens = 1 + roll(MOST_OUTPUT);
    dry_run_submit(&run, (struct engine_request){
                             .id = requests++ * DRY_RUN_SLOTS + index,
                             .prompt = conversation->tokens,
                             .prompt_len = conversation->length,
                             .max_tokens = max_tokens,
                             .boundaries = &header,
                             .boundary_count = 1,
                         });
    conversation->length += max_tokens;
}

static void turn(void)
{
    dry_run_turn(&run);
    for (size_t i = 0; i < run.events.count; i++)
        if (run.events.items[i].kind == EVENT_END)
            submit_turn((int)(run.events.items[i].id % DRY_RUN_SLOTS), TURN_LEN);
    event_list_clear(&run.events);
}

static int compare_seconds(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

struct averages {
    double sequences, nodes;
};

static struct averages replay(double *best_seconds)
{
    requests = rolls = 0;
    conversations = memory_new(DRY_RUN_SLOTS, sizeof *conversations);
    dry_run_open(&run, BLOCKS, BLOCKS / 2);
    fill_cache();
    for (int i = 0; i < DRY_RUN_SLOTS; i++)
        submit_turn(i, HISTORY_LEN);
    for (int i = 0; i < WARM_UP_STEPS; i++)
        turn();

    struct averages averages = {0};
    for (int i = 0; i < TIMED_STEPS; i++) {
        turn();
        best_seconds[i] = fmin(best_seconds[i], run.plan_seconds);
        struct engine_stats stats = scheduler_stats(run.scheduler);
        averages.sequences += (double)stats.slots_used / TIMED_STEPS;
        averages.nodes += (double)stats.tree_nodes / TIMED_STEPS;
    }
    dry_run_close(&run);
    free(conversations);
    return averages;
}

int main(void)
{
    static double seconds[TIMED_STEPS];
    for (int i = 0; i < TIMED_STEPS; i++)
        seconds[i] = INFINITY;
    struct averages averages;
    for (int i = 0; i < REPLAYS; i++)
        averages = replay(seconds);
    qsort(seconds, TIMED_STEPS, sizeof *seconds, compare_seconds);
    printf("%d steps, with %.0f sequences and %.0f nodes on average\n", TIMED_STEPS, averages.sequences,
           averages.nodes);
    printf("microseconds to plan one, at best of %d: median %.0f, 99th percentile %.0f, most %.0f\n", REPLAYS,
           1e6 * seconds[TIMED_STEPS / 2], 1e6 * seconds[TIMED_STEPS * 99 / 100], 1e6 * seconds[TIMED_STEPS - 1]);
    return EXIT_SUCCESS;
}
