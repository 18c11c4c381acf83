#include "engine/grammar/builder.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/grammar/pattern.h"
#include "engine/grammar/vocabulary.h"

enum { PART_STEPS = 6 };

enum leaf_kind { LEAF_LITERAL, LEAF_STRING, LEAF_NUMBER };

static grammar_part add_part(struct grammar_builder *builder, struct part part)
{
    struct grammar *grammar = builder->grammar;
    if (!work_spend(&builder->work, PART_STEPS))
        return PART_NEVER;
    part.nesting = NESTING_ENDLESS;
    grammar->parts = memory_grow(grammar->parts, &grammar->part_capacity, grammar->part_count + 1, sizeof part);
    grammar->parts[grammar->part_count] = part;
    return (grammar_part)grammar->part_count++;
}

static grammar_part add_lexeme(struct grammar_builder *builder, const struct lexeme *lexeme)
{
    struct grammar *grammar = builder->grammar;
    grammar->lexemes =
        memory_grow(grammar->lexemes, &grammar->lexeme_capacity, grammar->lexeme_count + 1, sizeof *lexeme);
    grammar->lexemes[grammar->lexeme_count] = *lexeme;
    return add_part(builder, (struct part){.kind = PART_LEXEME, .a = (int32_t)grammar->lexeme_count++});
}

/* Valid until the next call. */
static grammar_part *find_leaf(struct grammar_builder *builder, enum leaf_kind kind, const void *bytes, size_t length)
{
    work_spend(&builder->work, 1 + length / 16);
    int32_t id = intern_add_bytes(&builder->leaves, kind, bytes, length);
    return &builder->leaves.entries[id].memo;
}

struct grammar_builder *grammar_builder_new(const struct grammar_vocabulary *vocabulary)
{
    struct grammar_builder *builder = memory_new(1, sizeof *builder);
    builder->grammar = memory_new(1, sizeof *builder->grammar);
    builder->grammar->references = 1;
    builder->grammar->vocabulary = vocabulary;
    languages_init(&builder->languages, &builder->work);
    for (enum part_kind kind = PART_NEVER; kind <= PART_END; kind++)
        add_part(builder, (struct part){.kind = kind});
    return builder;
}

grammar_part builder_texts(struct grammar_builder *builder, struct buffer *texts, size_t count)
{
    struct lexeme lexeme;
    return lexeme_from_texts(&lexeme, texts, count, &builder->work) ? add_lexeme(builder, &lexeme) : PART_NEVER;
}

grammar_part grammar_literal(struct grammar_builder *builder, const char *text)
{
    grammar_part *leaf = find_leaf(builder, LEAF_LITERAL, text, strlen(text));
    if (*leaf == INTERN_NO_MEMO) {
        struct buffer bytes = {0};
        json_append_string(&bytes, text);
        *leaf = builder_texts(builder, &bytes, 1);
        buffer_free(&bytes);
    }
    return *leaf;
}

static grammar_part add_characters(struct grammar_builder *builder, struct automaton *characters,
                                   enum spelling spelling, int32_t min, int32_t max)
{
    struct lexeme lexeme;
    bool viable = lexeme_from_characters(&lexeme, characters, spelling, min, max, &builder->work);
    return viable ? add_lexeme(builder, &lexeme) : PART_NEVER;
}

grammar_part builder_string(struct grammar_builder *builder, language texts, enum spelling spelling, int32_t min,
                            int32_t max)
{
    const int32_t description[] = {texts, spelling, min, max};
    grammar_part *leaf = find_leaf(builder, LEAF_STRING, description, sizeof description);
    if (*leaf == INTERN_NO_MEMO) {
        struct automaton characters = {0};
        language_automaton(&builder->languages, texts, &characters);
        *leaf = add_characters(builder, &characters, spelling, min, max);
    }
    return *leaf;
}

grammar_part builder_pattern(struct grammar_builder *builder, const char *pattern)
{
    language texts = pattern_compile(&builder->languages, pattern, PATTERN_SURELY);
    return builder_string(builder, texts, SPELLING_RAW, 0, GRAMMAR_UNBOUNDED);
}

grammar_part builder_number(struct grammar_builder *builder, const struct number_rule *rule)
{
    grammar_part *leaf = find_leaf(builder, LEAF_NUMBER, rule, sizeof *rule);
    if (*leaf == INTERN_NO_MEMO) {
        struct automaton characters = {0};
        number_automaton(rule, &characters, &builder->work);
        *leaf = add_characters(builder, &characters, SPELLING_RAW, 0, NUMBER_MAX_CHARACTERS);
    }
    return *leaf;
}

grammar_part grammar_free_text(struct grammar_builder *builder)
{
    return builder_string(builder, LANGUAGE_ALL, SPELLING_RAW, 0, GRAMMAR_UNBOUNDED);
}

