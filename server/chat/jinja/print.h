/* Values as Python's str() and json.dumps() spell them. A task's thread. */
#pragma once

#include "server/chat/jinja/value.h"

struct json_format {
    bool ascii, sort_keys, multiline;
    struct text indent, after_item, after_key;
};

void value_print(struct task *task, struct value value);
/* A string is returned as it is. */
struct value value_to_string(struct task *task, struct value value);
void value_print_json(struct task *task, struct value value, const struct json_format *format);
