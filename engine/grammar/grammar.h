/* Structured output: a grammar is composed once, and a matcher for each sequence says which tokens may come next.
 *
 * Whatever the masks allow is valid UTF-8 and can be completed. An added token is allowed only where the grammar names
 * it. docs/structured-output.md lists the schema keywords and the limits. */
#pragma once

#include "engine/base/json.h"
#include "engine/tokenizer/tokenizer.h"

/* The tokens, indexed by their bytes. Read-only, so any thread may use it. It must outlive its grammars, and the
 * tokenizer must outlive it. */
struct grammar_vocabulary;

struct grammar_vocabulary *grammar_vocabulary_new(const struct tokenizer *tokenizer, struct error *err);
void grammar_vocabulary_free(struct grammar_vocabulary *vocabulary);

/* Read-only and counted, so any thread may use, retain and release it. Both take NULL. */
struct grammar;

struct grammar *grammar_retain(struct grammar *grammar);
void grammar_release(struct grammar *grammar);

/* One sequence's place in a grammar. One thread at a time. */
struct grammar_matcher;

enum { GRAMMAR_MAX_ROLLBACK = 31 };

/* Retains the grammar and copies the stop tokens, which are allowed wherever the grammar may end. */
struct grammar_matcher *grammar_matcher_new(struct grammar *grammar, const int32_t *stop_tokens, int stop_token_count);
void grammar_matcher_free(struct grammar_matcher *matcher);

/* Sets bit `id % 32` of `mask[id / 32]` for each token that may come next, and clears the rest of the `words`. It fails
 * only past the limit on a mask's work; end that request with the error. */
bool grammar_matcher_fill_mask(struct grammar_matcher *matcher, uint32_t *mask, size_t words, struct error *err);
/* Refuses a token that the mask does not allow, and then stays where it was. */
bool grammar_matcher_accept(struct grammar_matcher *matcher, int32_t token, struct error *err);
/* Takes back the latest `count` accepted tokens, at most GRAMMAR_MAX_ROLLBACK behind the furthest one. */
void grammar_matcher_rollback(struct grammar_matcher *matcher, int count);
/* Whether only a stop token can follow. With no stop tokens the mask is then empty, and the sequence must end. */
bool grammar_matcher_is_finished(const struct grammar_matcher *matcher);

/* Composes one grammar from parts, each of which may be used many times. One thread at a time. It keeps its first
 * error for grammar_finish(), so the calls between need no checks. Texts are held as in engine/base/json.h. */
struct grammar_builder;
typedef int32_t grammar_part;

enum { GRAMMAR_UNBOUNDED = INT32_MAX };

struct grammar_builder *grammar_builder_new(const struct grammar_vocabulary *vocabulary);
/* Frees the builder. A schema that is malformed, too large, unsatisfiable or not enforceable is ERROR_INVALID. */
struct grammar *grammar_finish(struct grammar_builder *builder, grammar_part root, struct error *err);

grammar_part grammar_literal(struct grammar_builder *builder, const char *text);
/* An added token, such as "<tool_call>". */
grammar_part grammar_token(struct grammar_builder *builder, const char *text);
/* Any text. As it holds no added token, one that follows it is a trigger. */
grammar_part grammar_free_text(struct grammar_builder *builder);
grammar_part grammar_sequence(struct grammar_builder *builder, const grammar_part *parts, size_t count);
grammar_part grammar_choice(struct grammar_builder *builder, const grammar_part *parts, size_t count);
/* `part` must not match the empty text. */
grammar_part grammar_repeat(struct grammar_builder *builder, grammar_part part, int32_t min, int32_t max);

#define GRAMMAR_PARTS(...) (grammar_part[]){__VA_ARGS__}, sizeof((grammar_part[]){__VA_ARGS__}) / sizeof(grammar_part)
#define GRAMMAR_SEQUENCE(builder, ...) grammar_sequence(builder, GRAMMAR_PARTS(__VA_ARGS__))
#define GRAMMAR_CHOICE(builder, ...) grammar_choice(builder, GRAMMAR_PARTS(__VA_ARGS__))

/* A JSON value that is valid under `schema`; NULL stands for any object. Errors call the schema `name`. */
grammar_part grammar_json(struct grammar_builder *builder, const cJSON *schema, const char *name);

enum grammar_type {
    GRAMMAR_NULL = 1,
    GRAMMAR_BOOLEAN = 2,
    GRAMMAR_INTEGER = 4,
    GRAMMAR_FRACTION = 8, /* "number" is this and GRAMMAR_INTEGER */
    GRAMMAR_STRING = 16,
    GRAMMAR_ARRAY = 32,
    GRAMMAR_OBJECT = 64,
    GRAMMAR_ANY_TYPE = 127,
};

/* An object written as tagged members: `before_name`, a name, `after_name`, a value and `after_value` for each. A
 * string is raw text; other values are JSON, or Python's True, False and None. */
struct grammar_tags {
    const char *before_name, *after_name, *after_value;
    const char *name_pattern; /* what the tags can carry, within `max_name_bytes` */
    int max_name_bytes;
    const char *const *reserved; /* no line of a raw string starts with one of these; NULL ends the list */
    /* The types that the reader may give a member's text, or an undeclared member's if `name` is NULL. Only these are
     * written, and no raw string could be taken for another of them. */
    unsigned (*types)(const cJSON *schema, const char *name);
};

/* The members of an object that is valid under `schema`. NULL stands for any names with any raw text. */
grammar_part grammar_tagged(struct grammar_builder *builder, const cJSON *schema, const char *name,
                            const struct grammar_tags *tags);
