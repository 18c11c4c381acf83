/* Statements. A task's thread. */
#include "server/chat/jinja/loop.h"
#include "server/chat/jinja/print.h"
#include "server/chat/jinja/render.h"

enum flow { FLOW_ONWARD, FLOW_BREAK, FLOW_CONTINUE };

static enum flow execute_body(struct task *task, struct scope *scope, const struct statement *body);

/* Jinja runs the `else` unless some turn reached the end of the body. */
static enum flow execute_for(struct task *task, struct scope *scope, const struct statement *statement)
{
    struct loop *loop = loop_start(task, scope, statement);
    bool completed_a_turn = false;
    for (struct scope *turn = loop_next(task, loop); turn; turn = loop_next(task, loop)) {
        enum flow flow = execute_body(task, turn, statement->body);
        if (flow == FLOW_BREAK)
            break;
        completed_a_turn |= flow == FLOW_ONWARD;
    }
    return completed_a_turn ? FLOW_ONWARD : execute_body(task, scope_new(task, scope), statement->otherwise);
}

static void define_macro(struct task *task, struct scope *scope, const struct statement *definition)
{
    struct closure *macro = task_allocate(task, 1, sizeof *macro);
    *macro = (struct closure){definition, scope};
    dict_set(task, &scope->variables, definition->name, (struct value){.kind = VALUE_MACRO, .macro = macro});
}

static enum flow execute(struct task *task, struct scope *scope, const struct statement *statement)
{
    task->line = statement->line;
    switch (statement->kind) {
    case STATEMENT_PRINT:
        value_print(task, evaluate_expression(task, scope, statement->value));
        break;
    case STATEMENT_IF: {
        bool holds = value_is_true(evaluate_expression(task, scope, statement->condition));
        return execute_body(task, scope, holds ? statement->body : statement->otherwise);
    }
    case STATEMENT_FOR:
        return execute_for(task, scope, statement);
    case STATEMENT_SET:
        scope_assign(task, scope, statement->target, evaluate_expression(task, scope, statement->value));
        break;
    case STATEMENT_MACRO:
        define_macro(task, scope, statement);
        break;
    case STATEMENT_BREAK:
        return FLOW_BREAK;
    case STATEMENT_CONTINUE:
        return FLOW_CONTINUE;
    }
    return FLOW_ONWARD;
}

static enum flow execute_body(struct task *task, struct scope *scope, const struct statement *body)
{
    task_enter(task);
    enum flow flow = FLOW_ONWARD;
    for (; body && flow == FLOW_ONWARD; body = body->next)
        flow = execute(task, scope, body);
    task_leave(task);
    return flow;
}

void execute_template(struct task *task, const struct statement *body, const struct dict *variables)
{
    struct scope given = {.variables = *variables};
    execute_body(task, scope_new(task, &given), body);
}

struct value execute_captured(struct task *task, struct scope *scope, const struct statement *body)
{
    size_t mark = task_mark(task);
    execute_body(task, scope, body);
    return value_string(task_take(task, mark));
}
