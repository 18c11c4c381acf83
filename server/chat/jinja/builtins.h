/* Filters, tests, methods and global functions: one table of each, and one way to call them. A task's thread. */
#pragma once

#include "server/chat/jinja/value.h"

enum { BUILTIN_MAX_PARAMETERS = 4 };

struct arguments {
    struct list positional;
    struct dict named;
};

struct call {
    struct task *task;
    struct value subject; /* what is filtered or tested, or whose method this is */
    const struct arguments *arguments;
    const struct value *given[BUILTIN_MAX_PARAMETERS]; /* by parameter; NULL if left out */
};

struct builtin {
    const char *names; /* separated by spaces; NULL ends a table */
    struct value (*run)(const struct call *call);
    const char *parameters[BUILTIN_MAX_PARAMETERS];
    int required;
    bool variadic; /* it reads `arguments` itself */
};

/* A method with its subject, or a global function. */
struct function {
    const struct builtin *builtin;
    struct value subject;
};

/* These refuse a name that is outside the subset. */
const struct builtin *builtin_filter(struct task *task, struct text name);
const struct builtin *builtin_test(struct task *task, struct text name);
/* Undefined if Jinja has no such global either. */
struct value builtin_global(struct task *task, struct text name);
/* False if Python has no such attribute either. */
bool builtin_find_method(struct task *task, struct value subject, struct text name, struct value *method);

struct value builtin_call(struct task *task, const struct builtin *builtin, struct value subject,
                          const struct arguments *arguments);

/* The argument for a parameter, given by position or by name, or NULL. */
const struct value *arguments_find(struct task *task, const struct arguments *arguments, size_t position,
                                   struct text name);
/* Fails unless the parameters of `callee` took all of the arguments. */
void arguments_require_used(struct task *task, const struct arguments *arguments, size_t used, struct text callee);

/* The rest is for the files that hold the tables. */

extern const struct builtin TEXT_FILTERS[], SEQUENCE_FILTERS[];

const struct builtin *builtin_find(const struct builtin *table, struct text name);
struct value builtin_bind(struct task *task, const struct builtin *builtin, struct value subject);

/* Each reads an optional parameter, for which none is as good as left out. */
const struct value *call_optional(const struct call *call, int parameter);
bool call_flag(const struct call *call, int parameter);
int64_t call_integer(const struct call *call, int parameter, int64_t otherwise);
const struct text *call_text(const struct call *call, int parameter);
