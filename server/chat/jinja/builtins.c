/* Finding a builtin, and matching arguments to its parameters. A task's thread. */
#include "server/chat/jinja/builtins.h"

const struct builtin *builtin_find(const struct builtin *table, struct text name)
{
    for (; table->names; table++)
        if (text_is_among(name, table->names))
            return table;
    return NULL;
}

const struct builtin *builtin_filter(struct task *task, struct text name)
{
    const struct builtin *filter = builtin_find(TEXT_FILTERS, name);
    if (!filter)
        filter = builtin_find(SEQUENCE_FILTERS, name);
    if (!filter)
        task_refuse(task, "the filter '%.*s'", TEXT_FORMAT(name));
    return filter;
}

struct value builtin_bind(struct task *task, const struct builtin *builtin, struct value subject)
{
    struct function *function = task_allocate(task, 1, sizeof *function);
    *function = (struct function){builtin, subject};
    return (struct value){.kind = VALUE_FUNCTION, .function = function};
}

const struct value *arguments_find(struct task *task, const struct arguments *arguments, size_t position,
                                   struct text name)
{
    if (position < arguments->positional.count)
        return &arguments->positional.items[position];
    return dict_find(task, &arguments->named, name);
}

void arguments_require_used(struct task *task, const struct arguments *arguments, size_t used, struct text callee)
{
    if (used < arguments->positional.count + arguments->named.count)
        task_fail(task, "'%.*s' was given an argument that it does not take", TEXT_FORMAT(callee));
}

struct value builtin_call(struct task *task, const struct builtin *builtin, struct value subject,
                          const struct arguments *arguments)
{
    task_enter(task);
    struct call call = {.task = task, .subject = subject, .arguments = arguments};
    struct text names = text_of(builtin->names);
    size_t space = text_find(task, names, text_of(" "));
    struct text name = space == TEXT_NOT_FOUND ? names : text_before(names, space);

    size_t used = 0;
    for (int i = 0; i < BUILTIN_MAX_PARAMETERS && builtin->parameters[i]; i++) {
        call.given[i] = arguments_find(task, arguments, (size_t)i, text_of(builtin->parameters[i]));
        if (call.given[i])
            used++;
        else if (i < builtin->required)
            task_fail(task, "'%.*s' needs the argument '%s'", TEXT_FORMAT(name), builtin->parameters[i]);
    }
    if (!builtin->variadic)
        arguments_require_used(task, arguments, used, name);

    struct value result = builtin->run(&call);
    task_leave(task);
    return result;
}

const struct value *call_optional(const struct call *call, int parameter)
{
    const struct value *given = call->given[parameter];
    return given && given->kind != VALUE_NONE ? given : NULL;
}

bool call_flag(const struct call *call, int parameter)
{
    return call->given[parameter] && value_is_true(*call->given[parameter]);
}

int64_t call_integer(const struct call *call, int parameter, int64_t otherwise)
{
    const struct value *given = call_optional(call, parameter);
    return given ? value_to_integer(call->task, *given) : otherwise;
}

const struct text *call_text(const struct call *call, int parameter)
{
    const struct value *given = call_optional(call, parameter);
    if (!given)
        return NULL;
    value_to_text(call->task, *given);
    return &given->text;
}
