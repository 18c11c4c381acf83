/* Arithmetic, comparison, attributes, subscripts and slices, as Jinja's sandbox gives them. A task's thread. */
#pragma once

#include "server/chat/jinja/value.h"

enum operation {
    OPERATION_ADD,
    OPERATION_SUBTRACT,
    OPERATION_MULTIPLY,
    OPERATION_DIVIDE,
    OPERATION_FLOOR_DIVIDE,
    OPERATION_MODULO,
    OPERATION_CONCATENATE,
    OPERATION_EQUAL,
    OPERATION_NOT_EQUAL,
    OPERATION_LESS,
    OPERATION_LESS_OR_EQUAL,
    OPERATION_GREATER,
    OPERATION_GREATER_OR_EQUAL,
    OPERATION_IN,
    OPERATION_NOT_IN,
};

const char *operation_symbol(enum operation operation);
struct value value_compute(struct task *task, enum operation operation, struct value left, struct value right);
struct value value_negate(struct task *task, struct value value);
/* For the operations from OPERATION_EQUAL on. */
bool value_compare(struct task *task, enum operation operation, struct value left, struct value right);
/* The positions of `keys` in sorted order. Equal keys keep theirs. */
const size_t *values_order(struct task *task, const struct value *keys, size_t count, bool descending);

/* `subject.name` prefers a method to an item, and `subject[key]` an item to a method. What is absent is undefined. */
struct value value_attribute(struct task *task, struct value subject, struct text name);
struct value value_item(struct task *task, struct value subject, struct value key);
/* A bound that was left out is none. */
struct value value_slice(struct task *task, struct value subject, struct value start, struct value stop,
                         struct value step);
