/* The builder's inside, and the parts that only the schema compiler makes. */
#pragma once

#include "engine/grammar/language.h"
#include "engine/grammar/number.h"
#include "engine/grammar/parts.h"

struct grammar_builder {
    struct grammar *grammar;
    struct work work;
    struct languages languages;
    struct intern leaves;            /* the part already made from each description */
    const struct grammar_tags *tags; /* the latest */
    language unreserved;             /* their raw strings; kept, so that all tools share the automata */
    struct demand {
        grammar_part part;
        char *name;
    } * demands;
    size_t demand_count, demand_capacity;
};

grammar_part builder_string(struct grammar_builder *builder, language texts, enum spelling spelling, int32_t min,
                            int32_t max);
grammar_part builder_pattern(struct grammar_builder *builder, const char *pattern);
/* Any one of the texts, byte for byte. It sorts them. */
grammar_part builder_texts(struct grammar_builder *builder, struct buffer *texts, size_t count);
grammar_part builder_number(struct grammar_builder *builder, const struct number_rule *rule);
grammar_part builder_nested(struct grammar_builder *builder, grammar_part part);

/* A part whose body is given later, and may lead back to it after at least one byte. */
grammar_part builder_open_rule(struct grammar_builder *builder);
void builder_close_rule(struct grammar_builder *builder, grammar_part rule, grammar_part body);

/* grammar_finish() fails, and blames the schema called `name`, if nothing matches the part. */
void builder_demand(struct grammar_builder *builder, grammar_part part, const char *name);
