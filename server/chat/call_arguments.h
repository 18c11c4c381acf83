/* Writes a call's untyped values as the members of a JSON object. A value is a string, byte for byte, unless it spells
 * a value of another type that its schema allows. It is passed on as soon as it can only be a string. One thread at a
 * time. */
#pragma once

#include "engine/base/json.h"
#include "server/chat/output.h"

/* One argument, while its value arrives. A zeroed one is ready to begin. */
struct call_argument {
    unsigned types;
    bool is_string; /* known to be; until then its key and value are held */
    char first;     /* the first byte of its value that is not white space */
    struct buffer key, held;
};

void call_arguments_open(struct output_part *call);
void call_arguments_close(struct output_part *call);

/* `parameters` is the tool's schema, or NULL. */
void call_argument_begin(struct call_argument *argument, const cJSON *parameters, const char *key,
                         struct output_part *call);
/* Takes whole characters. */
void call_argument_feed(struct call_argument *argument, const char *text, size_t length, struct output_part *call);
void call_argument_end(struct call_argument *argument, struct output_part *call);
void call_argument_free(struct call_argument *argument);
