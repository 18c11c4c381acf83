/* Python's str() and repr(). A task's thread. */
#include "server/chat/jinja/print.h"

#include <inttypes.h>
#include <utf8proc.h>

/* Finding a float's shortest digits costs about as much as reading this much text. */
enum { FLOAT_COST_BYTES = 1024 };

static bool is_printable(int32_t character)
{
    switch (utf8proc_category(character)) {
    case UTF8PROC_CATEGORY_CC:
    case UTF8PROC_CATEGORY_CF:
    case UTF8PROC_CATEGORY_CN:
    case UTF8PROC_CATEGORY_CO:
    case UTF8PROC_CATEGORY_ZL:
    case UTF8PROC_CATEGORY_ZP:
    case UTF8PROC_CATEGORY_ZS:
        return character == ' ';
    default:
        return true;
    }
}

static void print_quoted_character(struct task *task, int32_t character, char quote)
{
    if (character == quote || character == '\\')
        task_printf(task, "\\%c", character);
    else if (is_printable(character))
        text_write_character(task, character);
    else if (character == '\n' || character == '\r' || character == '\t')
        task_write_string(task, character == '\n' ? "\\n" : character == '\r' ? "\\r" : "\\t");
    else if (character <= UINT8_MAX)
        task_printf(task, "\\x%02x", character);
    else
        task_printf(task, character <= UINT16_MAX ? "\\u%04x" : "\\U%08x", character);
}

static void print_quoted(struct task *task, struct text text)
{
    bool has_single = text_find(task, text, text_of("'")) != TEXT_NOT_FOUND;
    char quote = has_single && text_find(task, text, text_of("\"")) == TEXT_NOT_FOUND ? '"' : '\'';
    text_write_character(task, quote);
    while (text.length)
        print_quoted_character(task, text_pop_first(&text), quote);
    text_write_character(task, quote);
}

/* Inside a container Python uses repr(). */
static void print_member(struct task *task, struct value value)
{
    task_enter(task);
    if (value.kind == VALUE_STRING) {
        task_write_string(task, value.safe ? "Markup(" : "");
        print_quoted(task, value.text);
        task_write_string(task, value.safe ? ")" : "");
    } else if (value.kind == VALUE_UNDEFINED) {
        task_write_string(task, "Undefined");
    } else {
        value_print(task, value);
    }
    task_leave(task);
}

static void print_list(struct task *task, const struct list *list, const char *opener, const char *closer)
{
    task_write_string(task, opener);
    for (size_t i = 0; i < list->count; i++) {
        task_write_string(task, i ? ", " : "");
        print_member(task, list->items[i]);
    }
    task_write_string(task, closer);
}

static void print_dict(struct task *task, const struct dict *dict)
{
    task_write_string(task, "{");
    for (size_t i = 0; i < dict->count; i++) {
        task_write_string(task, i ? ", " : "");
        print_quoted(task, dict->entries[i].key);
        task_write_string(task, ": ");
        print_member(task, dict->entries[i].value);
    }
    task_write_string(task, "}");
}

void value_print(struct task *task, struct value value)
{
    switch (value.kind) {
    case VALUE_UNDEFINED:
        break;
    case VALUE_NONE:
        task_write_string(task, "None");
        break;
    case VALUE_BOOLEAN:
        task_write_string(task, value.integer ? "True" : "False");
        break;
    case VALUE_INTEGER:
        task_printf(task, "%" PRId64, value.integer);
        break;
    case VALUE_FLOAT:
        json_print_float(&task->output, value.real);
        task_scan(task, FLOAT_COST_BYTES);
        break;
    case VALUE_BIG_INTEGER:
    case VALUE_STRING:
        task_write(task, value.text);
        break;
    case VALUE_LIST:
        print_list(task, value.list, "[", "]");
        break;
    case VALUE_TUPLE:
        print_list(task, value.list, "(", value.list->count == 1 ? ",)" : ")");
        break;
    case VALUE_DICT:
        print_dict(task, value.dict);
        break;
    default:
        task_refuse(task, "printing %s", value_kind_name(value));
    }
}

struct value value_to_string(struct task *task, struct value value)
{
    if (value.kind == VALUE_STRING)
        return value;
    size_t mark = task_mark(task);
    value_print(task, value);
    return value_string(task_take(task, mark));
}
