#include "server/chat/tool_types.h"

#include <strings.h>

enum { MAX_VISITS = 512 }; /* references may form a cycle, or fan out without end */

/* A walk over one schema. Its functions give the types of the member `name`, or with no name, of the value itself. */
struct search {
    const cJSON *root;
    int visits;
    bool declared;
};

const cJSON *tool_find(const cJSON *tools, const char *name)
{
    const cJSON *tool;
    cJSON_ArrayForEach(tool, tools) {
        const cJSON *function = json_get(tool, "function");
        if (json_has_text(function, "name", name))
            return function;
    }
    return NULL;
}

unsigned tool_value_type(const cJSON *value)
{
    if (cJSON_IsNumber(value))
        return json_is_float(value) ? GRAMMAR_FRACTION : GRAMMAR_INTEGER;
    if (cJSON_IsBool(value))
        return GRAMMAR_BOOLEAN;
    if (cJSON_IsString(value))
        return GRAMMAR_STRING;
    if (cJSON_IsArray(value))
        return GRAMMAR_ARRAY;
    return cJSON_IsObject(value) ? GRAMMAR_OBJECT : GRAMMAR_NULL;
}

static unsigned named_type(const cJSON *name)
{
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", GRAMMAR_NULL},       {"boolean", GRAMMAR_BOOLEAN},
                 {"integer", GRAMMAR_INTEGER}, {"number", GRAMMAR_INTEGER | GRAMMAR_FRACTION},
                 {"string", GRAMMAR_STRING},   {"array", GRAMMAR_ARRAY},
                 {"object", GRAMMAR_OBJECT}};
    for (size_t i = 0; cJSON_IsString(name) && i < sizeof names / sizeof *names; i++)
        if (strcasecmp(name->valuestring, names[i].name) == 0)
            return names[i].types;
    return GRAMMAR_ANY_TYPE;
}

/* A schema takes 1 and 1.0 for the same value. */
static unsigned constant_type(const cJSON *value)
{
    return cJSON_IsNumber(value) ? GRAMMAR_INTEGER | GRAMMAR_FRACTION : tool_value_type(value);
}

static unsigned any_of(const cJSON *array, unsigned (*type_of)(const cJSON *))
{
    unsigned types = 0;
    for (const cJSON *item = array->child; item; item = item->next)
        types |= type_of(item);
    return types;
}

static unsigned own_types(const cJSON *schema)
{
    const cJSON *type = json_get(schema, "type"), *choices = json_get(schema, "enum");
    const cJSON *constant = cJSON_GetObjectItemCaseSensitive(schema, "const");
    unsigned types = cJSON_IsArray(type) ? any_of(type, named_type) : named_type(type);
    if (cJSON_IsArray(choices))
        types &= any_of(choices, constant_type);
    if (constant)
        types &= constant_type(constant);
    return cJSON_IsTrue(json_get(schema, "nullable")) ? types | GRAMMAR_NULL : types;
}

/* Follows a reference such as "#/$defs/Name". NULL if it leads anywhere else. */
static const cJSON *resolve(const cJSON *root, const char *reference)
{
    const cJSON *node = *reference++ == '#' ? root : NULL;
    while (node && *reference == '/') {
        struct buffer key = {0};
        for (reference++; *reference && *reference != '/'; reference++) {
            bool escaped = reference[0] == '~' && (reference[1] == '0' || reference[1] == '1');
            buffer_append_byte(&key, escaped ? "~/"[*++reference - '0'] : *reference);
        }
        node = json_get(node, buffer_text(&key));
        buffer_free(&key);
    }
    return node && !*reference ? node : NULL;
}

static unsigned find_types(struct search *search, const cJSON *schema, const char *name);

/* An alternative that lacks the member says nothing against those that have it. */
static unsigned alternative_types(struct search *search, const cJSON *alternatives, const char *name)
{
    unsigned types = 0;
    bool declared = search->declared;
    const cJSON *alternative;
    cJSON_ArrayForEach(alternative, alternatives) {
        search->declared = false;
        unsigned found = find_types(search, alternative, name);
        types |= !name || search->declared ? found : 0;
        declared |= search->declared;
    }
    search->declared = declared;
    return types ? types : GRAMMAR_ANY_TYPE;
}

static unsigned find_types(struct search *search, const cJSON *schema, const char *name)
{
    if (!cJSON_IsObject(schema) || search->visits++ >= MAX_VISITS)
        return GRAMMAR_ANY_TYPE;
    const cJSON *property = name ? json_get(json_get(schema, "properties"), name) : NULL;
    unsigned types = name ? find_types(search, property, NULL) : own_types(schema);
    search->declared |= property != NULL;

    const char *reference = json_get_string(schema, "$ref");
    if (reference)
        types &= find_types(search, resolve(search->root, reference), name);
    const cJSON *part, *parts = json_get(schema, "allOf");
    cJSON_ArrayForEach(part, parts)
        types &= find_types(search, part, name);
    types &= alternative_types(search, json_get(schema, "anyOf"), name);
    return types & alternative_types(search, json_get(schema, "oneOf"), name);
}

bool tool_declares_parameter(const cJSON *parameters, const char *name)
{
    struct search search = {.root = parameters};
    find_types(&search, parameters, name);
    return search.declared;
}

unsigned tool_parameter_types(const cJSON *parameters, const char *name)
{
    struct search search = {.root = parameters};
    unsigned types = name ? find_types(&search, parameters, name) : 0;
    return types ? types : GRAMMAR_ANY_TYPE;
}
