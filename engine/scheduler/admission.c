/* Who holds a slot and pages: admission and preemption.
 *
 * A sequence starts with pages for all the tokens that it knows, so only a decode can run out. The youngest then gives
 * way, and one sequence alone always fits, so the oldest always progresses. */
#include "engine/scheduler/internal.h"

#include <sys/param.h>

enum {
    ADMISSION_LOOKAHEAD = 16, /* waiting sequences that may fail to fit before the search ends */
    MAX_OVERTAKES = 16,       /* of the first in the queue; after that, all wait until it fits */
};

static void preempt(struct scheduler *scheduler, struct sequence *sequence)
{
    cache_release(scheduler->cache, &sequence->lease);
    sequence->phase = PHASE_WAITING;
    sequence->preempted = true;
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    sequence_list_insert(&scheduler->waiting, sequence);
    scheduler->stats.running--;
    scheduler->stats.waiting++;
    scheduler->stats.preemptions++;
}

bool admission_make_room(struct scheduler *scheduler)
{
    struct sequence *sequence = TAILQ_FIRST(&scheduler->running);
    while (sequence) {
        if (sequence->phase != PHASE_DECODE ||
            cache_extend(scheduler->cache, &sequence->lease, sequence->computed + 1)) {
            sequence = TAILQ_NEXT(sequence, link);
            continue;
        }
        /* A step in flight may yet free pages, and it names those that a preemption would take. */
        if (scheduler_steps_in_flight(scheduler))
            return false;
        struct sequence *youngest = TAILQ_LAST(&scheduler->running, sequence_list);
        preempt(scheduler, youngest);
        if (youngest == sequence)
            break;
    }
    return true;
}

/* The last token of a sequence is drawn but never computed. */
static bool may_need_a_page(const struct sequence *sequence)
{
    return cache_pages_for(sequence->max_len - 1) > sequence->lease.pages;
}

/* Admitting into the last pages would buy a prefill that the next few decodes preempt. */
static int spare_pages_wanted(const struct scheduler *scheduler)
{
    int pages = 0;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence; sequence = TAILQ_NEXT(sequence, link))
        pages += may_need_a_page(sequence);
    return pages;
}

/* Every running sequence must be able to have a row in the same step. */
static bool has_vacancy(const struct scheduler *scheduler)
{
    const struct executor *executor = scheduler->executor;
    return cache_slots_used(scheduler->cache) < executor->slots &&
           scheduler->stats.running < MIN(executor->limits.segments, executor->limits.rows);
}

static void start(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->phase = PHASE_PREFILL;
    sequence->computed = 0;
    sequence->mapped_pages = 0;
    TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    sequence_list_insert(&scheduler->running, sequence);
    scheduler->stats.waiting--;
    scheduler->stats.running++;
}

void admission_admit(struct scheduler *scheduler)
{
    struct sequence *next = TAILQ_FIRST(&scheduler->waiting);
    if (!next)
        return;

    int spare_pages = spare_pages_wanted(scheduler);
    int misses = 0;
    while (next && misses < ADMISSION_LOOKAHEAD && has_vacancy(scheduler)) {
        struct sequence *first = TAILQ_FIRST(&scheduler->waiting);
        struct sequence *sequence = next;
        next = TAILQ_NEXT(sequence, link);
        if (sequence != first && first->overtaken == MAX_OVERTAKES)
            return;

        if (cache_acquire(scheduler->cache, &sequence->lease, sequence->confirmed, spare_pages)) {
            start(scheduler, sequence);
            spare_pages += may_need_a_page(sequence);
            first->overtaken += sequence != first;
        } else if (sequence->preempted) {
            return; /* Pages are short, so whoever overtook it would be preempted next. */
        } else {
            misses++;
        }
    }
}
