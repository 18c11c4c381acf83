#include "server/api/fields.h"

#include <string.h>

static bool check_type(const cJSON *node, cJSON_bool (*is_right)(const cJSON *), const char *wanted, struct error *err)
{
    return !node || is_right(node) || error_set(err, ERROR_INVALID, "'%s' must be %s", node->string, wanted);
}

bool field_switch(const cJSON *object, const char *name, bool *value, struct error *err)
{
    const cJSON *node = json_get(object, name);
    if (cJSON_IsBool(node))
        *value = cJSON_IsTrue(node);
    return check_type(node, cJSON_IsBool, "true or false", err);
}

bool field_integer(const cJSON *object, const char *name, int minimum, int maximum, int *value, struct error *err)
{
    const cJSON *node = json_get(object, name);
    if (!node)
        return true;
    int64_t given;
    if (!json_to_integer(node, &given) || given < minimum || given > maximum)
        return error_set(err, ERROR_INVALID, "'%s' must be an integer from %d to %d", name, minimum, maximum);
    *value = (int)given;
    return true;
}

bool field_number(const cJSON *object, const char *name, double minimum, double maximum, float *value,
                  struct error *err)
{
    const cJSON *node = json_get(object, name);
    if (!node)
        return true;
    if (!cJSON_IsNumber(node) || node->valuedouble < minimum || node->valuedouble > maximum)
        return error_set(err, ERROR_INVALID, "'%s' must be a number from %g to %g", name, minimum, maximum);
    *value = (float)node->valuedouble;
    return true;
}

bool field_text(const cJSON *object, const char *name, const char **value, struct error *err)
{
    const cJSON *node = json_get(object, name);
    if (cJSON_IsString(node))
        *value = node->valuestring;
    return check_type(node, cJSON_IsString, "a string", err);
}

bool field_object(const cJSON *object, const char *name, const cJSON **value, struct error *err)
{
    const cJSON *node = json_get(object, name);
    if (cJSON_IsObject(node))
        *value = node;
    return check_type(node, cJSON_IsObject, "an object", err);
}

bool field_array(const cJSON *object, const char *name, const cJSON **value, struct error *err)
{
    const cJSON *node = json_get(object, name);
    if (cJSON_IsArray(node))
        *value = node;
    return check_type(node, cJSON_IsArray, "an array", err);
}

bool field_require(const cJSON *object, const char *name, struct error *err)
{
    return json_get(object, name) || error_set(err, ERROR_INVALID, "'%s' is required", name);
}

bool field_required_text(const cJSON *object, const char *name, const char **value, struct error *err)
{
    return field_require(object, name, err) && field_text(object, name, value, err);
}

bool field_choice(const cJSON *object, const char *name, const char *const *choices, int *index, struct error *err)
{
    if (!json_get(object, name))
        return true;
    for (int i = 0; choices[i]; i++) {
        if (json_has_text(object, name, choices[i])) {
            *index = i;
            return true;
        }
    }
    struct buffer known = {0};
    for (int i = 0; choices[i]; i++)
        buffer_printf(&known, "%s%s", i ? ", " : "", choices[i]);
    const char *given = json_get_string(object, name);
    if (given)
        error_format(err, ERROR_INVALID, "'%s' must be one of %s, not '%.64s'", name, buffer_text(&known), given);
    else
        error_format(err, ERROR_INVALID, "'%s' must be one of %s", name, buffer_text(&known));
    buffer_free(&known);
    return false;
}

bool field_each(const cJSON *object, const char *name, item_reader *read, void *target, struct error *err)
{
    const cJSON *array = NULL;
    if (!field_array(object, name, &array, err))
        return false;
    size_t index = 0;
    for (const cJSON *item = array ? array->child : NULL; item; item = item->next, index++) {
        if (!cJSON_IsObject(item))
            return error_set(err, ERROR_INVALID, "'%s[%zu]' must be an object", name, index);
        if (!read(target, item, err))
            return error_wrap(err, "%s[%zu]", name, index);
    }
    return true;
}

bool field_read_tokens(const cJSON *array, const char *name, int vocab_size, struct token_list *tokens,
                       struct error *err)
{
    if (!cJSON_IsArray(array))
        return error_set(err, ERROR_INVALID, "'%s' must be an array of token ids", name);

    size_t index = 0;
    for (const cJSON *item = array->child; item; item = item->next, index++) {
        int64_t id;
        if (!json_to_integer(item, &id) || id < 0 || id >= vocab_size)
            return error_set(err, ERROR_INVALID, "'%s[%zu]' must be a token id from 0 to %d", name, index,
                             vocab_size - 1);
        token_list_append(tokens, (int32_t)id);
    }
    return true;
}

static bool equals_json(const cJSON *node, const char *text)
{
    struct error unused;
    cJSON *other = json_parse(text, strlen(text), &unused);
    bool equal = cJSON_Compare(other, node, true);
    cJSON_Delete(other);
    return equal;
}

bool field_refuse_unsupported(const cJSON *object, const struct unsupported_field *table, struct error *err)
{
    for (const struct unsupported_field *field = table; field->name; field++) {
        const cJSON *node = json_get(object, field->name);
        if (node && !field->neutral)
            return error_set(err, ERROR_UNSUPPORTED, "'%s' is not supported yet; leave it out", field->name);
        if (node && !equals_json(node, field->neutral))
            return error_set(err, ERROR_UNSUPPORTED, "'%s' is not supported yet; leave it out or send %s", field->name,
                             field->neutral);
    }
    return true;
}
