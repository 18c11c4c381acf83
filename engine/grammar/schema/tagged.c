/* An object as tagged members, whose values are untyped text. */
#include "engine/grammar/schema/keywords.h"
#include "engine/grammar/schema/writer.h"

#define BLANK "[ \\t\\r\\n]*"
#define PADDED(pattern) "^" BLANK "(?:" pattern ")" BLANK "$"
#define WHOLE_PART "-?(?:0|[1-9][0-9]*)"

/* Every text that a reader may take for a value of each type. */
static const struct {
    unsigned type;
    const char *pattern;
} lookalikes[] = {
    {GRAMMAR_NULL, PADDED("null|None")},   {GRAMMAR_BOOLEAN, PADDED("true|false|True|False")},
    {GRAMMAR_INTEGER, PADDED(WHOLE_PART)}, {GRAMMAR_FRACTION, PADDED(WHOLE_PART "(?:\\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")},
    {GRAMMAR_ARRAY, PADDED("\\[[^]*\\]")}, {GRAMMAR_OBJECT, PADDED("\\{[^]*\\}")},
};

static language unreserved_texts(struct languages *languages, const char *const *reserved)
{
    language line = LANGUAGE_NONE;
    for (; *reserved; reserved++)
        line = language_or(languages, line, language_text(languages, *reserved, LANGUAGE_ALL));
    language later_line = language_search(languages, language_text(languages, "\n", line));
    return language_not(languages, language_or(languages, line, later_line));
}

struct manner tagged_manner(struct writer *writer, const char *name)
{
    struct document *document = &writer->document;
    struct languages *languages = document->languages;
    if (!document->root)
        return (struct manner){GRAMMAR_STRING, writer->builder->unreserved};
    if (!work_spend(document->work, writer->lookup_steps))
        return AS_JSON;
    unsigned types = writer->builder->tags->types(document->root, name);
    language raw = writer->builder->unreserved;
    for (size_t i = 0; i < sizeof lookalikes / sizeof *lookalikes; i++) {
        if (types & GRAMMAR_STRING && types & lookalikes[i].type) {
            language taken = pattern_compile(languages, lookalikes[i].pattern, PATTERN_SURELY);
            raw = language_and(languages, raw, language_not(languages, taken));
        }
    }
    return (struct manner){(int32_t)types, raw};
}

static size_t widest_object(const cJSON *value)
{
    size_t widest = 0, width = 0;
    for (const cJSON *child = value->child; child; child = child->next, width++) {
        size_t inner = widest_object(child);
        widest = inner > widest ? inner : widest;
    }
    return cJSON_IsObject(value) && width > widest ? width : widest;
}

/* The reader follows each path from the root and then from the member, and searches objects on its way. */
static size_t estimate_lookup(const struct document *document)
{
    size_t paths = 1;
    for (size_t id = 0; id < document->node_count; id++)
        paths = (size_t)document->nodes[id]->paths > paths ? (size_t)document->nodes[id]->paths : paths;
    return (paths * paths < MAX_PATHS ? paths * paths : MAX_PATHS) * widest_object(document->root) / 2;
}

static grammar_part write_root(struct writer *writer, list_id root)
{
    struct document *document = &writer->document;
    struct intern_entry alternatives = document_words(document, alternatives_around(document, root));
    for (size_t i = 0; i < alternatives.count; i++)
        writer->tagged_names =
            language_or(document->languages, writer->tagged_names, writer_names(writer, alternatives.words[i]));

    grammar_part part = PART_NEVER;
    alternatives = document_words(document, alternatives_within(document, root));
    for (size_t i = 0; i < alternatives.count && !document->work->failed; i++) {
        struct limits limits = document_limits(document, alternatives.words[i]);
        if (limits.constants != ABSENT) {
            (void)work_fail(document->work, "it is supported for one argument, not for all of them together");
            writer_blame(writer, alternatives.words[i], "enum");
            writer_blame(writer, alternatives.words[i], "const");
        }
        struct contents members = writer_members(writer, alternatives.words[i], &limits, true);
        part = GRAMMAR_CHOICE(writer->builder, writer_more(writer, PART_EMPTY, members), part);
    }
    return part;
}

grammar_part grammar_tagged(struct grammar_builder *builder, const cJSON *schema, const char *name,
                            const struct grammar_tags *tags)
{
    if (builder->work.failed)
        return PART_NEVER;
    if (builder->tags != tags) {
        builder->tags = tags;
        builder->unreserved = unreserved_texts(&builder->languages, tags->reserved);
    }
    struct writer writer;
    writer_init(&writer, builder, schema);
    schema_id root = schema ? keywords_read(&writer.document) : SCHEMA_TRUE;
    writer.lookup_steps = schema ? estimate_lookup(&writer.document) : 0;
    list_id object = intern_add(&writer.document.lists, WORDS(SCHEMA_OBJECT, root));
    return writer_finish(&writer, write_root(&writer, object), name);
}
