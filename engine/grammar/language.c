#include "engine/grammar/language.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/utf8.h"
#include "engine/grammar/charset.h"

enum { MAX_DEPTH = 6000, TERM_STEPS = 4 };

/* The first three are the terms of the same ids. A union or an intersection is a list, in descending order of id. */
enum kind { NONE, ALL, EMPTY_TEXT, CHARACTER, OR, AND, NOT, AT_START, LOOP };

struct term {
    enum kind kind;
    int32_t head, tail;
};

/* What is left of a language after each code point: from `first` up to the next step's, it is `rest`. */
struct derivative {
    bool accepting;
    const struct step {
        int32_t first;
        language rest;
    } * steps;
    size_t count;
};

static language make(struct languages *languages, enum kind kind, int32_t head, int32_t tail)
{
    return work_spend(languages->work, TERM_STEPS) ? intern_add(&languages->terms, WORDS(kind, head, tail))
                                                   : LANGUAGE_NONE;
}

static struct term term_of(const struct languages *languages, language id)
{
    const int32_t *words = languages->terms.entries[id].words;
    return (struct term){words[0], words[1], words[2]};
}

void languages_init(struct languages *languages, struct work *work)
{
    *languages = (struct languages){.work = work};
    for (int32_t kind = NONE; kind <= EMPTY_TEXT; kind++)
        intern_add(&languages->terms, WORDS(kind, 0, 0));
}

void languages_free(struct languages *languages)
{
    intern_free(&languages->terms);
    intern_free(&languages->charsets);
    intern_free(&languages->derivatives);
    intern_free(&languages->patterns);
    free(languages->loop_bodies.items);
}

static bool may_recurse(struct languages *languages)
{
    if (languages->depth >= MAX_DEPTH)
        return work_fail(languages->work, "too complex: more than %d alternatives are open at once", MAX_DEPTH);
    return work_spend(languages->work, 1);
}

static language join(struct languages *languages, enum kind kind, language a, language b)
{
    language neutral = kind == OR ? LANGUAGE_NONE : LANGUAGE_ALL, absorbing = kind == OR ? LANGUAGE_ALL : LANGUAGE_NONE;
    if (a == b || b == neutral || a == absorbing)
        return a;
    if (a == neutral || b == absorbing)
        return b;
    if (!may_recurse(languages))
        return LANGUAGE_NONE;
    struct term left = term_of(languages, a), right = term_of(languages, b);
    if (left.kind != kind)
        left = (struct term){kind, a, neutral};
    if (right.kind != kind)
        right = (struct term){kind, b, neutral};
    language head = left.head > right.head ? left.head : right.head;
    languages->depth++;
    language tail = join(languages, kind, left.head == head ? left.tail : a, right.head == head ? right.tail : b);
    languages->depth--;
    return make(languages, kind, head, tail);
}

language language_or(struct languages *languages, language a, language b)
{
    return join(languages, OR, a, b);
}

language language_and(struct languages *languages, language a, language b)
{
    return join(languages, AND, a, b);
}

language language_not(struct languages *languages, language a)
{
    if (a == LANGUAGE_NONE || a == LANGUAGE_ALL)
        return a == LANGUAGE_NONE ? LANGUAGE_ALL : LANGUAGE_NONE;
    return make(languages, NOT, a, 0);
}

language language_character(struct languages *languages, int32_t set, language rest)
{
    return rest == LANGUAGE_NONE ? rest : make(languages, CHARACTER, set, rest);
}

void language_decode(struct words *code_points, const char *text)
{
    struct buffer bytes = {0};
    json_append_string(&bytes, text);
    for (size_t at = 0; at < bytes.length;) {
        int32_t point;
        at += utf8_decode(bytes.data + at, bytes.length - at, &point);
        words_push(code_points, point < 0 ? UTF8_REPLACEMENT : point);
    }
    buffer_free(&bytes);
}

language language_text(struct languages *languages, const char *text, language rest)
{
    struct words points = {0};
    language_decode(&points, text);
    for (size_t i = points.count; i-- > 0 && !languages->work->failed;) {
        int32_t flips[] = {points.items[i], points.items[i] + 1};
        int32_t set = intern_add(&languages->charsets, flips, flips[1] < CODE_POINTS ? 2 : 1);
        rest = language_character(languages, set, rest);
    }
    free(points.items);
    return rest;
}

language language_open_loop(struct languages *languages)
{
    words_push(&languages->loop_bodies, LANGUAGE_NONE);
    return make(languages, LOOP, (int32_t)languages->loop_bodies.count - 1, 0);
}

void language_close_loop(struct languages *languages, language loop, language body)
{
    languages->loop_bodies.items[term_of(languages, loop).head] = body;
}

language language_search(struct languages *languages, language rest)
{
    language loop = language_open_loop(languages);
    language skip = language_character(languages, intern_add(&languages->charsets, WORDS(0)), loop);
    language_close_loop(languages, loop, language_or(languages, rest, skip));
    return loop;
}

language language_at_start(struct languages *languages, language rest)
{
    return make(languages, AT_START, rest, 0);
}

