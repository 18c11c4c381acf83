/* The members of an object, in JSON or in tags: the named ones in their order, and then any others. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/grammar/schema/admit.h"
#include "engine/grammar/schema/members.h"
#include "engine/grammar/schema/writer.h"

enum { UTF8_MAX_BYTES = 4 };

struct object {
    struct writer *writer;
    struct document *document;
    list_id alternative;
    struct intern_entry names;
    list_id name_schemas;
    const struct grammar_tags *tags; /* NULL in JSON */
};

/* `name` is NULL unless the key is that one. */
static grammar_part tagged_member(const struct object *object, grammar_part key, const char *name, list_id value)
{
    struct grammar_builder *builder = object->writer->builder;
    return GRAMMAR_SEQUENCE(builder, grammar_literal(builder, object->tags->before_name), key,
                            grammar_literal(builder, object->tags->after_name),
                            writer_value(object->writer, value, tagged_manner(object->writer, name)),
                            grammar_literal(builder, object->tags->after_value));
}

static language carried_names(const struct object *object)
{
    return pattern_compile(object->document->languages, object->tags->name_pattern, PATTERN_SURELY);
}

static grammar_part named_member(const struct object *object, name_id name)
{
    struct writer *writer = object->writer;
    struct document *document = object->document;
    const char *text = intern_bytes(&document->names, name);
    if (!admit_name(document, object->name_schemas, name, PATTERN_SURELY))
        return PART_NEVER;
    list_id value = members_value(document, object->alternative, name, PATTERN_SURELY);
    if (!object->tags)
        return GRAMMAR_SEQUENCE(writer->builder, writer_key(writer, text), writer_value(writer, value, AS_JSON));
    if (strlen(text) > (size_t)object->tags->max_name_bytes ||
        !language_contains(document->languages, carried_names(object), text))
        (void)work_fail(document->work, "a call cannot carry the name \"%s\"", text);
    return tagged_member(object, grammar_literal(writer->builder, text), text, value);
}

/* The texts among `names` that one alternative of propertyNames admits. */
static grammar_part other_name(const struct object *object, language names, list_id alternative)
{
    struct document *document = object->document;
    struct languages *languages = document->languages;
    struct limits limits = document_limits(document, alternative);
    if (!(alternative_types(&limits) & GRAMMAR_STRING))
        return PART_NEVER;
    names = language_and(languages, names, limits.texts[PATTERN_SURELY]);
    if (limits.constants != ABSENT) {
        struct words ids = alternative_constants(document, alternative, &limits);
        language listed = LANGUAGE_NONE;
        for (size_t i = 0; i < ids.count; i++) {
            const char *text = cJSON_GetStringValue(document->constant_values[ids.items[i]]);
            if (text)
                listed = language_or(languages, listed, language_text(languages, text, LANGUAGE_EMPTY_TEXT));
        }
        free(ids.items);
        names = language_and(languages, names, listed);
    }
    if (object->tags && limits.length.max > object->tags->max_name_bytes / UTF8_MAX_BYTES)
        limits.length.max = object->tags->max_name_bytes / UTF8_MAX_BYTES;
    return builder_string(document->builder, names, object->tags ? SPELLING_RAW : SPELLING_JSON, limits.length.min,
                          limits.length.max);
}

/* A member that no node names, and whose name matches `pattern` alone, or none if that is NULL. */
static grammar_part other_member(const struct object *object, const struct pattern_property *pattern)
{
    struct writer *writer = object->writer;
    struct document *document = object->document;
    struct languages *languages = document->languages;
    list_id value = members_other_value(document, object->alternative, pattern);
    if (alternatives_around(document, value) == LIST_EMPTY)
        return PART_NEVER;

    language taken = object->tags ? writer->tagged_names : writer_names(writer, object->alternative);
    const struct schema *node;
    for (size_t i = 0, count; (node = document_node(document, object->alternative, i)); i++)
        for (const struct pattern_property *other = schema_patterns(node, &count); count--; other++)
            if (!pattern || memcmp(other->names, pattern->names, sizeof other->names) != 0)
                taken = language_or(languages, taken, other->names[PATTERN_MAYBE]);
    language names = language_not(languages, taken);
    names = language_and(languages, names, pattern ? pattern->names[PATTERN_SURELY] : LANGUAGE_ALL);
    names = language_and(languages, names, object->tags ? carried_names(object) : LANGUAGE_ALL);

    struct intern_entry alternatives = document_words(document, alternatives_within(document, object->name_schemas));
    grammar_part key = PART_NEVER;
    for (size_t i = 0; i < alternatives.count && !document->work->failed; i++)
        key = GRAMMAR_CHOICE(writer->builder, other_name(object, names, alternatives.words[i]), key);
    if (object->tags)
        return tagged_member(object, key, NULL, value);
    return GRAMMAR_SEQUENCE(writer->builder, writer->quote, key, writer->quote, writer->colon,
                            writer_value(writer, value, AS_JSON));
}

