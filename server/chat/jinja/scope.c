/* Variables: finding them and assigning to them. A task's thread. */
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/render.h"

struct scope *scope_new(struct task *task, const struct scope *outer)
{
    struct scope *scope = task_allocate(task, 1, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static bool is_own_name(struct task *task, const struct expression *variable)
{
    bool own = false;
    for (const struct frame *frame = variable->frame; frame; frame = frame->outer) {
        const struct value *assigned_first = dict_find(task, &frame->mentions, variable->name);
        if (assigned_first)
            own = value_is_true(*assigned_first);
    }
    return own;
}

struct value scope_lookup(struct task *task, const struct scope *scope, const struct expression *variable)
{
    for (; scope->outer; scope = scope->outer) {
        const struct value *assigned = dict_find(task, &scope->variables, variable->name);
        if (assigned)
            return *assigned;
    }
    if (is_own_name(task, variable))
        return value_undefined(variable->name);
    const struct value *given = dict_find(task, &scope->variables, variable->name);
    return given ? *given : builtin_global(task, variable->name);
}

static void unpack(struct task *task, struct scope *scope, const struct argument *targets, const struct list *items)
{
    size_t count = 0;
    for (; targets && count < items->count; targets = targets->next)
        scope_assign(task, scope, targets->value, items->items[count++]);
    if (targets || count < items->count)
        task_fail(task, "too %s values to unpack", targets ? "few" : "many");
}

void scope_assign(struct task *task, struct scope *scope, const struct expression *target, struct value value)
{
    if (target->kind == EXPRESSION_NAME) {
        dict_set(task, &scope->variables, target->name, value);
    } else if (target->kind == EXPRESSION_TUPLE) {
        unpack(task, scope, target->arguments, value_iterate(task, value));
    } else {
        struct value owner = scope_lookup(task, scope, target->left);
        if (owner.kind != VALUE_NAMESPACE)
            task_fail(task, "only a namespace's attributes can be set, and this is %s", value_kind_name(owner));
        dict_set(task, owner.dict, target->name, value);
    }
}
