#include "engine/grammar/machine.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

enum {
    RECORD_WORDS = 4, /* of a thread, and of a frame */
    STATE_STEPS = 8,  /* so MACHINE_MAX_STEPS also keeps the states within their 16 bits */
    COMPACT_STATES = 4096,
    NO_STACKS = 0,
};

_Static_assert(COMPACT_STATES + MACHINE_MAX_STEPS / STATE_STEPS < MACHINE_UNKNOWN, "a state must fit its type");

/* A part to enter. A set of stacks is a sorted list of these, each on top of its own set. */
struct frame {
    grammar_part part;
    int32_t rounds; /* of a repeat, so far */
    int32_t nesting;
    int32_t stacks;
};

static bool spend(struct machine *machine, size_t steps)
{
    machine->steps += steps;
    machine->exhausted |= machine->steps > machine->step_limit;
    return !machine->exhausted;
}

/* Orders threads or frames by all but their stacks. */
static int compare_records(const void *left, const void *right)
{
    const int32_t *a = left, *b = right;
    for (int i = 0; i < RECORD_WORDS - 1; i++)
        if (a[i] != b[i])
            return a[i] < b[i] ? -1 : 1;
    return 0;
}

static int32_t merge_stacks(struct machine *machine, struct words *sets);

/* Sorts threads or frames, and makes one of those that differ only in their stacks. */
static void merge_records(struct machine *machine, struct words *records)
{
    if (records->count <= RECORD_WORDS)
        return;
    qsort(records->items, records->count / RECORD_WORDS, RECORD_WORDS * sizeof(int32_t), compare_records);
    struct words sets = {0};
    int32_t *kept = records->items, *end = records->items + records->count;
    for (int32_t *record = records->items; record < end; kept += RECORD_WORDS) {
        memmove(kept, record, RECORD_WORDS * sizeof *record);
        for (sets.count = 0; record < end && !compare_records(kept, record); record += RECORD_WORDS)
            words_push(&sets, record[RECORD_WORDS - 1]);
        kept[RECORD_WORDS - 1] = merge_stacks(machine, &sets);
    }
    records->count = (size_t)(kept - records->items);
    free(sets.items);
}

static int32_t merge_stacks(struct machine *machine, struct words *sets)
{
    words_sort(sets);
    if (sets->count == 1 || machine->exhausted)
        return sets->items[0];
    int32_t merge = intern_add(&machine->merges, sets->items, sets->count);
    if (machine->merges.entries[merge].memo != INTERN_NO_MEMO)
        return machine->merges.entries[merge].memo;
    struct words frames = {0};
    for (size_t i = 0; i < sets->count; i++) {
        struct intern_entry set = machine->stacks.entries[sets->items[i]];
        if (spend(machine, set.count / 2))
            words_extend(&frames, set.words, set.count);
    }
    merge_records(machine, &frames);
    int32_t merged = intern_add(&machine->stacks, frames.items, frames.count);
    free(frames.items);
    if (!machine->exhausted)
        machine->merges.entries[merge].memo = merged;
    return merged;
}

static machine_state add_state(struct machine *machine, const struct words *threads)
{
    size_t known = machine->states.count;
    int32_t state = intern_add(&machine->states, threads->items, threads->count);
    if (machine->states.count > known) {
        machine->next = memory_grow(machine->next, &machine->next_capacity, known + 1, sizeof *machine->next);
        memset(machine->next[state], state == MACHINE_DEAD ? MACHINE_DEAD : UINT8_MAX, sizeof *machine->next);
        machine->steps += STATE_STEPS;
    }
    return (machine_state)state;
}

void machine_init(struct machine *machine, const struct grammar *grammar)
{
    *machine = (struct machine){.grammar = grammar};
    intern_add(&machine->stacks, NULL, 0);
    add_state(machine, &machine->found);
}

