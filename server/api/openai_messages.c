#include "server/api/openai_messages.h"

#include <string.h>

#include "server/api/content.h"
#include "server/api/fields.h"

static const struct unsupported_field unsupported_in_request[] = {{"functions", "[]"}, {0}};
static const struct unsupported_field unsupported_in_message[] = {
    {"function_call", NULL}, {"audio", NULL}, {"partial", "false"}, {"prefix", "false"}, {0}};

/* Calls and tools alike hold their details under "function". */
static bool read_function(const cJSON *item, const cJSON **function, struct error *err)
{
    const char *type = "function";
    if (!field_text(item, "type", &type, err))
        return false;
    if (strcmp(type, "function") != 0)
        return error_set(err, ERROR_UNSUPPORTED, "the type '%.64s' is not supported yet; use 'function'", type);
    return field_require(item, "function", err) && field_object(item, "function", function, err);
}

static bool read_call(void *message, const cJSON *call, struct error *err)
{
    const cJSON *function = NULL;
    const char *id = NULL, *name = NULL;
    if (!field_text(call, "id", &id, err) || !read_function(call, &function, err) ||
        !field_required_text(function, "name", &name, err))
        return false;
    message_add_call(message, id, name, json_get(function, "arguments"));
    return true;
}

static bool read_message(void *conversation, const cJSON *item, struct error *err)
{
    const char *role_name = NULL, *reasoning = "", *reasoning_content = NULL, *tool_call_id = NULL;
    enum role role;
    if (!field_required_text(item, "role", &role_name, err) || !role_from_name(role_name, &role, err) ||
        !field_refuse_unsupported(item, unsupported_in_message, err) ||
        !field_text(item, "reasoning", &reasoning, err) ||
        !field_text(item, "reasoning_content", &reasoning_content, err) ||
        !field_text(item, "tool_call_id", &tool_call_id, err))
        return false;
    if (cJSON_GetArraySize(json_get(item, "images")))
        return error_set(err, ERROR_UNSUPPORTED, "images are not supported yet");

    struct message *message = conversation_add_message(conversation, role);
    message_add_reasoning(message, *reasoning ? reasoning : reasoning_content);
    message_set_tool_call_id(message, tool_call_id);
    return content_read(item, "content", buffer_append_text, &message->text, err) &&
           field_each(item, "tool_calls", read_call, message, err);
}

/* The template prints a tool whole, so a null, or a `cache_control` that moves about, would change the prompt. */
static cJSON *tool_to_show(const cJSON *function)
{
    cJSON *tool = cJSON_CreateObject();
    cJSON_AddStringToObject(tool, "type", "function");
    cJSON *given = cJSON_AddObjectToObject(tool, "function");
    for (const cJSON *member = function->child; member; member = member->next)
        if (!cJSON_IsNull(member) && strcmp(member->string, "cache_control") != 0)
            cJSON_AddItemToObject(given, member->string, cJSON_Duplicate(member, true));
    return tool;
}

static bool read_tool(void *conversation, const cJSON *item, struct error *err)
{
    const cJSON *function = NULL;
    struct declared_tool tool;
    if (!read_function(item, &function, err) || !content_read_tool(&tool, function, "parameters", err))
        return false;
    cJSON *shown = tool_to_show(function);
    conversation_add_tool(conversation, shown);
    cJSON_Delete(shown);
    return true;
}

static bool read_ending(struct conversation *conversation, const cJSON *body, struct error *err)
{
    if (!field_switch(body, "continue_final_message", &conversation->continues, err))
        return false;
    conversation->add_generation_prompt = !conversation->continues;
    if (!field_switch(body, "add_generation_prompt", &conversation->add_generation_prompt, err))
        return false;
    if (conversation->continues && conversation->add_generation_prompt)
        return error_set(err, ERROR_INVALID,
                         "'continue_final_message' and 'add_generation_prompt' cannot both be true");
    return true;
}

bool openai_read_conversation(struct api_request *request, const struct served_model *model, const cJSON *body,
                              struct error *err)
{
    struct conversation *conversation = &request->conversation;
    if (!field_refuse_unsupported(body, unsupported_in_request, err) || !field_require(body, "messages", err) ||
        !field_each(body, "messages", read_message, conversation, err))
        return false;
    if (conversation->message_count == 0)
        return error_set(err, ERROR_INVALID, "'messages' must not be empty");
    return field_each(body, "tools", read_tool, conversation, err) && read_ending(conversation, body, err) &&
           request_render(request, model, body, err);
}
