/* Turns one sequence's output tokens into reasoning, text and tool calls as they arrive. One thread at a time for each
 * parser.
 *
 * What comes out is whole UTF-8 characters, with U+FFFD for bytes that are none, and does not depend on how the text
 * was cut into tokens. Reasoning ends at the </think> token; the newlines that frame it are dropped. A <think> token
 * before any text opens the reasoning. Stop strings apply to the text alone, so that a stop such as "\n" cannot end a
 * reply before its answer has begun, or break a call.
 *
 * A call inside the reasoning is taken for one only if it is whole, names a declared tool, and is followed by nothing
 * but more calls. Otherwise the model was thinking about a call, and it stays reasoning. Under a grammar the call must
 * also meet that, and end the turn: the model cannot stop inside its reasoning there, so a later call may repeat it. */
#pragma once

#include "engine/grammar/grammar.h"
#include "server/chat/answer_parser.h"

struct output_parser;

struct output_options {
    bool raw;                 /* everything is text, think tags included */
    bool starts_in_reasoning; /* from the prompt */
    bool continues;           /* the prompt ends in the middle of the reasoning or the text */
    bool constrained;         /* by a grammar, which lets newlines lead */
    struct grammar *grammar;  /* that one, if calls in the reasoning are to be tried against it; not owned */
    bool skip_special_tokens;
    bool include_stop_str_in_output;
    const char *const *stops; /* held as in engine/base/json.h, and copied; an empty one never matches */
    size_t stop_count;
    int min_tokens; /* stop strings are not looked for in so many */
    struct call_options calls;
};

struct output_facts {
    int matched_stop;     /* the index of the stop string that matched, or -1 */
    int reasoning_tokens; /* its tags included */
    bool repaired;        /* a call lacked a tag, or stood in the reasoning */
};

/* The tokenizer and `output` must outlive the parser. */
struct output_parser *output_parser_new(const struct tokenizer *tokenizer, const struct output_options *options,
                                        struct output *output);
void output_parser_free(struct output_parser *parser);

/* Returns false once the reply has ended, at a stop string or a call too many; later tokens are then ignored. */
bool output_parser_feed(struct output_parser *parser, int32_t token);
/* Releases what was held back. `cut_off` says that the model did not choose to end. */
void output_parser_finish(struct output_parser *parser, bool cut_off);
struct output_facts output_parser_facts(const struct output_parser *parser);
/* Whether the reasoning is open and does not end with a call, so that ending here would leave no answer. */
bool output_parser_is_unanswered(const struct output_parser *parser);
