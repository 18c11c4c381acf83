/* Tokens become bytes, bytes become whole characters, and the phase sends those to the reasoning or to the answer's
 * parser. One thread at a time. */
#include "server/chat/output_parser.h"

#include <ctype.h>
#include <stdlib.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"
#include "server/chat/call_syntax.h"
#include "server/chat/tags.h"
#include "server/chat/tool_types.h"

/* In the phases that come before something, there have been only newlines so far. */
enum phase { PHASE_BEFORE_ANYTHING, PHASE_BEFORE_REASONING, PHASE_REASONING, PHASE_BEFORE_TEXT, PHASE_TEXT };

/* Calls in the reasoning. They are parsed aside and held back until it is known whether they were meant. */
struct trial {
    struct buffer text;       /* empty if there is no trial */
    size_t closed_at;         /* the length of `text` when the reasoning closed, or 0 */
    struct grammar *grammar;  /* may be NULL */
    struct token_list tokens; /* those in the reasoning */
    size_t calls_end;         /* how many there are up to the last that closes a call */
    struct answer_parser parser;
    struct output output;
    size_t vetted; /* how many parts of the output are known to be calls of declared tools */
};

struct output_parser {
    const struct tokenizer *tokenizer;
    int32_t open_reasoning, close_reasoning, open_call, close_call;
    struct grammar *grammar;
    bool skip_special_tokens, tries_calls;
    int tokens, min_tokens, reasoning_tokens;

    enum phase phase;
    struct buffer undecoded;  /* the start of a character */
    struct buffer characters; /* scratch */
    size_t held_newlines;     /* they are framing if a tag comes next */
    struct trial trial;
    bool promoted;
    struct answer_parser answer;
};

static enum phase first_phase(const struct output_parser *parser, const struct output_options *options)
{
    if (options->raw || parser->close_reasoning < 0)
        return PHASE_TEXT;
    if (options->continues)
        return options->starts_in_reasoning ? PHASE_REASONING : PHASE_TEXT;
    if (options->starts_in_reasoning)
        return PHASE_BEFORE_REASONING;
    return options->constrained ? PHASE_BEFORE_TEXT : PHASE_BEFORE_ANYTHING;
}

struct output_parser *output_parser_new(const struct tokenizer *tokenizer, const struct output_options *options,
                                        struct output *output)
{
    struct output_parser *parser = memory_new(1, sizeof *parser);
    *parser = (struct output_parser){
        .tokenizer = tokenizer,
        .open_reasoning = tokenizer_find_added(tokenizer, TAG_OPEN_REASONING),
        .close_reasoning = tokenizer_find_added(tokenizer, TAG_CLOSE_REASONING),
        .open_call = options->calls.tools ? tokenizer_find_added(tokenizer, TAG_OPEN_CALL) : -1,
        .close_call = options->calls.tools ? tokenizer_find_added(tokenizer, TAG_CLOSE_CALL) : -1,
        .skip_special_tokens = options->skip_special_tokens,
        .grammar = options->grammar,
        .tries_calls = !options->constrained || options->grammar,
        .min_tokens = options->min_tokens,
        .answer = {.calls = options->calls, .output = output},
    };
    parser->phase = first_phase(parser, options);
    stop_matcher_init(&parser->answer.stops, options->stops, options->stop_count, options->include_stop_str_in_output);
    return parser;
}

static void trial_free(struct trial *trial)
{
    buffer_free(&trial->text);
    free(trial->tokens.ids);
    answer_parser_free(&trial->parser);
    output_free(&trial->output);
    *trial = (struct trial){0};
}

void output_parser_free(struct output_parser *parser)
{
    if (!parser)
        return;
    buffer_free(&parser->undecoded);
    buffer_free(&parser->characters);
    trial_free(&parser->trial);
    answer_parser_free(&parser->answer);
    free(parser);
}

static bool in_reasoning(const struct output_parser *parser)
{
    return parser->phase == PHASE_BEFORE_REASONING || parser->phase == PHASE_REASONING;
}

