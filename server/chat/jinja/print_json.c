/* Python's json.dumps(), with the options that tojson passes on. A task's thread. */
#include <math.h>
#include <string.h>

#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/print.h"

enum {
    FIRST_ASTRAL = 0x10000,
    HIGH_SURROGATE = 0xD800,
    LOW_SURROGATE = 0xDC00,
    SURROGATE_SPAN = 0x400,
};

struct printer {
    struct task *task;
    const struct json_format *format;
    int level;
};

static void print_value(struct printer *printer, struct value value);

static void print_escape(struct task *task, int32_t character)
{
    static const char BYTES[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt";
    const char *known = character <= INT8_MAX ? memchr(BYTES, character, sizeof BYTES - 1) : NULL;
    if (known)
        task_printf(task, "\\%c", LETTERS[known - BYTES]);
    else if (character < FIRST_ASTRAL)
        task_printf(task, "\\u%04x", character);
    else
        task_printf(task, "\\u%04x\\u%04x", HIGH_SURROGATE + (character - FIRST_ASTRAL) / SURROGATE_SPAN,
                    LOW_SURROGATE + character % SURROGATE_SPAN);
}

static bool is_plain(uint8_t byte, bool ascii)
{
    return byte >= ' ' && byte != '"' && byte != '\\' && (!ascii || byte <= '~');
}

static void print_string(struct printer *printer, struct text text)
{
    task_write_string(printer->task, "\"");
    while (text.length) {
        size_t plain = 0;
        while (plain < text.length && is_plain((uint8_t)text.bytes[plain], printer->format->ascii))
            plain++;
        task_write(printer->task, text_before(text, plain));
        text = text_from(text, plain);
        if (text.length)
            print_escape(printer->task, text_pop_first(&text));
    }
    task_write_string(printer->task, "\"");
}

static void break_line(struct printer *printer)
{
    if (!printer->format->multiline)
        return;
    task_write_string(printer->task, "\n");
    for (int i = 0; i < printer->level; i++)
        task_write(printer->task, printer->format->indent);
}

static void print_entry(struct printer *printer, const struct entry *entry)
{
    print_string(printer, entry->key);
    task_write(printer->task, printer->format->after_key);
    print_value(printer, entry->value);
}

static void print_container(struct printer *printer, struct value container)
{
    struct task *task = printer->task;
    bool is_dict = container.kind == VALUE_DICT;
    size_t count = value_length(task, container);
    const size_t *order = NULL;
    if (is_dict && printer->format->sort_keys)
        order = values_order(task, value_iterate(task, container)->items, count, false);

    task_enter(task);
    task_write_string(task, is_dict ? "{" : "[");
    printer->level++;
    for (size_t i = 0; i < count; i++) {
        if (i)
            task_write(task, printer->format->after_item);
        break_line(printer);
        if (is_dict)
            print_entry(printer, &container.dict->entries[order ? order[i] : i]);
        else
            print_value(printer, container.list->items[i]);
    }
    printer->level--;
    if (count)
        break_line(printer);
    task_write_string(task, is_dict ? "}" : "]");
    task_leave(task);
}

static void print_value(struct printer *printer, struct value value)
{
    struct task *task = printer->task;
    if (value.kind == VALUE_STRING)
        print_string(printer, value.text);
    else if (value.kind == VALUE_DICT || value.kind == VALUE_LIST || value.kind == VALUE_TUPLE)
        print_container(printer, value);
    else if (value.kind == VALUE_NONE)
        task_write_string(task, "null");
    else if (value.kind == VALUE_BOOLEAN)
        task_write_string(task, value.integer ? "true" : "false");
    else if (value.kind == VALUE_FLOAT && !isfinite(value.real))
        task_write_string(task, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
    else if (value.kind == VALUE_FLOAT || value.kind == VALUE_INTEGER || value.kind == VALUE_BIG_INTEGER)
        value_print(task, value);
    else
        task_fail(task, "%s cannot be written as JSON", value_kind_name(value));
}

void value_print_json(struct task *task, struct value value, const struct json_format *format)
{
    print_value(&(struct printer){.task = task, .format = format}, value);
}
