/* Attributes, subscripts and slices. A task's thread. */
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/loop.h"
#include "server/chat/jinja/operators.h"

static struct value dict_item(struct task *task, const struct dict *dict, struct text key)
{
    const struct value *found = dict_find(task, dict, key);
    return found ? *found : value_undefined(key);
}

struct value value_attribute(struct task *task, struct value subject, struct text name)
{
    value_require_defined(task, subject);
    if (subject.kind == VALUE_LOOP)
        return loop_attribute(task, subject.loop, name);
    /* The sandbox hides an object's private attributes. */
    if (subject.kind == VALUE_NAMESPACE && !text_starts_with(name, text_of("_")))
        return dict_item(task, subject.dict, name);

    struct value method;
    if (builtin_find_method(task, subject, name, &method))
        return method;
    return subject.kind == VALUE_DICT ? dict_item(task, subject.dict, name) : value_undefined(name);
}

static struct value item_at(struct task *task, struct value sequence, int64_t index)
{
    int64_t length = (int64_t)value_length(task, sequence);
    if (index < 0)
        index += length;
    if (index < 0 || index >= length)
        return value_undefined(text_of("an item past the end"));
    if (sequence.kind == VALUE_STRING)
        return value_slice(task, sequence, value_integer(index), value_integer(index + 1), value_none());
    return sequence.list->items[index];
}

struct value value_item(struct task *task, struct value subject, struct value key)
{
    value_require_defined(task, subject);
    if (key.kind == VALUE_STRING) {
        const struct value *found = subject.kind == VALUE_DICT ? dict_find(task, subject.dict, key.text) : NULL;
        return found ? *found : value_attribute(task, subject, key.text);
    }
    if (value_is_integer(key) && (subject.kind == VALUE_STRING || value_is_indexed(subject)))
        return item_at(task, subject, key.integer);
    return value_undefined(text_of("the item"));
}

struct slice {
    int64_t start, step, count;
};

/* A negative bound counts from the end, and any bound is then held between `lowest` and `lowest + length`. */
static int64_t resolve_bound(struct task *task, struct value bound, int64_t length, int64_t lowest, int64_t otherwise)
{
    if (bound.kind == VALUE_NONE)
        return otherwise;
    int64_t index = value_to_integer(task, bound);
    if (index < 0)
        index += length;
    if (index < lowest)
        return lowest;
    return index > lowest + length ? lowest + length : index;
}

static struct slice resolve_slice(struct task *task, int64_t length, struct value start, struct value stop,
                                  struct value step)
{
    struct slice slice = {.step = step.kind == VALUE_NONE ? 1 : value_to_integer(task, step)};
    if (slice.step == 0)
        task_fail(task, "a slice's step cannot be zero");

    bool forward = slice.step > 0;
    int64_t lowest = forward ? 0 : -1;
    slice.start = resolve_bound(task, start, length, lowest, forward ? 0 : length - 1);
    int64_t span = resolve_bound(task, stop, length, lowest, forward ? length : -1) - slice.start;
    if (forward ? span > 0 : span < 0)
        slice.count = (span - (forward ? 1 : -1)) / slice.step + 1;
    return slice;
}

static struct text skip_characters(struct text text, int64_t count)
{
    while (count--)
        text_pop_first(&text);
    return text;
}

static struct text slice_string(struct task *task, struct value string, struct slice slice)
{
    if (slice.step == 1) {
        struct text rest = skip_characters(string.text, slice.start);
        return text_before(rest, rest.length - skip_characters(rest, slice.count).length);
    }
    const struct list *characters = value_iterate(task, string);
    size_t mark = task_mark(task);
    for (int64_t i = 0; i < slice.count; i++)
        task_write(task, characters->items[slice.start + i * slice.step].text);
    return task_take(task, mark);
}

struct value value_slice(struct task *task, struct value subject, struct value start, struct value stop,
                         struct value step)
{
    value_require_defined(task, subject);
    if (subject.kind != VALUE_STRING && !value_is_indexed(subject))
        task_fail(task, "cannot slice %s", value_kind_name(subject));

    struct slice slice = resolve_slice(task, (int64_t)value_length(task, subject), start, stop, step);
    if (subject.kind == VALUE_STRING) {
        subject.text = slice_string(task, subject, slice);
        return subject;
    }
    struct value part = value_new_list(task, subject.kind);
    for (int64_t i = 0; i < slice.count; i++)
        list_append(task, part.list, subject.list->items[slice.start + i * slice.step]);
    return part;
}
