/* Spells an automaton over characters in bytes. The states inside characters are built from the last byte backwards,
 * and equal ones are shared. */
#include "engine/grammar/lexeme.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/grammar/charset.h"

enum { BYTES = 256, FIRST_ASTRAL = 0x10000, SURROGATE_BITS = 10, STATE_STEPS = 8 };

/* The bits in one digit of a code point's spelling. */
enum radix { HEX = 4, CONTINUATION = 6 };

struct speller {
    struct work *work;
    int32_t boundaries;
    struct intern inner; /* the edges of each state inside a character */
};

struct targets {
    int32_t by_byte[BYTES];
};

static void clear(struct targets *targets)
{
    memset(targets, AUTOMATON_DEAD, sizeof *targets);
}

static int32_t inner_state(struct speller *speller, const struct targets *targets)
{
    int32_t words[3 * BYTES];
    size_t count = 0;
    for (int32_t first = 0, last = 0; first < BYTES; first = ++last) {
        int32_t target = targets->by_byte[first];
        if (target == AUTOMATON_DEAD)
            continue;
        while (last + 1 < BYTES && targets->by_byte[last + 1] == target)
            last++;
        words[count++] = first;
        words[count++] = last;
        words[count++] = target;
    }
    work_spend(speller->work, STATE_STEPS + count);
    return count ? speller->boundaries + intern_add(&speller->inner, words, count) : AUTOMATON_DEAD;
}

static int32_t after_byte(struct speller *speller, char byte, int32_t target)
{
    struct targets targets;
    clear(&targets);
    targets.by_byte[(uint8_t)byte] = target;
    return inner_state(speller, &targets);
}

static int32_t spell_digits(struct speller *speller, struct edges edges, enum radix radix, int32_t base, int digits,
                            int32_t floor);

/* Where each of `count` digits leads, when `digits` more follow. Code points below `floor` would be overlong. */
static void spell_digit(struct speller *speller, struct edges edges, enum radix radix, int32_t base, int digits,
                        int32_t floor, int32_t *targets, int count)
{
    int32_t span = 1 << (radix * digits);
    for (int digit = 0; digit < count;) {
        int32_t first = base + digit * span;
        struct edge edge = first < floor ? (struct edge){0, floor - 1, AUTOMATON_DEAD} : edges_find(edges, first);
        int alike = (edge.last + 1 - first) / span;
        int32_t target = edge.target;
        if (digits && (!alike || target != AUTOMATON_DEAD))
            target = spell_digits(speller, edges, radix, first, digits, floor);
        do
            targets[digit++] = target;
        while (--alike > 0 && digit < count);
    }
}

/* The state that reads the last `digits` digits of the code points from `base`. */
static int32_t spell_digits(struct speller *speller, struct edges edges, enum radix radix, int32_t base, int digits,
                            int32_t floor)
{
    struct targets targets;
    clear(&targets);
    int32_t *by_digit = targets.by_byte + 0x80;
    spell_digit(speller, edges, radix, base, digits - 1, floor, by_digit, 1 << radix);
    for (int digit = 0; radix == HEX && digit < 16; digit++) {
        targets.by_byte[(uint8_t) "0123456789abcdef"[digit]] = by_digit[digit];
        targets.by_byte[(uint8_t) "0123456789ABCDEF"[digit]] = by_digit[digit];
        by_digit[digit] = AUTOMATON_DEAD;
    }
    return inner_state(speller, &targets);
}

/* Adds the part of `edges` from `first` to `last`, moved to start at `to`. */
static void add_slice(struct automaton *units, struct edges edges, int32_t first, int32_t last, int32_t to)
{
    for (int32_t point = first; point <= last;) {
        struct edge edge = edges_find(edges, point);
        int32_t end = edge.last < last ? edge.last : last;
        automaton_add_edge(units, point - first + to, end - first + to, edge.target);
        point = end + 1;
    }
}

/* The state after "\u", for the edges of a scratch automaton's one state. */
static int32_t spell_units(struct speller *speller, struct automaton *units)
{
    int32_t state = spell_digits(speller, automaton_edges(units, 0), HEX, 0, 4, 0);
    automaton_free(units);
    return state;
}

