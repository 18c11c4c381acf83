#include "server/api/openai_reply.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"
#include "server/api/json_writer.h"
#include "server/api/openai_error.h"
#include "server/api/sampling.h"

enum { ID_BYTES = 64 };

void openai_reply_label(const struct openai_reply *reply, int32_t token, struct buffer *label)
{
    size_t length;
    const char *bytes = tokenizer_bytes(reply->model->tokenizer, token, &length);
    if (reply->options.return_tokens_as_token_ids)
        buffer_printf(label, "token_id:%" PRId32, token);
    else
        utf8_append_repaired(label, bytes, length);
}

void openai_reply_write_label(const struct openai_reply *reply, struct buffer *out, const char *key, int32_t token)
{
    struct buffer label = {0};
    openai_reply_label(reply, token, &label);
    write_buffer(out, key, &label);
    buffer_free(&label);
}

static void collect_candidate(struct openai_choice *choice, int32_t token, float logprob, int rank)
{
    struct buffer *out = &choice->prompt_logprobs;
    char id[ID_BYTES];
    snprintf(id, sizeof id, "%" PRId32, token);
    write_open(out, id, '{');
    write_logprob(out, "logprob", logprob);
    write_integer(out, "rank", rank);
    openai_reply_write_label(choice->reply, out, "decoded_token", token);
    write_close(out, '}');
}

/* The prompt's own token comes first, as in vLLM. */
static void collect_prompt_logprobs(struct openai_choice *choice, int32_t token, const struct engine_logprobs *logprobs)
{
    if (!logprobs) {
        write_null(&choice->prompt_logprobs, NULL);
        return;
    }
    write_open(&choice->prompt_logprobs, NULL, '{');
    collect_candidate(choice, token, logprobs->logprob, logprobs->rank);
    for (int i = 0; i < logprobs->top_count && i < choice->reply->options.prompt_logprobs; i++)
        if (logprobs->top_tokens[i] != token)
            collect_candidate(choice, logprobs->top_tokens[i], logprobs->top_logprobs[i], i + 1);
    write_close(&choice->prompt_logprobs, '}');
}

/* A chat reply has them once, from its first choice. */
static bool has_prompt_fields(const struct openai_choice *choice)
{
    return !choice->reply->format->is_chat || choice == choice->reply->choices;
}

static void on_prompt_token(void *context, int32_t token, const struct engine_logprobs *logprobs)
{
    struct openai_choice *choice = context;
    const struct openai_reply *reply = choice->reply;
    if (reply->options.prompt_logprobs != ENGINE_NO_LOGPROBS && has_prompt_fields(choice))
        collect_prompt_logprobs(choice, token, logprobs);
    if (reply->echoes_logprobs)
        reply->format->collect_logprobs(choice, token, logprobs);
}

static void on_token(void *context, int32_t token, const struct engine_logprobs *logprobs)
{
    struct openai_choice *choice = context;
    choice->in_output = true;
    if (choice->reply->options.return_token_ids)
        write_integer(&choice->token_ids, NULL, token);
    if (logprobs)
        choice->reply->format->collect_logprobs(choice, token, logprobs);
}

static void write_prompt_fields(struct openai_choice *choice, struct buffer *out)
{
    if (choice->prompt_logprobs.length)
        write_collected(out, "prompt_logprobs", &choice->prompt_logprobs);
    if (choice->prompt_token_ids.length)
        write_collected(out, "prompt_token_ids", &choice->prompt_token_ids);
}

static void write_finish(const struct openai_reply *reply, const struct generation_progress *progress,
                         struct buffer *out)
{
    if (!progress->ended) {
        write_null(out, "finish_reason");
        return;
    }
    write_text(out, "finish_reason", progress->end == END_STOP ? "stop" : "length");
    if (progress->matched_stop < 0) {
        write_null(out, "stop_reason");
        return;
    }
    struct buffer stop = {0};
    json_append_string(&stop, reply->stops[progress->matched_stop]);
    write_buffer(out, "stop_reason", &stop);
    buffer_free(&stop);
}

static void put_echo_first(struct openai_choice *choice, struct buffer *text)
{
    buffer_append(&choice->echo, text->data, text->length);
    buffer_free(text);
    *text = choice->echo;
    choice->echo = (struct buffer){0};
}

