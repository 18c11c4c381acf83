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

static void collect_candidate(struct openai_reply *reply, int32_t token, float logprob, int rank)
{
    struct buffer *out = &reply->prompt_logprobs;
    char id[ID_BYTES];
    snprintf(id, sizeof id, "%" PRId32, token);
    write_open(out, id, '{');
    write_logprob(out, "logprob", logprob);
    write_integer(out, "rank", rank);
    openai_reply_write_label(reply, out, "decoded_token", token);
    write_close(out, '}');
}

/* The prompt's own token comes first, as in vLLM. */
static void collect_prompt_logprobs(struct openai_reply *reply, int32_t token, const struct engine_logprobs *logprobs)
{
    if (!logprobs) {
        write_null(&reply->prompt_logprobs, NULL);
        return;
    }
    write_open(&reply->prompt_logprobs, NULL, '{');
    collect_candidate(reply, token, logprobs->logprob, logprobs->rank);
    for (int i = 0; i < logprobs->top_count && i < reply->options.prompt_logprobs; i++)
        if (logprobs->top_tokens[i] != token)
            collect_candidate(reply, logprobs->top_tokens[i], logprobs->top_logprobs[i], i + 1);
    write_close(&reply->prompt_logprobs, '}');
}

static void on_prompt_token(void *context, int32_t token, const struct engine_logprobs *logprobs)
{
    struct openai_reply *reply = context;
    if (reply->options.prompt_logprobs != ENGINE_NO_LOGPROBS)
        collect_prompt_logprobs(reply, token, logprobs);
    if (reply->echoes_logprobs)
        reply->format->collect_logprobs(reply, token, logprobs);
}

static void on_token(void *context, int32_t token, const struct engine_logprobs *logprobs)
{
    struct openai_reply *reply = context;
    reply->in_output = true;
    if (reply->options.return_token_ids)
        write_integer(&reply->token_ids, NULL, token);
    if (logprobs)
        reply->format->collect_logprobs(reply, token, logprobs);
}

static void write_prompt_fields(struct openai_reply *reply)
{
    if (reply->prompt_logprobs.length)
        write_collected(&reply->out, "prompt_logprobs", &reply->prompt_logprobs);
    if (reply->prompt_token_ids.length)
        write_collected(&reply->out, "prompt_token_ids", &reply->prompt_token_ids);
}

