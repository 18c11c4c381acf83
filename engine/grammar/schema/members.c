#include "engine/grammar/schema/members.h"

#include <stdlib.h>

static void add_schema(struct words *ids, schema_id id)
{
    if (id != SCHEMA_TRUE)
        words_push(ids, id);
}

static list_id finish(struct document *document, struct words *words)
{
    list_id list = document_list(document, words);
    free(words->items);
    return list;
}

int32_t members_prefix_length(struct document *document, list_id list)
{
    size_t length = 0;
    const struct schema *node;
    for (size_t i = 0; (node = document_node(document, list, i)); i++)
        length = node->prefix.count > length ? node->prefix.count : length;
    return (int32_t)length;
}

list_id members_item(struct document *document, list_id list, int32_t index)
{
    struct words ids = {0};
    const struct schema *node;
    for (size_t i = 0; (node = document_node(document, list, i)); i++)
        add_schema(&ids, (size_t)index < node->prefix.count ? node->prefix.items[index] : node->items);
    return finish(document, &ids);
}

list_id members_names(struct document *document, list_id list)
{
    struct intern seen = {0};
    struct words names = {0};
    const struct schema *node;
    for (int declared = 1; declared >= 0; declared--) {
        for (size_t i = 0; (node = document_node(document, list, i)); i++) {
            schema_id id = document_words(document, list).words[i];
            for (size_t n = 0; n < node->names.count; n++) {
                name_id name = node->names.items[n];
                if ((document_property(document, id, name) != ABSENT) == declared &&
                    (size_t)intern_add(&seen, &name, 1) == names.count)
                    words_push(&names, name);
            }
        }
    }
    intern_free(&seen);
    return finish(document, &names);
}

bool members_require(struct document *document, list_id list, name_id name)
{
    for (size_t i = 0; document_node(document, list, i); i++)
        if (document_requires(document, document_words(document, list).words[i], name))
            return true;
    return false;
}

bool members_declare(struct document *document, list_id list, name_id name)
{
    for (size_t i = 0; document_node(document, list, i); i++)
        if (document_property(document, document_words(document, list).words[i], name) != ABSENT)
            return true;
    return false;
}

list_id members_value(struct document *document, list_id list, name_id name, enum pattern_reading reading)
{
    const char *text = intern_bytes(&document->names, name);
    enum pattern_reading opposite = pattern_opposite(reading);
    struct words ids = {0};
    const struct schema *node;
    for (size_t i = 0; (node = document_node(document, list, i)); i++) {
        schema_id property = document_property(document, document_words(document, list).words[i], name);
        bool described = property != ABSENT;
        if (described)
            add_schema(&ids, property);
        size_t count;
        const struct pattern_property *patterns = schema_patterns(node, &count);
        for (size_t p = 0; p < count && !document->work->failed; p++) {
            if (language_contains(document->languages, patterns[p].names[opposite], text))
                add_schema(&ids, patterns[p].schema);
            described |= language_contains(document->languages, patterns[p].names[reading], text);
        }
        if (!described)
            add_schema(&ids, node->additional);
    }
    return finish(document, &ids);
}

list_id members_other_value(struct document *document, list_id list, const struct pattern_property *pattern)
{
    struct words ids = {0};
    const struct schema *node;
    for (size_t i = 0; (node = document_node(document, list, i)); i++) {
        schema_id id = node->additional;
        size_t count;
        const struct pattern_property *patterns = schema_patterns(node, &count);
        for (size_t p = 0; pattern && p < count && work_spend(document->work, 1); p++)
            if (patterns[p].names[PATTERN_SURELY] == pattern->names[PATTERN_SURELY] &&
                patterns[p].names[PATTERN_MAYBE] == pattern->names[PATTERN_MAYBE]) {
                add_schema(&ids, patterns[p].schema);
                id = SCHEMA_TRUE;
            }
        add_schema(&ids, id);
    }
    return finish(document, &ids);
}

list_id members_name_schemas(struct document *document, list_id list)
{
    struct words ids = {0};
    const struct schema *node;
    for (size_t i = 0; (node = document_node(document, list, i)); i++)
        add_schema(&ids, node->property_names);
    return finish(document, &ids);
}