static void write_choice(struct openai_choice *choice, struct generation_progress *progress, struct buffer *out)
{
    const struct openai_reply *reply = choice->reply;
    if (choice->echo.length)
        put_echo_first(choice, &progress->delta.text);

    write_open(out, NULL, '{');
    write_integer(out, "index", choice - reply->choices);
    reply->format->write_choice(choice, &progress->delta, out);
    write_finish(reply, progress, out);
    if (reply->options.return_token_ids)
        write_collected(out, "token_ids", &choice->token_ids);
    if (!reply->format->is_chat)
        write_prompt_fields(choice, out);
    write_close(out, '}');

    choice->begun = true;
    buffer_truncate(&progress->delta.reasoning, 0);
    buffer_truncate(&progress->delta.text, 0);
}

static void write_usage(struct openai_reply *reply, const struct generation_progress *progress)
{
    struct buffer *out = &reply->out;
    write_open(out, "usage", '{');
    write_integer(out, "prompt_tokens", progress->prompt_tokens);
    write_integer(out, "completion_tokens", progress->output_tokens);
    write_integer(out, "total_tokens", progress->prompt_tokens + progress->output_tokens);
    write_open(out, "prompt_tokens_details", '{');
    write_integer(out, "cached_tokens", progress->cached_tokens);
    write_close(out, '}');
    if (reply->format->is_chat) {
        write_open(out, "completion_tokens_details", '{');
        write_integer(out, "reasoning_tokens", progress->reasoning_tokens);
        write_close(out, '}');
    }
    write_close(out, '}');
}

static void open_body(struct openai_reply *reply)
{
    buffer_append(&reply->out, reply->head.data, reply->head.length);
    write_open(&reply->out, "choices", '[');
}

/* `usage` may be NULL. */
static void close_body(struct openai_choice *latest, const struct generation_progress *usage)
{
    struct openai_reply *reply = latest->reply;
    write_close(&reply->out, ']');
    write_prompt_fields(latest, &reply->out);
    if (usage)
        write_usage(reply, usage);
    write_close(&reply->out, '}');
}

static void send_event(struct openai_reply *reply)
{
    exchange_send_event(reply->exchange, reply->out.data, reply->out.length);
    buffer_truncate(&reply->out, 0);
}

static void send_chunk(struct openai_choice *choice, struct generation_progress *progress)
{
    struct openai_reply *reply = choice->reply;
    open_body(reply);
    write_choice(choice, progress, &reply->out);
    close_body(choice, reply->options.include_usage && reply->options.continuous_usage_stats ? progress : NULL);
    send_event(reply);
}

static void close_stream(struct openai_reply *reply)
{
    buffer_append_text(&reply->out, "[DONE]");
    send_event(reply);
    exchange_finish_stream(reply->exchange);
}

static void finish_stream(struct openai_reply *reply)
{
    if (reply->options.include_usage) {
        open_body(reply);
        close_body(reply->choices, &reply->totals);
        send_event(reply);
    }
    close_stream(reply);
}

static void finish_whole(struct openai_reply *reply)
{
    open_body(reply);
    for (int i = 0; i < reply->choice_count; i++) {
        buffer_append_text(&reply->out, i ? "," : "");
        buffer_append(&reply->out, reply->choices[i].whole.data, reply->choices[i].whole.length);
    }
    close_body(reply->choices, &reply->totals);
    openai_send_json(reply->exchange, &reply->out);
}

static void send_error(struct openai_reply *reply, const struct error *error)
{
    if (!reply->options.stream) {
        openai_send_error(reply->exchange, error);
        return;
    }
    openai_write_error(&reply->out, error);
    send_event(reply);
    close_stream(reply);
}

static void choice_free(struct openai_choice *choice)
{
    struct buffer *buffers[] = {&choice->whole, &choice->echo, &choice->prompt_token_ids, &choice->token_ids,
                                &choice->prompt_logprobs};
    for (size_t i = 0; i < sizeof buffers / sizeof(struct buffer *); i++)
        buffer_free(buffers[i]);
    for (size_t i = 0; i < OPENAI_LOGPROB_LISTS; i++)
        buffer_free(&choice->logprob_lists[i]);
}

static void reply_free(struct openai_reply *reply)
{
    for (int i = 0; i < reply->choice_count; i++)
        choice_free(&reply->choices[i]);
    buffer_free(&reply->head);
    buffer_free(&reply->out);
    for (size_t i = 0; i < reply->stop_count; i++)
        free(reply->stops[i]);
    exchange_release(reply->exchange);
    free(reply);
}