static void write_finish(struct openai_reply *reply, const struct generation_progress *progress)
{
    struct buffer *out = &reply->out;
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

static void put_echo_first(struct openai_reply *reply, struct buffer *text)
{
    buffer_append(&reply->echo, text->data, text->length);
    buffer_free(text);
    *text = reply->echo;
    reply->echo = (struct buffer){0};
}

static void write_choice(struct openai_reply *reply, struct generation_progress *progress)
{
    struct buffer *out = &reply->out;
    if (reply->echo.length)
        put_echo_first(reply, &progress->delta.text);

    write_open(out, NULL, '{');
    write_integer(out, "index", 0);
    reply->format->write_choice(reply, &progress->delta, out);
    write_finish(reply, progress);
    if (reply->options.return_token_ids)
        write_collected(out, "token_ids", &reply->token_ids);
    if (!reply->format->is_chat)
        write_prompt_fields(reply);
    write_close(out, '}');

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
    if (reply->format->is_chat) {
        write_open(out, "completion_tokens_details", '{');
        write_integer(out, "reasoning_tokens", progress->reasoning_tokens);
        write_close(out, '}');
    }
    write_close(out, '}');
}

static void write_body(struct openai_reply *reply, struct generation_progress *progress, bool with_choice,
                       bool with_usage)
{
    struct buffer *out = &reply->out;
    buffer_append(out, reply->head.data, reply->head.length);
    write_open(out, "choices", '[');
    if (with_choice)
        write_choice(reply, progress);
    write_close(out, ']');
    write_prompt_fields(reply);
    if (with_usage)
        write_usage(reply, progress);
    write_close(out, '}');
}

static void send_event(struct openai_reply *reply)
{
    exchange_send_event(reply->exchange, reply->out.data, reply->out.length);
    buffer_truncate(&reply->out, 0);
    reply->begun = true;
}

static void send_chunk(struct openai_reply *reply, struct generation_progress *progress)
{
    write_body(reply, progress, true, reply->options.include_usage && reply->options.continuous_usage_stats);
    send_event(reply);
}

static void finish_stream(struct openai_reply *reply, struct generation_progress *progress)
{
    if (progress->end == END_ERROR) {
        openai_write_error(&reply->out, progress->error);
        send_event(reply);
    } else {
        send_chunk(reply, progress);
        if (reply->options.include_usage) {
            write_body(reply, progress, false, true);
            send_event(reply);
        }
    }
    buffer_append_text(&reply->out, "[DONE]");
    send_event(reply);
    exchange_finish_stream(reply->exchange);
}

static void finish_whole(struct openai_reply *reply, struct generation_progress *progress)
{
    if (progress->end == END_ERROR) {
        openai_send_error(reply->exchange, progress->error);
    } else {
        write_body(reply, progress, true, true);
        openai_send_json(reply->exchange, &reply->out);
    }
}

static void reply_free(struct openai_reply *reply)
{
    struct buffer *buffers[] = {
        &reply->head, &reply->out, &reply->echo, &reply->prompt_token_ids, &reply->token_ids, &reply->prompt_logprobs};
    for (size_t i = 0; i < sizeof buffers / sizeof(struct buffer *); i++)
        buffer_free(buffers[i]);
    for (size_t i = 0; i < OPENAI_LOGPROB_LISTS; i++)
        buffer_free(&reply->logprob_lists[i]);
    for (size_t i = 0; i < reply->stop_count; i++)
        free(reply->stops[i]);
    exchange_release(reply->exchange);
    free(reply);
}

/* Nothing is sent before the first token, not even the role: load tools take any chunk with a choice for a token. */
static void on_progress(void *context, struct generation_progress *progress)
{
    struct openai_reply *reply = context;
    if (!progress->ended) {
        if (reply->options.stream)
            send_chunk(reply, progress);
        return;
    }
    /* Only a client that has left cancels, and its exchange is finished already. */
    if (progress->end != END_CANCELLED)
        (reply->options.stream ? finish_stream : finish_whole)(reply, progress);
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
    struct openai_reply *reply = memory_new(1, sizeof *reply);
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

static void collect_prompt(struct openai_reply *reply, const struct token_list *prompt, const struct buffer *echo)
{
    if (reply->options.echo)
        buffer_append(&reply->echo, echo->data, echo->length);
    for (size_t i = 0; i < prompt->count && reply->options.return_token_ids; i++)
        write_integer(&reply->prompt_token_ids, NULL, prompt->ids[i]);
    if (prompt->count)
        on_prompt_token(reply, prompt->ids[0], NULL);
}

bool openai_reply_start(const struct api_call *call, const struct openai_format *format,
                        const struct openai_request *request, const struct buffer *echo, struct error *err)
{
    struct openai_reply *reply = reply_new(call, format, request);
    collect_prompt(reply, &request->generation.prompt, echo);

    struct generation_request generation = request->generation;
    generation.logprobs = request->reply.logprobs;
    generation.prompt_logprobs = request->reply.prompt_logprobs;
    if (reply->echoes_logprobs && generation.logprobs > generation.prompt_logprobs)
        generation.prompt_logprobs = generation.logprobs;

    const struct generation_sink sink = {on_prompt_token, on_token, on_progress, reply};
    if (!generator_submit(call->generator, &generation, &sink, call->exchange, err)) {
        reply_free(reply);
        return false;
    }
    if (request->reply.stream)
        exchange_open_stream(call->exchange);
    return true;
}
