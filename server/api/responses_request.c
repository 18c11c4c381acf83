#include "server/api/responses_request.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "server/api/content.h"
#include "server/api/fields.h"
#include "server/chat/call_syntax.h"

static const struct unsupported_field unsupported[] = {
    {"background", "false"}, {"prompt", NULL}, {"continue_final_message", "false"}, {0}};

/* One turn of the model comes as several items. Reasoning or text after a finished answer begins another. */
static struct message *assistant_turn(struct conversation *conversation, bool for_call)
{
    struct message *last = conversation_last_message(conversation, ROLE_ASSISTANT);
    bool goes_on = last && (for_call || last->call_count || !last->text.length);
    return goes_on ? last : conversation_add_message(conversation, ROLE_ASSISTANT);
}

static bool read_message(struct conversation *conversation, const cJSON *item, struct error *err)
{
    const char *role_name = NULL;
    enum role role;
    if (!field_required_text(item, "role", &role_name, err) || !role_from_name(role_name, &role, err))
        return false;
    struct message *message =
        role == ROLE_ASSISTANT ? assistant_turn(conversation, false) : conversation_add_message(conversation, role);
    return content_read(item, "content", paragraph_append, &message->text, err);
}

static bool read_reasoning(struct conversation *conversation, const cJSON *item, struct error *err)
{
    struct buffer text = {0};
    bool read = content_read(item, "content", paragraph_append, &text, err) &&
                (text.length || content_read(item, "summary", paragraph_append, &text, err));
    if (text.length)
        message_add_reasoning(assistant_turn(conversation, false), text.data);
    buffer_free(&text);
    return read;
}

static char *full_name(const char *space, const char *name)
{
    return space ? string_format("%s" RESPONSES_NAMESPACE_JOINT "%s", space, name) : string_copy(name);
}

static bool add_call(struct conversation *conversation, const cJSON *item, const cJSON *arguments, struct error *err)
{
    const char *id = NULL, *name = NULL, *space = NULL;
    if (!field_text(item, "call_id", &id, err) || !field_required_text(item, "name", &name, err) ||
        !field_text(item, "namespace", &space, err))
        return false;
    char *joined = full_name(space, name);
    message_add_call(assistant_turn(conversation, true), id, joined, arguments);
    free(joined);
    return true;
}

static bool read_function_call(struct conversation *conversation, const cJSON *item, struct error *err)
{
    return add_call(conversation, item, json_get(item, "arguments"), err);
}

static bool read_custom_call(struct conversation *conversation, const cJSON *item, struct error *err)
{
    const char *input = "";
    if (!field_text(item, "input", &input, err))
        return false;
    cJSON *arguments = cJSON_CreateObject();
    cJSON_AddStringToObject(arguments, CUSTOM_TOOL_INPUT, input);
    bool added = add_call(conversation, item, arguments, err);
    cJSON_Delete(arguments);
    return added;
}

static bool read_call_output(struct conversation *conversation, const cJSON *item, struct error *err)
{
    const char *id = NULL;
    if (!field_text(item, "call_id", &id, err))
        return false;
    struct message *result = conversation_add_message(conversation, ROLE_TOOL);
    message_set_tool_call_id(result, id);
    return content_read(item, "output", paragraph_append, &result->text, err);
}

static bool read_item(void *conversation, const cJSON *item, struct error *err)
{
    static const struct {
        const char *type;
        bool (*read)(struct conversation *, const cJSON *, struct error *);
    } readers[] = {
        {"message", read_message},
        {"reasoning", read_reasoning},
        {"function_call", read_function_call},
        {"function_call_output", read_call_output},
        {"custom_tool_call", read_custom_call},
        {"custom_tool_call_output", read_call_output},
    };
    const char *type = "message";
    if (!field_text(item, "type", &type, err))
        return false;
    for (size_t i = 0; i < sizeof readers / sizeof *readers; i++)
        if (strcmp(type, readers[i].type) == 0)
            return readers[i].read(conversation, item, err);
    if (strcmp(type, "item_reference") == 0)
        return error_set(err, ERROR_UNSUPPORTED,
                         "an 'item_reference' needs stored items; set 'store' to false and send the item itself");
    return error_set(err, ERROR_UNSUPPORTED, "items of type '%.64s' are not supported", type);
}

