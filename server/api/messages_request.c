#include "server/api/messages_request.h"

#include <string.h>

#include "server/api/content.h"
#include "server/api/fields.h"

static const struct unsupported_field unsupported[] = {
    {"mcp_servers", "[]"}, {"container", NULL}, {"compaction", NULL}, {"resumption", "{\"type\":\"disabled\"}"}, {0}};

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Claude Code opens its system text with a line that differs in every request, and so would defeat the cache. */
static void append_system_text(struct buffer *out, const char *text)
{
    if (starts_with(text, "x-anthropic-billing-header:")) {
        text += strcspn(text, "\n");
        text += strspn(text, "\n");
    }
    paragraph_append(out, text);
}

static bool read_system(struct conversation *conversation, const cJSON *object, const char *name, struct error *err)
{
    struct buffer text = {0};
    bool read = content_read(object, name, append_system_text, &text, err);
    if (text.length)
        message_add_text(conversation_add_message(conversation, ROLE_SYSTEM), text.data);
    buffer_free(&text);
    return read;
}

/* In this format, messages of one role that follow each other are one turn. */
static struct message *turn_of(struct conversation *conversation, enum role role)
{
    struct message *last = conversation_last_message(conversation, role);
    return last ? last : conversation_add_message(conversation, role);
}

static bool read_tool_result(struct conversation *conversation, const cJSON *block, struct error *err)
{
    const char *id = NULL;
    bool is_error = false;
    if (!field_text(block, "tool_use_id", &id, err) || !field_switch(block, "is_error", &is_error, err))
        return false;
    struct message *result = conversation_add_message(conversation, ROLE_TOOL);
    message_set_tool_call_id(result, id);
    if (is_error)
        message_add_text(result, "The call failed.");
    return content_read(block, "content", paragraph_append, &result->text, err);
}

/* What Claude Code adds to tool results is no new query, which would strip the reasoning before it. */
static void add_user_text(struct conversation *conversation, const char *text)
{
    struct message *result = conversation_last_message(conversation, ROLE_TOOL);
    bool is_reminder = result && (starts_with(text, "<system-reminder>") || strcmp(text, "Tool loaded.") == 0);
    paragraph_append(&(is_reminder ? result : turn_of(conversation, ROLE_USER))->text, text);
}

static bool read_user_block(void *conversation, const cJSON *block, struct error *err)
{
    if (json_has_text(block, "type", "tool_result"))
        return read_tool_result(conversation, block, err);
    const char *text = NULL;
    if (!content_part_text(block, &text, err))
        return false;
    add_user_text(conversation, text);
    return true;
}

static bool read_assistant_block(void *context, const cJSON *block, struct error *err)
{
    struct message *message = context;
    const char *text = NULL, *id = NULL;
    if (json_has_text(block, "type", "thinking")) {
        if (!field_text(block, "thinking", &text, err))
            return false;
        message_add_reasoning(message, text);
    } else if (json_has_text(block, "type", "tool_use")) {
        if (!field_text(block, "id", &id, err) || !field_required_text(block, "name", &text, err))
            return false;
        message_add_call(message, id, text, json_get(block, "input"));
    } else if (!json_has_text(block, "type", "redacted_thinking")) {
        if (!content_part_text(block, &text, err))
            return false;
        paragraph_append(&message->text, text);
    }
    return true;
}

static bool read_message(void *conversation, const cJSON *item, struct error *err)
{
    static const char *const roles[] = {
        [ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant", NULL};
    int role = ROLE_USER;
    if (!field_require(item, "role", err) || !field_choice(item, "role", roles, &role, err))
        return false;
    if (role == ROLE_SYSTEM)
        return read_system(conversation, item, "content", err);

    const cJSON *content = json_get(item, "content");
    if (role == ROLE_USER && cJSON_IsString(content)) {
        add_user_text(conversation, content->valuestring);
        return true;
    }
    if (!cJSON_IsArray(content) || !content->child)
        return content_read(item, "content", paragraph_append, &turn_of(conversation, role)->text, err);
    return role == ROLE_USER ? field_each(item, "content", read_user_block, conversation, err)
                             : field_each(item, "content", read_assistant_block, turn_of(conversation, role), err);
}

static bool read_tool(void *conversation, const cJSON *item, struct error *err)
{
    const char *type = "custom";
    struct declared_tool tool;
    if (!field_text(item, "type", &type, err))
        return false;
    if (strcmp(type, "custom") != 0)
        return error_set(err, ERROR_UNSUPPORTED, "tools of type '%.64s' are not supported; give an 'input_schema'",
                         type);
    const cJSON *examples = NULL;
    if (!content_read_tool(&tool, item, "input_schema", err) || !field_array(item, "input_examples", &examples, err))
        return false;

    struct buffer description = {0};
    if (tool.description)
        paragraph_append(&description, tool.description);
    if (cJSON_GetArraySize(examples)) {
        paragraph_append(&description, "Examples of its arguments: ");
        json_print(&description, examples, JSON_PYTHON);
    }
    conversation_add_function(conversation, tool.name, description.data, tool.parameters, tool.strict);
    buffer_free(&description);
    return true;
}

bool messages_read_conversation(struct api_request *request, const struct served_model *model, const cJSON *body,
                                struct error *err)
{
    struct conversation *conversation = &request->conversation;
    if (!field_refuse_unsupported(body, unsupported, err) || !read_system(conversation, body, "system", err) ||
        !field_require(body, "messages", err) || !field_each(body, "messages", read_message, conversation, err) ||
        !field_each(body, "tools", read_tool, conversation, err))
        return false;
    if (!json_get(body, "messages")->child)
        return error_set(err, ERROR_INVALID, "'messages' must not be empty");

    const struct message *last = conversation_last_message(conversation, ROLE_ASSISTANT);
    conversation->continues = last && !last->call_count;
    conversation->add_generation_prompt = !conversation->continues;
    request->thinks_on_request = true;
    return request_render(request, model, body, err);
}

static bool read_tool_choice(struct api_request *request, const cJSON *choice, struct error *err)
{
    enum { AUTO, NONE, ANY, TOOL };
    static const char *const types[] = {"auto", "none", "any", "tool", NULL};
    int type = AUTO;
    if (!field_choice(choice, "type", types, &type, err))
        return false;
    request->calls_forbidden = type == NONE;
    request->form.call_required = type == ANY || type == TOOL;
    return field_switch(choice, "disable_parallel_tool_use", &request->form.single_call, err) &&
           (type != TOOL || field_required_text(choice, "name", &request->form.called_tool, err));
}

/* Agents compact their history when they read these words. One token must be left for the output. */
static bool check_length(const struct token_list *prompt, size_t context_len, struct error *err)
{
    return prompt->count < context_len ||
           error_set(err, ERROR_TOO_LONG, "prompt is too long: %zu tokens > %zu maximum", prompt->count,
                     prompt->count > context_len ? context_len : context_len - 1);
}

bool messages_read(struct api_request *request, const struct served_model *model, const cJSON *body, struct error *err)
{
    const cJSON *choice = NULL, *config = NULL;
    return request_refuse_extras(body, err) && request_read_generation(request, model, body, 0, err) &&
           field_object(body, "tool_choice", &choice, err) &&
           (read_tool_choice(request, choice, err) || error_wrap(err, "tool_choice")) &&
           request_read_format(request, body, "output_format", err) &&
           field_object(body, "output_config", &config, err) &&
           (request_read_format(request, config, "format", err) || error_wrap(err, "output_config")) &&
           messages_read_conversation(request, model, body, err) &&
           check_length(request->generation.prompts, model->context_len, err) && request_compile(request, model, err);
}