static int32_t spell_low_surrogate(struct speller *speller, struct edges edges, int32_t first)
{
    struct automaton units = {0};
    automaton_add_state(&units, false);
    add_slice(&units, edges, first, first + (1 << SURROGATE_BITS) - 1, FIRST_LOW_SURROGATE);
    if (!units.edge_count) {
        automaton_free(&units);
        return AUTOMATON_DEAD;
    }
    return after_byte(speller, '\\', after_byte(speller, 'u', spell_units(speller, &units)));
}

static int32_t spell_unicode_escape(struct speller *speller, struct edges edges)
{
    struct automaton units = {0};
    automaton_add_state(&units, false);
    add_slice(&units, edges, 0, FIRST_SURROGATE - 1, 0);
    for (int32_t point = FIRST_ASTRAL; point < CODE_POINTS;) {
        int32_t last = edges_find(edges, point).last;
        int32_t alike = ((last < CODE_POINTS ? last + 1 : CODE_POINTS) - point) >> SURROGATE_BITS;
        int32_t high = FIRST_SURROGATE + ((point - FIRST_ASTRAL) >> SURROGATE_BITS);
        alike += !alike;
        automaton_add_edge(&units, high, high + alike - 1, spell_low_surrogate(speller, edges, point));
        point += alike << SURROGATE_BITS;
    }
    add_slice(&units, edges, LAST_SURROGATE + 1, FIRST_ASTRAL - 1, LAST_SURROGATE + 1);
    return spell_units(speller, &units);
}

static int32_t spell_escape(struct speller *speller, struct edges edges)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    struct targets targets;
    clear(&targets);
    for (size_t i = 0; letters[i]; i++)
        targets.by_byte[(uint8_t)letters[i]] = edges_find(edges, meanings[i]).target;
    targets.by_byte['u'] = spell_unicode_escape(speller, edges);
    return inner_state(speller, &targets);
}

static void spell_state(struct speller *speller, struct edges edges, enum spelling spelling, struct automaton *bytes)
{
    struct targets targets;
    clear(&targets);
    spell_digit(speller, edges, CONTINUATION, 0, 0, spelling == SPELLING_JSON ? ' ' : 0, targets.by_byte, 0x80);
    spell_digit(speller, edges, CONTINUATION, 0, 1, 0x80, targets.by_byte + 0xC0, 32);
    spell_digit(speller, edges, CONTINUATION, 0, 2, 0x800, targets.by_byte + 0xE0, 16);
    spell_digit(speller, edges, CONTINUATION, 0, 3, FIRST_ASTRAL, targets.by_byte + 0xF0, 5);
    if (spelling == SPELLING_JSON) {
        targets.by_byte['"'] = AUTOMATON_DEAD;
        targets.by_byte['\\'] = spell_escape(speller, edges);
    }
    for (int32_t byte = 0; byte < BYTES; byte++)
        if (targets.by_byte[byte] != AUTOMATON_DEAD)
            automaton_add_edge(bytes, byte, byte, targets.by_byte[byte]);
}

static void spell(struct lexeme *lexeme, const struct automaton *characters, enum spelling spelling, struct work *work)
{
    struct speller speller = {.work = work, .boundaries = lexeme->boundaries};
    for (int32_t state = 0; state < lexeme->boundaries && work_spend(work, STATE_STEPS); state++) {
        automaton_add_state(&lexeme->bytes, characters->states[state].accepting);
        if (characters->states[state].edge_count)
            spell_state(&speller, automaton_edges(characters, state), spelling, &lexeme->bytes);
    }
    for (size_t state = 0; state < speller.inner.count; state++) {
        struct intern_entry edges = speller.inner.entries[state];
        automaton_add_state(&lexeme->bytes, false);
        for (const int32_t *edge = edges.words; edge < edges.words + edges.count; edge += 3)
            automaton_add_edge(&lexeme->bytes, edge[0], edge[1], edge[2]);
    }
    intern_free(&speller.inner);
}

