/* A parsed template. Read-only once built, so any thread may walk it. */
#pragma once

#include "server/chat/jinja/operators.h"

/* The part of a template that one scope covers. Jinja decides before it runs which names are the template's own: those
 * that the outermost frame to mention them first mentions in a `set` or a `macro` outside any `if`. Such a name hides
 * a given variable even before it is assigned. */
struct frame {
    struct frame *outer;
    struct dict mentions; /* name -> whether its first mention here is such an assignment */
    int open_branches;
};

enum expression_kind {
    EXPRESSION_CONSTANT,    /* constant */
    EXPRESSION_NAME,        /* name, in frame */
    EXPRESSION_LIST,        /* [arguments] */
    EXPRESSION_TUPLE,       /* (arguments) */
    EXPRESSION_DICT,        /* {arguments}, keys and values by turns */
    EXPRESSION_ATTRIBUTE,   /* left.name */
    EXPRESSION_ITEM,        /* left[right] */
    EXPRESSION_SLICE,       /* left[arguments], always three */
    EXPRESSION_CALL,        /* left(arguments) */
    EXPRESSION_BUILTIN,     /* left | builtin(arguments), or left is builtin(arguments) */
    EXPRESSION_NEGATE,      /* -left */
    EXPRESSION_NOT,         /* not left */
    EXPRESSION_AND,         /* left and right */
    EXPRESSION_OR,          /* left or right */
    EXPRESSION_COMPUTE,     /* left operation right */
    EXPRESSION_COMPARE,     /* left, then each argument after its operation: a < b <= c */
    EXPRESSION_CONDITIONAL, /* left if condition else right */
    EXPRESSION_CAPTURE,     /* what the body writes */
};

struct expression {
    enum expression_kind kind;
    int line;
    enum operation operation;
    struct text name;
    const struct frame *frame;
    struct value constant;
    const struct expression *left, *right, *condition;
    const struct argument *arguments;
    const struct builtin *builtin;
    const struct statement *body;
};

/* One of a list of operands, or of a macro's parameters with its default. */
struct argument {
    struct text name; /* empty if positional */
    enum operation operation;
    const struct expression *value;
    const struct argument *next;
};

enum statement_kind {
    STATEMENT_PRINT, /* value */
    STATEMENT_IF,    /* if condition: body, else: otherwise */
    STATEMENT_FOR,   /* for target in value if condition: body, else: otherwise */
    STATEMENT_SET,   /* target = value */
    STATEMENT_MACRO, /* name(parameters): body */
    STATEMENT_BREAK,
    STATEMENT_CONTINUE,
};

struct statement {
    enum statement_kind kind;
    int line;
    struct text name;
    const struct expression *target; /* a name, a namespace's attribute, or a tuple of targets */
    const struct expression *value, *condition;
    const struct argument *parameters;
    const struct statement *body, *otherwise, *next;
};
