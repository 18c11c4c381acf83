/* A run of bytes that one automaton recognises, with bounds on its length in characters. Read-only once built. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/grammar/automaton.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/work.h"

enum spelling {
    SPELLING_RAW,  /* UTF-8 */
    SPELLING_JSON, /* the inside of a JSON string, with all its escapes */
};

struct lexeme {
    struct automaton bytes;
    int32_t boundaries; /* the states below this lie between characters; a character counts from its first byte */
    int32_t min, max;
    int32_t *fewest;  /* [min + 1, states]: the fewest characters to an end, if at least so many; NULL if unbounded */
    int32_t farthest; /* the largest of those that leads to an end, with none required */
};

/* Both return false, with nothing to free, if no text fits or the work fails. `characters` is used up. */
bool lexeme_from_characters(struct lexeme *lexeme, struct automaton *characters, enum spelling spelling, int32_t min,
                            int32_t max, struct work *work);
/* Any one of the texts, byte for byte. It sorts them. */
bool lexeme_from_texts(struct lexeme *lexeme, struct buffer *texts, size_t count, struct work *work);
void lexeme_free(struct lexeme *lexeme);

/* The count after one more byte. With no upper bound it stops at the lower one. */
static inline int32_t lexeme_count_after(const struct lexeme *lexeme, int32_t state, int32_t count)
{
    return count + (state < lexeme->boundaries && (lexeme->max != GRAMMAR_UNBOUNDED || count < lexeme->min));
}

/* Whether some ending from here keeps within the bounds. */
static inline bool lexeme_is_viable(const struct lexeme *lexeme, int32_t state, int32_t count)
{
    if (state == AUTOMATON_DEAD || !lexeme->fewest)
        return state != AUTOMATON_DEAD;
    size_t missing = count < lexeme->min ? (size_t)(lexeme->min - count) : 0;
    int32_t fewest = lexeme->fewest[missing * lexeme->bytes.state_count + (size_t)state];
    return fewest != AUTOMATON_TOO_FAR && fewest <= lexeme->max - count;
}
