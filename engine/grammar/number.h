/* The spellings of the JSON numbers that lie within bounds, as an automaton. Bounds are compared as decimals, digit by
 * digit, so nothing is rounded. */
#pragma once

#include "engine/base/json.h"
#include "engine/grammar/automaton.h"
#include "engine/grammar/work.h"

enum { NUMBER_MAX_CHARACTERS = 32 };

enum number_side { NUMBER_LOWER, NUMBER_UPPER, NUMBER_SIDES };

/* sign * 0.digits * 10^magnitude, with no zero at either end of the digits. */
struct decimal {
    int32_t sign, magnitude, count;
    uint8_t digits[NUMBER_MAX_CHARACTERS];
};

/* A zeroed one admits every integer. It has no padding, so equal rules have equal bytes. */
struct number_rule {
    int32_t fractions;
    struct number_bound {
        int32_t present, exclusive;
        struct decimal value;
    } bounds[NUMBER_SIDES];
    int32_t divisor, divisor_places; /* a multiple of divisor / 10^places, unless 0 */
};

struct decimal decimal_of(const cJSON *number);

/* Keeps the tighter bound. Set `fractions` first. */
void number_rule_bound(struct number_rule *rule, enum number_side side, const cJSON *bound, bool exclusive);
bool number_rule_multiple(struct number_rule *rule, const cJSON *divisor, struct work *work);

bool number_rule_admits(const struct number_rule *rule, const cJSON *number);
/* The automaton is unfinished if the work fails. */
void number_automaton(const struct number_rule *rule, struct automaton *automaton, struct work *work);
