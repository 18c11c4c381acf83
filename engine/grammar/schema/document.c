#include "engine/grammar/schema/document.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"

enum { NODE_STEPS = 96, MAX_PATH_BYTES = 160 };

static const struct limits no_limits = {
    .types = GRAMMAR_ANY_TYPE,
    .constants = ABSENT,
    .texts = {LANGUAGE_ALL, LANGUAGE_ALL},
    .length.max = GRAMMAR_UNBOUNDED,
    .items.max = GRAMMAR_UNBOUNDED,
    .members.max = GRAMMAR_UNBOUNDED,
};

schema_id document_add_node(struct document *document, schema_id parent, char *place)
{
    work_spend(document->work, NODE_STEPS + (place ? strlen(place) / 4 : 0));
    document->nodes =
        memory_grow(document->nodes, &document->node_capacity, document->node_count + 1, sizeof(struct schema *));
    struct schema node = {.parent = parent, .place = place, .limits = no_limits};
    document->nodes[document->node_count] = memory_copy(&node, 1, sizeof node);
    return (schema_id)document->node_count++;
}

void document_init(struct document *document, struct grammar_builder *builder, const cJSON *root)
{
    *document = (struct document){
        .builder = builder, .work = &builder->work, .languages = &builder->languages, .root = root, .rebased = ABSENT};
    intern_add(&document->lists, NULL, 0);
    static const unsigned types[] = {
        [SCHEMA_TRUE] = GRAMMAR_ANY_TYPE, [SCHEMA_FALSE] = 0, [SCHEMA_OBJECT] = GRAMMAR_OBJECT};
    for (schema_id id = SCHEMA_TRUE; id <= SCHEMA_OBJECT; id++) {
        document_add_node(document, ABSENT, NULL);
        document->nodes[id]->limits.types = types[id];
        document->nodes[id]->constrains = id != SCHEMA_TRUE;
    }
}

void document_free(struct document *document)
{
    for (size_t id = 0; id < document->node_count; id++) {
        struct schema *node = document->nodes[id];
        free(node->place);
        free(node->all.items);
        free(node->branches.items);
        free(node->prefix.items);
        free(node->names.items);
        free(node->patterns.items);
        free(node);
    }
    free(document->nodes);
    free(document->constant_values);
    intern_free(&document->sources);
    intern_free(&document->lists);
    intern_free(&document->names);
    intern_free(&document->properties);
    intern_free(&document->requirements);
    intern_free(&document->constants);
    intern_free(&document->expansions);
}

static void append_path(const struct document *document, schema_id id, struct buffer *path)
{
    const struct schema *node = document->nodes[id];
    if (node->parent != ABSENT)
        append_path(document, node->parent, path);
    buffer_append_text(path, node->place ? node->place : "");
}

void document_blame(struct document *document, schema_id id, const char *keyword)
{
    struct work *work = document->work;
    if (!work->failed || work->placed)
        return;
    work->placed = true;
    struct buffer path = {0};
    append_path(document, id, &path);
    if (path.length > MAX_PATH_BYTES) { /* to leave room for the reason */
        buffer_truncate(&path, utf8_complete_length(path.data, MAX_PATH_BYTES));
        buffer_append_text(&path, "...");
    }
    error_prefix(&work->error, "\"%.64s\" at %s", keyword, buffer_text(&path));
    buffer_free(&path);
}

list_id document_list(struct document *document, const struct words *words)
{
    work_spend(document->work, 1 + words->count);
    return intern_add(&document->lists, words->items, words->count);
}

const struct schema *document_node(const struct document *document, list_id list, size_t index)
{
    struct intern_entry ids = document_words(document, list);
    return index < ids.count && work_spend(document->work, 1) ? document->nodes[ids.words[index]] : NULL;
}

static void range_meet(struct range *range, struct range other)
{
    range->min = other.min > range->min ? other.min : range->min;
    range->max = other.max < range->max ? other.max : range->max;
}

static list_id common_constants(struct document *document, list_id a, list_id b)
{
    if (a == ABSENT || b == ABSENT)
        return a == ABSENT ? b : a;
    struct intern_entry left = document_words(document, a), right = document_words(document, b);
    struct words common = {0};
    for (size_t i = 0; i < left.count && work_spend(document->work, 1); i++)
        if (words_search(right.words, right.count, left.words[i]))
            words_push(&common, left.words[i]);
    list_id list = document_list(document, &common);
    free(common.items);
    return list;
}

