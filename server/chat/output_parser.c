/* Tokens become bytes, bytes become whole characters, and the phase sends those to the reasoning or, through the stop
 * matcher, to the text. One thread at a time. */
#include "server/chat/output_parser.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"
#include "server/chat/stop_matcher.h"
#include "server/chat/tags.h"

/* In the phases that come before something, there have been only newlines so far. */
enum phase { PHASE_BEFORE_ANYTHING, PHASE_BEFORE_REASONING, PHASE_REASONING, PHASE_BEFORE_TEXT, PHASE_TEXT };

struct output_parser {
    const struct tokenizer *tokenizer;
    int32_t open_reasoning, close_reasoning;
    bool skip_special_tokens;
    enum phase phase;
    struct buffer undecoded;  /* the start of a character */
    struct buffer characters; /* scratch */
    size_t held_newlines;     /* they are framing if a tag comes next */
    struct stop_matcher stops;
    int reasoning_tokens;
};

struct output_parser *output_parser_new(const struct tokenizer *tokenizer, const struct output_options *options)
{
    struct output_parser *parser = memory_new(1, sizeof *parser);
    parser->tokenizer = tokenizer;
    parser->open_reasoning = tokenizer_find_added(tokenizer, TAG_OPEN_REASONING);
    parser->close_reasoning = tokenizer_find_added(tokenizer, TAG_CLOSE_REASONING);
    parser->skip_special_tokens = options->skip_special_tokens;
    if (options->raw || parser->close_reasoning < 0)
        parser->phase = PHASE_TEXT;
    else
        parser->phase = options->starts_in_reasoning ? PHASE_BEFORE_REASONING : PHASE_BEFORE_ANYTHING;
    stop_matcher_init(&parser->stops, options->stops, options->stop_count, options->include_stop_str_in_output);
    return parser;
}

void output_parser_free(struct output_parser *parser)
{
    if (!parser)
        return;
    buffer_free(&parser->undecoded);
    buffer_free(&parser->characters);
    stop_matcher_free(&parser->stops);
    free(parser);
}

static bool in_reasoning(const struct output_parser *parser)
{
    return parser->phase == PHASE_BEFORE_REASONING || parser->phase == PHASE_REASONING;
}

static void emit(struct output_parser *parser, const char *text, size_t length, struct output_delta *delta)
{
    if (in_reasoning(parser))
        buffer_append(&delta->reasoning, text, length);
    else
        stop_matcher_feed(&parser->stops, text, length, &delta->text);
}

/* Newlines just after a tag are framing. Any others turned out to be content. */
static void settle_newlines(struct output_parser *parser, struct output_delta *delta)
{
    if (parser->phase == PHASE_BEFORE_REASONING || parser->phase == PHASE_BEFORE_TEXT)
        parser->held_newlines = 0;
    for (; parser->held_newlines; parser->held_newlines--)
        emit(parser, "\n", 1, delta);
}

static void route(struct output_parser *parser, const char *text, size_t length, struct output_delta *delta)
{
    size_t start = 0;
    for (; parser->phase != PHASE_TEXT && start < length && text[start] == '\n'; start++)
        parser->held_newlines++;
    if (start == length)
        return;
    settle_newlines(parser, delta);
    parser->phase = in_reasoning(parser) ? PHASE_REASONING : PHASE_TEXT;

    size_t end = length;
    for (; parser->phase == PHASE_REASONING && text[end - 1] == '\n'; end--)
        parser->held_newlines++;
    emit(parser, text + start, end - start, delta);
}

/* Passes on the first `length` undecoded bytes. */
static void decode(struct output_parser *parser, size_t length, struct output_delta *delta)
{
    buffer_truncate(&parser->characters, 0);
    utf8_append_repaired(&parser->characters, buffer_text(&parser->undecoded), length);
    buffer_drop_front(&parser->undecoded, length);
    route(parser, buffer_text(&parser->characters), parser->characters.length, delta);
}

static void cross_tag(struct output_parser *parser, enum phase next, struct output_delta *delta)
{
    decode(parser, parser->undecoded.length, delta);
    parser->held_newlines = 0;
    parser->phase = next;
}

static void take_bytes(struct output_parser *parser, int32_t token, struct output_delta *delta)
{
    size_t length;
    const char *bytes = tokenizer_bytes(parser->tokenizer, token, &length);
    buffer_append(&parser->undecoded, bytes, length);
    decode(parser, utf8_complete_length(parser->undecoded.data, parser->undecoded.length), delta);
}

bool output_parser_feed(struct output_parser *parser, int32_t token, struct output_delta *delta)
{
    bool nothing_said = parser->phase <= PHASE_BEFORE_REASONING && !parser->undecoded.length;
    bool opens = token == parser->open_reasoning && nothing_said;
    parser->reasoning_tokens += opens || in_reasoning(parser);

    if (opens)
        cross_tag(parser, PHASE_BEFORE_REASONING, delta);
    else if (token == parser->close_reasoning && in_reasoning(parser))
        cross_tag(parser, PHASE_BEFORE_TEXT, delta);
    else if (!parser->skip_special_tokens || !tokenizer_is_special(parser->tokenizer, token))
        take_bytes(parser, token, delta);
    return parser->stops.matched < 0;
}

void output_parser_finish(struct output_parser *parser, struct output_delta *delta)
{
    decode(parser, parser->undecoded.length, delta);
    settle_newlines(parser, delta);
    stop_matcher_finish(&parser->stops, &delta->text);
}

int output_parser_matched_stop(const struct output_parser *parser)
{
    return parser->stops.matched;
}

int output_parser_reasoning_tokens(const struct output_parser *parser)
{
    return parser->reasoning_tokens;
}

void output_delta_free(struct output_delta *delta)
{
    buffer_free(&delta->reasoning);
    buffer_free(&delta->text);
}