/* A schema that describes some members gets others only if it asks for them. A tool with empty "properties" takes no
 * arguments, but a nested object written so is free in form. */
static grammar_part any_other_member(const struct object *object, const struct limits *limits)
{
    struct grammar_builder *builder = object->writer->builder;
    bool described = limits->has_properties;
    grammar_part member = PART_NEVER;
    const struct schema *node;
    for (size_t i = 0, count; (node = document_node(object->document, object->alternative, i)); i++) {
        const struct pattern_property *patterns = schema_patterns(node, &count);
        for (size_t p = 0; p < count && !builder->work.failed; p++)
            member = GRAMMAR_CHOICE(builder, other_member(object, &patterns[p]), member);
        described |= count || (object->tags && json_get(node->source, "properties"));
    }
    if (!described || limits->invites_members || (size_t)limits->members.min > object->names.count)
        member = GRAMMAR_CHOICE(builder, other_member(object, NULL), member);
    return member;
}

language writer_names(struct writer *writer, list_id alternative)
{
    struct document *document = &writer->document;
    struct intern_entry names = document_words(document, members_names(document, alternative));
    language texts = LANGUAGE_NONE;
    for (size_t i = 0; i < names.count && !document->work->failed; i++) {
        const char *name = intern_bytes(&document->names, names.words[i]);
        texts = language_or(document->languages, texts, language_text(document->languages, name, LANGUAGE_EMPTY_TEXT));
    }
    return texts;
}

struct contents writer_members(struct writer *writer, list_id alternative, const struct limits *limits, bool tagged)
{
    struct document *document = &writer->document;
    struct object object = {writer, document, alternative, .tags = tagged ? writer->builder->tags : NULL};
    object.names = document_words(document, members_names(document, alternative));
    object.name_schemas = members_name_schemas(document, alternative);
    grammar_part separator = tagged ? PART_EMPTY : writer->comma, other = any_other_member(&object, limits);
    struct range range = limits->members;
    int32_t named = (int32_t)object.names.count;
    /* Nothing keeps a model from repeating a name of its own, so only one of those counts. */
    if (other != PART_NEVER && range.min > named + 1) {
        (void)work_fail(document->work, "it is supported up to one more than the number of named properties");
        writer_blame(writer, alternative, "minProperties");
    }

    /* rest[count] is what may follow so many members. Counts stop where more would change nothing. */
    int32_t top = range.max != GRAMMAR_UNBOUNDED ? range.max : range.min;
    top = top < named ? top : named;
    struct contents *rest = memory_new((size_t)top + 1, sizeof *rest);
    for (int32_t count = 0; count <= top; count++) {
        rest[count].may_be_empty = count >= range.min;
        if (count < range.max && count + 1 >= range.min)
            rest[count].some = writer_run(writer, other, separator, range, count);
    }
    for (int32_t at = named - 1; at >= 0 && work_spend(document->work, (size_t)top); at--) {
        grammar_part member = named_member(&object, object.names.words[at]);
        bool required = members_require(document, alternative, object.names.words[at]);
        for (int32_t count = 0; count <= top && count <= at; count++) {
            grammar_part more =
                count < range.max ? writer_more(writer, separator, rest[count + (count < top)]) : PART_NEVER;
            rest[count].some = GRAMMAR_CHOICE(writer->builder, GRAMMAR_SEQUENCE(writer->builder, member, more),
                                              required ? PART_NEVER : rest[count].some);
            rest[count].may_be_empty &= !required;
        }
    }
    struct contents contents = rest[0];
    free(rest);
    return contents;
}
