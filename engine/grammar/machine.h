/* A grammar as a deterministic automaton over bytes, whose states are found as they are needed. One thread at a time.
 *
 * A state is a set of threads. A thread is a place in a leaf of the grammar, with the set of stacks that say what
 * follows the leaf. Threads at the same place merge their stacks, so ambiguity does not multiply them. */
#pragma once

#include "engine/grammar/intern.h"
#include "engine/grammar/parts.h"

typedef uint16_t machine_state;

enum { MACHINE_DEAD = 0, MACHINE_UNKNOWN = UINT16_MAX, MACHINE_MAX_STEPS = 400000 };

struct thread {
    grammar_part part; /* a lexeme, a token or the end */
    int32_t state, count;
    int32_t stacks;
};

struct machine {
    const struct grammar *grammar;
    struct intern states; /* their memos are free for the machine's user */
    struct intern stacks, merges;
    machine_state (*next)[UINT8_MAX + 1];
    size_t next_capacity;
    struct words pending, found;
    size_t steps, step_limit;
    bool exhausted; /* since machine_begin(); every new transition has been answered with MACHINE_DEAD */
};

void machine_init(struct machine *machine, const struct grammar *grammar);
void machine_free(struct machine *machine);
/* Allows MACHINE_MAX_STEPS more steps. */
void machine_begin(struct machine *machine);
/* Once the machine has grown large, forgets all but the `kept` states, renumbers them, and returns true. */
bool machine_compact(struct machine *machine, machine_state *kept, size_t count);

machine_state machine_start(struct machine *machine);
machine_state machine_find_next(struct machine *machine, machine_state state, uint8_t byte);
machine_state machine_after_token(struct machine *machine, machine_state state, int32_t token);
/* A state that allows the same next `characters`, and is shared by all counts that are far from their bounds. */
machine_state machine_horizon(struct machine *machine, machine_state state, int32_t characters);

/* In ascending order of part, so PART_END comes first. */
const struct thread *machine_threads(const struct machine *machine, machine_state state, size_t *count);

static inline machine_state machine_next(struct machine *machine, machine_state state, uint8_t byte)
{
    machine_state next = machine->next[state][byte];
    return next != MACHINE_UNKNOWN ? next : machine_find_next(machine, state, byte);
}
