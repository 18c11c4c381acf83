/* For loops. A loop's `if` sees an item only when the loop needs it, as in Jinja, because the body may change a
 * namespace that the condition reads. A task's thread. */
#include "server/chat/jinja/loop.h"

struct loop {
    const struct statement *statement;
    const struct scope *scope;
    const struct list *candidates;
    size_t examined;
    struct list accepted;
    size_t turn; /* from 1 */
};

struct loop *loop_start(struct task *task, const struct scope *scope, const struct statement *statement)
{
    struct loop *loop = task_allocate(task, 1, sizeof *loop);
    loop->statement = statement;
    loop->scope = scope;
    loop->candidates = value_iterate(task, evaluate_expression(task, scope, statement->value));
    return loop;
}

static struct scope *scope_for(struct task *task, const struct loop *loop, struct value item)
{
    struct scope *scope = scope_new(task, loop->scope);
    scope_assign(task, scope, loop->statement->target, item);
    return scope;
}

/* Whether the loop has at least `count` items. */
static bool reaches(struct task *task, struct loop *loop, size_t count)
{
    const struct expression *condition = loop->statement->condition;
    while (loop->accepted.count < count && loop->examined < loop->candidates->count) {
        struct value item = loop->candidates->items[loop->examined++];
        if (!condition || value_is_true(evaluate_expression(task, scope_for(task, loop, item), condition)))
            list_append(task, &loop->accepted, item);
    }
    return loop->accepted.count >= count;
}

struct scope *loop_next(struct task *task, struct loop *loop)
{
    if (!reaches(task, loop, loop->turn + 1))
        return NULL;
    struct scope *scope = scope_for(task, loop, loop->accepted.items[loop->turn++]);
    dict_set(task, &scope->variables, text_of("loop"), (struct value){.kind = VALUE_LOOP, .loop = loop});
    return scope;
}

static int64_t length(struct task *task, struct loop *loop)
{
    reaches(task, loop, SIZE_MAX);
    return (int64_t)loop->accepted.count;
}

struct value loop_attribute(struct task *task, struct loop *loop, struct text name)
{
    int64_t turn = (int64_t)loop->turn;
    if (text_is(name, "index0"))
        return value_integer(turn - 1);
    if (text_is(name, "index"))
        return value_integer(turn);
    if (text_is(name, "first"))
        return value_boolean(turn == 1);
    if (text_is(name, "last"))
        return value_boolean(!reaches(task, loop, loop->turn + 1));
    if (text_is(name, "previtem") && turn > 1)
        return loop->accepted.items[turn - 2];
    if (text_is(name, "nextitem") && reaches(task, loop, loop->turn + 1))
        return loop->accepted.items[turn];
    if (text_is(name, "length"))
        return value_integer(length(task, loop));
    if (text_is(name, "revindex0"))
        return value_integer(length(task, loop) - turn);
    if (text_is(name, "revindex"))
        return value_integer(length(task, loop) - turn + 1);
    if (text_is_among(name, "cycle changed depth depth0"))
        task_refuse(task, "'loop.%.*s'", TEXT_FORMAT(name));
    return value_undefined(name);
}
