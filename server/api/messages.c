/* The reply to Anthropic's POST /v1/messages: each part of the output is a content block. A worker starts it; from then
 * on it belongs to the event thread. */
#include <stdlib.h>

#include "engine/base/memory.h"
#include "server/api/errors.h"
#include "server/api/json_writer.h"
#include "server/api/messages_request.h"
#include "server/api/routes.h"
#include "server/api/sampling.h"

static const char ping[] = "event: ping\ndata: {\"type\":\"ping\"}\n\n";

static const struct {
    const char *block, *delta, *member;
} kinds[] = {
    [OUTPUT_REASONING] = {"thinking", "thinking_delta", "thinking"},
    [OUTPUT_TEXT] = {"text", "text_delta", "text"},
    [OUTPUT_CALL] = {"tool_use", "input_json_delta", "partial_json"},
};

struct reply {
    const struct served_model *model;
    struct exchange *exchange;
    bool stream, begun;
    uint64_t id; /* a block's is this plus its index */
    struct output_cursor cursor;
    const char *event; /* the name of the one that is being written */
    struct buffer out;
};

static void open_event(struct reply *reply, const char *name)
{
    reply->event = name;
    write_open(&reply->out, NULL, '{');
    write_text(&reply->out, "type", name);
}

static void send_event(struct reply *reply)
{
    write_close(&reply->out, '}');
    exchange_send_event(reply->exchange, reply->event, &reply->out);
}

/* A call that was cut off has the arguments that are whole. */
static void write_input(struct buffer *out, const struct output_part *call)
{
    write_literal(out, "input", "");
    buffer_append(out, call->text.data, call->settled);
    write_close(out, '}');
}

/* Nothing checks a signature, but clients drop reasoning that has none. */
static void write_signature(struct reply *reply)
{
    write_id(&reply->out, "signature", "deltad", reply->id);
}

/* A stream's block starts with nothing in it. */
static void write_block(struct reply *reply, const char *key, const struct output_part *part, size_t index)
{
    struct buffer *out = &reply->out;
    write_open(out, key, '{');
    write_text(out, "type", kinds[part->kind].block);
    if (part->kind == OUTPUT_CALL) {
        write_id(out, "id", "toolu_", reply->id + index);
        write_text(out, "name", part->name);
        if (reply->stream)
            write_literal(out, "input", "{}");
        else
            write_input(out, part);
    } else {
        write_bytes(out, kinds[part->kind].member, part->text.data, reply->stream ? 0 : part->text.length);
    }
    if (part->kind == OUTPUT_REASONING && reply->stream)
        write_text(out, "signature", "");
    else if (part->kind == OUTPUT_REASONING)
        write_signature(reply);
    write_close(out, '}');
}

static void write_stop(struct buffer *out, const struct generation_progress *progress)
{
    static const char *const reasons[] = {[FINISH_NOT_YET] = NULL,
                                          [FINISH_STOP] = "end_turn",
                                          [FINISH_CALLS] = "tool_use",
                                          [FINISH_LENGTH] = "max_tokens"};
    const char *stop = progress->finish == FINISH_STOP ? progress->stop_string : NULL;
    write_text(out, "stop_reason", stop ? "stop_sequence" : reasons[progress->finish]);
    write_held(out, "stop_sequence", stop);
    if (progress->unanswered)
        write_switch(out, "unanswered", true);
}

/* Here the cached tokens are no part of the input's. */
static void write_usage(struct buffer *out, const struct usage *usage)
{
    write_open(out, "usage", '{');
    write_integer(out, "input_tokens", usage->prompt_tokens - usage->cached_tokens);
    write_integer(out, "cache_creation_input_tokens", 0);
    write_integer(out, "cache_read_input_tokens", usage->cached_tokens);
    write_integer(out, "output_tokens", usage->output_tokens);
    write_close(out, '}');
}

static void write_message(struct reply *reply, const char *key, const struct generation_progress *progress)
{
    struct buffer *out = &reply->out;
    write_open(out, key, '{');
    write_id(out, "id", "msg_", reply->id);
    write_text(out, "type", "message");
    write_text(out, "role", "assistant");
    write_text(out, "model", reply->model->names[0]);
    write_open(out, "content", '[');
    for (size_t i = 0; i < progress->output.count; i++)
        write_block(reply, NULL, &progress->output.parts[i], i);
    write_close(out, ']');
    write_stop(out, progress);
    write_usage(out, &progress->usage);
    write_close(out, '}');
}

