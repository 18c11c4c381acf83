/* Renders one request for each line of standard input, and answers each with a line.
 *
 *   {"template": ..., "variables": {...}}                               runs the Jinja engine alone
 *   {"folder": ..., "choice": ..., "messages": [...], "tools": [...],
 *    "kwargs": {...}, "add_generation_prompt": ...}                     goes through a conversation
 *   {"folder": ..., "choice": ..., "route": ..., "body": {...}}         goes through a route's reader
 *
 * The answer is {"text": ...}, from a route with "tokens" too, or {"error": ..., "unsupported": ...}. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "server/api/routes.h"
#include "server/chat/jinja/jinja.h"
#include "server/chat/prompt.h"

static bool render_template(const cJSON *request, struct buffer *text, struct error *err)
{
    struct buffer source = {0};
    json_append_string(&source, json_get_string(request, "template"));
    struct jinja_template *parsed = jinja_parse(buffer_text(&source), source.length, err);
    buffer_free(&source);
    bool rendered = parsed && jinja_render(parsed, json_get(request, "variables"), text, err);
    jinja_free(parsed);
    return rendered;
}

static bool add_message(struct conversation *conversation, const cJSON *given, struct error *err)
{
    enum role role;
    if (!role_from_name(json_get_string(given, "role"), &role, err))
        return false;
    struct message *message = conversation_add_message(conversation, role);
    message_add_text(message, json_get_string(given, "content"));
    message_add_reasoning(message, json_get_string(given, "reasoning_content"));
    message_set_tool_call_id(message, json_get_string(given, "tool_call_id"));
    const cJSON *call, *calls = json_get(given, "tool_calls");
    cJSON_ArrayForEach(call, calls) {
        const cJSON *function = json_get(call, "function");
        message_add_call(message, json_get_string(call, "id"), json_get_string(function, "name"),
                         json_get(function, "arguments"));
    }
    return true;
}

static bool read_conversation(struct conversation *conversation, const cJSON *request, struct error *err)
{
    const cJSON *item, *tools = json_get(request, "tools"), *kwargs = json_get(request, "kwargs");
    const cJSON *messages = json_get(request, "messages");
    conversation->add_generation_prompt = cJSON_IsTrue(json_get(request, "add_generation_prompt"));
    cJSON_ArrayForEach(item, tools)
        conversation_add_tool(conversation, item);
    cJSON_ArrayForEach(item, kwargs)
        conversation_set_kwarg(conversation, item->string, item);
    cJSON_ArrayForEach(item, messages)
        if (!add_message(conversation, item, err))
            return false;
    return true;
}

static bool render_conversation(const cJSON *request, struct buffer *text, struct error *err)
{
    struct conversation conversation = {0};
    struct chat_template *chat_template =
        chat_template_open(json_get_string(request, "folder"), json_get_string(request, "choice"), err);
    bool rendered = chat_template && read_conversation(&conversation, request, err) &&
                    chat_template_render(chat_template, &conversation, text, err);
    conversation_free(&conversation);
    chat_template_close(chat_template);
    return rendered;
}

static const struct api_route *route_of(const cJSON *request)
{
    if (json_has_text(request, "route", "messages"))
        return &route_messages;
    return json_has_text(request, "route", "responses") ? &route_responses : &route_chat_completions;
}

static bool render_body(const cJSON *request, struct buffer *text, cJSON *reply, struct error *err)
{
    const struct served_model_options options = {
        .chat_template = json_get_string(request, "choice"),
        .engine = {.folder = json_get_string(request, "folder"), .max_model_len = INT32_MAX},
    };
    struct served_model *model = served_model_open_text(&options, err);
    if (!model)
        return false;
    struct api_request read;
    request_init(&read, model);
    bool rendered = route_of(request)->read(&read, model, json_get(request, "body"), err);
    if (rendered) {
        const struct token_list *prompt = read.generation.prompts;
        served_model_decode(model, prompt, text);
        cJSON_AddItemToObject(reply, "tokens", cJSON_CreateIntArray(prompt->ids, (int)prompt->count));
    }
    request_free(&read);
    served_model_close(model);
    return rendered;
}

static bool render(const cJSON *request, struct buffer *text, cJSON *reply, struct error *err)
{
    if (json_get(request, "route"))
        return render_body(request, text, reply, err);
    return (json_get(request, "template") ? render_template : render_conversation)(request, text, err);
}

static void answer(const cJSON *request)
{
    struct error err = {0};
    struct buffer text = {0}, line = {0};
    cJSON *reply = cJSON_CreateObject();
    if (render(request, &text, reply, &err)) {
        cJSON_AddItemToObject(reply, "text", json_new_string(buffer_text(&text), text.length));
    } else {
        cJSON_AddStringToObject(reply, "error", err.message);
        cJSON_AddBoolToObject(reply, "unsupported", err.kind == ERROR_UNSUPPORTED);
    }
    json_print(&line, reply, JSON_COMPACT);
    puts(buffer_text(&line));
    fflush(stdout);
    cJSON_Delete(reply);
    buffer_free(&text);
    buffer_free(&line);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    struct error err = {0};
    for (ssize_t length; !err.kind && (length = getline(&line, &capacity, stdin)) > 0;) {
        cJSON *request = json_parse(line, (size_t)length, &err);
        if (request)
            answer(request);
        else
            fprintf(stderr, "%s\n", err.message);
        cJSON_Delete(request);
    }
    free(line);
    return err.kind ? EXIT_FAILURE : EXIT_SUCCESS;
}
