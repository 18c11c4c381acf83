/* The filters that work on the items of a value. A task's thread. */
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/print.h"

enum { DECIMAL = 10 };

static const struct list *subject_items(const struct call *call)
{
    return value_iterate(call->task, call->subject);
}

/* A part of an attribute's path is a name, or digits for an index. */
static struct value path_key(struct task *task, struct text part)
{
    struct text digits = text_of("0123456789");
    if (!part.length || text_strip(task, part, &digits, TEXT_LEFT).length)
        return value_string(part);
    struct value index = value_integer(0);
    for (size_t i = 0; i < part.length; i++) {
        index = value_compute(task, OPERATION_MULTIPLY, index, value_integer(DECIMAL));
        index = value_compute(task, OPERATION_ADD, index, value_integer(part.bytes[i] - '0'));
    }
    return index;
}

static struct value or_fallback(struct value value, const struct value *fallback)
{
    return fallback && value.kind == VALUE_UNDEFINED ? *fallback : value;
}

/* Follows a path such as "function.name". Both `path` and `fallback`, which stands in for what is undefined, may be
 * NULL. */
static struct value follow(struct task *task, struct value item, const struct value *path, const struct value *fallback)
{
    if (!path)
        return item;
    if (path->kind != VALUE_STRING)
        return or_fallback(value_item(task, item, *path), fallback);
    for (struct text rest = path->text;;) {
        size_t dot = text_find(task, rest, text_of("."));
        struct value key = path_key(task, dot == TEXT_NOT_FOUND ? rest : text_before(rest, dot));
        item = or_fallback(value_item(task, item, key), fallback);
        if (dot == TEXT_NOT_FOUND)
            return item;
        rest = text_from(rest, dot + 1);
    }
}

static struct value filter_length(const struct call *call)
{
    return value_integer((int64_t)value_length(call->task, call->subject));
}

static struct value filter_list(const struct call *call)
{
    struct value list = value_new_list(call->task, VALUE_LIST);
    *list.list = *subject_items(call);
    return list;
}

static struct value filter_items(const struct call *call)
{
    if (call->subject.kind == VALUE_UNDEFINED)
        return value_new_list(call->task, VALUE_GENERATOR);
    if (call->subject.kind != VALUE_DICT)
        task_fail(call->task, "the filter 'items' needs a dict, not %s", value_kind_name(call->subject));
    return dict_items(call->task, call->subject.dict, VALUE_GENERATOR);
}

/* A string or a list, with the subject's items in it. */
static struct value indexable(const struct call *call)
{
    return call->subject.kind == VALUE_STRING ? call->subject : filter_list(call);
}

static struct value filter_first(const struct call *call)
{
    return value_item(call->task, filter_list(call), value_integer(0));
}

static struct value filter_last(const struct call *call)
{
    if (call->subject.kind == VALUE_GENERATOR)
        task_fail(call->task, "a generator has no last item");
    return value_item(call->task, indexable(call), value_integer(-1));
}

static struct value filter_reverse(const struct call *call)
{
    enum value_kind kind = call->subject.kind;
    struct value reversed = value_slice(call->task, indexable(call), value_none(), value_none(), value_integer(-1));
    if (kind != VALUE_STRING && kind != VALUE_GENERATOR)
        reversed.kind = VALUE_GENERATOR;
    return reversed;
}

static struct value filter_join(const struct call *call)
{
    const struct list *items = subject_items(call);
    size_t mark = task_mark(call->task);
    for (size_t i = 0; i < items->count; i++) {
        if (i && call->given[0])
            value_print(call->task, *call->given[0]);
        value_print(call->task, follow(call->task, items->items[i], call_optional(call, 1), NULL));
    }
    return value_string(task_take(call->task, mark));
}

/* Calls the filter or test that the argument at `position` names, with the arguments after it. */
static struct value call_named(const struct call *call, const struct builtin *(*find)(struct task *, struct text),
                               size_t position, struct value item)
{
    const struct list *given = &call->arguments->positional;
    const struct builtin *builtin = find(call->task, value_to_text(call->task, given->items[position]));
    struct arguments rest = {.positional = {.items = given->items + position + 1, .count = given->count - position - 1},
                             .named = call->arguments->named};
    return builtin_call(call->task, builtin, item, &rest);
}

/* map and select take anything false, none included, for an empty sequence. */
static const struct list *items_unless_false(const struct call *call)
{
    return value_is_true(call->subject) ? subject_items(call) : value_new_list(call->task, VALUE_LIST).list;
}

static struct value filter_map(const struct call *call)
{
    struct task *task = call->task;
    bool by_filter = call->arguments->positional.count > 0;
    if (!by_filter)
        arguments_require_used(task, call->arguments, 1 + (call->given[1] != NULL), text_of("map"));

    const struct list *items = items_unless_false(call);
    struct value mapped = value_new_list(task, VALUE_GENERATOR);
    for (size_t i = 0; i < items->count; i++)
        list_append(task, mapped.list,
                    by_filter ? call_named(call, builtin_filter, 0, items->items[i])
                              : follow(task, items->items[i], call_optional(call, 0), call_optional(call, 1)));
    return mapped;
}

