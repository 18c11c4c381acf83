/* The operators that compute: on numbers, strings and lists. A task's thread. */
#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/print.h"

const char *operation_symbol(enum operation operation)
{
    static const char *const SYMBOLS[] = {
        [OPERATION_ADD] = "+",
        [OPERATION_SUBTRACT] = "-",
        [OPERATION_MULTIPLY] = "*",
        [OPERATION_DIVIDE] = "/",
        [OPERATION_FLOOR_DIVIDE] = "//",
        [OPERATION_MODULO] = "%",
        [OPERATION_CONCATENATE] = "~",
        [OPERATION_EQUAL] = "==",
        [OPERATION_NOT_EQUAL] = "!=",
        [OPERATION_LESS] = "<",
        [OPERATION_LESS_OR_EQUAL] = "<=",
        [OPERATION_GREATER] = ">",
        [OPERATION_GREATER_OR_EQUAL] = ">=",
        [OPERATION_IN] = "in",
        [OPERATION_NOT_IN] = "not in",
    };
    return SYMBOLS[operation];
}

/* Python rounds a quotient down where C rounds it towards zero. Returns whether it overflowed. */
static bool divide_down(int64_t left, int64_t right, int64_t *quotient, int64_t *remainder)
{
    if (right == -1) {
        *remainder = 0;
        return __builtin_sub_overflow(0, left, quotient);
    }
    bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    *quotient = left / right - rounded_up;
    *remainder = left % right + (rounded_up ? right : 0);
    return false;
}

static int64_t compute_integers(struct task *task, enum operation operation, int64_t left, int64_t right)
{
    int64_t result, unused;
    bool overflowed = false;
    if (operation == OPERATION_ADD)
        overflowed = __builtin_add_overflow(left, right, &result);
    else if (operation == OPERATION_SUBTRACT)
        overflowed = __builtin_sub_overflow(left, right, &result);
    else if (operation == OPERATION_MULTIPLY)
        overflowed = __builtin_mul_overflow(left, right, &result);
    else if (operation == OPERATION_FLOOR_DIVIDE)
        overflowed = divide_down(left, right, &result, &unused);
    else
        divide_down(left, right, &unused, &result);
    if (overflowed)
        task_refuse(task, "arithmetic past 64 bits");
    return result;
}

static double compute_floats(struct task *task, enum operation operation, double left, double right)
{
    switch (operation) {
    case OPERATION_ADD:
        return left + right;
    case OPERATION_SUBTRACT:
        return left - right;
    case OPERATION_MULTIPLY:
        return left * right;
    case OPERATION_DIVIDE:
        return left / right;
    default:
        task_refuse(task, "'%s' on a float", operation_symbol(operation));
    }
}

static bool is_number(struct value value)
{
    return value_is_integer(value) || value.kind == VALUE_FLOAT;
}

static double to_double(struct value number)
{
    return number.kind == VALUE_FLOAT ? number.real : (double)number.integer;
}

static struct value compute_numbers(struct task *task, enum operation operation, struct value left, struct value right)
{
    bool divides =
        operation == OPERATION_DIVIDE || operation == OPERATION_FLOOR_DIVIDE || operation == OPERATION_MODULO;
    if (divides && !value_is_true(right))
        task_fail(task, "division by zero");
    if (value_is_integer(left) && value_is_integer(right) && operation != OPERATION_DIVIDE)
        return value_integer(compute_integers(task, operation, left.integer, right.integer));
    return value_float(compute_floats(task, operation, to_double(left), to_double(right)));
}

static struct text escape_html(struct task *task, struct text text)
{
    static const char *const ENTITIES[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    for (size_t i = 0; i < sizeof ENTITIES / sizeof *ENTITIES; i++)
        text = text_replace(task, text, text_of(ENTITIES[i][0]), text_of(ENTITIES[i][1]), -1);
    return text;
}

static struct value concatenate(struct task *task, struct value left, struct value right)
{
    size_t mark = task_mark(task);
    value_print(task, left);
    value_print(task, right);
    return value_string(task_take(task, mark));
}

static struct value add_strings(struct task *task, struct value left, struct value right)
{
    if (left.safe && !right.safe)
        right.text = escape_html(task, right.text);
    if (right.safe && !left.safe)
        left.text = escape_html(task, left.text);
    struct value sum = concatenate(task, left, right);
    sum.safe = left.safe || right.safe;
    return sum;
}

static void append_all(struct task *task, struct list *list, const struct list *more)
{
    task_step(task);
    for (size_t i = 0; i < more->count; i++)
        list_append(task, list, more->items[i]);
}

static struct value add_sequences(struct task *task, struct value left, struct value right)
{
    if (left.kind == VALUE_STRING)
        return add_strings(task, left, right);
    struct value sum = value_new_list(task, left.kind);
    append_all(task, sum.list, left.list);
    append_all(task, sum.list, right.list);
    return sum;
}

static struct value repeat(struct task *task, struct value sequence, int64_t times)
{
    if (sequence.kind == VALUE_STRING) {
        size_t mark = task_mark(task);
        for (int64_t i = 0; i < times; i++)
            task_write(task, sequence.text);
        sequence.text = task_take(task, mark);
        return sequence;
    }
    struct value repeated = value_new_list(task, sequence.kind);
    for (int64_t i = 0; i < times; i++)
        append_all(task, repeated.list, sequence.list);
    return repeated;
}

static bool is_sequence(struct value value)
{
    return value.kind == VALUE_STRING || value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

struct value value_compute(struct task *task, enum operation operation, struct value left, struct value right)
{
    if (operation == OPERATION_CONCATENATE)
        return concatenate(task, left, right);
    if (operation == OPERATION_MODULO && left.kind == VALUE_STRING)
        task_refuse(task, "formatting a string with '%%'");
    value_require_defined(task, left);
    value_require_defined(task, right);

    if (is_number(left) && is_number(right))
        return compute_numbers(task, operation, left, right);
    if (operation == OPERATION_ADD && is_sequence(left) && left.kind == right.kind)
        return add_sequences(task, left, right);
    if (operation == OPERATION_MULTIPLY && is_sequence(left) && value_is_integer(right))
        return repeat(task, left, right.integer);
    if (operation == OPERATION_MULTIPLY && value_is_integer(left) && is_sequence(right))
        return repeat(task, right, left.integer);
    task_fail(task, "cannot apply '%s' to %s and %s", operation_symbol(operation), value_kind_name(left),
              value_kind_name(right));
}

struct value value_negate(struct task *task, struct value value)
{
    if (value.kind == VALUE_FLOAT)
        return value_float(-value.real);
    return value_compute(task, OPERATION_SUBTRACT, value_integer(0), value);
}