static int32_t nearest(struct edges edges, const int32_t *row)
{
    int32_t fewest = AUTOMATON_TOO_FAR;
    for (size_t i = 0; i < edges.count; i++)
        if (row[edges.items[i].target] < fewest)
            fewest = row[edges.items[i].target];
    return fewest;
}

/* A state inside a character leads only to states before it, so one pass fills a row. */
static void measure(struct lexeme *lexeme, const int32_t *distances, struct work *work)
{
    size_t states = lexeme->bytes.state_count, rows = (size_t)lexeme->min + 1;
    if (!work_spend(work, rows * (states + lexeme->bytes.edge_count / 8)))
        return;
    lexeme->fewest = memory_new(rows * states, sizeof *lexeme->fewest);
    for (int32_t *row = lexeme->fewest; row < lexeme->fewest + rows * states; row += states) {
        for (int32_t state = 0; state < (int32_t)states; state++) {
            struct edges edges = automaton_edges(&lexeme->bytes, state);
            if (state >= lexeme->boundaries) {
                row[state] = nearest(edges, row);
            } else if (row == lexeme->fewest) {
                row[state] = distances[state];
                if (row[state] != AUTOMATON_TOO_FAR && row[state] > lexeme->farthest)
                    lexeme->farthest = row[state];
            } else {
                row[state] = nearest(edges, row - states);
                row[state] += row[state] != AUTOMATON_TOO_FAR;
            }
        }
    }
}

bool lexeme_from_characters(struct lexeme *lexeme, struct automaton *characters, enum spelling spelling, int32_t min,
                            int32_t max, struct work *work)
{
    *lexeme = (struct lexeme){.boundaries = (int32_t)characters->state_count, .min = min, .max = max};
    int32_t *distances = work->failed || min > max ? NULL : automaton_trim(characters);
    bool viable = distances && distances[0] != AUTOMATON_TOO_FAR;
    if (viable) {
        spell(lexeme, characters, spelling, work);
        if (min || max != GRAMMAR_UNBOUNDED)
            measure(lexeme, distances, work);
        viable = !work->failed && lexeme_is_viable(lexeme, 0, 0);
    }
    free(distances);
    automaton_free(characters);
    if (!viable)
        lexeme_free(lexeme);
    return viable;
}

static int compare_texts(const void *left, const void *right)
{
    const struct buffer *a = left, *b = right;
    int order = memcmp(buffer_text(a), buffer_text(b), a->length < b->length ? a->length : b->length);
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

bool lexeme_from_texts(struct lexeme *lexeme, struct buffer *texts, size_t count, struct work *work)
{
    *lexeme = (struct lexeme){.max = GRAMMAR_UNBOUNDED};
    if (!count)
        return false;
    qsort(texts, count, sizeof *texts, compare_texts);
    struct words queue = {0}; /* for each state: the range of texts that share its bytes, and how many bytes */
    words_extend(&queue, WORDS(0, (int32_t)count, 0));
    for (size_t at = 0; at < queue.count && work_spend(work, 4); at += 3) {
        int32_t first = queue.items[at], end = queue.items[at + 1], depth = queue.items[at + 2];
        automaton_add_state(&lexeme->bytes, texts[first].length == (size_t)depth);
        while (first < end && texts[first].length == (size_t)depth)
            first++;
        for (int32_t next = first; first < end; first = next) {
            uint8_t byte = texts[first].data[depth];
            while (next < end && (uint8_t)texts[next].data[depth] == byte)
                next++;
            automaton_add_edge(&lexeme->bytes, byte, byte, (int32_t)(queue.count / 3));
            words_extend(&queue, WORDS(first, next, depth + 1));
        }
    }
    free(queue.items);
    if (work->failed)
        lexeme_free(lexeme);
    return !work->failed;
}

void lexeme_free(struct lexeme *lexeme)
{
    automaton_free(&lexeme->bytes);
    free(lexeme->fewest);
    lexeme->fewest = NULL;
}