static void emit(struct output_parser *parser, const char *text, size_t length)
{
    if (!in_reasoning(parser)) {
        answer_parser_feed(&parser->answer, text, length);
        return;
    }
    struct buffer spelled = {0};
    answer_spell(&spelled, text, length);
    output_append(parser->answer.output, OUTPUT_REASONING, spelled.data, spelled.length);
    buffer_free(&spelled);
}

/* Newlines just after a tag are framing. Any others turned out to be content. */
static void settle_newlines(struct output_parser *parser)
{
    if (parser->phase == PHASE_BEFORE_REASONING || parser->phase == PHASE_BEFORE_TEXT)
        parser->held_newlines = 0;
    for (; parser->held_newlines; parser->held_newlines--)
        emit(parser, "\n", 1);
}

static void route(struct output_parser *parser, const char *text, size_t length)
{
    size_t start = 0;
    for (; parser->phase != PHASE_TEXT && start < length && text[start] == '\n'; start++)
        parser->held_newlines++;
    if (start == length)
        return;
    settle_newlines(parser);
    parser->phase = in_reasoning(parser) ? PHASE_REASONING : PHASE_TEXT;

    size_t end = length;
    for (; parser->phase == PHASE_REASONING && text[end - 1] == '\n'; end--)
        parser->held_newlines++;
    emit(parser, text + start, end - start);
}

static void enter(struct output_parser *parser, enum phase next)
{
    parser->held_newlines = 0;
    parser->phase = next;
}

/* The trial's text goes where it would have gone without one. */
static void dismiss_trial(struct output_parser *parser)
{
    struct trial *trial = &parser->trial;
    size_t reasoning = trial->closed_at ? trial->closed_at : trial->text.length;
    route(parser, buffer_text(&trial->text), reasoning);
    if (trial->closed_at) {
        enter(parser, PHASE_BEFORE_TEXT);
        route(parser, trial->text.data + reasoning, trial->text.length - reasoning);
    }
    trial_free(trial);
}

static void promote_trial(struct output_parser *parser)
{
    enter(parser, PHASE_TEXT);
    emit(parser, parser->trial.text.data, parser->trial.text.length);
    parser->promoted = true;
    trial_free(&parser->trial);
}

static bool trial_stands(struct trial *trial)
{
    for (; trial->vetted < trial->output.count; trial->vetted++) {
        const struct output_part *part = &trial->output.parts[trial->vetted];
        if (part->kind != OUTPUT_CALL || !tool_find(trial->parser.calls.tools, part->name))
            return false;
    }
    return !trial->parser.stray.length;
}

static bool meets_grammar(const struct trial *trial)
{
    struct grammar_matcher *matcher = grammar_matcher_new(trial->grammar, NULL, 0);
    struct error unused;
    size_t accepted = 0;
    while (accepted < trial->calls_end && grammar_matcher_accept(matcher, trial->tokens.ids[accepted], &unused))
        accepted++;
    grammar_matcher_free(matcher);
    return accepted == trial->calls_end;
}

/* Whether the trial's text would be calls and nothing else if it ended here. */
static bool trial_is_whole(const struct trial *trial)
{
    struct trial ended = {.parser = {.calls = trial->parser.calls, .output = &ended.output, .stops.matched = -1}};
    answer_parser_feed(&ended.parser, trial->text.data, trial->text.length);
    answer_parser_finish(&ended.parser, false);
    bool whole = trial_stands(&ended) && !output_is_cut_off(&ended.output) &&
                 (!trial->grammar || (!ended.parser.repairs && meets_grammar(trial)));
    trial_free(&ended);
    return whole;
}

static bool is_blank(const char *text, size_t length)
{
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    return !length;
}

static void continue_trial(struct output_parser *parser, const char *text, size_t length)
{
    struct trial *trial = &parser->trial;
    buffer_append(&trial->text, text, length);
    if (!trial->closed_at)
        answer_parser_feed(&trial->parser, text, length);
    if (trial->closed_at ? !is_blank(text, length) : !trial_stands(trial))
        dismiss_trial(parser);
}

static void begin_trial(struct output_parser *parser)
{
    struct trial *trial = &parser->trial;
    trial->parser = (struct answer_parser){
        .calls.tools = parser->answer.calls.tools, .output = &trial->output, .stops.matched = -1};
    trial->grammar = parser->grammar;
    continue_trial(parser, CALL_OPEN, 1);
}

