#include "server/api/item_reply.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "server/api/json_writer.h"

void item_reply_open_event(struct item_reply *reply, const char *name)
{
    reply->event = name;
    write_open(&reply->out, NULL, '{');
    write_text(&reply->out, "type", name);
    if (reply->format->numbers_events)
        write_integer(&reply->out, "sequence_number", reply->events_sent);
}

void item_reply_send_event(struct item_reply *reply)
{
    write_close(&reply->out, '}');
    exchange_send_event(reply->exchange, reply->event, &reply->out);
    reply->events_sent++;
}

static void send_progress(struct item_reply *reply, const struct generation_progress *progress)
{
    if (!reply->events_sent)
        reply->format->send_start(reply, progress);
    for (struct output_piece piece; output_next(&progress->output, progress->finish, &reply->cursor, &piece);)
        reply->format->send_piece(reply, &piece, progress);
    if (progress->finish)
        reply->format->send_end(reply, progress);
}

static void on_progress(void *context, int choice, const struct generation_progress *progress)
{
    (void)choice;
    struct item_reply *reply = context;
    if (reply->stream)
        send_progress(reply, progress);
    else if (progress->finish)
        reply->format->write_whole(reply, NULL, progress);
}

static void on_finish(void *context, const struct usage *totals)
{
    (void)totals;
    struct item_reply *reply = context;
    if (reply->stream)
        exchange_finish_stream(reply->exchange);
    else
        exchange_reply(reply->exchange, HTTP_OK, HTTP_JSON, &reply->out);
}

static void on_failure(void *context, const struct error *error)
{
    struct item_reply *reply = context;
    if (!reply->stream) {
        api_send_error(reply->exchange, reply->format->dialect, error);
        return;
    }
    reply->format->send_failure(reply, error);
    exchange_finish_stream(reply->exchange);
}

static void release(void *context)
{
    struct item_reply *reply = context;
    buffer_free(&reply->out);
    buffer_free(&reply->head);
    cJSON_Delete(reply->notes);
    free(reply);
}

struct item_reply *item_reply_new(const struct api_call *call, const struct item_format *format,
                                  const struct api_request *request)
{
    const struct item_reply reply = {format, call->model, call->exchange, request->reply.stream,
                                     .id = exchange_id(call->exchange)};
    return memory_copy(&reply, 1, sizeof reply);
}

bool item_reply_start(struct item_reply *reply, const struct api_call *call, struct api_request *request,
                      struct error *err)
{
    static const struct generation_sink sink = {
        .progress = on_progress, .finish = on_finish, .fail = on_failure, .release = release};
    return api_call_generate(call, request, &sink, reply, reply->format->keep_alive, err);
}
