/* The reply to POST /v1/responses: each part of the output is an item. A worker starts it; from then on it belongs to
 * the event thread. The reply's `head` is the start of a response object, with the members that never change, and the
 * keys of its `notes` are the request's namespaces. */
#include <string.h>

#include "server/api/item_reply.h"
#include "server/api/json_writer.h"
#include "server/api/responses_request.h"

struct item_kind {
    const char *type, *id_prefix;
    const char *content_type; /* NULL if the text stands in the item itself */
    const char *member;       /* that holds the text */
    const char *delta_event, *done_event;
};

static const struct item_kind forms[] = {
    [OUTPUT_REASONING] = {"reasoning", "rs_", "reasoning_text", "text", "response.reasoning_text.delta",
                          "response.reasoning_text.done"},
    [OUTPUT_TEXT] = {"message", "msg_", "output_text", "text", "response.output_text.delta",
                     "response.output_text.done"},
    [OUTPUT_CALL] = {"function_call", "fc_", NULL, "arguments", "response.function_call_arguments.delta",
                     "response.function_call_arguments.done"},
};

static const struct item_kind custom_call_form = {"custom_tool_call",
                                                  "ctc_",
                                                  NULL,
                                                  "input",
                                                  "response.custom_tool_call_input.delta",
                                                  "response.custom_tool_call_input.done"};

static const struct item_kind *form_of(const struct output_part *part)
{
    return part->custom ? &custom_call_form : &forms[part->kind];
}

static void write_content(struct buffer *out, const char *key, const struct output_part *part, size_t length)
{
    write_open(out, key, '{');
    write_text(out, "type", form_of(part)->content_type);
    write_bytes(out, "text", part->text.data, length);
    if (part->kind == OUTPUT_TEXT) {
        write_literal(out, "annotations", "[]");
        write_literal(out, "logprobs", "[]");
    }
    write_close(out, '}');
}

static void write_tool_name(struct item_reply *reply, const char *name)
{
    const cJSON *space;
    cJSON_ArrayForEach(space, reply->notes) {
        size_t length = strlen(space->string);
        if (strncmp(name, space->string, length) == 0 && name[length] == *RESPONSES_NAMESPACE_JOINT) {
            write_text(&reply->out, "namespace", space->string);
            name += length + 1;
            break;
        }
    }
    write_text(&reply->out, "name", name);
}

/* `status` is NULL for an item that is only starting, and so has nothing in it. */
static void write_item(struct item_reply *reply, const char *key, const struct output_part *part, size_t index,
                       const char *status)
{
    struct buffer *out = &reply->out;
    const struct item_kind *form = form_of(part);
    write_open(out, key, '{');
    write_id(out, "id", form->id_prefix, reply->id + index);
    write_text(out, "type", form->type);
    write_text(out, "status", status ? status : "in_progress");
    if (part->kind == OUTPUT_CALL) {
        write_id(out, "call_id", "call_", reply->id + index);
        write_tool_name(reply, part->name);
        write_bytes(out, form->member, part->text.data, status ? part->text.length : 0);
    } else {
        if (part->kind == OUTPUT_TEXT)
            write_text(out, "role", "assistant");
        else
            write_literal(out, "summary", "[]");
        write_open(out, "content", '[');
        if (status)
            write_content(out, NULL, part, part->text.length);
        write_close(out, ']');
    }
    write_close(out, '}');
}

static const char *item_status(const struct generation_progress *progress, size_t index)
{
    bool is_last = index + 1 == progress->output.count;
    return progress->finish == FINISH_LENGTH && is_last && !progress->output.parts[index].whole ? "incomplete"
                                                                                                : "completed";
}

