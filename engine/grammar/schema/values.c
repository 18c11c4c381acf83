/* Whole values, scalars and JSON's punctuation. */
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/grammar/schema/keywords.h"
#include "engine/grammar/schema/writer.h"

/* Enough for compact and for indented JSON, and bounded so that a model cannot write it without end. */
#define SPACE "(?: |\\n[ \\t]{0,64})?"

grammar_part writer_more(struct writer *writer, grammar_part separator, struct contents contents)
{
    return GRAMMAR_CHOICE(writer->builder, GRAMMAR_SEQUENCE(writer->builder, separator, contents.some),
                          contents.may_be_empty ? PART_EMPTY : PART_NEVER);
}

grammar_part writer_run(struct writer *writer, grammar_part item, grammar_part separator, struct range range,
                        int32_t before)
{
    struct grammar_builder *builder = writer->builder;
    int32_t min = range.min > before ? range.min - before - 1 : 0;
    int32_t max = range.max == GRAMMAR_UNBOUNDED ? range.max : range.max - before - 1;
    return GRAMMAR_SEQUENCE(builder, item,
                            grammar_repeat(builder, GRAMMAR_SEQUENCE(builder, separator, item), min, max));
}

grammar_part writer_bracketed(struct writer *writer, enum grammar_type type, struct contents contents)
{
    struct grammar_builder *builder = writer->builder;
    grammar_part space = builder_pattern(builder, "^" SPACE "$");
    grammar_part open = grammar_literal(builder, type == GRAMMAR_ARRAY ? "[" : "{");
    grammar_part close = grammar_literal(builder, type == GRAMMAR_ARRAY ? "]" : "}");
    contents.some = GRAMMAR_SEQUENCE(builder, contents.some, space);
    grammar_part inside = writer_more(writer, PART_EMPTY, contents);
    return builder_nested(builder, GRAMMAR_SEQUENCE(builder, open, space, inside, close));
}

grammar_part writer_key(struct writer *writer, const char *name)
{
    struct buffer text = {0};
    json_print(&text, &(cJSON){.type = cJSON_String, .valuestring = (char *)name}, JSON_COMPACT);
    grammar_part key = grammar_literal(writer->builder, buffer_text(&text));
    buffer_free(&text);
    return GRAMMAR_SEQUENCE(writer->builder, key, writer->colon);
}

void writer_blame(struct writer *writer, list_id alternative, const char *keyword)
{
    struct document *document = &writer->document;
    struct intern_entry ids = document_words(document, alternative);
    for (size_t i = 0; i < ids.count && document->work->failed; i++)
        if (cJSON_GetObjectItemCaseSensitive(document->nodes[ids.words[i]]->source, keyword))
            document_blame(document, ids.words[i], keyword);
}

/* 1.0 is written as 1, which every reader takes for an integer. */
static struct buffer spell_scalar(const cJSON *value)
{
    struct buffer text = {0};
    int64_t integer;
    if (json_to_integer(value, &integer))
        buffer_printf(&text, "%lld", (long long)integer);
    else
        json_print(&text, value, JSON_COMPACT);
    return text;
}

grammar_part writer_constant(struct writer *writer, const cJSON *value)
{
    struct grammar_builder *builder = writer->builder;
    if (!cJSON_IsArray(value) && !cJSON_IsObject(value)) {
        struct buffer text = spell_scalar(value);
        grammar_part part = grammar_literal(builder, buffer_text(&text));
        buffer_free(&text);
        return part;
    }
    struct words parts = {0};
    for (const cJSON *item = value->child; item && !builder->work.failed; item = item->next)
        words_extend(&parts, WORDS(item == value->child ? PART_EMPTY : writer->comma,
                                   cJSON_IsObject(value) ? writer_key(writer, item->string) : PART_EMPTY,
                                   writer_constant(writer, item)));
    struct contents contents = {value->child ? grammar_sequence(builder, parts.items, parts.count) : PART_NEVER,
                                !value->child};
    free(parts.items);
    return writer_bracketed(writer, constant_type_of(value), contents);
}

/* The older chat templates show the model Python's spellings. */
static grammar_part write_word(struct writer *writer, struct manner manner, const char *json, const char *python)
{
    return GRAMMAR_CHOICE(writer->builder, grammar_literal(writer->builder, json),
                          manner.raw == ABSENT ? PART_NEVER : grammar_literal(writer->builder, python));
}

/* The scalars share one automaton, so a large enum costs a mask no more than a small one. */
static grammar_part write_constants(struct writer *writer, list_id alternative, const struct limits *limits,
                                    struct manner manner)
{
    struct document *document = &writer->document;
    struct words ids = alternative_constants(document, alternative, limits), parts = {0};
    struct buffer *texts = memory_new(ids.count + 1, sizeof *texts);
    size_t count = 0;
    for (size_t i = 0; i < ids.count && !document->work->failed; i++) {
        const cJSON *value = document->constant_values[ids.items[i]];
        unsigned type = constant_type_of(value) & (unsigned)manner.types;
        if (type == GRAMMAR_STRING && manner.raw != ABSENT) {
            if (language_contains(document->languages, manner.raw, value->valuestring))
                json_append_string(&texts[count++], value->valuestring);
        } else if (type & (GRAMMAR_STRING | NUMBER_TYPES)) {
            texts[count++] = spell_scalar(value);
        } else if (type == GRAMMAR_NULL) {
            words_push(&parts, write_word(writer, manner, "null", "None"));
        } else if (type == GRAMMAR_BOOLEAN) {
            bool truth = cJSON_IsTrue(value);
            words_push(&parts, write_word(writer, manner, truth ? "true" : "false", truth ? "True" : "False"));
        } else if (type) {
            words_push(&parts, writer_constant(writer, value));
        }
    }
    words_push(&parts, builder_texts(writer->builder, texts, count));
    grammar_part part = grammar_choice(writer->builder, parts.items, parts.count);
    while (count)
        buffer_free(&texts[--count]);
    free(texts);
    free(parts.items);
    free(ids.items);
    return part;
}