/* Keeps the items whose test comes out as `wanted`. With no test, truth decides. */
static struct value keep(const struct call *call, const struct value *path, bool wanted)
{
    size_t test_position = path ? 1 : 0;
    const struct list *items = items_unless_false(call);
    struct value kept = value_new_list(call->task, VALUE_GENERATOR);
    for (size_t i = 0; i < items->count; i++) {
        struct value verdict = follow(call->task, items->items[i], path, NULL);
        if (test_position < call->arguments->positional.count)
            verdict = call_named(call, builtin_test, test_position, verdict);
        if (value_is_true(verdict) == wanted)
            list_append(call->task, kept.list, items->items[i]);
    }
    return kept;
}

static struct value filter_select(const struct call *call)
{
    return keep(call, NULL, true);
}

static struct value filter_reject(const struct call *call)
{
    return keep(call, NULL, false);
}

static struct value filter_selectattr(const struct call *call)
{
    return keep(call, call->given[0], true);
}

static struct value filter_rejectattr(const struct call *call)
{
    return keep(call, call->given[0], false);
}

/* What items are compared by. Strings lose their case unless it is asked for. */
static struct value key_of(struct task *task, struct value item, const struct value *path, bool case_sensitive)
{
    struct value key = follow(task, item, path, NULL);
    return key.kind == VALUE_STRING && !case_sensitive ? value_string(text_lower(task, key.text)) : key;
}

static struct value extreme(const struct call *call, enum operation beats)
{
    const struct list *items = subject_items(call);
    struct value best = value_undefined(text_of("the extreme of an empty sequence")), best_key = best;
    for (size_t i = 0; i < items->count; i++) {
        struct value key = key_of(call->task, items->items[i], call_optional(call, 1), call_flag(call, 0));
        if (i == 0 || value_compare(call->task, beats, key, best_key)) {
            best = items->items[i];
            best_key = key;
        }
    }
    return best;
}

static struct value filter_min(const struct call *call)
{
    return extreme(call, OPERATION_LESS);
}

static struct value filter_max(const struct call *call)
{
    return extreme(call, OPERATION_GREATER);
}

static struct value filter_unique(const struct call *call)
{
    struct task *task = call->task;
    const struct list *items = subject_items(call);
    struct value seen = value_new_list(task, VALUE_LIST), unique = value_new_list(task, VALUE_GENERATOR);
    for (size_t i = 0; i < items->count; i++) {
        struct value key = key_of(task, items->items[i], call_optional(call, 1), call_flag(call, 0));
        value_require_hashable(task, key);
        if (value_compare(task, OPERATION_NOT_IN, key, seen)) {
            list_append(task, seen.list, key);
            list_append(task, unique.list, items->items[i]);
        }
    }
    return unique;
}

static struct value sorted_by(struct task *task, const struct list *items, const struct value *path,
                              bool case_sensitive, bool descending)
{
    struct value *keys = task_allocate(task, items->count, sizeof *keys);
    for (size_t i = 0; i < items->count; i++)
        keys[i] = key_of(task, items->items[i], path, case_sensitive);
    const size_t *order = values_order(task, keys, items->count, descending);
    struct value sorted = value_new_list(task, VALUE_LIST);
    for (size_t i = 0; i < items->count; i++)
        list_append(task, sorted.list, items->items[order[i]]);
    return sorted;
}

static struct value filter_sort(const struct call *call)
{
    const struct value *path = call_optional(call, 2);
    if (path && path->kind == VALUE_STRING && text_find(call->task, path->text, text_of(",")) != TEXT_NOT_FOUND)
        task_refuse(call->task, "sorting by several attributes");
    return sorted_by(call->task, subject_items(call), path, call_flag(call, 1), call_flag(call, 0));
}

static struct value filter_dictsort(const struct call *call)
{
    struct task *task = call->task;
    if (call->subject.kind != VALUE_DICT)
        task_fail(task, "the filter 'dictsort' needs a dict, not %s", value_kind_name(call->subject));
    const struct text *by = call_text(call, 1);
    if (by && !text_is_among(*by, "key value"))
        task_fail(task, "the filter 'dictsort' sorts by 'key' or by 'value'");
    struct value half = value_integer(by && text_is(*by, "value"));
    const struct list *pairs = dict_items(task, call->subject.dict, VALUE_LIST).list;
    return sorted_by(task, pairs, &half, call_flag(call, 0), call_flag(call, 2));
}

const struct builtin SEQUENCE_FILTERS[] = {
    {"length count", .run = filter_length},
    {"list", .run = filter_list},
    {"items", .run = filter_items},
    {"first", .run = filter_first},
    {"last", .run = filter_last},
    {"reverse", .run = filter_reverse},
    {"join", filter_join, .parameters = {"d", "attribute"}},
    {"map", filter_map, {"attribute", "default"}, .required = 1, .variadic = true},
    {"select", filter_select, .variadic = true},
    {"reject", filter_reject, .variadic = true},
    {"selectattr", filter_selectattr, {"attribute"}, .required = 1, .variadic = true},
    {"rejectattr", filter_rejectattr, {"attribute"}, .required = 1, .variadic = true},
    {"min", filter_min, .parameters = {"case_sensitive", "attribute"}},
    {"max", filter_max, .parameters = {"case_sensitive", "attribute"}},
    {"unique", filter_unique, .parameters = {"case_sensitive", "attribute"}},
    {"sort", filter_sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", filter_dictsort, .parameters = {"case_sensitive", "by", "reverse"}},
    {0},
};
