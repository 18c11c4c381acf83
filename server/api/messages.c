/* The reply to Anthropic's POST /v1/messages: each part of the output is a content block. A worker starts it; from then
 * on it belongs to the event thread. */
#include "server/api/item_reply.h"
#include "server/api/json_writer.h"
#include "server/api/messages_request.h"

static const struct {
    const char *block, *delta, *member;
} kinds[] = {
    [OUTPUT_REASONING] = {"thinking", "thinking_delta", "thinking"},
    [OUTPUT_TEXT] = {"text", "text_delta", "text"},
    [OUTPUT_CALL] = {"tool_use", "input_json_delta", "partial_json"},
};

/* A call that was cut off has the arguments that are whole. */
static void write_input(struct buffer *out, const struct output_part *call)
{
    write_literal(out, "input", "");
    buffer_append(out, call->text.data, call->settled);
    write_close(out, '}');
}

/* Nothing checks a signature, but clients drop reasoning that has none. */
static void write_signature(struct item_reply *reply)
{
    write_id(&reply->out, "signature", "deltad", reply->id);
}

/* A stream's block starts with nothing in it. */
static void write_block(struct item_reply *reply, const char *key, const struct output_part *part, size_t index)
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

static void write_message(struct item_reply *reply, const char *key, const struct generation_progress *progress)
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

static void open_block_event(struct item_reply *reply, const char *name, const struct output_piece *piece)
{
    item_reply_open_event(reply, name);
    write_integer(&reply->out, "index", (int64_t)piece->index);
}

static void open_delta(struct item_reply *reply, const char *type, const struct output_piece *piece)
{
    open_block_event(reply, "content_block_delta", piece);
    write_open(&reply->out, "delta", '{');
    write_text(&reply->out, "type", type);
}

static void send_delta(struct item_reply *reply)
{
    write_close(&reply->out, '}');
    item_reply_send_event(reply);
}

static void send_piece(struct item_reply *reply, const struct output_piece *piece,
                       const struct generation_progress *progress)
{
    (void)progress;
    enum output_kind kind = piece->part->kind;
    if (piece->begins) {
        open_block_event(reply, "content_block_start", piece);
        write_block(reply, "content_block", piece->part, piece->index);
        item_reply_send_event(reply);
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
        item_reply_send_event(reply);
    }
}

static void send_start(struct item_reply *reply, const struct generation_progress *progress)
{
    const struct usage input = {progress->usage.prompt_tokens, .cached_tokens = progress->usage.cached_tokens};
    item_reply_open_event(reply, "message_start");
    write_message(reply, "message", &(struct generation_progress){.usage = input});
    item_reply_send_event(reply);
}

static void send_end(struct item_reply *reply, const struct generation_progress *progress)
{
    item_reply_open_event(reply, "message_delta");
    write_open(&reply->out, "delta", '{');
    write_stop(&reply->out, progress);
    write_close(&reply->out, '}');
    write_usage(&reply->out, &progress->usage);
    item_reply_send_event(reply);
    item_reply_open_event(reply, "message_stop");
    item_reply_send_event(reply);
}

static void send_failure(struct item_reply *reply, const struct error *error)
{
    api_write_error(&reply->out, DIALECT_ANTHROPIC, error);
    exchange_send_event(reply->exchange, "error", &reply->out);
}

static const struct item_format format = {
    .dialect = DIALECT_ANTHROPIC,
    .keep_alive = "event: ping\ndata: {\"type\":\"ping\"}\n\n",
    .write_whole = write_message,
    .send_start = send_start,
    .send_piece = send_piece,
    .send_end = send_end,
    .send_failure = send_failure,
};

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
    if (!json_get(call->body, "thread"))
        return item_reply_start(item_reply_new(call, &format, request), call, request, err);
    refuse_thread(call->exchange);
    return true;
}

const struct api_route route_messages = {messages_read, answer};
