#include "server/api/openai_messages.h"

#include <string.h>

#include "server/api/fields.h"

static const struct unsupported_field unsupported_in_request[] = {
    {"continue_final_message", "false"},
    {"reasoning_effort", NULL},
    {"reasoning", NULL},
    {"enable_thinking", NULL},
    {"chat_template", NULL},
    {"documents", "[]"},
    {"functions", "[]"},
    {0},
};

static const struct unsupported_field unsupported_in_message[] = {
    {"function_call", NULL}, {"audio", NULL}, {"images", "[]"}, {0}};

typedef bool item_reader(void *target, const cJSON *item, struct error *err);

/* Reads the member `name`, an array of objects, and puts the item's place before any error. */
static bool read_each(const cJSON *object, const char *name, item_reader *read, void *target, struct error *err)
{
    const cJSON *array = NULL;
    if (!field_array(object, name, &array, err))
        return false;
    size_t index = 0;
    for (const cJSON *item = array ? array->child : NULL; item; item = item->next, index++) {
        if (!cJSON_IsObject(item))
            return error_set(err, ERROR_INVALID, "'%s[%zu]' must be an object", name, index);
        if (!read(target, item, err))
            return error_wrap(err, "%s[%zu]", name, index);
    }
    return true;
}

static bool read_required_text(const cJSON *object, const char *name, const char **text, struct error *err)
{
    return field_require(object, name, err) && field_text(object, name, text, err);
}

static bool read_part(void *message, const cJSON *part, struct error *err)
{
    const char *type = "text", *text = NULL;
    if (!field_text(part, "type", &type, err))
        return false;
    if (strstr(type, "image") || json_get(part, "image_url"))
        return error_set(err, ERROR_UNSUPPORTED, "images are not supported yet");

    bool is_refusal = strcmp(type, "refusal") == 0;
    if (!is_refusal && strcmp(type, "text") != 0 && strcmp(type, "input_text") != 0 && strcmp(type, "output_text") != 0)
        return error_set(err, ERROR_UNSUPPORTED, "content of type '%s' is not supported yet", type);
    if (!read_required_text(part, is_refusal ? "refusal" : "text", &text, err))
        return false;
    message_add_text(message, text);
    return true;
}

static bool read_content(struct message *message, const cJSON *item, struct error *err)
{
    const cJSON *content = json_get(item, "content");
    if (cJSON_IsArray(content))
        return read_each(item, "content", read_part, message, err);
    if (cJSON_IsString(content))
        message_add_text(message, content->valuestring);
    else if (content)
        return error_set(err, ERROR_INVALID, "'content' must be a string or an array of parts");
    return true;
}

/* Calls and tools alike hold their details under "function". */
static bool read_function(const cJSON *item, const cJSON **function, const char **name, struct error *err)
{
    const char *type = "function";
    if (!field_text(item, "type", &type, err))
        return false;
    if (strcmp(type, "function") != 0)
        return error_set(err, ERROR_UNSUPPORTED, "the type '%s' is not supported yet; use 'function'", type);
    return field_require(item, "function", err) && field_object(item, "function", function, err) &&
           read_required_text(*function, "name", name, err);
}

static bool read_call(void *message, const cJSON *call, struct error *err)
{
    const cJSON *function = NULL;
    const char *id = NULL, *name = NULL;
    return field_text(call, "id", &id, err) && read_function(call, &function, &name, err) &&
           message_add_call(message, id, name, json_get(function, "arguments"), err);
}

static bool read_message(void *conversation, const cJSON *item, struct error *err)
{
    const char *role_name = NULL, *reasoning = NULL, *tool_call_id = NULL;
    enum role role;
    if (!read_required_text(item, "role", &role_name, err) || !role_from_name(role_name, &role, err) ||
        !field_refuse_unsupported(item, unsupported_in_message, err) ||
        !field_text(item, "reasoning_content", &reasoning, err) || !field_text(item, "reasoning", &reasoning, err) ||
        !field_text(item, "tool_call_id", &tool_call_id, err))
        return false;

    struct message *message = conversation_add_message(conversation, role);
    message_set_reasoning(message, reasoning);
    message_set_tool_call_id(message, tool_call_id);
    return read_content(message, item, err) && read_each(item, "tool_calls", read_call, message, err);
}

static bool read_tool(void *conversation, const cJSON *tool, struct error *err)
{
    const cJSON *function = NULL;
    const char *name = NULL;
    if (!read_function(tool, &function, &name, err))
        return false;
    conversation_add_tool(conversation, tool);
    return true;
}

static bool read_template_kwargs(struct conversation *conversation, const cJSON *body, struct error *err)
{
    const cJSON *kwargs = NULL;
    if (!field_object(body, "chat_template_kwargs", &kwargs, err))
        return false;
    for (const cJSON *kwarg = kwargs ? kwargs->child : NULL; kwarg; kwarg = kwarg->next)
        if (!cJSON_IsNull(kwarg))
            conversation_set_kwarg(conversation, kwarg->string, kwarg);
    return true;
}

bool openai_read_conversation(struct conversation *conversation, const cJSON *body, struct error *err)
{
    *conversation = (struct conversation){.add_generation_prompt = true};
    if (!field_refuse_unsupported(body, unsupported_in_request, err) || !field_require(body, "messages", err) ||
        !read_each(body, "messages", read_message, conversation, err))
        return false;
    if (conversation->message_count == 0)
        return error_set(err, ERROR_INVALID, "'messages' must not be empty");
    return read_each(body, "tools", read_tool, conversation, err) && read_template_kwargs(conversation, body, err) &&
           field_switch(body, "add_generation_prompt", &conversation->add_generation_prompt, err);
}