void machine_free(struct machine *machine)
{
    intern_free(&machine->states);
    intern_free(&machine->stacks);
    intern_free(&machine->merges);
    free(machine->next);
    free(machine->pending.items);
    free(machine->found.items);
}

void machine_begin(struct machine *machine)
{
    machine->step_limit = machine->steps + MACHINE_MAX_STEPS;
    machine->exhausted = false;
}

const struct thread *machine_threads(const struct machine *machine, machine_state state, size_t *count)
{
    *count = machine->states.entries[state].count / RECORD_WORDS;
    return (const struct thread *)machine->states.entries[state].words;
}

static const struct lexeme *lexeme_of(const struct machine *machine, grammar_part id)
{
    const struct part *part = &machine->grammar->parts[id];
    return part->kind == PART_LEXEME ? &machine->grammar->lexemes[part->a] : NULL;
}

static void resume(struct machine *machine, int32_t stacks)
{
    if (spend(machine, machine->stacks.entries[stacks].count / RECORD_WORDS))
        words_extend(&machine->pending, machine->stacks.entries[stacks].words, machine->stacks.entries[stacks].count);
}

/* Keeps a thread that can read another byte, and goes on past one that can end. */
static void arrive(struct machine *machine, const struct lexeme *lexeme, struct thread thread)
{
    struct edges edges = automaton_edges(&lexeme->bytes, thread.state);
    int32_t count = lexeme_count_after(lexeme, thread.state, thread.count);
    for (size_t i = 0; i < edges.count; i++) {
        if (lexeme_is_viable(lexeme, edges.items[i].target, count)) {
            words_extend(&machine->found, WORDS(thread.part, thread.state, thread.count, thread.stacks));
            break;
        }
    }
    if (lexeme->bytes.states[thread.state].accepting && thread.count >= lexeme->min)
        resume(machine, thread.stacks);
}

/* Enters `part`, and afterwards `then`. */
static void call(struct machine *machine, grammar_part part, struct frame then)
{
    int32_t stacks = intern_add(&machine->stacks, WORDS(then.part, then.rounds, then.nesting, then.stacks));
    words_extend(&machine->pending, WORDS(part, 0, then.nesting, stacks));
}

static void enter(struct machine *machine, struct frame frame)
{
    const struct part *part = &machine->grammar->parts[frame.part];
    if (frame.nesting + part->nesting > GRAMMAR_MAX_NESTING)
        return;
    switch (part->kind) {
    case PART_EMPTY:
        resume(machine, frame.stacks);
        break;
    case PART_LEXEME:
        arrive(machine, &machine->grammar->lexemes[part->a], (struct thread){frame.part, 0, 0, frame.stacks});
        break;
    case PART_SEQUENCE:
        call(machine, part->a, (struct frame){part->b, 0, frame.nesting, frame.stacks});
        break;
    case PART_CHOICE:
        words_extend(&machine->pending,
                     WORDS(part->a, 0, frame.nesting, frame.stacks, part->b, 0, frame.nesting, frame.stacks));
        break;
    case PART_REPEAT:
        if (frame.rounds >= part->min)
            resume(machine, frame.stacks);
        if (frame.rounds < part->max) {
            frame.rounds += part->max != GRAMMAR_UNBOUNDED || frame.rounds < part->min;
            call(machine, part->a, frame);
        }
        break;
    case PART_NESTED:
        words_extend(&machine->pending, WORDS(part->a, 0, frame.nesting + 1, frame.stacks));
        break;
    default:
        words_extend(&machine->found, WORDS(frame.part, 0, 0, frame.stacks));
    }
}

/* Follows the pending frames down to leaves, and names the set of all the threads found. */
static machine_state settle(struct machine *machine)
{
    while (machine->pending.count && spend(machine, 1)) {
        const int32_t *top = machine->pending.items + (machine->pending.count -= RECORD_WORDS);
        enter(machine, (struct frame){top[0], top[1], top[2], top[3]});
    }
    if (spend(machine, machine->found.count / RECORD_WORDS))
        merge_records(machine, &machine->found);
    machine_state state =
        machine->exhausted || !machine->found.count ? MACHINE_DEAD : add_state(machine, &machine->found);
    machine->pending.count = machine->found.count = 0;
    return state;
}