/* The prompt counts once, as the first choice found it: the others take it from that one. */
static void add_to_totals(const struct openai_choice *choice, const struct generation_progress *progress)
{
    struct generation_progress *totals = &choice->reply->totals;
    totals->output_tokens += progress->output_tokens;
    totals->reasoning_tokens += progress->reasoning_tokens;
    if (choice == choice->reply->choices) {
        totals->prompt_tokens = progress->prompt_tokens;
        totals->cached_tokens = progress->cached_tokens;
    }
}

/* Nothing is sent before the first token, not even the role: load tools take any chunk with a choice for a token. */
static void take_progress(struct openai_choice *choice, struct generation_progress *progress)
{
    struct openai_reply *reply = choice->reply;
    if (progress->ended && (progress->end == END_ERROR || progress->end == END_CANCELLED)) {
        reply->abandoned = true;
        /* Before an error, only a client that has left cancels, and its exchange is finished already. */
        if (progress->end == END_ERROR)
            send_error(reply, progress->error);
    } else if (reply->options.stream) {
        send_chunk(choice, progress);
    } else if (progress->ended) {
        write_choice(choice, progress, &choice->whole);
    }
}

static void on_progress(void *context, struct generation_progress *progress)
{
    struct openai_choice *choice = context;
    struct openai_reply *reply = choice->reply;
    if (!reply->abandoned)
        take_progress(choice, progress);
    if (!progress->ended)
        return;
    add_to_totals(choice, progress);
    if (--reply->unfinished)
        return;
    if (!reply->abandoned)
        (reply->options.stream ? finish_stream : finish_whole)(reply);
    reply_free(reply);
}

static void write_head(struct openai_reply *reply)
{
    const struct openai_format *format = reply->format;
    char id[ID_BYTES];
    snprintf(id, sizeof id, "%s-%016" PRIx64, format->id_prefix, sampling_random_bits());
    write_open(&reply->head, NULL, '{');
    write_text(&reply->head, "id", id);
    write_text(&reply->head, "object", reply->options.stream ? format->chunk_object : format->object);
    write_integer(&reply->head, "created", time(NULL));
    write_text(&reply->head, "model", reply->model->names[0]);
}

static struct openai_reply *reply_new(const struct api_call *call, const struct openai_format *format,
                                      const struct openai_request *request)
{
    int choices = request->generation.choices;
    struct openai_reply *reply = memory_new(1, sizeof *reply + choices * sizeof *reply->choices);
    reply->choice_count = reply->unfinished = choices;
    reply->format = format;
    reply->model = call->model;
    reply->exchange = exchange_retain(call->exchange);
    reply->options = request->reply;
    reply->echoes_logprobs = !format->is_chat && request->reply.echo && request->reply.logprobs != ENGINE_NO_LOGPROBS;
    reply->skip_special_tokens = request->generation.output.skip_special_tokens;
    reply->stop_count = request->generation.output.stop_count;
    for (size_t i = 0; i < reply->stop_count; i++)
        reply->stops[i] = string_copy(request->stops[i]);
    write_head(reply);
    return reply;
}

static void collect_prompt(struct openai_choice *choice, const struct token_list *prompt, const struct buffer *echo)
{
    const struct openai_reply_options *options = &choice->reply->options;
    if (options->echo)
        buffer_append(&choice->echo, echo->data, echo->length);
    for (size_t i = 0; i < prompt->count && options->return_token_ids && has_prompt_fields(choice); i++)
        write_integer(&choice->prompt_token_ids, NULL, prompt->ids[i]);
    if (prompt->count)
        on_prompt_token(choice, prompt->ids[0], NULL);
}

bool openai_reply_start(const struct api_call *call, const struct openai_format *format,
                        const struct openai_request *request, const struct buffer *echo, struct error *err)
{
    struct openai_reply *reply = reply_new(call, format, request);
    struct generation_sink sinks[GENERATION_MAX_CHOICES];
    for (int i = 0; i < reply->choice_count; i++) {
        struct openai_choice *choice = &reply->choices[i];
        choice->reply = reply;
        collect_prompt(choice, &request->generation.prompt, echo);
        sinks[i] = (struct generation_sink){on_prompt_token, on_token, on_progress, choice};
    }

    struct generation_request generation = request->generation;
    generation.logprobs = request->reply.logprobs;
    generation.prompt_logprobs = request->reply.prompt_logprobs;
    if (reply->echoes_logprobs && generation.logprobs > generation.prompt_logprobs)
        generation.prompt_logprobs = generation.logprobs;

    if (!generator_submit(call->generator, &generation, sinks, call->exchange, err)) {
        reply_free(reply);
        return false;
    }
    if (request->reply.stream)
        exchange_open_stream(call->exchange);
    return true;
}
