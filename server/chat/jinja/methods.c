/* The methods of strings and dicts. A task's thread. */
#include "server/chat/jinja/builtins.h"

static struct text text_argument(const struct call *call, int parameter)
{
    return value_to_text(call->task, *call->given[parameter]);
}

/* The argument is one affix, or a tuple of them. */
static struct value has_affix(const struct call *call, bool (*matches)(struct text, struct text))
{
    const struct value *given = call->given[0];
    const struct value *affixes = given->kind == VALUE_TUPLE ? given->list->items : given;
    size_t count = given->kind == VALUE_TUPLE ? given->list->count : 1;
    for (size_t i = 0; i < count; i++) {
        struct text affix = value_to_text(call->task, affixes[i]);
        task_scan(call->task, affix.length);
        if (matches(call->subject.text, affix))
            return value_boolean(true);
    }
    return value_boolean(false);
}

static struct value method_startswith(const struct call *call)
{
    return has_affix(call, text_starts_with);
}

static struct value method_endswith(const struct call *call)
{
    return has_affix(call, text_ends_with);
}

static struct value method_strip(const struct call *call)
{
    return value_string(text_strip(call->task, call->subject.text, call_text(call, 0), TEXT_BOTH));
}

static struct value method_lstrip(const struct call *call)
{
    return value_string(text_strip(call->task, call->subject.text, call_text(call, 0), TEXT_LEFT));
}

static struct value method_rstrip(const struct call *call)
{
    return value_string(text_strip(call->task, call->subject.text, call_text(call, 0), TEXT_RIGHT));
}

static size_t word_length(struct task *task, struct text text)
{
    struct text rest = text;
    for (struct text ahead = rest; ahead.length && !text_is_space(text_pop_first(&ahead));)
        rest = ahead;
    task_scan(task, text.length - rest.length);
    return text.length - rest.length;
}

static void split_words(struct task *task, struct list *parts, struct text rest, int64_t limit)
{
    rest = text_strip(task, rest, NULL, TEXT_LEFT);
    while (rest.length) {
        size_t length = (int64_t)parts->count == limit ? rest.length : word_length(task, rest);
        list_append(task, parts, value_string(text_before(rest, length)));
        rest = text_strip(task, text_from(rest, length), NULL, TEXT_LEFT);
    }
}

static void split_at(struct task *task, struct list *parts, struct text rest, struct text separator, int64_t limit)
{
    if (!separator.length)
        task_fail(task, "cannot split at an empty separator");
    while ((int64_t)parts->count != limit) {
        size_t found = text_find(task, rest, separator);
        if (found == TEXT_NOT_FOUND)
            break;
        list_append(task, parts, value_string(text_before(rest, found)));
        rest = text_from(rest, found + separator.length);
    }
    list_append(task, parts, value_string(rest));
}

static struct value method_split(const struct call *call)
{
    struct value parts = value_new_list(call->task, VALUE_LIST);
    const struct text *separator = call_text(call, 0);
    int64_t limit = call_integer(call, 1, -1);
    if (separator)
        split_at(call->task, parts.list, call->subject.text, *separator, limit);
    else
        split_words(call->task, parts.list, call->subject.text, limit);
    return parts;
}

static struct value method_replace(const struct call *call)
{
    return value_string(text_replace(call->task, call->subject.text, text_argument(call, 0), text_argument(call, 1),
                                     call_integer(call, 2, -1)));
}

static struct value character_position(const struct call *call, size_t offset)
{
    if (offset == TEXT_NOT_FOUND)
        return value_integer(-1);
    return value_integer((int64_t)text_count_characters(call->task, text_before(call->subject.text, offset)));
}

static struct value method_find(const struct call *call)
{
    return character_position(call, text_find(call->task, call->subject.text, text_argument(call, 0)));
}

static struct value method_rfind(const struct call *call)
{
    return character_position(call, text_find_last(call->task, call->subject.text, text_argument(call, 0)));
}

static struct value method_join(const struct call *call)
{
    const struct list *items = value_iterate(call->task, *call->given[0]);
    size_t mark = task_mark(call->task);
    for (size_t i = 0; i < items->count; i++) {
        if (i)
            task_write(call->task, call->subject.text);
        task_write(call->task, value_to_text(call->task, items->items[i]));
    }
    return value_string(task_take(call->task, mark));
}