machine_state machine_start(struct machine *machine)
{
    call(machine, machine->grammar->root, (struct frame){.part = PART_END, .stacks = NO_STACKS});
    return settle(machine);
}

machine_state machine_find_next(struct machine *machine, machine_state state, uint8_t byte)
{
    size_t count;
    const struct thread *threads = machine_threads(machine, state, &count);
    if (!spend(machine, 1 + count / 2))
        return MACHINE_DEAD;
    int32_t first = 0, last = UINT8_MAX; /* the bytes that every thread treats like this one */
    for (const struct thread *thread = threads; thread < threads + count; thread++) {
        const struct lexeme *lexeme = lexeme_of(machine, thread->part);
        if (!lexeme)
            continue;
        struct edge edge = edges_find(automaton_edges(&lexeme->bytes, thread->state), byte);
        first = edge.first > first ? edge.first : first;
        last = edge.last < last ? edge.last : last;
        int32_t characters = lexeme_count_after(lexeme, thread->state, thread->count);
        if (lexeme_is_viable(lexeme, edge.target, characters))
            arrive(machine, lexeme, (struct thread){thread->part, edge.target, characters, thread->stacks});
    }
    machine_state next = settle(machine);
    for (int32_t alike = first; alike <= last && !machine->exhausted; alike++)
        machine->next[state][alike] = next;
    return next;
}

machine_state machine_after_token(struct machine *machine, machine_state state, int32_t token)
{
    size_t count;
    const struct thread *threads = machine_threads(machine, state, &count);
    for (const struct thread *thread = threads; thread < threads + count; thread++)
        if (machine->grammar->parts[thread->part].kind == PART_TOKEN &&
            machine->grammar->parts[thread->part].a == token)
            resume(machine, thread->stacks);
    return settle(machine);
}

machine_state machine_horizon(struct machine *machine, machine_state state, int32_t characters)
{
    size_t count;
    const struct thread *threads = machine_threads(machine, state, &count);
    for (const struct thread *thread = threads; thread < threads + count; thread++) {
        const struct lexeme *lexeme = lexeme_of(machine, thread->part);
        bool far = lexeme && thread->count > lexeme->min && lexeme->max - thread->count > characters + lexeme->farthest;
        words_extend(&machine->found,
                     WORDS(thread->part, thread->state, far ? lexeme->min : thread->count, thread->stacks));
    }
    return settle(machine);
}

/* Copies threads or frames into `to`, with the stacks below them. The old stacks' memos hold their new ids. */
static struct words carry_records(struct machine *to, struct machine *from, struct intern_entry records)
{
    struct words copy = {0};
    words_extend(&copy, records.words, records.count);
    for (size_t at = RECORD_WORDS - 1; at < copy.count; at += RECORD_WORDS) {
        struct intern_entry *stacks = &from->stacks.entries[copy.items[at]];
        if (stacks->memo == INTERN_NO_MEMO) {
            struct words frames = carry_records(to, from, *stacks);
            stacks->memo = intern_add(&to->stacks, frames.items, frames.count);
            free(frames.items);
        }
        copy.items[at] = stacks->memo;
    }
    return copy;
}

bool machine_compact(struct machine *machine, machine_state *kept, size_t count)
{
    if (machine->states.count < COMPACT_STATES && machine->steps < MACHINE_MAX_STEPS)
        return false;
    struct machine old = *machine;
    machine_init(machine, old.grammar);
    for (size_t i = 0; i < count; i++) {
        struct words threads = carry_records(machine, &old, old.states.entries[kept[i]]);
        kept[i] = add_state(machine, &threads);
        free(threads.items);
    }
    machine_free(&old);
    return true;
}
