#include "engine/grammar/number.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/grammar/intern.h"

enum { MAX_DIVISOR = 100000, STATE_STEPS = 32 };

enum phase { SIGN, WHOLE_START, ZERO, WHOLE, POINT, FRACTION, EXPONENT_SIGN, EXPONENT_START, EXPONENT, DONE };

/* All that matters of the text so far. Counts stop where they can no longer change a comparison. */
struct reading {
    int32_t phase, negative, magnitude;
    int32_t significant;         /* digits read, from the first that is not zero */
    int32_t order[NUMBER_SIDES]; /* of those digits against each bound's: -1, 0 or 1 */
    int32_t remainder, places;
    int32_t exponent_sign;
};

static int sign_of(int value)
{
    return (value > 0) - (value < 0);
}

static struct decimal decimal_parse(const char *text)
{
    struct decimal value = {0};
    int sign = *text == '-' ? -1 : 1, zeros = 0;
    bool whole = true;
    for (text += sign < 0; *text && *text != 'e'; text++) {
        if (*text == '.') {
            whole = false;
        } else if (*text == '0' && !value.count) {
            value.magnitude -= !whole;
        } else {
            value.magnitude += whole;
            zeros++;
            if (*text != '0') {
                value.count += zeros;
                value.digits[value.count - 1] = *text - '0';
                zeros = 0;
            }
        }
    }
    if (!value.count)
        return (struct decimal){0};
    value.sign = sign;
    value.magnitude += *text ? (int32_t)strtol(text + 1, NULL, 10) : 0;
    return value;
}

static struct decimal decimal_of_double(double value)
{
    struct buffer text = {0};
    json_print_float(&text, fmin(fmax(value, -DBL_MAX), DBL_MAX));
    struct decimal decimal = decimal_parse(buffer_text(&text));
    buffer_free(&text);
    return decimal;
}

struct decimal decimal_of(const cJSON *number)
{
    bool exact = number->valuestring && !json_is_float(number) && strlen(number->valuestring) <= NUMBER_MAX_CHARACTERS;
    return exact ? decimal_parse(number->valuestring) : decimal_of_double(number->valuedouble);
}

/* Of a number against `other`, given how their digits compare. */
static int compare(int sign, int magnitude, int digit_order, const struct decimal *other)
{
    if (sign != other->sign)
        return sign_of(sign - other->sign);
    return sign * (magnitude != other->magnitude ? sign_of(magnitude - other->magnitude) : digit_order);
}

static int decimal_compare(const struct decimal *a, const struct decimal *b)
{
    return compare(a->sign, a->magnitude, sign_of(memcmp(a->digits, b->digits, sizeof a->digits)), b);
}

static bool is_within(const struct number_rule *rule, enum number_side side, int order)
{
    const struct number_bound *bound = &rule->bounds[side];
    return !bound->present || (order ? order == (side == NUMBER_LOWER ? 1 : -1) : !bound->exclusive);
}

void number_rule_bound(struct number_rule *rule, enum number_side side, const cJSON *bound, bool exclusive)
{
    struct number_bound tighter = {true, exclusive, decimal_of(bound)};
    /* A reader rounds 0.99999999999999999 to 1, so stop at the nearest double inside. No text we write rounds to 0. */
    if (exclusive && rule->fractions && tighter.value.sign) {
        double inside = nextafter(bound->valuedouble, side == NUMBER_LOWER ? INFINITY : -INFINITY);
        tighter = (struct number_bound){true, false, decimal_of_double(inside)};
    }
    if (is_within(rule, side, decimal_compare(&tighter.value, &rule->bounds[side].value)))
        rule->bounds[side] = tighter;
}

bool number_rule_multiple(struct number_rule *rule, const cJSON *divisor, struct work *work)
{
    struct decimal value = decimal_of(divisor);
    int32_t places = value.count > value.magnitude ? value.count - value.magnitude : 0, scaled = 0;
    if (value.sign <= 0)
        return work_fail(work, "it must be greater than 0");
    for (int32_t i = 0; i < value.magnitude + places && scaled <= MAX_DIVISOR; i++)
        scaled = 10 * scaled + (i < value.count ? value.digits[i] : 0);
    if (scaled > MAX_DIVISOR || places > NUMBER_MAX_CHARACTERS)
        return work_fail(work, "it is supported where its digits, without the point, are at most %d", MAX_DIVISOR);
    if (rule->divisor && (rule->divisor != scaled || rule->divisor_places != places))
        return work_fail(work, "two different ones for one number are not supported");
    rule->divisor = scaled;
    rule->divisor_places = places;
    return true;
}

bool number_rule_admits(const struct number_rule *rule, const cJSON *number)
{
    struct decimal value = decimal_of(number);
    for (int side = 0; side < NUMBER_SIDES; side++)
        if (!is_within(rule, side, decimal_compare(&value, &rule->bounds[side].value)))
            return false;
    if (!rule->divisor || !value.sign)
        return true;
    int32_t length = value.magnitude + rule->divisor_places, remainder = 0;
    for (int32_t i = 0; i < length; i++)
        remainder = (10 * remainder + (i < value.count ? value.digits[i] : 0)) % rule->divisor;
    return value.count <= length && !remainder;
}

