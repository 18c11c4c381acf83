/* The functions that every template can call. A task's thread. */
#include <string.h>
#include <time.h>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/print.h"

enum {
    MAX_RANGE = 100000, /* as in Jinja's sandbox */
    MAX_DATE_BYTES = 256,
};

static struct value global_raise_exception(const struct call *call)
{
    task_raise(call->task, value_to_string(call->task, *call->given[0]).text);
}

static struct value global_range(const struct call *call)
{
    struct task *task = call->task;
    int64_t start = call->given[1] ? value_to_integer(task, *call->given[0]) : 0;
    int64_t stop = value_to_integer(task, *call->given[call->given[1] ? 1 : 0]);
    int64_t step = call_integer(call, 2, 1);
    if (step == 0)
        task_fail(task, "a range's step cannot be zero");

    struct value range = value_new_list(task, VALUE_RANGE);
    for (int64_t next = start; step > 0 ? next < stop : next > stop;) {
        if (range.list->count == MAX_RANGE)
            task_fail(task, "a range cannot hold more than %d numbers", MAX_RANGE);
        list_append(task, range.list, value_integer(next));
        if (__builtin_add_overflow(next, step, &next))
            break;
    }
    return range;
}

static void copy_entries(struct task *task, struct dict *to, const struct dict *from)
{
    for (size_t i = 0; i < from->count; i++)
        dict_set(task, to, from->entries[i].key, from->entries[i].value);
}

static struct value global_dict(const struct call *call)
{
    const struct list *positional = &call->arguments->positional;
    if (positional->count > 1 || (positional->count && positional->items[0].kind != VALUE_DICT))
        task_refuse(call->task, "making a dict or a namespace from anything but a dict and keywords");
    struct value dict = value_new_dict(call->task, VALUE_DICT);
    if (positional->count)
        copy_entries(call->task, dict.dict, positional->items[0].dict);
    copy_entries(call->task, dict.dict, &call->arguments->named);
    return dict;
}

static struct value global_namespace(const struct call *call)
{
    return (struct value){.kind = VALUE_NAMESPACE, .dict = global_dict(call).dict};
}

static struct value global_strftime_now(const struct call *call)
{
    struct task *task = call->task;
    struct text format = value_to_text(task, *call->given[0]);
    char *terminated = memcpy(task_allocate(task, format.length + 1, 1), format.bytes, format.length);
    if (strstr(terminated, "%f") || strcasestr(terminated, "%z"))
        task_refuse(task, "'%%f', '%%z' or '%%Z' in strftime_now");

    time_t now = time(NULL);
    struct tm local;
    char *date = task_allocate(task, MAX_DATE_BYTES, 1);
    size_t length = strftime(date, MAX_DATE_BYTES, terminated, localtime_r(&now, &local));
    if (format.length && !length)
        task_refuse(task, "a date longer than %d bytes", MAX_DATE_BYTES - 1);
    return value_string((struct text){date, length});
}

static const struct builtin GLOBALS[] = {
    {"raise_exception", global_raise_exception, {"message"}, .required = 1},
    {"range", global_range, {"start", "stop", "step"}, .required = 1},
    {"namespace", global_namespace, .variadic = true},
    {"dict", global_dict, .variadic = true},
    {"strftime_now", global_strftime_now, {"format"}, .required = 1},
    {0},
};

struct value builtin_global(struct task *task, struct text name)
{
    if (text_is_among(name, "cycler joiner lipsum"))
        task_refuse(task, "the function '%.*s'", TEXT_FORMAT(name));
    const struct builtin *global = builtin_find(GLOBALS, name);
    return global ? builtin_bind(task, global, value_none()) : value_undefined(name);
}
