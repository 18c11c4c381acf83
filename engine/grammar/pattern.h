/* The regular expressions of JSON Schema: ECMA-262 with look-ahead, less back-references, look-behind and \b.
 *
 * Validators disagree on \d, \w, \s, "." and "$": ECMA-262 reads them one way, and Python and Rust another. So a
 * pattern has two languages, of the texts that surely match and of those that may. */
#pragma once

#include "engine/grammar/language.h"

enum pattern_reading { PATTERN_SURELY, PATTERN_MAYBE };

/* The texts in which the pattern matches somewhere. */
language pattern_compile(struct languages *languages, const char *pattern, enum pattern_reading reading);

/* The reading to use under a negation. */
static inline enum pattern_reading pattern_opposite(enum pattern_reading reading)
{
    return reading == PATTERN_SURELY ? PATTERN_MAYBE : PATTERN_SURELY;
}