grammar_part grammar_token(struct grammar_builder *builder, const char *text)
{
    int32_t id = tokenizer_find_added(builder->grammar->vocabulary->tokenizer, text);
    if (id < 0)
        (void)work_fail(&builder->work, "the model's tokenizer has no token %s", text);
    return add_part(builder, (struct part){.kind = PART_TOKEN, .a = id});
}

grammar_part grammar_sequence(struct grammar_builder *builder, const grammar_part *parts, size_t count)
{
    grammar_part rest = PART_EMPTY;
    while (count-- && rest != PART_NEVER) {
        if (rest == PART_EMPTY || parts[count] == PART_NEVER)
            rest = parts[count];
        else if (parts[count] != PART_EMPTY)
            rest = add_part(builder, (struct part){.kind = PART_SEQUENCE, .a = parts[count], .b = rest});
    }
    return rest;
}

grammar_part grammar_choice(struct grammar_builder *builder, const grammar_part *parts, size_t count)
{
    grammar_part rest = PART_NEVER;
    while (count--) {
        if (rest == PART_NEVER)
            rest = parts[count];
        else if (parts[count] != PART_NEVER && parts[count] != rest)
            rest = add_part(builder, (struct part){.kind = PART_CHOICE, .a = parts[count], .b = rest});
    }
    return rest;
}

grammar_part grammar_repeat(struct grammar_builder *builder, grammar_part part, int32_t min, int32_t max)
{
    if (min > max)
        return PART_NEVER;
    return add_part(builder, (struct part){.kind = PART_REPEAT, .a = part, .min = min, .max = max});
}

grammar_part builder_nested(struct grammar_builder *builder, grammar_part part)
{
    return add_part(builder, (struct part){.kind = PART_NESTED, .a = part});
}

grammar_part builder_open_rule(struct grammar_builder *builder)
{
    return add_part(builder, (struct part){.kind = PART_CHOICE, .a = PART_NEVER, .b = PART_NEVER});
}

void builder_close_rule(struct grammar_builder *builder, grammar_part rule, grammar_part body)
{
    builder->grammar->parts[rule].a = body;
}

void builder_demand(struct grammar_builder *builder, grammar_part part, const char *name)
{
    builder->demands =
        memory_grow(builder->demands, &builder->demand_capacity, builder->demand_count + 1, sizeof *builder->demands);
    builder->demands[builder->demand_count++] = (struct demand){part, string_copy(name)};
}

static int32_t least_nesting(const struct part *parts, const struct part *part)
{
    if (part->kind < PART_SEQUENCE)
        return part->kind == PART_NEVER ? NESTING_ENDLESS : 0;
    int32_t a = parts[part->a].nesting, b = parts[part->b].nesting;
    switch (part->kind) {
    case PART_SEQUENCE:
        return a > b ? a : b;
    case PART_CHOICE:
        return a < b ? a : b;
    case PART_REPEAT:
        return part->min ? a : 0;
    default:
        return a < GRAMMAR_MAX_NESTING ? a + 1 : NESTING_ENDLESS;
    }
}

/* The matcher enters only a part that it can finish within the nesting left, so no state is a dead end. */
static void measure_nesting(struct grammar_builder *builder)
{
    struct grammar *grammar = builder->grammar;
    for (bool changed = true; changed && work_spend(&builder->work, grammar->part_count / 8);) {
        changed = false;
        for (struct part *part = grammar->parts; part < grammar->parts + grammar->part_count; part++) {
            int32_t nesting = least_nesting(grammar->parts, part);
            changed |= nesting != part->nesting;
            part->nesting = nesting;
        }
    }
}

struct grammar *grammar_finish(struct grammar_builder *builder, grammar_part root, struct error *err)
{
    struct grammar *grammar = builder->grammar;
    grammar->root = root;
    builder_demand(builder, root, "the grammar");
    measure_nesting(builder);
    for (struct demand *demand = builder->demands; demand < builder->demands + builder->demand_count; demand++) {
        if (grammar->parts[demand->part].nesting == NESTING_ENDLESS)
            (void)work_fail(&builder->work,
                            "%s is unsatisfiable: no value meets all its keywords, with numbers of at most %d "
                            "characters and at most %d levels of nesting",
                            demand->name, NUMBER_MAX_CHARACTERS, GRAMMAR_MAX_NESTING);
        free(demand->name);
    }
    if (builder->work.failed) {
        *err = builder->work.error;
        grammar_release(grammar);
        grammar = NULL;
    }
    free(builder->demands);
    intern_free(&builder->leaves);
    languages_free(&builder->languages);
    free(builder);
    return grammar;
}

struct grammar *grammar_retain(struct grammar *grammar)
{
    if (grammar)
        atomic_fetch_add(&grammar->references, 1);
    return grammar;
}

void grammar_release(struct grammar *grammar)
{
    if (!grammar || atomic_fetch_sub(&grammar->references, 1) > 1)
        return;
    for (size_t i = 0; i < grammar->lexeme_count; i++)
        lexeme_free(&grammar->lexemes[i]);
    free(grammar->lexemes);
    free(grammar->parts);
    free(grammar);
}
