/* The tests that follow `is`. A task's thread. */
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/operators.h"

#define KIND_TEST(name, condition)                                                                                     \
    static struct value name(const struct call *call)                                                                  \
    {                                                                                                                  \
        enum value_kind kind = call->subject.kind;                                                                     \
        return value_boolean(condition);                                                                               \
    }

KIND_TEST(is_defined, kind != VALUE_UNDEFINED)
KIND_TEST(is_undefined, kind == VALUE_UNDEFINED)
KIND_TEST(is_none, kind == VALUE_NONE)
KIND_TEST(is_boolean, kind == VALUE_BOOLEAN)
KIND_TEST(is_true, kind == VALUE_BOOLEAN && call->subject.integer)
KIND_TEST(is_false, kind == VALUE_BOOLEAN && !call->subject.integer)
KIND_TEST(is_integer, kind == VALUE_INTEGER || kind == VALUE_BIG_INTEGER)
KIND_TEST(is_float, kind == VALUE_FLOAT)
KIND_TEST(is_number, value_is_integer(call->subject) || kind == VALUE_BIG_INTEGER || kind == VALUE_FLOAT)
KIND_TEST(is_string, kind == VALUE_STRING)
KIND_TEST(is_mapping, kind == VALUE_DICT)
/* An undefined value has the methods of a container and of a function, so it passes for both. */
KIND_TEST(is_sequence,
          value_is_indexed(call->subject) || kind == VALUE_STRING || kind == VALUE_DICT || kind == VALUE_UNDEFINED)
KIND_TEST(is_iterable, is_sequence(call).integer || value_has_list(call->subject) || kind == VALUE_LOOP)
KIND_TEST(is_callable, kind == VALUE_MACRO || kind == VALUE_FUNCTION || kind == VALUE_LOOP || kind == VALUE_UNDEFINED)

#define COMPARISON_TEST(name, operation)                                                                               \
    static struct value name(const struct call *call)                                                                  \
    {                                                                                                                  \
        return value_boolean(value_compare(call->task, operation, call->subject, *call->given[0]));                    \
    }

COMPARISON_TEST(is_equal, OPERATION_EQUAL)
COMPARISON_TEST(is_not_equal, OPERATION_NOT_EQUAL)
COMPARISON_TEST(is_less, OPERATION_LESS)
COMPARISON_TEST(is_less_or_equal, OPERATION_LESS_OR_EQUAL)
COMPARISON_TEST(is_greater, OPERATION_GREATER)
COMPARISON_TEST(is_greater_or_equal, OPERATION_GREATER_OR_EQUAL)
COMPARISON_TEST(is_in, OPERATION_IN)

static bool leaves_remainder(const struct call *call, struct value divisor)
{
    return value_is_true(value_compute(call->task, OPERATION_MODULO, call->subject, divisor));
}

static struct value is_odd(const struct call *call)
{
    return value_boolean(leaves_remainder(call, value_integer(2)));
}

static struct value is_even(const struct call *call)
{
    return value_boolean(!leaves_remainder(call, value_integer(2)));
}

static struct value is_divisible_by(const struct call *call)
{
    return value_boolean(!leaves_remainder(call, *call->given[0]));
}

static struct value is_same_as(const struct call *call)
{
    struct value other = *call->given[0];
    if (other.kind == VALUE_BOOLEAN)
        return other.integer ? is_true(call) : is_false(call);
    if (other.kind != VALUE_NONE)
        task_refuse(call->task, "the test 'sameas' against %s", value_kind_name(other));
    return is_none(call);
}

static const struct builtin TESTS[] = {
    {"defined", .run = is_defined},
    {"undefined", .run = is_undefined},
    {"none", .run = is_none},
    {"boolean", .run = is_boolean},
    {"true", .run = is_true},
    {"false", .run = is_false},
    {"integer", .run = is_integer},
    {"float", .run = is_float},
    {"number", .run = is_number},
    {"string", .run = is_string},
    {"mapping", .run = is_mapping},
    {"sequence", .run = is_sequence},
    {"iterable", .run = is_iterable},
    {"callable", .run = is_callable},
    {"odd", .run = is_odd},
    {"even", .run = is_even},
    {"divisibleby", is_divisible_by, {"num"}, .required = 1},
    {"sameas", is_same_as, {"other"}, .required = 1},
    {"eq equalto ==", is_equal, {"other"}, .required = 1},
    {"ne !=", is_not_equal, {"other"}, .required = 1},
    {"lt lessthan <", is_less, {"other"}, .required = 1},
    {"le <=", is_less_or_equal, {"other"}, .required = 1},
    {"gt greaterthan >", is_greater, {"other"}, .required = 1},
    {"ge >=", is_greater_or_equal, {"other"}, .required = 1},
    {"in", is_in, {"seq"}, .required = 1},
    {0},
};

const struct builtin *builtin_test(struct task *task, struct text name)
{
    const struct builtin *test = builtin_find(TESTS, name);
    if (!test)
        task_refuse(task, "the test '%.*s'", TEXT_FORMAT(name));
    return test;
}
