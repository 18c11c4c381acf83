/* Making values, and what each kind can do. A task's thread. */
#include "server/chat/jinja/value.h"

#include <string.h>

enum { FIRST_CAPACITY = 2 };

static const uint32_t FNV_OFFSET = 2166136261U, FNV_PRIME = 16777619U;

struct value value_undefined(struct text name)
{
    return (struct value){.kind = VALUE_UNDEFINED, .text = name};
}

struct value value_none(void)
{
    return (struct value){.kind = VALUE_NONE};
}

struct value value_boolean(bool truth)
{
    return (struct value){.kind = VALUE_BOOLEAN, .integer = truth};
}

struct value value_integer(int64_t integer)
{
    return (struct value){.kind = VALUE_INTEGER, .integer = integer};
}

struct value value_float(double real)
{
    return (struct value){.kind = VALUE_FLOAT, .real = real};
}

struct value value_string(struct text text)
{
    return (struct value){.kind = VALUE_STRING, .text = text};
}

struct value value_new_list(struct task *task, enum value_kind kind)
{
    return (struct value){.kind = kind, .list = task_allocate(task, 1, sizeof(struct list))};
}

struct value value_new_dict(struct task *task, enum value_kind kind)
{
    return (struct value){.kind = kind, .dict = task_allocate(task, 1, sizeof(struct dict))};
}

static struct text text_from_json(struct task *task, const char *held)
{
    if (!strstr(held, JSON_HELD_NUL))
        return text_of(held);
    size_t mark = task_mark(task);
    json_append_string(&task->output, held);
    return task_take(task, mark);
}

static struct value number_from_json(struct task *task, const cJSON *node)
{
    int64_t integer;
    if (json_is_float(node))
        return value_float(node->valuedouble);
    if (json_to_integer(node, &integer))
        return value_integer(integer);
    size_t mark = task_mark(task);
    json_print(&task->output, node, JSON_PYTHON);
    return (struct value){.kind = VALUE_BIG_INTEGER, .text = task_take(task, mark)};
}

static struct value container_from_json(struct task *task, const cJSON *node)
{
    task_enter(task);
    struct value container = cJSON_IsArray(node) ? value_new_list(task, VALUE_LIST) : value_new_dict(task, VALUE_DICT);
    for (const cJSON *child = node->child; child; child = child->next) {
        struct value item = value_from_json(task, child);
        if (container.kind == VALUE_LIST)
            list_append(task, container.list, item);
        else
            dict_set(task, container.dict, text_from_json(task, child->string), item);
    }
    task_leave(task);
    return container;
}

struct value value_from_json(struct task *task, const cJSON *node)
{
    if (cJSON_IsString(node))
        return value_string(text_from_json(task, node->valuestring));
    if (cJSON_IsArray(node) || cJSON_IsObject(node))
        return container_from_json(task, node);
    if (cJSON_IsBool(node))
        return value_boolean(cJSON_IsTrue(node));
    return cJSON_IsNull(node) ? value_none() : number_from_json(task, node);
}

/* Moves a full array into one of twice the size. */
static void *grow(struct task *task, const void *items, size_t *capacity, size_t size)
{
    size_t count = *capacity;
    *capacity = count ? 2 * count : FIRST_CAPACITY;
    void *grown = task_allocate(task, *capacity, size);
    return count ? memcpy(grown, items, count * size) : grown;
}

void list_append(struct task *task, struct list *list, struct value item)
{
    task_step(task);
    if (list->count == list->capacity)
        list->items = grow(task, list->items, &list->capacity, sizeof *list->items);
    list->items[list->count++] = item;
}

/* The slot that holds `key`, or the free one where it belongs. */
static uint32_t *find_slot(struct task *task, const struct dict *dict, struct text key)
{
    uint32_t hash = FNV_OFFSET;
    for (size_t i = 0; i < key.length; i++)
        hash = (hash ^ (uint8_t)key.bytes[i]) * FNV_PRIME;
    for (;; hash++) {
        task_scan(task, key.length);
        uint32_t *slot = &dict->slots[hash & (2 * dict->capacity - 1)];
        if (!*slot || text_equal(dict->entries[*slot - 1].key, key))
            return slot;
    }
}

const struct value *dict_find(struct task *task, const struct dict *dict, struct text key)
{
    uint32_t position = dict->count ? *find_slot(task, dict, key) : 0;
    return position ? &dict->entries[position - 1].value : NULL;
}

