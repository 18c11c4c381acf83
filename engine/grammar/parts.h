/* What a compiled grammar is made of: a graph of parts, whose leaves are lexemes and added tokens. */
#pragma once

#include <stdatomic.h>

#include "engine/grammar/lexeme.h"

enum { GRAMMAR_MAX_NESTING = 100, NESTING_ENDLESS = INT16_MAX };

enum part_kind {
    PART_NEVER, /* the first three are also the parts of these ids */
    PART_EMPTY,
    PART_END,      /* of the whole grammar */
    PART_LEXEME,   /* a: its index */
    PART_TOKEN,    /* a: its id */
    PART_SEQUENCE, /* a, then b */
    PART_CHOICE,   /* a or b */
    PART_REPEAT,   /* a, from min to max times */
    PART_NESTED,   /* a, one array or object deeper */
};

struct part {
    enum part_kind kind;
    int32_t a, b;
    int32_t min, max;
    int32_t nesting; /* the least that a match needs; NESTING_ENDLESS if there is no match */
};

struct grammar {
    atomic_int references;
    const struct grammar_vocabulary *vocabulary;
    struct part *parts;
    size_t part_count, part_capacity;
    struct lexeme *lexemes;
    size_t lexeme_count, lexeme_capacity;
    grammar_part root;
};