static void write_usage(struct buffer *out, const struct usage *usage)
{
    write_open(out, "usage", '{');
    write_integer(out, "input_tokens", usage->prompt_tokens);
    write_open(out, "input_tokens_details", '{');
    write_integer(out, "cached_tokens", usage->cached_tokens);
    write_integer(out, "cache_write_tokens", 0);
    write_close(out, '}');
    write_integer(out, "output_tokens", usage->output_tokens);
    write_open(out, "output_tokens_details", '{');
    write_integer(out, "reasoning_tokens", usage->reasoning_tokens);
    write_close(out, '}');
    write_integer(out, "total_tokens", usage->prompt_tokens + usage->output_tokens);
    write_close(out, '}');
}

static void open_response(struct item_reply *reply, const char *key, const char *status)
{
    write_literal(&reply->out, key, reply->head.data);
    write_text(&reply->out, "status", status);
}

static void write_final_response(struct item_reply *reply, const char *key, const struct generation_progress *progress)
{
    struct buffer *out = &reply->out;
    bool cut_off = progress->finish == FINISH_LENGTH;
    open_response(reply, key, cut_off ? "incomplete" : "completed");
    write_null(out, "error");
    write_literal(out, "incomplete_details", cut_off ? "{\"reason\":\"max_output_tokens\"}" : "null");
    write_open(out, "output", '[');
    for (size_t i = 0; i < progress->output.count; i++)
        write_item(reply, NULL, &progress->output.parts[i], i, item_status(progress, i));
    write_close(out, ']');
    write_usage(out, &progress->usage);
    if (progress->unanswered)
        write_switch(out, "unanswered", true);
    write_close(out, '}');
}

/* An event that carries the response with no output. `error` may be NULL. */
static void send_state(struct item_reply *reply, const char *name, const struct error *error)
{
    struct buffer *out = &reply->out;
    item_reply_open_event(reply, name);
    open_response(reply, "response", error ? "failed" : "in_progress");
    if (error) {
        write_open(out, "error", '{');
        write_text(out, "code", error->kind == ERROR_INVALID ? "invalid_prompt" : "server_error");
        write_text(out, "message", error->message);
        write_close(out, '}');
    } else {
        write_null(out, "error");
    }
    write_null(out, "incomplete_details");
    write_literal(out, "output", "[]");
    write_null(out, "usage");
    write_close(out, '}');
    item_reply_send_event(reply);
}

static void send_start(struct item_reply *reply, const struct generation_progress *progress)
{
    (void)progress;
    send_state(reply, "response.created", NULL);
    send_state(reply, "response.in_progress", NULL);
}

static void send_item(struct item_reply *reply, const char *name, const struct output_piece *piece, const char *status)
{
    item_reply_open_event(reply, name);
    write_integer(&reply->out, "output_index", (int64_t)piece->index);
    write_item(reply, "item", piece->part, piece->index, status);
    item_reply_send_event(reply);
}

static void open_event_in_item(struct item_reply *reply, const char *name, const struct output_piece *piece)
{
    const struct item_kind *form = form_of(piece->part);
    item_reply_open_event(reply, name);
    write_id(&reply->out, "item_id", form->id_prefix, reply->id + piece->index);
    write_integer(&reply->out, "output_index", (int64_t)piece->index);
    if (form->content_type)
        write_integer(&reply->out, "content_index", 0);
}

static void send_content(struct item_reply *reply, const char *name, const struct output_piece *piece, size_t length)
{
    if (!form_of(piece->part)->content_type)
        return;
    open_event_in_item(reply, name, piece);
    write_content(&reply->out, "part", piece->part, length);
    item_reply_send_event(reply);
}

/* What is new, or else all of it. */
static void send_text(struct item_reply *reply, const struct output_piece *piece, bool done)
{
    const struct item_kind *form = form_of(piece->part);
    open_event_in_item(reply, done ? form->done_event : form->delta_event, piece);
    if (done)
        write_buffer(&reply->out, form->member, &piece->part->text);
    else
        write_bytes(&reply->out, "delta", piece->bytes, piece->length);
    if (done && piece->part->kind == OUTPUT_CALL)
        write_tool_name(reply, piece->part->name);
    if (piece->part->kind == OUTPUT_TEXT)
        write_literal(&reply->out, "logprobs", "[]");
    item_reply_send_event(reply);
}