language language_anchor(struct languages *languages, language whole)
{
    if (!may_recurse(languages))
        return LANGUAGE_NONE;
    struct term term = term_of(languages, whole);
    languages->depth++;
    if (term.kind == OR || term.kind == AND) {
        language head = language_anchor(languages, term.head);
        whole = join(languages, term.kind, head, language_anchor(languages, term.tail));
    } else if (term.kind == NOT) {
        whole = language_not(languages, language_anchor(languages, term.head));
    } else if (term.kind == AT_START || term.kind == LOOP) {
        whole = language_anchor(languages, term.kind == LOOP ? languages->loop_bodies.items[term.head] : term.head);
    }
    languages->depth--;
    return whole;
}

static struct derivative derive(struct languages *languages, language id);

/* `out` holds whether the derivative accepts, and then its steps. */
static void add_step(struct words *out, int32_t first, language rest)
{
    if (out->count == 1 || out->items[out->count - 1] != rest)
        words_extend(out, WORDS(first, rest));
}

static int32_t step_end(struct derivative derivative, size_t i)
{
    return i + 1 < derivative.count ? derivative.steps[i + 1].first : CODE_POINTS;
}

static void derive_character(const struct languages *languages, struct term term, struct words *out)
{
    struct intern_entry set = languages->charsets.entries[term.head];
    words_push(out, false);
    if (!set.count || set.words[0])
        add_step(out, 0, LANGUAGE_NONE);
    for (size_t i = 0; i < set.count; i++)
        add_step(out, set.words[i], i % 2 ? LANGUAGE_NONE : term.tail);
}

static void derive_list(struct languages *languages, struct term term, struct words *out)
{
    struct derivative a = derive(languages, term.head), b = derive(languages, term.tail);
    words_push(out, term.kind == OR ? a.accepting || b.accepting : a.accepting && b.accepting);
    size_t i = 0, j = 0;
    for (int32_t first = 0; first < CODE_POINTS;) {
        add_step(out, first, join(languages, term.kind, a.steps[i].rest, b.steps[j].rest));
        first = step_end(a, i) < step_end(b, j) ? step_end(a, i) : step_end(b, j);
        i += step_end(a, i) == first;
        j += step_end(b, j) == first;
    }
    work_spend(languages->work, i + j);
}

static void derive_wrapper(struct languages *languages, struct term term, struct words *out)
{
    bool negated = term.kind == NOT;
    struct derivative inner = derive(languages, negated ? term.head : languages->loop_bodies.items[term.head]);
    words_push(out, inner.accepting != negated);
    for (size_t i = 0; i < inner.count; i++)
        add_step(out, inner.steps[i].first,
                 negated ? language_not(languages, inner.steps[i].rest) : inner.steps[i].rest);
}

static struct derivative derive(struct languages *languages, language id)
{
    static const struct step nowhere = {0, LANGUAGE_NONE};
    if (!may_recurse(languages))
        return (struct derivative){false, &nowhere, 1};
    if (languages->terms.entries[id].memo == INTERN_NO_MEMO) {
        struct term term = term_of(languages, id);
        struct words out = {0};
        languages->depth++;
        if (term.kind == CHARACTER)
            derive_character(languages, term, &out);
        else if (term.kind == OR || term.kind == AND)
            derive_list(languages, term, &out);
        else if (term.kind == NOT || term.kind == LOOP)
            derive_wrapper(languages, term, &out);
        else
            words_extend(&out, WORDS(id == LANGUAGE_ALL || id == LANGUAGE_EMPTY_TEXT, 0,
                                     id == LANGUAGE_ALL ? LANGUAGE_ALL : LANGUAGE_NONE));
        languages->depth--;
        work_spend(languages->work, out.count);
        languages->terms.entries[id].memo = intern_add(&languages->derivatives, out.items, out.count);
        free(out.items);
    }
    struct intern_entry known = languages->derivatives.entries[languages->terms.entries[id].memo];
    return (struct derivative){known.words[0], (const struct step *)(known.words + 1), known.count / 2};
}

bool language_contains(struct languages *languages, language whole, const char *text)
{
    struct words points = {0};
    language_decode(&points, text);
    for (size_t i = 0; i < points.count && whole != LANGUAGE_ALL; i++) {
        struct derivative derivative = derive(languages, whole);
        size_t step = 0;
        while (step_end(derivative, step) <= points.items[i])
            step++;
        work_spend(languages->work, step / 8);
        whole = derivative.steps[step].rest;
    }
    work_spend(languages->work, points.count / 4);
    free(points.items);
    return derive(languages, whole).accepting;
}

void language_automaton(struct languages *languages, language whole, struct automaton *automaton)
{
    struct intern states = {0};
    intern_add(&states, &whole, 1);
    for (size_t state = 0; state < states.count && !languages->work->failed; state++) {
        struct derivative derivative = derive(languages, states.entries[state].words[0]);
        work_spend(languages->work, derivative.count);
        automaton_add_state(automaton, derivative.accepting);
        for (size_t i = 0; i < derivative.count; i++) {
            if (derivative.steps[i].rest == LANGUAGE_NONE)
                continue;
            int32_t first = derivative.steps[i].first, last = step_end(derivative, i) - 1;
            int32_t target = intern_add(&states, &derivative.steps[i].rest, 1);
            automaton_add_edge(automaton, first, last < FIRST_SURROGATE ? last : FIRST_SURROGATE - 1, target);
            automaton_add_edge(automaton, first > LAST_SURROGATE ? first : LAST_SURROGATE + 1, last, target);
        }
    }
    intern_free(&states);
}