static bool read_input(struct conversation *conversation, const cJSON *body, struct error *err)
{
    const cJSON *input = json_get(body, "input");
    if (cJSON_IsString(input))
        message_add_text(conversation_add_message(conversation, ROLE_USER), input->valuestring);
    else if (cJSON_IsArray(input) && input->child)
        return field_each(body, "input", read_item, conversation, err);
    else
        return error_set(err, ERROR_INVALID, "'input' must be a string or an array of at least one item");
    return true;
}

/* Its grammar is not enforced, but the model is shown it. */
static void add_custom_tool(struct conversation *conversation, const char *name, const char *description,
                            const cJSON *format)
{
    struct buffer text = {0};
    const char *grammar = json_get_string(format, "definition");
    paragraph_append(&text, description ? description : "");
    if (grammar) {
        paragraph_append(&text, "The " CUSTOM_TOOL_INPUT " must follow this grammar:\n");
        buffer_append_text(&text, grammar);
    }
    conversation_add_custom_tool(conversation, name, text.length ? text.data : NULL);
    buffer_free(&text);
}

bool responses_tool_is_left_out(const cJSON *tool)
{
    return json_has_text(tool, "type", "web_search") && json_get(tool, "external_web_access");
}

struct tool_scope {
    struct conversation *conversation;
    const char *space; /* NULL outside any namespace */
};

static bool read_tool(void *context, const cJSON *item, struct error *err)
{
    const struct tool_scope *scope = context;
    const char *type = "function";
    if (!field_text(item, "type", &type, err))
        return false;
    if (responses_tool_is_left_out(item))
        return true;
    bool is_custom = strcmp(type, "custom") == 0, is_space = !scope->space && strcmp(type, "namespace") == 0;
    if (!is_custom && !is_space && strcmp(type, "function") != 0)
        return error_set(err, ERROR_UNSUPPORTED, "tools of type '%.64s' are not supported; use 'function' or 'custom'",
                         type);

    struct declared_tool tool;
    if (!content_read_tool(&tool, item, "parameters", err))
        return false;
    if (is_space)
        return field_each(item, "tools", read_tool, &(struct tool_scope){scope->conversation, tool.name}, err);
    char *name = full_name(scope->space, tool.name);
    bool fits = call_name_is_valid(name);
    if (is_custom)
        add_custom_tool(scope->conversation, name, tool.description, json_get(item, "format"));
    else
        conversation_add_function(scope->conversation, name, tool.description, tool.parameters, tool.strict);
    free(name);
    return fits || error_set(err, ERROR_INVALID, "'name' has over %d bytes with its namespace", CALL_MAX_NAME_BYTES);
}

static bool refuse_state(const cJSON *body, const char *name, struct error *err)
{
    return !json_get(body, name) ||
           error_set(err, ERROR_UNSUPPORTED, "'%s' is not supported, as nothing is stored; send the history in 'input'",
                     name);
}

bool responses_read_conversation(struct api_request *request, const struct served_model *model, const cJSON *body,
                                 struct error *err)
{
    struct conversation *conversation = &request->conversation;
    const char *instructions = "";
    if (!refuse_state(body, "previous_response_id", err) || !refuse_state(body, "conversation", err) ||
        !field_refuse_unsupported(body, unsupported, err) || !field_text(body, "instructions", &instructions, err))
        return false;
    if (*instructions)
        message_add_text(conversation_add_message(conversation, ROLE_SYSTEM), instructions);
    return read_input(conversation, body, err) &&
           field_each(body, "tools", read_tool, &(struct tool_scope){conversation, NULL}, err) &&
           request_render(request, model, body, err);
}

static bool check_include(const cJSON *body, struct error *err)
{
    const cJSON *include = NULL, *item;
    if (!field_array(body, "include", &include, err))
        return false;
    cJSON_ArrayForEach(item, include)
        if (cJSON_IsString(item) && strstr(item->valuestring, "logprobs"))
            return error_set(err, ERROR_UNSUPPORTED, "'include' cannot give logprobs yet; use /v1/chat/completions");
    return true;
}

bool responses_read(struct api_request *request, const struct served_model *model, const cJSON *body, struct error *err)
{
    const cJSON *text = NULL;
    return request_refuse_extras(body, err) && check_include(body, err) &&
           request_read_generation(request, model, body, 1, err) && content_read_tool_choice(request, body, err) &&
           field_object(body, "text", &text, err) &&
           (request_read_format(request, text, "format", err) || error_wrap(err, "text")) &&
           responses_read_conversation(request, model, body, err) && request_compile(request, model, err);
}
