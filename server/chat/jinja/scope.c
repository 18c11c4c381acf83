/* Variables: finding them and assigning to them. A task's thread. */
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/render.h"

struct scope *scope_new(struct task *task, const struct scope *outer)
{
    struct scope *scope = task_allocate(task, 1, sizeof *scope);
    scope->outer = outer;
    return scope;
}

struct value scope_lookup(struct task *task, const struct scope *scope, struct text name)
{
    for (; scope; scope = scope->outer) {
        const struct value *found = dict_find(task, &scope->variables, name);
        if (found)
            return *found;
    }
    return builtin_global(task, name);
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
        struct value owner = scope_lookup(task, scope, target->left->name);
        if (owner.kind != VALUE_NAMESPACE)
            task_fail(task, "only a namespace's attributes can be set, and this is %s", value_kind_name(owner));
        dict_set(task, owner.dict, target->name, value);
    }
}