static void take_text(struct output_parser *parser, const char *text, size_t length)
{
    (parser->trial.text.length ? continue_trial : route)(parser, text, length);
}

/* Passes on the first `length` undecoded bytes. */
static void decode(struct output_parser *parser, size_t length)
{
    buffer_truncate(&parser->characters, 0);
    utf8_append_repaired(&parser->characters, buffer_text(&parser->undecoded), length);
    buffer_drop_front(&parser->undecoded, length);
    take_text(parser, buffer_text(&parser->characters), parser->characters.length);
}

static void take_bytes(struct output_parser *parser, int32_t token)
{
    size_t length;
    const char *bytes = tokenizer_bytes(parser->tokenizer, token, &length);
    buffer_append(&parser->undecoded, bytes, length);
    decode(parser, utf8_complete_length(parser->undecoded.data, parser->undecoded.length));
}

static void open_call(struct output_parser *parser)
{
    struct trial *trial = &parser->trial;
    if (trial->closed_at)
        (trial->grammar ? dismiss_trial : promote_trial)(parser);
    else if (trial->text.length && trial->parser.state == ANSWER_TEXT && trial->parser.pending.length)
        dismiss_trial(parser); /* the tag before this one opened no call */

    if (in_reasoning(parser) && parser->tries_calls && !trial->text.length)
        begin_trial(parser);
    else
        take_text(parser, CALL_OPEN, 1);
}

static void close_reasoning(struct output_parser *parser)
{
    struct trial *trial = &parser->trial;
    if (trial->text.length && trial_is_whole(trial)) {
        trial->closed_at = trial->text.length;
        return;
    }
    dismiss_trial(parser);
    enter(parser, PHASE_BEFORE_TEXT);
}

static bool reasoning_is_open(const struct output_parser *parser)
{
    return in_reasoning(parser) && !parser->trial.closed_at;
}

static void record_in_trial(struct output_parser *parser, int32_t token)
{
    struct trial *trial = &parser->trial;
    if (!trial->grammar || trial->closed_at)
        return;
    token_list_append(&trial->tokens, token);
    if (token == parser->close_call)
        trial->calls_end = trial->tokens.count;
}

bool output_parser_feed(struct output_parser *parser, int32_t token)
{
    bool nothing_said =
        parser->phase <= PHASE_BEFORE_REASONING && !parser->undecoded.length && !parser->trial.text.length;
    bool opens = token == parser->open_reasoning && nothing_said;
    bool closes = token == parser->close_reasoning && reasoning_is_open(parser);
    parser->reasoning_tokens += opens || reasoning_is_open(parser);
    parser->answer.stops.paused = parser->tokens++ < parser->min_tokens;
    if (closes || token == parser->open_call || token == parser->close_call)
        decode(parser, parser->undecoded.length);

    if (opens)
        enter(parser, PHASE_BEFORE_REASONING);
    else if (closes)
        close_reasoning(parser);
    else if (token == parser->open_call)
        open_call(parser);
    else if (token == parser->close_call)
        take_text(parser, CALL_CLOSE, 1);
    else if (!parser->skip_special_tokens || !tokenizer_is_special(parser->tokenizer, token))
        take_bytes(parser, token);
    record_in_trial(parser, token);
    return !parser->answer.ended;
}

void output_parser_finish(struct output_parser *parser, bool cut_off)
{
    decode(parser, parser->undecoded.length);
    if (parser->trial.text.length)
        (!cut_off && trial_is_whole(&parser->trial) ? promote_trial : dismiss_trial)(parser);
    settle_newlines(parser);
    answer_parser_finish(&parser->answer, cut_off);
}

struct output_facts output_parser_facts(const struct output_parser *parser)
{
    return (struct output_facts){
        .matched_stop = parser->answer.stops.matched,
        .reasoning_tokens = parser->reasoning_tokens,
        .repaired = parser->promoted || parser->answer.repairs,
    };
}

bool output_parser_is_unanswered(const struct output_parser *parser)
{
    return reasoning_is_open(parser) && !(parser->trial.text.length && trial_is_whole(&parser->trial));
}