void limits_meet(struct document *document, struct limits *limits, const struct limits *other)
{
    limits->types &= other->types;
    limits->implied |= other->implied;
    limits->constants = common_constants(document, limits->constants, other->constants);
    for (int reading = 0; reading < PATTERN_READINGS; reading++)
        limits->texts[reading] = language_and(document->languages, limits->texts[reading], other->texts[reading]);
    range_meet(&limits->length, other->length);
    range_meet(&limits->items, other->items);
    range_meet(&limits->members, other->members);
    limits->unique_items |= other->unique_items;
    limits->has_items |= other->has_items;
    limits->has_properties |= other->has_properties;
    limits->invites_members |= other->invites_members;
}

struct limits document_limits(struct document *document, list_id list)
{
    struct limits limits = no_limits;
    const struct schema *node;
    for (size_t i = 0; (node = document_node(document, list, i)); i++)
        limits_meet(document, &limits, &node->limits);
    return limits;
}

name_id document_name(struct document *document, const char *text)
{
    size_t length = strlen(text);
    work_spend(document->work, 1 + length / 4);
    return intern_add_bytes(&document->names, 0, text, length);
}

/* Valid until the table's next use. */
static int32_t *member_entry(struct document *document, struct intern *table, schema_id id, name_id name)
{
    work_spend(document->work, 8);
    int32_t entry = intern_add(table, WORDS(id, name));
    return &table->entries[entry].memo;
}

schema_id document_property(struct document *document, schema_id id, name_id name)
{
    _Static_assert((int)ABSENT == (int)INTERN_NO_MEMO, "a new entry is an absent property");
    return document->nodes[id]->names.count ? *member_entry(document, &document->properties, id, name) : ABSENT;
}

bool document_requires(struct document *document, schema_id id, name_id name)
{
    return document->nodes[id]->names.count && *member_entry(document, &document->requirements, id, name) == true;
}

static void mention(struct document *document, schema_id id, name_id name)
{
    if (document_property(document, id, name) == ABSENT && !document_requires(document, id, name))
        words_push(&document->nodes[id]->names, name);
}

void document_declare(struct document *document, schema_id id, name_id name, schema_id property)
{
    mention(document, id, name);
    *member_entry(document, &document->properties, id, name) = property;
}

void document_require(struct document *document, schema_id id, name_id name)
{
    mention(document, id, name);
    *member_entry(document, &document->requirements, id, name) = true;
}

unsigned constant_type_of(const cJSON *value)
{
    int64_t integer;
    if (cJSON_IsNumber(value))
        return !json_is_float(value) || json_to_integer(value, &integer) ? GRAMMAR_INTEGER : GRAMMAR_FRACTION;
    if (cJSON_IsArray(value) || cJSON_IsObject(value))
        return cJSON_IsArray(value) ? GRAMMAR_ARRAY : GRAMMAR_OBJECT;
    return cJSON_IsString(value) ? GRAMMAR_STRING : cJSON_IsBool(value) ? GRAMMAR_BOOLEAN : GRAMMAR_NULL;
}

constant_id document_constant(struct document *document, const cJSON *value)
{
    struct words key = {0};
    for (const cJSON *item = value->child; item && !document->work->failed; item = item->next) {
        constant_id inner = document_constant(document, item);
        if (cJSON_IsObject(value))
            inner = intern_add(&document->lists, WORDS(document_name(document, item->string), inner));
        words_push(&key, inner);
    }
    if (cJSON_IsObject(value))
        words_sort(&key);
    if (cJSON_IsString(value))
        words_push(&key, document_name(document, value->valuestring));
    if (cJSON_IsNumber(value)) {
        struct decimal decimal = decimal_of(value);
        words_push(&key, intern_add_bytes(&document->names, cJSON_Number, &decimal, sizeof decimal));
        work_spend(document->work, sizeof decimal);
    }
    words_push(&key, (uint8_t)value->type);
    work_spend(document->work, 8 + key.count);
    size_t known = document->constants.count;
    constant_id id = intern_add(&document->constants, key.items, key.count);
    free(key.items);
    if (document->constants.count > known) {
        document->constant_values =
            memory_grow(document->constant_values, &document->constant_capacity, known + 1, sizeof(cJSON *));
        document->constant_values[id] = value;
    }
    return id;
}