static void send_piece(struct item_reply *reply, const struct output_piece *piece,
                       const struct generation_progress *progress)
{
    if (piece->begins) {
        send_item(reply, "response.output_item.added", piece, NULL);
        send_content(reply, "response.content_part.added", piece, 0);
    }
    if (piece->length)
        send_text(reply, piece, false);
    if (piece->ends) {
        send_text(reply, piece, true);
        send_content(reply, "response.content_part.done", piece, piece->part->text.length);
        send_item(reply, "response.output_item.done", piece, item_status(progress, piece->index));
    }
}

static void send_end(struct item_reply *reply, const struct generation_progress *progress)
{
    item_reply_open_event(reply, progress->finish == FINISH_LENGTH ? "response.incomplete" : "response.completed");
    write_final_response(reply, "response", progress);
    item_reply_send_event(reply);
}

static void send_failure(struct item_reply *reply, const struct error *error)
{
    if (!reply->events_sent)
        send_start(reply, NULL);
    send_state(reply, "response.failed", error);
}

static const struct item_format format = {
    .dialect = DIALECT_OPENAI,
    .keep_alive = SSE_KEEP_ALIVE,
    .numbers_events = true,
    .write_whole = write_final_response,
    .send_start = send_start,
    .send_piece = send_piece,
    .send_end = send_end,
    .send_failure = send_failure,
};

/* A response repeats only what is in force. */
static void prune_tools(cJSON *tools)
{
    for (cJSON *tool = tools ? tools->child : NULL, *next; tool; tool = next) {
        next = tool->next;
        if (responses_tool_is_left_out(tool))
            cJSON_Delete(cJSON_DetachItemViaPointer(tools, tool));
        else if (responses_format_is_only_shown(tool))
            cJSON_DeleteItemFromObjectCaseSensitive(tool, "format");
        else if (json_has_text(tool, "type", "namespace"))
            prune_tools(cJSON_GetObjectItemCaseSensitive(tool, "tools"));
    }
}

static void take_tools(struct item_reply *reply, const cJSON *given)
{
    cJSON *tools = given ? cJSON_Duplicate(given, true) : cJSON_CreateArray();
    prune_tools(tools);
    write_node(&reply->head, "tools", tools);

    reply->notes = cJSON_CreateObject();
    for (const cJSON *tool = tools->child; tool; tool = tool->next)
        if (json_has_text(tool, "type", "namespace"))
            cJSON_AddTrueToObject(reply->notes, json_get_string(tool, "name"));
    cJSON_Delete(tools);
}

static void write_head(struct item_reply *reply, const struct api_call *call)
{
    /* The request's fields that a response repeats, and what stands for one that was not given. */
    static const char *const repeated[][2] = {
        {"instructions", "null"},    {"max_output_tokens", "null"},
        {"metadata", "{}"},          {"parallel_tool_calls", "true"},
        {"reasoning", "null"},       {"temperature", "null"},
        {"top_p", "null"},           {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"tool_choice", "\"auto\""},
    };
    struct buffer *head = &reply->head;
    write_open(head, NULL, '{');
    write_id(head, "id", "resp_", reply->id);
    write_text(head, "object", "response");
    write_integer(head, "created_at", time(NULL));
    write_text(head, "model", call->model->names[0]);
    write_switch(head, "store", false);
    for (size_t i = 0; i < sizeof repeated / sizeof *repeated; i++) {
        const cJSON *given = json_get(call->body, repeated[i][0]);
        if (given)
            write_node(head, repeated[i][0], given);
        else
            write_literal(head, repeated[i][0], repeated[i][1]);
    }
    take_tools(reply, json_get(call->body, "tools"));
}

static bool answer(const struct api_call *call, struct api_request *request, struct error *err)
{
    struct item_reply *reply = item_reply_new(call, &format, request);
    write_head(reply, call);
    return item_reply_start(reply, call, request, err);
}

const struct api_route route_responses = {responses_read, answer};