static grammar_part write_number(struct writer *writer, list_id alternative, bool fractions)
{
    struct document *document = &writer->document;
    struct number_rule rule = {.fractions = fractions};
    for (size_t i = 0; document_node(document, alternative, i); i++)
        keywords_bound_number(document, document_words(document, alternative).words[i], &rule);
    grammar_part number = builder_number(writer->builder, &rule);
    writer_blame(writer, alternative, "multipleOf");
    return number;
}

static grammar_part write_string(struct writer *writer, const struct limits *limits, struct manner manner)
{
    struct grammar_builder *builder = writer->builder;
    language texts = limits->texts[PATTERN_SURELY];
    struct range length = limits->length;
    if (manner.raw != ABSENT)
        return builder_string(builder, language_and(&builder->languages, texts, manner.raw), SPELLING_RAW, length.min,
                              length.max);
    grammar_part inside = builder_string(builder, texts, SPELLING_JSON, length.min, length.max);
    return GRAMMAR_SEQUENCE(builder, writer->quote, inside, writer->quote);
}

static grammar_part write_alternative(struct writer *writer, list_id alternative, struct manner manner)
{
    struct limits limits = document_limits(&writer->document, alternative);
    if (limits.constants != ABSENT)
        return write_constants(writer, alternative, &limits, manner);
    unsigned types = alternative_types(&limits) & (unsigned)manner.types;
    grammar_part parts[7];
    size_t count = 0;
    if (types & GRAMMAR_NULL)
        parts[count++] = write_word(writer, manner, "null", "None");
    if (types & GRAMMAR_BOOLEAN) {
        parts[count++] = write_word(writer, manner, "true", "True");
        parts[count++] = write_word(writer, manner, "false", "False");
    }
    if (types & GRAMMAR_INTEGER)
        parts[count++] = write_number(writer, alternative, types & GRAMMAR_FRACTION);
    if (types & GRAMMAR_STRING) {
        parts[count++] = write_string(writer, &limits, manner);
        writer_blame(writer, alternative, "pattern");
        writer_blame(writer, alternative, "minLength");
    }
    if (types & GRAMMAR_ARRAY)
        parts[count++] = writer_bracketed(writer, GRAMMAR_ARRAY, writer_items(writer, alternative, &limits));
    if (types & GRAMMAR_OBJECT)
        parts[count++] = writer_bracketed(writer, GRAMMAR_OBJECT, writer_members(writer, alternative, &limits, false));
    return grammar_choice(writer->builder, parts, count);
}

grammar_part writer_value(struct writer *writer, list_id list, struct manner manner)
{
    struct intern_entry alternatives = document_words(&writer->document, alternatives_within(&writer->document, list));
    struct words parts = {0};
    for (size_t i = 0; i < alternatives.count && work_spend(writer->document.work, 2); i++) {
        int32_t rule = intern_add(&writer->rules, WORDS(alternatives.words[i], manner.types, manner.raw));
        if (writer->rules.entries[rule].memo == INTERN_NO_MEMO)
            writer->rules.entries[rule].memo = builder_open_rule(writer->builder);
        words_push(&parts, writer->rules.entries[rule].memo);
    }
    words_sort(&parts);
    grammar_part part = grammar_choice(writer->builder, parts.items, parts.count);
    free(parts.items);
    return part;
}

void writer_init(struct writer *writer, struct grammar_builder *builder, const cJSON *schema)
{
    *writer = (struct writer){.builder = builder, .quote = grammar_literal(builder, "\"")};
    writer->colon = builder_pattern(builder, "^: ?$");
    writer->comma = GRAMMAR_SEQUENCE(builder, grammar_literal(builder, ","), builder_pattern(builder, "^" SPACE "$"));
    document_init(&writer->document, builder, schema);
}

grammar_part writer_finish(struct writer *writer, grammar_part root, const char *name)
{
    struct work *work = writer->document.work;
    for (size_t i = 0; i < writer->rules.count && !work->failed; i++) {
        struct intern_entry rule = writer->rules.entries[i];
        grammar_part body = write_alternative(writer, rule.words[0], (struct manner){rule.words[1], rule.words[2]});
        if (!work->failed)
            builder_close_rule(writer->builder, rule.memo, body);
    }
    if (work->failed)
        error_prefix(&work->error, "%s", name);
    builder_demand(writer->builder, root, name);
    intern_free(&writer->rules);
    document_free(&writer->document);
    return root;
}

grammar_part grammar_json(struct grammar_builder *builder, const cJSON *schema, const char *name)
{
    if (builder->work.failed)
        return PART_NEVER;
    struct writer writer;
    writer_init(&writer, builder, schema);
    schema_id root = schema ? keywords_read(&writer.document) : SCHEMA_OBJECT;
    return writer_finish(&writer, writer_value(&writer, intern_add(&writer.document.lists, &root, 1), AS_JSON), name);
}
