/* The operators that ask: equality, order and membership. A task's thread. */
#include "server/chat/jinja/operators.h"

static bool is_comparable_number(struct value value)
{
    return value_is_integer(value) || value.kind == VALUE_FLOAT || value.kind == VALUE_BIG_INTEGER;
}

/* A long double holds every 64-bit integer and every double exactly. */
static long double to_exact(struct task *task, struct value number)
{
    if (number.kind == VALUE_BIG_INTEGER)
        task_refuse(task, "comparing %s with a number", value_kind_name(number));
    return number.kind == VALUE_FLOAT ? (long double)number.real : (long double)number.integer;
}

static bool equal(struct task *task, struct value left, struct value right);

/* The length of the prefix that two lists share. */
static size_t count_equal_items(struct task *task, const struct list *left, const struct list *right)
{
    task_enter(task);
    size_t count = 0;
    while (count < left->count && count < right->count && equal(task, left->items[count], right->items[count]))
        count++;
    task_leave(task);
    return count;
}

static bool equal_dicts(struct task *task, const struct dict *left, const struct dict *right)
{
    task_enter(task);
    bool same = left->count == right->count;
    for (size_t i = 0; same && i < left->count; i++) {
        const struct value *other = dict_find(task, right, left->entries[i].key);
        same = other && equal(task, left->entries[i].value, *other);
    }
    task_leave(task);
    return same;
}

static bool equal(struct task *task, struct value left, struct value right)
{
    task_step(task);
    if (is_comparable_number(left) && is_comparable_number(right))
        return to_exact(task, left) == to_exact(task, right);
    if (left.kind != right.kind)
        return false;
    if (left.kind == VALUE_UNDEFINED || left.kind == VALUE_NONE)
        return true;
    if (left.kind == VALUE_STRING) {
        task_scan(task, left.text.length == right.text.length ? left.text.length : 0);
        return text_equal(left.text, right.text);
    }
    if (left.kind == VALUE_DICT)
        return equal_dicts(task, left.dict, right.dict);
    if (!value_is_indexed(left))
        task_refuse(task, "comparing %s with another", value_kind_name(left));
    return left.list->count == right.list->count && count_equal_items(task, left.list, right.list) == left.list->count;
}

static bool in_order(enum operation operation, long double left, long double right)
{
    switch (operation) {
    case OPERATION_LESS:
        return left < right;
    case OPERATION_LESS_OR_EQUAL:
        return left <= right;
    case OPERATION_GREATER:
        return left > right;
    default:
        return left >= right;
    }
}

static bool ordered(struct task *task, enum operation operation, struct value left, struct value right)
{
    task_step(task);
    while (left.kind == right.kind && (left.kind == VALUE_LIST || left.kind == VALUE_TUPLE)) {
        size_t shared = count_equal_items(task, left.list, right.list);
        if (shared == left.list->count || shared == right.list->count)
            return in_order(operation, left.list->count, right.list->count);
        left = left.list->items[shared];
        right = right.list->items[shared];
    }
    value_require_defined(task, left);
    value_require_defined(task, right);
    if (is_comparable_number(left) && is_comparable_number(right))
        return in_order(operation, to_exact(task, left), to_exact(task, right));
    if (left.kind != VALUE_STRING || right.kind != VALUE_STRING)
        task_fail(task, "cannot apply '%s' to %s and %s", operation_symbol(operation), value_kind_name(left),
                  value_kind_name(right));
    task_scan(task, left.text.length);
    return in_order(operation, text_compare(left.text, right.text), 0);
}

static bool contains(struct task *task, struct value container, struct value member)
{
    if (container.kind == VALUE_STRING)
        return text_find(task, container.text, value_to_text(task, member)) != TEXT_NOT_FOUND;
    if (container.kind == VALUE_DICT) {
        value_require_hashable(task, member);
        return member.kind == VALUE_STRING && dict_find(task, container.dict, member.text);
    }
    const struct list *items = value_iterate(task, container);
    for (size_t i = 0; i < items->count; i++)
        if (equal(task, items->items[i], member))
            return true;
    return false;
}

bool value_compare(struct task *task, enum operation operation, struct value left, struct value right)
{
    switch (operation) {
    case OPERATION_EQUAL:
        return equal(task, left, right);
    case OPERATION_NOT_EQUAL:
        return !equal(task, left, right);
    case OPERATION_IN:
        return contains(task, right, left);
    case OPERATION_NOT_IN:
        return !contains(task, right, left);
    default:
        return ordered(task, operation, left, right);
    }
}

/* Sorts by insertion, since a failure may not jump out of qsort() and templates sort little. */
const size_t *values_order(struct task *task, const struct value *keys, size_t count, bool descending)
{
    enum operation precedes = descending ? OPERATION_GREATER : OPERATION_LESS;
    size_t *order = task_allocate(task, count, sizeof *order);
    for (size_t next = 0; next < count; next++) {
        size_t place = next;
        for (; place > 0 && ordered(task, precedes, keys[next], keys[order[place - 1]]); place--)
            order[place] = order[place - 1];
        order[place] = next;
    }
    return order;
}
