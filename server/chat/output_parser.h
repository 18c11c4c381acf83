/* Turns one sequence's output tokens into reasoning and text as they arrive. One thread at a time for each parser.
 *
 * What comes out is whole UTF-8 characters, with U+FFFD for bytes that are none, and may hold NULs. It does not depend
 * on when the caller drains it. Reasoning ends at the </think> token; the newlines that frame it are dropped. A <think>
 * token before any text opens the reasoning. Stop strings apply to the text alone, so that a stop such as "\n" cannot
 * end a reply before its answer has begun. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/tokenizer/tokenizer.h"

struct output_parser;

struct output_options {
    bool raw;                 /* everything is text, think tags included */
    bool starts_in_reasoning; /* from the prompt */
    bool skip_special_tokens;
    bool include_stop_str_in_output;
    const char *const *stops; /* held as in engine/base/json.h, and copied; an empty one never matches */
    size_t stop_count;
};

/* The parser only appends to it, reasoning before text: truncate it after each chunk of a stream, or let it collect a
 * whole reply. A zeroed one is empty. */
struct output_delta {
    struct buffer reasoning, text;
};

/* The tokenizer must outlive the parser. */
struct output_parser *output_parser_new(const struct tokenizer *tokenizer, const struct output_options *options);
void output_parser_free(struct output_parser *parser);

/* Returns false once a stop string has matched; later tokens are then ignored. */
bool output_parser_feed(struct output_parser *parser, int32_t token, struct output_delta *delta);
/* At the end of the output: releases what was held back. */
void output_parser_finish(struct output_parser *parser, struct output_delta *delta);

/* The index of the stop string that matched, or -1. */
int output_parser_matched_stop(const struct output_parser *parser);
/* The tokens fed inside the reasoning, its tags included. */
int output_parser_reasoning_tokens(const struct output_parser *parser);

void output_delta_free(struct output_delta *delta);
