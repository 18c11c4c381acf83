/* Each state has a function that takes a tag or some text off the front of what is pending. It returns false to wait
 * for more. */
#include "server/chat/answer_parser.h"

#include <ctype.h>
#include <string.h>

#include "engine/base/memory.h"
#include "server/chat/call_syntax.h"
#include "server/chat/tags.h"
#include "server/chat/tool_types.h"

void answer_spell(struct buffer *out, const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (text[i] == CALL_OPEN[0] || text[i] == CALL_CLOSE[0])
            buffer_append_text(out, text[i] == CALL_OPEN[0] ? TAG_OPEN_CALL : TAG_CLOSE_CALL);
        else
            buffer_append_byte(out, text[i]);
    }
}

/* Takes one byte, and those after it up to one of `starts`, with which a tag may start. */
static const struct buffer *take_run(struct answer_parser *parser, struct call_scan *scan, const char *starts)
{
    const char *start = scan->at++;
    while (scan->at < scan->end && !(*scan->at && strchr(starts, *scan->at)))
        scan->at++;
    buffer_truncate(&parser->spelled, 0);
    answer_spell(&parser->spelled, start, (size_t)(scan->at - start));
    return &parser->spelled;
}

static void emit_text(struct answer_parser *parser, const char *text, size_t length)
{
    struct buffer released = {0};
    stop_matcher_feed(&parser->stops, text, length, &released);
    output_append(parser->output, OUTPUT_TEXT, released.data, released.length);
    buffer_free(&released);
    parser->ended |= parser->stops.matched >= 0;
}

static void release_text(struct answer_parser *parser)
{
    struct buffer released = {0};
    stop_matcher_finish(&parser->stops, &released);
    output_append(parser->output, OUTPUT_TEXT, released.data, released.length);
    buffer_free(&released);
}

static void add_text(struct answer_parser *parser, const struct buffer *text)
{
    size_t end = text->length;
    while (parser->calls.tools && end && isspace((unsigned char)text->data[end - 1]))
        end--;
    if (end) {
        emit_text(parser, buffer_text(&parser->space), parser->space.length);
        buffer_truncate(&parser->space, 0);
        emit_text(parser, text->data, end);
    }
    buffer_append(&parser->space, buffer_text(text) + end, text->length - end);
}

static struct output_part *current_call(const struct answer_parser *parser)
{
    return &parser->output->parts[parser->output->count - 1];
}

static void begin_call(struct answer_parser *parser, const char *name)
{
    buffer_truncate(&parser->space, 0);
    release_text(parser);
    parser->ended = parser->calls.single && parser->call_count;
    if (parser->ended)
        return;
    struct output_part *call = output_add(parser->output, OUTPUT_CALL);
    call->name = string_copy(name);
    call->custom = json_get(parser->calls.custom_tools, name) != NULL;
    call_arguments_open(call);
    parser->parameters = json_get(tool_find(parser->calls.tools, name), "parameters");
    parser->call_count++;
    parser->state = ANSWER_CALL;
}

static void end_call(struct answer_parser *parser)
{
    call_arguments_close(current_call(parser));
    parser->state = ANSWER_TEXT;
    add_text(parser, &parser->stray);
    buffer_truncate(&parser->stray, 0);
}

static bool read_text(struct answer_parser *parser, struct call_scan *scan)
{
    enum match match = call_match_start(scan);
    if (match == MATCH_YES)
        begin_call(parser, scan->name);
    else if (match == MATCH_NO)
        add_text(parser, take_run(parser, scan, CALL_OPEN));
    return match != MATCH_MAYBE;
}