static struct value method_lower(const struct call *call)
{
    return value_string(text_lower(call->task, call->subject.text));
}

static struct value method_upper(const struct call *call)
{
    return value_string(text_upper(call->task, call->subject.text));
}

static struct value method_capitalize(const struct call *call)
{
    return value_string(text_capitalize(call->task, call->subject.text));
}

static const struct builtin STRING_METHODS[] = {
    {"startswith", method_startswith, {"prefix"}, .required = 1},
    {"endswith", method_endswith, {"suffix"}, .required = 1},
    {"strip", method_strip, .parameters = {"chars"}},
    {"lstrip", method_lstrip, .parameters = {"chars"}},
    {"rstrip", method_rstrip, .parameters = {"chars"}},
    {"split", method_split, .parameters = {"sep", "maxsplit"}},
    {"replace", method_replace, {"old", "new", "count"}, .required = 2},
    {"find", method_find, {"sub"}, .required = 1},
    {"rfind", method_rfind, {"sub"}, .required = 1},
    {"join", method_join, {"iterable"}, .required = 1},
    {"lower", .run = method_lower},
    {"upper", .run = method_upper},
    {"capitalize", .run = method_capitalize},
    {0},
};

static struct value method_get(const struct call *call)
{
    const struct value *key = call->given[0];
    value_require_hashable(call->task, *key);
    const struct value *found = key->kind == VALUE_STRING ? dict_find(call->task, call->subject.dict, key->text) : NULL;
    if (found)
        return *found;
    return call->given[1] ? *call->given[1] : value_none();
}

static struct value method_items(const struct call *call)
{
    return dict_items(call->task, call->subject.dict, VALUE_VIEW);
}

static struct value method_keys(const struct call *call)
{
    struct value keys = value_new_list(call->task, VALUE_VIEW);
    *keys.list = *value_iterate(call->task, call->subject);
    return keys;
}

static struct value method_values(const struct call *call)
{
    struct value values = value_new_list(call->task, VALUE_VIEW);
    for (size_t i = 0; i < call->subject.dict->count; i++)
        list_append(call->task, values.list, call->subject.dict->entries[i].value);
    return values;
}

static const struct builtin DICT_METHODS[] = {
    {"get", method_get, {"key", "default"}, .required = 1},
    {"items", .run = method_items},
    {"keys", .run = method_keys},
    {"values", .run = method_values},
    {0},
};

/* What else Python has. To call these undefined would send a template down the wrong branch. */
static const char *other_attributes(struct value subject)
{
    switch (subject.kind) {
    case VALUE_STRING:
        return "casefold center count encode expandtabs format format_map index isalnum isalpha isascii isdecimal "
               "isdigit isidentifier islower isnumeric isprintable isspace istitle isupper ljust maketrans partition "
               "removeprefix removesuffix rindex rjust rpartition rsplit splitlines swapcase title translate zfill";
    case VALUE_DICT:
        return "clear copy fromkeys pop popitem setdefault update";
    case VALUE_LIST:
        return "append clear copy count extend index insert pop remove reverse sort";
    case VALUE_TUPLE:
        return "count index";
    case VALUE_RANGE:
        return "count index start step stop";
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
    case VALUE_BIG_INTEGER:
    case VALUE_FLOAT:
        return "as_integer_ratio bit_count bit_length conjugate denominator hex imag is_integer numerator real";
    case VALUE_MACRO:
        return "arguments caller catch_kwargs catch_varargs name";
    default:
        return "";
    }
}

bool builtin_find_method(struct task *task, struct value subject, struct text name, struct value *method)
{
    const struct builtin *builtin = NULL;
    if (subject.kind == VALUE_STRING || subject.kind == VALUE_DICT)
        builtin = builtin_find(subject.kind == VALUE_STRING ? STRING_METHODS : DICT_METHODS, name);
    if (builtin && subject.safe)
        task_refuse(task, "a method of a string marked safe");
    if (builtin)
        *method = builtin_bind(task, builtin, subject);
    else if (text_is_among(name, other_attributes(subject)))
        task_refuse(task, "the attribute '%.*s' of %s", TEXT_FORMAT(name), value_kind_name(subject));
    return builtin != NULL;
}