static bool is_accepting(const struct number_rule *rule, const struct reading *reading)
{
    if (reading->phase == DONE)
        return true;
    if (reading->phase != ZERO && reading->phase != WHOLE && reading->phase != FRACTION && reading->phase != EXPONENT)
        return false;
    if (reading->negative && !reading->significant)
        return false;
    int sign = !reading->significant ? 0 : reading->negative ? -1 : 1;
    for (int side = 0; side < NUMBER_SIDES; side++) {
        const struct decimal *bound = &rule->bounds[side].value;
        int order = reading->order[side] ? reading->order[side] : -(reading->significant < bound->count);
        if (!is_within(rule, side, compare(sign, reading->magnitude, order, bound)))
            return false;
    }
    int32_t remainder = reading->remainder;
    for (int32_t place = reading->places; place < rule->divisor_places; place++)
        remainder = 10 * remainder % rule->divisor;
    return !remainder;
}

static void read_significant(const struct number_rule *rule, struct reading *reading, int digit)
{
    bool undecided = false;
    for (int side = 0; side < NUMBER_SIDES; side++) {
        const struct decimal *bound = &rule->bounds[side].value;
        int32_t at = reading->significant;
        if (!reading->order[side])
            reading->order[side] = bound->count ? sign_of(digit - (at < bound->count ? bound->digits[at] : 0)) : 1;
        undecided |= !reading->order[side] && at + 1 < bound->count;
    }
    reading->significant = undecided ? reading->significant + 1 : NUMBER_MAX_CHARACTERS;
}

static bool read_digit(const struct number_rule *rule, struct reading *reading, int digit, bool whole)
{
    int32_t lower = rule->bounds[NUMBER_LOWER].value.magnitude, upper = rule->bounds[NUMBER_UPPER].value.magnitude;
    if (whole)
        reading->magnitude += reading->magnitude <= 1 || reading->magnitude <= lower || reading->magnitude <= upper;
    if (digit || reading->significant)
        read_significant(rule, reading, digit);
    else
        reading->magnitude -= reading->magnitude >= lower || reading->magnitude >= upper;

    if (rule->divisor && (whole || reading->places < rule->divisor_places)) {
        reading->remainder = (10 * reading->remainder + digit) % rule->divisor;
        reading->places += !whole;
    } else if (rule->divisor && digit) {
        return false;
    }
    reading->phase = whole ? WHOLE : FRACTION;
    return abs(reading->magnitude) <= NUMBER_MAX_CHARACTERS;
}

/* An exponent has one or two digits, and follows a whole part of one digit, whose magnitude is 1. */
static bool read_exponent_digit(const struct number_rule *rule, struct reading *reading, int digit)
{
    reading->exponent_sign += !reading->exponent_sign;
    reading->magnitude = 1 + 10 * (reading->magnitude - 1) + reading->exponent_sign * digit;
    if (reading->phase != EXPONENT) {
        reading->phase = EXPONENT;
        return true;
    }
    bool accepting = is_accepting(rule, reading);
    *reading = (struct reading){.phase = DONE};
    return accepting;
}

static bool move_to(struct reading *reading, enum phase phase)
{
    reading->phase = phase;
    return true;
}

static bool read_symbol(const struct number_rule *rule, struct reading *reading, char symbol)
{
    enum phase phase = reading->phase;
    if (symbol == '-' && phase == SIGN) {
        reading->negative = true;
        return move_to(reading, WHOLE_START);
    }
    if (symbol == '-' || symbol == '+') {
        reading->exponent_sign = symbol == '-' ? -1 : 1;
        return phase == EXPONENT_SIGN && move_to(reading, EXPONENT_START);
    }
    if (symbol == '.') /* A reader would round a long multiple of an integer if it ended in ".0". */
        return rule->fractions && (!rule->divisor || rule->divisor_places) && (phase == ZERO || phase == WHOLE) &&
               move_to(reading, POINT);
    if (symbol == 'e' || symbol == 'E')
        return rule->fractions && !rule->divisor && (phase == WHOLE || phase == FRACTION) && reading->magnitude == 1 &&
               move_to(reading, EXPONENT_SIGN);
    if (phase == ZERO || phase == DONE)
        return false;
    if (phase >= EXPONENT_SIGN)
        return read_exponent_digit(rule, reading, symbol - '0');
    if (symbol == '0' && phase <= WHOLE_START)
        return move_to(reading, ZERO);
    return read_digit(rule, reading, symbol - '0', phase <= WHOLE);
}

static int32_t state_of(struct intern *states, const struct reading *reading)
{
    int32_t words[sizeof *reading / sizeof(int32_t)];
    memcpy(words, reading, sizeof words);
    return intern_add(states, words, sizeof words / sizeof *words);
}

void number_automaton(const struct number_rule *rule, struct automaton *automaton, struct work *work)
{
    struct intern states = {0};
    state_of(&states, &(struct reading){.phase = SIGN});
    for (size_t state = 0; state < states.count && work_spend(work, STATE_STEPS); state++) {
        struct reading from;
        memcpy(&from, states.entries[state].words, sizeof from);
        automaton_add_state(automaton, is_accepting(rule, &from));
        for (const char *symbol = "+-.0123456789Ee"; *symbol; symbol++) {
            struct reading to = from;
            if (read_symbol(rule, &to, *symbol))
                automaton_add_edge(automaton, *symbol, *symbol, state_of(&states, &to));
        }
    }
    intern_free(&states);
}