static bool read_between_values(struct answer_parser *parser, struct call_scan *scan)
{
    enum match match = call_match_parameter(scan);
    if (match == MATCH_YES) {
        call_argument_begin(&parser->argument, parser->parameters, scan->name, current_call(parser));
        parser->state = ANSWER_VALUE_START;
    }
    if (match != MATCH_NO)
        return match == MATCH_YES;

    bool repaired = false;
    match = call_match_end(scan, &repaired);
    if (match == MATCH_YES) {
        parser->repairs += repaired;
        end_call(parser);
    } else if (match == MATCH_NO && !parser->stray.length && isspace((unsigned char)*scan->at)) {
        scan->at++;
    } else if (match == MATCH_NO) {
        const struct buffer *run = take_run(parser, scan, "<" CALL_CLOSE);
        buffer_append(&parser->stray, run->data, run->length);
    }
    return match != MATCH_MAYBE;
}

/* A line that holds the call's end, or one of the tool's own parameters, ends a value that lacks its closing tag. */
static enum match match_unclosed_end(const struct answer_parser *parser, struct call_scan *scan)
{
    if (*scan->at != '\n')
        return MATCH_NO;
    struct call_scan line = {scan->at + 1, scan->end, .final = scan->final};
    if (line.at == line.end)
        return scan->final ? MATCH_NO : MATCH_MAYBE;

    bool repaired;
    enum match match = call_match_parameter(&line);
    if (match == MATCH_NO)
        match = call_match_end(&line, &repaired);
    else if (match == MATCH_YES && !tool_declares_parameter(parser->parameters, line.name))
        match = MATCH_NO;
    scan->at += match == MATCH_YES;
    return match;
}

static bool read_value(struct answer_parser *parser, struct call_scan *scan)
{
    if (parser->state == ANSWER_VALUE_START) {
        parser->framed = parser->in_frame = *scan->at == '\n';
        parser->state = ANSWER_VALUE;
    }
    enum match match = call_match_value_end(scan, parser->framed);
    if (match == MATCH_NO) {
        match = match_unclosed_end(parser, scan);
        parser->repairs += match == MATCH_YES;
    }

    if (match == MATCH_YES) {
        call_argument_end(&parser->argument, current_call(parser));
        parser->state = ANSWER_CALL;
    } else if (match == MATCH_NO && parser->in_frame) {
        parser->in_frame = false;
        scan->at++;
    } else if (match == MATCH_NO) {
        const struct buffer *run = take_run(parser, scan, "\n<");
        call_argument_feed(&parser->argument, run->data, run->length, current_call(parser));
    }
    return match != MATCH_MAYBE;
}

static void read_pending(struct answer_parser *parser, bool final)
{
    static bool (*const readers[])(struct answer_parser *, struct call_scan *) = {
        [ANSWER_TEXT] = read_text,
        [ANSWER_CALL] = read_between_values,
        [ANSWER_VALUE_START] = read_value,
        [ANSWER_VALUE] = read_value,
    };
    const char *start = buffer_text(&parser->pending);
    struct call_scan scan = {start, start + parser->pending.length, .final = final};
    while (!parser->ended && scan.at < scan.end && readers[parser->state](parser, &scan))
        continue;
    buffer_drop_front(&parser->pending, parser->ended ? parser->pending.length : (size_t)(scan.at - start));
}

void answer_parser_feed(struct answer_parser *parser, const char *text, size_t length)
{
    buffer_append(&parser->pending, text, length);
    read_pending(parser, false);
}

void answer_parser_finish(struct answer_parser *parser, bool cut_off)
{
    if (!cut_off || parser->state == ANSWER_TEXT)
        read_pending(parser, true);
    if (!cut_off && parser->state == ANSWER_CALL) {
        parser->repairs++;
        end_call(parser);
    }
    if (parser->state != ANSWER_TEXT)
        return;
    if (!parser->call_count)
        emit_text(parser, buffer_text(&parser->space), parser->space.length);
    release_text(parser);
}

void answer_parser_free(struct answer_parser *parser)
{
    stop_matcher_free(&parser->stops);
    buffer_free(&parser->pending);
    buffer_free(&parser->space);
    buffer_free(&parser->stray);
    buffer_free(&parser->spelled);
    call_argument_free(&parser->argument);
    *parser = (struct answer_parser){0};
}
