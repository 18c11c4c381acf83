/* Regular languages over code points, closed under union, intersection and complement. One thread at a time.
 *
 * A language is a term in one table, where equal terms share an id. Terms are written from the end backwards: each
 * names the language of what follows it. The automaton's states are the term's derivatives. */
#pragma once

#include "engine/grammar/automaton.h"
#include "engine/grammar/intern.h"
#include "engine/grammar/work.h"

typedef int32_t language;

enum { LANGUAGE_NONE, LANGUAGE_ALL, LANGUAGE_EMPTY_TEXT };

struct languages {
    struct work *work;
    struct intern terms, charsets, derivatives;
    struct intern patterns; /* those compiled so far */
    struct words loop_bodies;
    int depth;
};

void languages_init(struct languages *languages, struct work *work);
void languages_free(struct languages *languages);

/* `set` is an id in `charsets`. */
language language_character(struct languages *languages, int32_t set, language rest);
/* `text` is held as in engine/base/json.h, here and below. */
language language_text(struct languages *languages, const char *text, language rest);
language language_or(struct languages *languages, language a, language b);
language language_and(struct languages *languages, language a, language b);
language language_not(struct languages *languages, language a);
/* `rest`, after any text. */
language language_search(struct languages *languages, language rest);

/* A name for a body that is given later, and that may lead back to the name after at least one character. */
language language_open_loop(struct languages *languages);
void language_close_loop(struct languages *languages, language loop, language body);

/* `rest`, but only at the start of the text. That is where language_anchor() places a language. */
language language_at_start(struct languages *languages, language rest);
language language_anchor(struct languages *languages, language whole);

bool language_contains(struct languages *languages, language whole, const char *text);
/* No edge holds a surrogate. The automaton is unfinished if the work fails. */
void language_automaton(struct languages *languages, language whole, struct automaton *automaton);

/* Appends the code points of a held text. */
void language_decode(struct words *code_points, const char *text);
