/* Cuts a template into tokens, one at a time. Comments and white-space control end here. A task's thread. */
#pragma once

#include "server/chat/jinja/value.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_OPEN_PRINT, /* {{ */
    LEXEME_OPEN_TAG,   /* {% */
    LEXEME_CLOSE,      /* whichever of }} and %} matches */
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_LITERAL, /* a string or a number */
};

struct lexeme {
    enum lexeme_kind kind;
    int line;
    struct text text;
    struct value literal;
};

/* A copy reads ahead without moving the original. */
struct lexer {
    struct task *task;
    struct text rest;
    int line;
    char previous;      /* the byte before `rest` */
    const char *closer; /* what ends the open tag; NULL between tags */
    int open_brackets;
};

struct lexer lexer_start(struct task *task, struct text source);
struct lexeme lexer_next(struct lexer *lexer);
