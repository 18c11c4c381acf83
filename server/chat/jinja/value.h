/* The values that a template computes with, which behave as Python's do. They live in their task's memory, and only a
 * namespace changes once made. A task's thread. */
#pragma once

#include "engine/base/json.h"
#include "server/chat/jinja/text.h"

enum value_kind {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_BIG_INTEGER, /* past 64 bits: it prints, and takes no part in arithmetic */
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* of a dict's keys, values or items: it has a length and no indices */
    VALUE_GENERATOR, /* from a filter such as map: it has neither, and is true even when empty */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
};

struct value {
    enum value_kind kind;
    bool safe; /* a string from the `safe` filter, which escapes as HTML what is added to it */
    union {
        int64_t integer; /* a boolean's too */
        double real;
        struct text text;  /* also a big integer's digits, and the name that is undefined */
        struct list *list; /* from VALUE_LIST to VALUE_GENERATOR */
        struct dict *dict; /* a namespace's too */
        struct loop *loop;
        const struct closure *macro;
        const struct function *function;
    };
};

struct list {
    struct value *items;
    size_t count, capacity;
    bool spent; /* a generator that has been read */
};

struct entry {
    struct text key;
    struct value value;
};

/* Entries in the order of insertion, under a hash index. A zeroed one is empty. */
struct dict {
    struct entry *entries;
    size_t count, capacity;
    uint32_t *slots; /* [2 * capacity]: one more than an entry's position, or 0 */
};

struct value value_undefined(struct text name);
struct value value_none(void);
struct value value_boolean(bool truth);
struct value value_integer(int64_t integer);
struct value value_float(double real);
struct value value_string(struct text text);
/* An empty one, of any kind that has a `list` or a `dict`. */
struct value value_new_list(struct task *task, enum value_kind kind);
struct value value_new_dict(struct task *task, enum value_kind kind);
/* Borrows the tree's strings. */
struct value value_from_json(struct task *task, const cJSON *node);

void list_append(struct task *task, struct list *list, struct value item);
/* NULL if absent. */
const struct value *dict_find(struct task *task, const struct dict *dict, struct text key);
void dict_set(struct task *task, struct dict *dict, struct text key, struct value value);
/* Its (key, value) tuples, in a value of `kind`. */
struct value dict_items(struct task *task, const struct dict *dict, enum value_kind kind);

/* With its article, for errors. */
const char *value_kind_name(struct value value);
bool value_is_true(struct value value);
/* Booleans count, as in Python. */
bool value_is_integer(struct value value);
bool value_has_list(struct value value);
/* A list, a tuple or a range. */
bool value_is_indexed(struct value value);

/* Each of these fails on a value of the wrong kind. */
void value_require_defined(struct task *task, struct value value);
void value_require_hashable(struct task *task, struct value value);
int64_t value_to_integer(struct task *task, struct value value);
struct text value_to_text(struct task *task, struct value value);
size_t value_length(struct task *task, struct value value);
/* What a for loop visits: items, a dict's keys or a string's characters. */
const struct list *value_iterate(struct task *task, struct value value);
