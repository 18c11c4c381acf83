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
    scheduler_save(scheduler, sequence);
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
            cache_extend(scheduler->cache, &sequence->lease, sequence->computed + 1) != CACHE_FULL) {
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
    return cache_pages_for(sequence->max_len - 1) > sequence->lease.page_count;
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

static void count_lookup(struct engine_stats *stats, struct sequence *sequence)
{
    const struct cache_lease *lease = &sequence->lease;
    sequence->cached_tokens = lease->start;
    stats->queried_tokens += sequence->prompt_len;
    /* A longer prompt that came later may have been computed first. */
    stats->matched_tokens += MAX(sequence->matched_tokens, lease->start);
    stats->cached_tokens += lease->start;
    stats->fetched_tokens += lease->from_host ? lease->start : 0;
}

static void start(struct scheduler *scheduler, struct sequence *sequence)
{
    if (!sequence->preempted)
        count_lookup(&scheduler->stats, sequence);
    sequence->phase = PHASE_RESTORING;
    sequence->computed = sequence->lease.start;
    sequence->mapped_pages = 0;
    TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    sequence_list_insert(&scheduler->running, sequence);
    scheduler->stats.waiting--;
    scheduler->stats.running++;
}

/* A family starts half of the slots' worth at a turn. The rest of it then queues again, so that many choices of one
 * request do not keep the next one waiting until all have run. */
static void end_turn_of_family(struct scheduler *scheduler, const struct sequence *starting)
{
    if (starting->preempted || (starting->sibling + 1) % MAX(1, scheduler->executor->slots / 2))
        return;
    struct sequence_list rest = TAILQ_HEAD_INITIALIZER(rest);
    struct sequence *sibling;
    while ((sibling = TAILQ_NEXT(starting, link)) && sibling->family == starting->family) {
        TAILQ_REMOVE(&scheduler->waiting, sibling, link);
        TAILQ_INSERT_TAIL(&rest, sibling, link);
        sibling->arrival = scheduler->arrivals++;
    }
    TAILQ_CONCAT(&scheduler->waiting, &rest, link);
}

/* One that follows another's prefill stands aside: it holds up nobody, and nobody overtakes it. */
static void start_waiting(struct scheduler *scheduler)
{
    int spare_pages = spare_pages_wanted(scheduler);
    int misses = 0;
    struct sequence *first_miss = NULL;
    struct sequence *next = TAILQ_FIRST(&scheduler->waiting);
    while (next && misses < ADMISSION_LOOKAHEAD && has_vacancy(scheduler)) {
        if (first_miss && first_miss->overtaken == MAX_OVERTAKES)
            return;
        struct sequence *sequence = next;
        next = TAILQ_NEXT(sequence, link);

        struct cache_need need = {sequence->confirmed, sequence_reuse_limit(sequence), spare_pages};
        enum cache_answer answer = cache_acquire(scheduler->cache, &sequence->lease, &sequence->path, &need);
        if (answer == CACHE_GRANTED) {
            end_turn_of_family(scheduler, sequence);
            next = TAILQ_NEXT(sequence, link);
            start(scheduler, sequence);
            spare_pages += may_need_a_page(sequence);
            if (first_miss)
                first_miss->overtaken++;
        } else if (sequence->preempted) {
            return; /* Pages are short, so whoever overtook it would be preempted next. */
        } else if (answer != CACHE_FOLLOW && misses++ == 0) {
            first_miss = sequence;
        }
    }
}

void admission_admit(struct scheduler *scheduler)
{
    if (scheduler->stats.waiting)
        start_waiting(scheduler);
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence; sequence = TAILQ_NEXT(sequence, link))
        if (sequence->phase == PHASE_RESTORING && cache_restore(scheduler->cache, &sequence->lease))
            sequence->phase = PHASE_PREFILL;
}
