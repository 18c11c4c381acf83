/* The two places where a task starts, and to which its failure returns. Any thread. */
#include "server/chat/jinja/jinja.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "server/chat/jinja/parser.h"
#include "server/chat/jinja/render.h"

struct jinja_template {
    struct task *task; /* holds the source and the tree */
    const struct statement *body;
};

struct jinja_template *jinja_parse(const char *source, size_t length, struct error *err)
{
    const struct text text = {source, length};
    struct task *task = task_new(err);
    if (setjmp(task->on_failure)) {
        task_free(task);
        return NULL;
    }
    struct jinja_template parsed = {task, parse_template(task, text)};
    return memory_copy(&parsed, 1, sizeof parsed);
}

void jinja_free(struct jinja_template *parsed)
{
    if (parsed)
        task_free(parsed->task);
    free(parsed);
}

bool jinja_render(const struct jinja_template *parsed, const cJSON *variables, struct buffer *out, struct error *err)
{
    struct task *task = task_new(err);
    if (setjmp(task->on_failure)) {
        task_free(task);
        return false;
    }
    execute_template(task, parsed->body, value_from_json(task, variables).dict);
    buffer_append(out, task->output.data, task->output.length);
    task_free(task);
    return true;
}
