#include "server/api/responses_request.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/log.h"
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

bool responses_tool_is_left_out(const cJSON *tool)
{
    return json_has_text(tool, "type", "web_search") && json_get(tool, "external_web_access");
}

bool responses_format_is_only_shown(const cJSON *tool)
{
    const cJSON *format = json_get(tool, "format");
    return json_has_text(tool, "type", "custom") && json_has_text(format, "type", "grammar") &&
           json_has_text(format, "syntax", "lark");
}

struct tool_scope {
    struct api_request *request;
    const struct declared_tool *space; /* NULL outside any namespace */
};

/* `grammar` stays as it is for a tool that takes any text. */
static bool read_custom_format(const cJSON *item, const char **grammar, struct error *err)
{
    enum { TEXT, GRAMMAR };
    static const char *const types[] = {"text", "grammar", NULL}, *const syntaxes[] = {"lark", "regex", NULL};
    const cJSON *format = NULL;
    int type = TEXT, unused;
    if (!field_object(item, "format", &format, err))
        return false;
    return !format ||
           (field_require(format, "type", err) && field_choice(format, "type", types, &type, err) &&
            (type == TEXT ||
             (field_require(format, "syntax", err) && field_choice(format, "syntax", syntaxes, &unused, err) &&
              field_required_text(format, "definition", grammar, err)))) ||
           error_wrap(err, "format");
}

/* Codex sends one unasked, so it is refused only where a call is promised to be valid. */
static bool admit_lark_grammar(const struct reply_form *form, const struct declared_tool *tool, struct error *err)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    bool forced = form->called_tool ? strcmp(form->called_tool, tool->name) == 0 : form->call_required;
    if (tool->strict ? cJSON_IsTrue(tool->strict) : forced)
        return error_set(err, ERROR_UNSUPPORTED,
                         "a 'lark' grammar is not enforced yet, so the call can be neither forced nor strict; use a "
                         "'regex' grammar, or set 'strict' to false");
    if (!atomic_flag_test_and_set(&warned))
        log_warning("the Lark grammars of custom tools, such as '%s', are shown to the model but not enforced",
                    tool->name);
    return true;
}

static bool add_custom_tool(struct api_request *request, const struct declared_tool *tool, struct buffer *description,
                            const cJSON *item, struct error *err)
{
    const char *grammar = NULL;
    bool only_shown = responses_format_is_only_shown(item);
    if (!read_custom_format(item, &grammar, err) || (only_shown && !admit_lark_grammar(&request->form, tool, err)))
        return false;
    if (only_shown) {
        paragraph_append(description, "The " CUSTOM_TOOL_INPUT " must follow this grammar:\n");
        buffer_append_text(description, grammar);
    }
    char *pattern = grammar && !only_shown ? string_format("^(?:%s)$", grammar) : NULL;
    conversation_add_custom_tool(&request->conversation, tool->name, description->data, pattern);
    free(pattern);
    return true;
}

/* The model is shown no namespaces, so each tool has its namespace's name and description before its own. */
static bool add_tool(const struct tool_scope *scope, struct declared_tool tool, const cJSON *item, struct error *err)
{
    char *name = full_name(scope->space ? scope->space->name : NULL, tool.name);
    struct buffer description = {0};
    if (scope->space && scope->space->description)
        paragraph_append(&description, scope->space->description);
    if (tool.description)
        paragraph_append(&description, tool.description);
    tool.name = name;

    bool added = call_name_is_valid(name) ||
                 error_set(err, ERROR_INVALID, "'name' has over %d bytes with its namespace", CALL_MAX_NAME_BYTES);
    if (added && json_has_text(item, "type", "custom"))
        added = add_custom_tool(scope->request, &tool, &description, item, err);
    else if (added)
        conversation_add_function(&scope->request->conversation, name, description.data, tool.parameters, tool.strict);
    buffer_free(&description);
    free(name);
    return added;
}

static bool read_tool(void *context, const cJSON *item, struct error *err)
{
    const struct tool_scope *scope = context;
    const char *type = "function";
    if (!field_text(item, "type", &type, err))
        return false;
    if (responses_tool_is_left_out(item))
        return true;
    bool is_space = !scope->space && strcmp(type, "namespace") == 0;
    if (!is_space && strcmp(type, "custom") != 0 && strcmp(type, "function") != 0)
        return error_set(err, ERROR_UNSUPPORTED, "tools of type '%.64s' are not supported; use 'function' or 'custom'",
                         type);

    struct declared_tool tool;
    if (!content_read_tool(&tool, item, "parameters", err))
        return false;
    return is_space ? field_each(item, "tools", read_tool, &(struct tool_scope){scope->request, &tool}, err)
                    : add_tool(scope, tool, item, err);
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
           field_each(body, "tools", read_tool, &(struct tool_scope){request, NULL}, err) &&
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