void dict_set(struct task *task, struct dict *dict, struct text key, struct value value)
{
    if (dict->count == dict->capacity) {
        dict->entries = grow(task, dict->entries, &dict->capacity, sizeof *dict->entries);
        dict->slots = task_allocate(task, 2 * dict->capacity, sizeof *dict->slots);
        for (size_t i = 0; i < dict->count; i++)
            *find_slot(task, dict, dict->entries[i].key) = (uint32_t)i + 1;
    }
    uint32_t *slot = find_slot(task, dict, key);
    if (!*slot)
        *slot = (uint32_t)++dict->count;
    dict->entries[*slot - 1] = (struct entry){key, value};
}

struct value dict_items(struct task *task, const struct dict *dict, enum value_kind kind)
{
    struct value items = value_new_list(task, kind);
    for (size_t i = 0; i < dict->count; i++) {
        struct value pair = value_new_list(task, VALUE_TUPLE);
        list_append(task, pair.list, value_string(dict->entries[i].key));
        list_append(task, pair.list, dict->entries[i].value);
        list_append(task, items.list, pair);
    }
    return items;
}

const char *value_kind_name(struct value value)
{
    static const char *const NAMES[] = {
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_BIG_INTEGER] = "an integer past 64 bits",
        [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_RANGE] = "a range",
        [VALUE_VIEW] = "a view of a dict",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    return NAMES[value.kind];
}

bool value_is_true(struct value value)
{
    switch (value.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER:
        return value.integer != 0;
    case VALUE_FLOAT:
        return value.real != 0;
    case VALUE_STRING:
        return value.text.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW:
        return value.list->count > 0;
    case VALUE_DICT:
        return value.dict->count > 0;
    default:
        return true;
    }
}

bool value_is_integer(struct value value)
{
    return value.kind == VALUE_INTEGER || value.kind == VALUE_BOOLEAN;
}

bool value_has_list(struct value value)
{
    return value_is_indexed(value) || value.kind == VALUE_VIEW || value.kind == VALUE_GENERATOR;
}

bool value_is_indexed(struct value value)
{
    return value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_RANGE;
}

void value_require_defined(struct task *task, struct value value)
{
    if (value.kind == VALUE_UNDEFINED)
        task_fail(task, "'%.*s' is undefined", TEXT_FORMAT(value.text));
}

void value_require_hashable(struct task *task, struct value value)
{
    if (value.kind == VALUE_LIST || value.kind == VALUE_DICT)
        task_fail(task, "%s cannot be a key", value_kind_name(value));
}

int64_t value_to_integer(struct task *task, struct value value)
{
    if (!value_is_integer(value))
        task_fail(task, "expected an integer, not %s", value_kind_name(value));
    return value.integer;
}

struct text value_to_text(struct task *task, struct value value)
{
    if (value.kind != VALUE_STRING)
        task_fail(task, "expected a string, not %s", value_kind_name(value));
    return value.text;
}

size_t value_length(struct task *task, struct value value)
{
    if (value.kind == VALUE_UNDEFINED)
        return 0;
    if (value.kind == VALUE_STRING)
        return text_count_characters(task, value.text);
    if (value.kind == VALUE_DICT)
        return value.dict->count;
    if (!value_has_list(value) || value.kind == VALUE_GENERATOR)
        task_fail(task, "%s has no length", value_kind_name(value));
    return value.list->count;
}

const struct list *value_iterate(struct task *task, struct value value)
{
    if (value.kind == VALUE_GENERATOR) {
        if (value.list->spent)
            task_refuse(task, "reading a generator twice, without the filter 'list',");
        value.list->spent = true;
    }
    if (value_has_list(value))
        return value.list;

    struct list *items = value_new_list(task, VALUE_LIST).list;
    if (value.kind == VALUE_DICT) {
        for (size_t i = 0; i < value.dict->count; i++)
            list_append(task, items, value_string(value.dict->entries[i].key));
    } else if (value.kind == VALUE_STRING) {
        for (struct text rest = value.text; rest.length;) {
            struct text start = rest;
            text_pop_first(&rest);
            list_append(task, items, value_string(text_before(start, start.length - rest.length)));
        }
    } else if (value.kind != VALUE_UNDEFINED) {
        task_fail(task, "%s is not iterable", value_kind_name(value));
    }
    return items;
}
