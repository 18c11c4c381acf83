/* Expressions and calls. A task's thread. */
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/render.h"

static struct arguments evaluate_arguments(struct task *task, const struct scope *scope, const struct argument *list)
{
    struct arguments arguments = {0};
    for (; list; list = list->next) {
        struct value value = evaluate_expression(task, scope, list->value);
        if (list->name.length)
            dict_set(task, &arguments.named, list->name, value);
        else
            list_append(task, &arguments.positional, value);
    }
    return arguments;
}

static struct value evaluate_list(struct task *task, const struct scope *scope, const struct argument *items,
                                  enum value_kind kind)
{
    struct value list = value_new_list(task, kind);
    *list.list = evaluate_arguments(task, scope, items).positional;
    return list;
}

static struct value evaluate_dict(struct task *task, const struct scope *scope, const struct argument *items)
{
    struct value dict = value_new_dict(task, VALUE_DICT);
    for (; items; items = items->next->next) {
        struct value key = evaluate_expression(task, scope, items->value);
        if (key.kind != VALUE_STRING)
            task_refuse(task, "%s as a dict's key", value_kind_name(key));
        dict_set(task, dict.dict, key.text, evaluate_expression(task, scope, items->next->value));
    }
    return dict;
}

static struct value call_macro(struct task *task, const struct closure *macro, const struct arguments *arguments)
{
    const struct statement *definition = macro->definition;
    struct scope *scope = scope_new(task, macro->scope);
    size_t position = 0, used = 0;
    for (const struct argument *parameter = definition->parameters; parameter; parameter = parameter->next) {
        const struct value *given = arguments_find(task, arguments, position++, parameter->name);
        used += given != NULL;
        dict_set(task, &scope->variables, parameter->name, given ? *given : value_undefined(parameter->name));
    }
    arguments_require_used(task, arguments, used, definition->name);

    /* Defaults come second, because one may read any other parameter. */
    position = 0;
    for (const struct argument *parameter = definition->parameters; parameter; parameter = parameter->next)
        if (!arguments_find(task, arguments, position++, parameter->name) && parameter->value)
            dict_set(task, &scope->variables, parameter->name, evaluate_expression(task, scope, parameter->value));
    return execute_captured(task, scope, definition->body);
}

static struct value evaluate_call(struct task *task, const struct scope *scope, const struct expression *call,
                                  struct value left)
{
    struct arguments arguments = evaluate_arguments(task, scope, call->arguments);
    if (call->kind == EXPRESSION_BUILTIN)
        return builtin_call(task, call->builtin, left, &arguments);
    if (left.kind == VALUE_FUNCTION)
        return builtin_call(task, left.function->builtin, left.function->subject, &arguments);
    value_require_defined(task, left);
    if (left.kind != VALUE_MACRO)
        task_fail(task, "%s cannot be called", value_kind_name(left));
    return call_macro(task, left.macro, &arguments);
}

static struct value evaluate_slice(struct task *task, const struct scope *scope, const struct argument *bounds,
                                   struct value subject)
{
    struct value start = evaluate_expression(task, scope, bounds->value);
    struct value stop = evaluate_expression(task, scope, bounds->next->value);
    struct value step = evaluate_expression(task, scope, bounds->next->next->value);
    return value_slice(task, subject, start, stop, step);
}

static bool evaluate_comparisons(struct task *task, const struct scope *scope, const struct argument *operands,
                                 struct value left)
{
    for (; operands; operands = operands->next) {
        struct value right = evaluate_expression(task, scope, operands->value);
        if (!value_compare(task, operands->operation, left, right))
            return false;
        left = right;
    }
    return true;
}

/* The kinds that begin by evaluating their left side. */
static struct value evaluate_operation(struct task *task, const struct scope *scope,
                                       const struct expression *expression)
{
    struct value left = evaluate_expression(task, scope, expression->left);
    switch (expression->kind) {
    case EXPRESSION_ATTRIBUTE:
        return value_attribute(task, left, expression->name);
    case EXPRESSION_ITEM:
        return value_item(task, left, evaluate_expression(task, scope, expression->right));
    case EXPRESSION_SLICE:
        return evaluate_slice(task, scope, expression->arguments, left);
    case EXPRESSION_NEGATE:
        return value_negate(task, left);
    case EXPRESSION_NOT:
        return value_boolean(!value_is_true(left));
    case EXPRESSION_AND:
        return value_is_true(left) ? evaluate_expression(task, scope, expression->right) : left;
    case EXPRESSION_OR:
        return value_is_true(left) ? left : evaluate_expression(task, scope, expression->right);
    case EXPRESSION_COMPUTE:
        return value_compute(task, expression->operation, left, evaluate_expression(task, scope, expression->right));
    case EXPRESSION_COMPARE:
        return value_boolean(evaluate_comparisons(task, scope, expression->arguments, left));
    default:
        return evaluate_call(task, scope, expression, left);
    }
}

static struct value evaluate(struct task *task, const struct scope *scope, const struct expression *expression)
{
    switch (expression->kind) {
    case EXPRESSION_CONSTANT:
        return expression->constant;
    case EXPRESSION_NAME:
        return scope_lookup(task, scope, expression);
    case EXPRESSION_LIST:
        return evaluate_list(task, scope, expression->arguments, VALUE_LIST);
    case EXPRESSION_TUPLE:
        return evaluate_list(task, scope, expression->arguments, VALUE_TUPLE);
    case EXPRESSION_DICT:
        return evaluate_dict(task, scope, expression->arguments);
    case EXPRESSION_CAPTURE:
        return execute_captured(task, scope_new(task, scope), expression->body);
    case EXPRESSION_CONDITIONAL: {
        bool holds = value_is_true(evaluate_expression(task, scope, expression->condition));
        return evaluate_expression(task, scope, holds ? expression->left : expression->right);
    }
    default:
        return evaluate_operation(task, scope, expression);
    }
}

struct value evaluate_expression(struct task *task, const struct scope *scope, const struct expression *expression)
{
    int outer_line = task->line;
    task->line = expression->line;
    task_enter(task);
    struct value value = evaluate(task, scope, expression);
    task_leave(task);
    task->line = outer_line;
    return value;
}
