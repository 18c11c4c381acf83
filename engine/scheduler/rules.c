/* The rules of a step's draws, which are made while its forward half runs. */
#include "engine/scheduler/internal.h"

static const struct flight *newest_flight(const struct scheduler *scheduler)
{
    return &scheduler->flights[(scheduler->steps_planned - 1) % STEPS_IN_FLIGHT];
}

static bool is_steered(const struct sequence *sequence)
{
    return sequence->steering && sequence->phase != PHASE_ENDED;
}

/* Of the token that the sequence's newest segment draws, in its output. */
static int draw_index(const struct sequence *sequence)
{
    return sequence->computed - sequence->prompt_len;
}

bool scheduler_rules_lag(const struct scheduler *scheduler)
{
    const struct flight *flight = newest_flight(scheduler);
    for (int i = 0; i < flight->step->draws; i++) {
        const struct sequence *sequence = flight->sequences[i];
        if (is_steered(sequence) && steering_lags(sequence->steering, draw_index(sequence)))
            return true;
    }
    return false;
}

void scheduler_add_rules(struct scheduler *scheduler)
{
    const struct flight *flight = newest_flight(scheduler);
    struct draw_rule *rules = step_rules(flight->step);
    for (int i = 0; i < flight->step->draws; i++) {
        struct sequence *sequence = flight->sequences[i];
        struct error cause;
        rules[i] = (struct draw_rule){.mask = NO_MASK};
        if (is_steered(sequence) &&
            !steering_add_rule(sequence->steering, draw_index(sequence), flight->step, &rules[i], &cause))
            scheduler_end(scheduler, sequence, END_ERROR, &cause);
    }
}