static void open_block_event(struct reply *reply, const char *name, const struct output_piece *piece)
{
    open_event(reply, name);
    write_integer(&reply->out, "index", (int64_t)piece->index);
}

static void open_delta(struct reply *reply, const char *type, const struct output_piece *piece)
{
    open_block_event(reply, "content_block_delta", piece);
    write_open(&reply->out, "delta", '{');
    write_text(&reply->out, "type", type);
}

static void send_delta(struct reply *reply)
{
    write_close(&reply->out, '}');
    send_event(reply);
}

static void send_piece(struct reply *reply, const struct output_piece *piece)
{
    enum output_kind kind = piece->part->kind;
    if (piece->begins) {
        open_block_event(reply, "content_block_start", piece);
        write_block(reply, "content_block", piece->part, piece->index);
        send_event(reply);
    }
    if (piece->length) {
        open_delta(reply, kinds[kind].delta, piece);
        write_bytes(&reply->out, kinds[kind].member, piece->bytes, piece->length);
        send_delta(reply);
    }
    if (piece->ends && kind == OUTPUT_REASONING) {
        open_delta(reply, "signature_delta", piece);
        write_signature(reply);
        send_delta(reply);
    }
    if (piece->ends) {
        open_block_event(reply, "content_block_stop", piece);
        send_event(reply);
    }
}

/* The message starts with its first token, when it is known how much of the prompt was cached. */
static void send_progress(struct reply *reply, const struct generation_progress *progress)
{
    if (!reply->begun) {
        reply->begun = true;
        open_event(reply, "message_start");
        const struct usage input = {progress->usage.prompt_tokens, .cached_tokens = progress->usage.cached_tokens};
        write_message(reply, "message", &(struct generation_progress){.usage = input});
        send_event(reply);
    }
    for (struct output_piece piece; output_next(&progress->output, progress->finish, &reply->cursor, &piece);)
        send_piece(reply, &piece);
    if (!progress->finish)
        return;
    open_event(reply, "message_delta");
    write_open(&reply->out, "delta", '{');
    write_stop(&reply->out, progress);
    write_close(&reply->out, '}');
    write_usage(&reply->out, &progress->usage);
    send_event(reply);
}

static void on_progress(void *context, int choice, const struct generation_progress *progress)
{
    (void)choice;
    struct reply *reply = context;
    if (reply->stream)
        send_progress(reply, progress);
    else if (progress->finish)
        write_message(reply, NULL, progress);
}

static void on_finish(void *context, const struct usage *totals)
{
    (void)totals;
    struct reply *reply = context;
    if (!reply->stream) {
        exchange_reply(reply->exchange, HTTP_OK, HTTP_JSON, &reply->out);
        return;
    }
    open_event(reply, "message_stop");
    send_event(reply);
    exchange_finish_stream(reply->exchange);
}

static void on_failure(void *context, const struct error *error)
{
    struct reply *reply = context;
    if (!reply->stream) {
        api_send_error(reply->exchange, DIALECT_ANTHROPIC, error);
        return;
    }
    api_write_error(&reply->out, DIALECT_ANTHROPIC, error);
    exchange_send_event(reply->exchange, "error", &reply->out);
    exchange_finish_stream(reply->exchange);
}

static void release(void *context)
{
    struct reply *reply = context;
    buffer_free(&reply->out);
    free(reply);
}

/* The official clients' helpers ask for a thread, and on this code go on without one. */
static void refuse_thread(struct exchange *exchange)
{
    struct buffer body = {0};
    buffer_append_text(&body, "{\"type\":\"error\",\"error\":{\"type\":\"invalid_request_error\","
                              "\"message\":\"'thread' is not supported, as nothing is stored; send the whole history\","
                              "\"details\":{\"error_code\":\"thread_unsupported_request\"}}}");
    exchange_reply(exchange, HTTP_BAD_REQUEST, HTTP_JSON, &body);
}

static bool answer(const struct api_call *call, struct api_request *request, struct error *err)
{
    static const struct generation_sink sink = {
        .progress = on_progress, .finish = on_finish, .fail = on_failure, .release = release};
    if (json_get(call->body, "thread")) {
        refuse_thread(call->exchange);
        return true;
    }
    struct reply *reply = memory_new(1, sizeof *reply);
    *reply = (struct reply){call->model, call->exchange, request->reply.stream, .id = sampling_random_bits()};
    return api_call_generate(call, request, &sink, reply, ping, err);
}

const struct api_route route_messages = {messages_read, answer};
