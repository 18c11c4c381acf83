/* Typed reads of a JSON object's members, with errors that name the member. One that is absent or null is not given,
 * and leaves `*value` as it is. Any thread. */
#pragma once

#include "engine/base/json.h"
#include "engine/tokenizer/tokenizer.h"

bool field_switch(const cJSON *object, const char *name, bool *value, struct error *err);
bool field_integer(const cJSON *object, const char *name, int minimum, int maximum, int *value, struct error *err);
bool field_number(const cJSON *object, const char *name, double minimum, double maximum, float *value,
                  struct error *err);
/* These three point into `object`. */
bool field_text(const cJSON *object, const char *name, const char **value, struct error *err);
bool field_object(const cJSON *object, const char *name, const cJSON **value, struct error *err);
bool field_array(const cJSON *object, const char *name, const cJSON **value, struct error *err);

bool field_require(const cJSON *object, const char *name, struct error *err);
bool field_required_text(const cJSON *object, const char *name, const char **value, struct error *err);
/* Gives the index of the member's text in `choices`, which NULL ends. */
bool field_choice(const cJSON *object, const char *name, const char *const *choices, int *index, struct error *err);

typedef bool item_reader(void *target, const cJSON *item, struct error *err);
/* Reads each object of an array, and puts its place before any error. */
bool field_each(const cJSON *object, const char *name, item_reader *read, void *target, struct error *err);

/* Appends an array of ids below `vocab_size`. `name` is for the error. */
bool field_read_tokens(const cJSON *array, const char *name, int vocab_size, struct token_list *tokens,
                       struct error *err);

/* A member that would change the result, and that deltad does not implement. A row with no name ends a table. */
struct unsupported_field {
    const char *name;
    const char *neutral; /* JSON for the value that asks for nothing, or NULL if there is none */
};

bool field_refuse_unsupported(const cJSON *object, const struct unsupported_field *table, struct error *err);
