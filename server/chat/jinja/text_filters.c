/* The filters that work on one value. A task's thread. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/print.h"

enum { DEFAULT_INDENT = 4, MAX_EXACT_DIGITS = 15 };

static struct value filter_default(const struct call *call)
{
    bool missing = call->subject.kind == VALUE_UNDEFINED || (call_flag(call, 1) && !value_is_true(call->subject));
    if (!missing)
        return call->subject;
    return call->given[0] ? *call->given[0] : value_string(text_of(""));
}

static struct value filter_string(const struct call *call)
{
    return value_to_string(call->task, call->subject);
}

static struct value filter_safe(const struct call *call)
{
    struct value string = filter_string(call);
    string.safe = true;
    return string;
}

static struct value filter_trim(const struct call *call)
{
    struct value string = filter_string(call);
    string.text = text_strip(call->task, string.text, call_text(call, 0), TEXT_BOTH);
    return string;
}

static struct value change_case(const struct call *call, struct text (*change)(struct task *, struct text))
{
    struct value string = filter_string(call);
    string.text = change(call->task, string.text);
    return string;
}

static struct value filter_lower(const struct call *call)
{
    return change_case(call, text_lower);
}

static struct value filter_upper(const struct call *call)
{
    return change_case(call, text_upper);
}

static struct value filter_capitalize(const struct call *call)
{
    return change_case(call, text_capitalize);
}

static struct value filter_replace(const struct call *call)
{
    struct task *task = call->task;
    struct text old = value_to_string(task, *call->given[0]).text;
    struct text replacement = value_to_string(task, *call->given[1]).text;
    return value_string(text_replace(task, filter_string(call).text, old, replacement, call_integer(call, 2, -1)));
}

/* A width is a number of spaces, or the string itself. */
static struct text indentation(struct task *task, struct value width)
{
    if (width.kind == VALUE_STRING)
        return width.text;
    struct value count = value_integer(value_to_integer(task, width));
    return value_compute(task, OPERATION_MULTIPLY, value_string(text_of(" ")), count).text;
}

/* Spells every line break that Python knows as a newline. */
static struct text unify_line_breaks(struct task *task, struct text text)
{
    static const char *const BREAKS[] = {"\r\n", "\r",   "\v",       "\f",     "\x1C",
                                         "\x1D", "\x1E", "\xC2\x85", "\u2028", "\u2029"};
    for (size_t i = 0; i < sizeof BREAKS / sizeof *BREAKS; i++)
        text = text_replace(task, text, text_of(BREAKS[i]), text_of("\n"), -1);
    return text;
}

static struct value filter_indent(const struct call *call)
{
    struct task *task = call->task;
    struct text indent = indentation(task, call->given[0] ? *call->given[0] : value_integer(DEFAULT_INDENT));
    struct text text = value_to_text(task, call->subject);
    /* Jinja adds a newline before it splits, which a final carriage return joins. */
    if (text_ends_with(text, text_of("\r")))
        text.length--;
    text = unify_line_breaks(task, text);

    size_t mark = task_mark(task);
    if (call_flag(call, 1))
        task_write(task, indent);
    for (size_t end; (end = text_find(task, text, text_of("\n"))) != TEXT_NOT_FOUND;) {
        task_write(task, text_before(text, end + 1));
        text = text_from(text, end + 1);
        if (call_flag(call, 2) || (text.length && text.bytes[0] != '\n'))
            task_write(task, indent);
    }
    task_write(task, text);
    struct value indented = call->subject;
    indented.text = task_take(task, mark);
    return indented;
}

/* NaN if the text is no number. */
static double parse_decimal(struct task *task, struct text text)
{
    text = text_strip(task, text, NULL, TEXT_BOTH);
    char *spelling = memcpy(task_allocate(task, text.length + 1, 1), text.bytes, text.length), *end;
    if (text_count_characters(task, text) != text.length || strchr(spelling, '_'))
        task_refuse(task, "the filter 'int' on a string with '_' or a character outside ASCII");
    double number = strtod(spelling, &end);
    bool decimal = text.length && end == spelling + text.length && strspn(spelling, "0123456789+-.eE") == text.length;
    return decimal ? number : NAN;
}

static struct value filter_int(const struct call *call)
{
    struct value subject = call->subject;
    value_require_defined(call->task, subject);
    if (value_is_integer(subject))
        return value_integer(subject.integer);
    if (subject.kind == VALUE_BIG_INTEGER)
        return subject;

    double number = subject.kind == VALUE_FLOAT ? subject.real : NAN;
    if (subject.kind == VALUE_STRING)
        number = parse_decimal(call->task, subject.text);
    if (isnan(number))
        return call->given[0] ? *call->given[0] : value_integer(0);
    if (fabs(number) >= exp10(MAX_EXACT_DIGITS))
        task_refuse(call->task, "the filter 'int' on more than %d digits", MAX_EXACT_DIGITS);
    return value_integer((int64_t)number);
}

static struct value filter_tojson(const struct call *call)
{
    struct task *task = call->task;
    struct json_format format = {.ascii = call_flag(call, 0), .sort_keys = call_flag(call, 3)};
    const struct value *indent = call_optional(call, 1), *separators = call_optional(call, 2);
    if (indent) {
        format.multiline = true;
        format.indent = indentation(task, *indent);
    }
    format.after_item = text_of(indent ? "," : ", ");
    format.after_key = text_of(": ");
    if (separators) {
        const struct list *pair = value_iterate(task, *separators);
        if (pair->count != 2)
            task_fail(task, "tojson takes two separators, not %zu", pair->count);
        format.after_item = value_to_text(task, pair->items[0]);
        format.after_key = value_to_text(task, pair->items[1]);
    }
    size_t mark = task_mark(task);
    value_print_json(task, call->subject, &format);
    return value_string(task_take(task, mark));
}

const struct builtin TEXT_FILTERS[] = {
    {"default d", filter_default, .parameters = {"default_value", "boolean"}},
    {"string", .run = filter_string},
    {"safe", .run = filter_safe},
    {"trim", filter_trim, .parameters = {"chars"}},
    {"lower", .run = filter_lower},
    {"upper", .run = filter_upper},
    {"capitalize", .run = filter_capitalize},
    {"replace", filter_replace, {"old", "new", "count"}, .required = 2},
    {"indent", filter_indent, .parameters = {"width", "first", "blank"}},
    {"int", filter_int, .parameters = {"default"}},
    {"tojson", filter_tojson, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {0},
};
