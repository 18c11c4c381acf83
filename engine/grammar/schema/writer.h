/* Turns a document's alternatives into parts. values.c, arrays.c, objects.c and tagged.c share this. */
#pragma once

#include "engine/grammar/schema/alternatives.h"

struct writer {
    struct document document;
    struct grammar_builder *builder;
    struct intern rules; /* by alternative and manner; they are given their bodies in turn */
    grammar_part quote, colon, comma;

    language tagged_names; /* of a tagged root: those that its reader knows from any alternative */
    size_t lookup_steps;   /* what asking that reader for one member's types may cost */
};

/* How one value is written. */
struct manner {
    int32_t types; /* no others are */
    language raw;  /* in tags, the strings that can stand without quotes; ABSENT in JSON */
};

static const struct manner AS_JSON = {GRAMMAR_ANY_TYPE, ABSENT};

/* What stands between brackets, or in their place. */
struct contents {
    grammar_part some;
    bool may_be_empty;
};

void writer_init(struct writer *writer, struct grammar_builder *builder, const cJSON *schema);
/* Writes the rules that `root` leads to, frees the writer and returns `root`. An error calls the schema `name`. */
grammar_part writer_finish(struct writer *writer, grammar_part root, const char *name);

grammar_part writer_value(struct writer *writer, list_id list, struct manner manner);
grammar_part writer_constant(struct writer *writer, const cJSON *value);
/* A name in quotes, and the colon. */
grammar_part writer_key(struct writer *writer, const char *name);
/* The contents as they go on after an earlier item. */
grammar_part writer_more(struct writer *writer, grammar_part separator, struct contents contents);
/* One or more of `item`, which bring the count from `before` into the range. */
grammar_part writer_run(struct writer *writer, grammar_part item, grammar_part separator, struct range range,
                        int32_t before);
grammar_part writer_bracketed(struct writer *writer, enum grammar_type type, struct contents contents);
/* If the work has just failed, blames the keyword in the first node that has it. */
void writer_blame(struct writer *writer, list_id alternative, const char *keyword);

/* The names that an alternative declares or requires. */
language writer_names(struct writer *writer, list_id alternative);
struct contents writer_items(struct writer *writer, list_id alternative, const struct limits *limits);
struct contents writer_members(struct writer *writer, list_id alternative, const struct limits *limits, bool tagged);

/* Of the tagged member `name`, or of an undeclared one if that is NULL. */
struct manner tagged_manner(struct writer *writer, const char *name);
