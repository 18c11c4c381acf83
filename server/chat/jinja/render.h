/* Walks a parsed template, writing to the task's output. A task's thread. */
#pragma once

#include "server/chat/jinja/syntax.h"

/* The template, each turn of a loop, each call of a macro and each captured block have one; an `if` has none. The
 * outermost holds the given variables. */
struct scope {
    const struct scope *outer;
    struct dict variables;
};

/* A macro, and the scope that it was defined in. */
struct closure {
    const struct statement *definition;
    const struct scope *scope;
};

void execute_template(struct task *task, const struct statement *body, const struct dict *variables);
/* Runs `body` and gives what it wrote as a string. */
struct value execute_captured(struct task *task, struct scope *scope, const struct statement *body);
struct value evaluate_expression(struct task *task, const struct scope *scope, const struct expression *expression);

struct scope *scope_new(struct task *task, const struct scope *outer);
struct value scope_lookup(struct task *task, const struct scope *scope, const struct expression *variable);
void scope_assign(struct task *task, struct scope *scope, const struct expression *target, struct value value);
