#include "engine/grammar/schema/admit.h"

#include <stdlib.h>

#include "engine/grammar/schema/keywords.h"
#include "engine/grammar/schema/members.h"

static bool admit_value(struct document *document, list_id list, const cJSON *value, enum pattern_reading reading);

static bool is_within(struct range range, size_t count)
{
    return count >= (size_t)range.min && count <= (size_t)range.max;
}

static bool admit_string(struct document *document, const struct limits *limits, const char *text,
                         enum pattern_reading reading)
{
    size_t characters = 0;
    for (const char *at = text; *at; at++)
        characters += (*at & 0xC0) != 0x80;
    return is_within(limits->length, characters) &&
           language_contains(document->languages, limits->texts[reading], text) &&
           work_spend(document->work, characters / 4);
}

static bool admit_number(struct document *document, schema_id id, const cJSON *value)
{
    struct number_rule rule = {0};
    keywords_bound_number(document, id, &rule);
    return number_rule_admits(&rule, value);
}

static bool admit_array(struct document *document, list_id alone, const struct limits *limits, const cJSON *value,
                        enum pattern_reading reading)
{
    struct words seen = {0};
    int32_t count = 0;
    bool valid = true;
    for (const cJSON *item = value->child; item && valid; item = item->next) {
        valid = admit_value(document, members_item(document, alone, count++), item, reading);
        if (limits->unique_items)
            words_push(&seen, document_constant(document, item));
    }
    words_sort(&seen);
    free(seen.items);
    return valid && is_within(limits->items, (size_t)count) && (!limits->unique_items || seen.count == (size_t)count);
}

static bool admit_object(struct document *document, schema_id id, list_id alone, const cJSON *value,
                         enum pattern_reading reading)
{
    const struct schema *node = document->nodes[id];
    size_t count = 0, missing = 0;
    for (size_t i = 0; i < node->names.count; i++)
        missing += document_requires(document, id, node->names.items[i]);
    for (const cJSON *member = value->child; member; member = member->next, count++) {
        name_id name = document_name(document, member->string);
        missing -= document_requires(document, id, name);
        if (!admit_name(document, members_name_schemas(document, alone), name, reading) ||
            !admit_value(document, members_value(document, alone, name, reading), member, reading))
            return false;
    }
    return !missing && is_within(node->limits.members, count);
}

static bool admit_itself(struct document *document, schema_id id, const cJSON *value, enum pattern_reading reading)
{
    const struct limits *limits = &document->nodes[id]->limits;
    unsigned type = constant_type_of(value);
    if (!(limits->types & type))
        return false;
    if (limits->constants != ABSENT) {
        struct intern_entry constants = document_words(document, limits->constants);
        if (!words_search(constants.words, constants.count, document_constant(document, value)))
            return false;
    }
    if (type == GRAMMAR_STRING)
        return admit_string(document, limits, value->valuestring, reading);
    if (type & NUMBER_TYPES)
        return admit_number(document, id, value);
    list_id alone = intern_add(&document->lists, &id, 1);
    if (type == GRAMMAR_ARRAY)
        return admit_array(document, alone, limits, value, reading);
    return type != GRAMMAR_OBJECT || admit_object(document, id, alone, value, reading);
}

static bool admit(struct document *document, schema_id id, const cJSON *value, enum pattern_reading reading)
{
    const struct schema *node = document->nodes[id];
    if (!work_spend(document->work, 4) || (node->constrains && !admit_itself(document, id, value, reading)))
        return false;
    for (size_t i = 0; i < node->all.count; i++)
        if (!admit(document, node->all.items[i], value, reading))
            return false;
    size_t matches = 0, rivals = 0;
    for (size_t i = 0; i < node->branches.count && (!matches || node->exclusive); i++) {
        matches += admit(document, node->branches.items[i], value, reading);
        rivals += node->exclusive && admit(document, node->branches.items[i], value, pattern_opposite(reading));
    }
    return !node->branches.count || (matches && rivals <= 1);
}

bool admit_in_alternative(struct document *document, list_id alternative, const cJSON *value,
                          enum pattern_reading reading)
{
    for (size_t i = 0; document_node(document, alternative, i); i++)
        if (!admit_itself(document, document_words(document, alternative).words[i], value, reading))
            return false;
    return !document->work->failed;
}

static bool admit_value(struct document *document, list_id list, const cJSON *value, enum pattern_reading reading)
{
    struct intern_entry ids = document_words(document, list);
    for (size_t i = 0; i < ids.count; i++)
        if (!admit(document, ids.words[i], value, reading))
            return false;
    return !document->work->failed;
}

/* The table of constants may keep this string's address, but only the ids that a keyword lists are ever looked up, and
 * those were entered first. */
bool admit_name(struct document *document, list_id list, name_id name, enum pattern_reading reading)
{
    cJSON string = {.type = cJSON_String, .valuestring = (char *)intern_bytes(&document->names, name)};
    return admit_value(document, list, &string, reading);
}
