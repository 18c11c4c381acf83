#include "server/chat/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

static const char *const ROLE_NAMES[] = {
    [ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant", [ROLE_TOOL] = "tool"};

const char *role_name(enum role role)
{
    return ROLE_NAMES[role];
}

bool role_from_name(const char *name, enum role *role, struct error *err)
{
    const char *usual_name = strcmp(name, "developer") == 0 ? ROLE_NAMES[ROLE_SYSTEM] : name;
    for (enum role known = ROLE_SYSTEM; known <= ROLE_TOOL; known++) {
        if (strcmp(usual_name, ROLE_NAMES[known]) == 0) {
            *role = known;
            return true;
        }
    }
    return error_set(err, ERROR_INVALID, "unknown role '%.64s'; use system, developer, user, assistant or tool", name);
}

struct message *conversation_add_message(struct conversation *conversation, enum role role)
{
    conversation->messages = memory_grow(conversation->messages, &conversation->message_capacity,
                                         conversation->message_count + 1, sizeof *conversation->messages);
    struct message *message = &conversation->messages[conversation->message_count++];
    *message = (struct message){.role = role};
    return message;
}

struct message *conversation_last_message(const struct conversation *conversation, enum role role)
{
    size_t count = conversation->message_count;
    return count && conversation->messages[count - 1].role == role ? &conversation->messages[count - 1] : NULL;
}

static void adopt_tool(struct conversation *conversation, cJSON *tool)
{
    if (!conversation->tools)
        conversation->tools = cJSON_CreateArray();
    cJSON_AddItemToArray(conversation->tools, tool);
}

void conversation_add_tool(struct conversation *conversation, const cJSON *tool)
{
    adopt_tool(conversation, cJSON_Duplicate(tool, true));
}

void conversation_add_function(struct conversation *conversation, const char *name, const char *description,
                               const cJSON *parameters, const cJSON *strict)
{
    cJSON *tool = cJSON_CreateObject();
    cJSON_AddStringToObject(tool, "type", "function");
    cJSON *function = cJSON_AddObjectToObject(tool, "function");
    cJSON_AddStringToObject(function, "name", name);
    if (description)
        cJSON_AddStringToObject(function, "description", description);
    if (parameters)
        cJSON_AddItemToObject(function, "parameters", cJSON_Duplicate(parameters, true));
    if (strict)
        cJSON_AddBoolToObject(function, "strict", cJSON_IsTrue(strict));
    adopt_tool(conversation, tool);
}

void conversation_add_custom_tool(struct conversation *conversation, const char *name, const char *description,
                                  const char *pattern)
{
    cJSON *parameters = cJSON_CreateObject(), *strict = pattern ? cJSON_CreateTrue() : NULL;
    cJSON_AddStringToObject(parameters, "type", "object");
    cJSON *input = cJSON_AddObjectToObject(cJSON_AddObjectToObject(parameters, "properties"), CUSTOM_TOOL_INPUT);
    cJSON_AddStringToObject(input, "type", "string");
    if (pattern)
        cJSON_AddStringToObject(input, "pattern", pattern);
    cJSON_AddItemToArray(cJSON_AddArrayToObject(parameters, "required"), cJSON_CreateString(CUSTOM_TOOL_INPUT));
    conversation_add_function(conversation, name, description, parameters, strict);
    cJSON_Delete(strict);
    cJSON_Delete(parameters);
    if (!conversation->custom_tools)
        conversation->custom_tools = cJSON_CreateObject();
    cJSON_AddTrueToObject(conversation->custom_tools, name);
}

void conversation_set_kwarg(struct conversation *conversation, const char *name, const cJSON *value)
{
    if (!conversation->template_kwargs)
        conversation->template_kwargs = cJSON_CreateObject();
    /* A name may repeat: the template sees the last value, and a search here would make many names quadratic. */
    cJSON_AddItemToObject(conversation->template_kwargs, name, cJSON_Duplicate(value, true));
}

static void message_free(struct message *message)
{
    for (size_t i = 0; i < message->call_count; i++) {
        free(message->calls[i].id);
        free(message->calls[i].name);
        cJSON_Delete(message->calls[i].arguments);
    }
    free(message->calls);
    free(message->tool_call_id);
    buffer_free(&message->reasoning);
    buffer_free(&message->text);
}

void conversation_free(struct conversation *conversation)
{
    for (size_t i = 0; i < conversation->message_count; i++)
        message_free(&conversation->messages[i]);
    free(conversation->messages);
    cJSON_Delete(conversation->tools);
    cJSON_Delete(conversation->custom_tools);
    cJSON_Delete(conversation->template_kwargs);
    *conversation = (struct conversation){0};
}

void message_add_text(struct message *message, const char *text)
{
    buffer_append_text(&message->text, text);
}

static void set_optional(char **field, const char *text)
{
    free(*field);
    *field = text ? string_copy(text) : NULL;
}

void message_add_reasoning(struct message *message, const char *reasoning)
{
    if (reasoning)
        paragraph_append(&message->reasoning, reasoning);
}

void message_set_tool_call_id(struct message *message, const char *id)
{
    set_optional(&message->tool_call_id, id);
}

static cJSON *parse_arguments(const char *spelling)
{
    static const char *const endings[] = {"", "}", "\"}"};
    if (!spelling[strspn(spelling, " \t\r\n")])
        return cJSON_CreateObject();
    cJSON *arguments = NULL;
    for (size_t i = 0; !arguments && i < sizeof endings / sizeof *endings; i++) {
        struct buffer text = {0};
        struct error unused;
        json_append_string(&text, spelling);
        buffer_append_text(&text, endings[i]);
        arguments = json_parse(text.data, text.length, &unused);
        buffer_free(&text);
    }
    return arguments ? arguments : cJSON_CreateString(spelling);
}

static cJSON *arguments_object(const cJSON *given)
{
    cJSON *arguments = cJSON_IsString(given) ? parse_arguments(given->valuestring) : cJSON_Duplicate(given, true);
    if (cJSON_IsObject(arguments))
        return arguments;
    cJSON *object = cJSON_CreateObject();
    if (cJSON_IsNull(arguments))
        cJSON_Delete(arguments);
    else if (arguments)
        cJSON_AddItemToObject(object, "arguments", arguments);
    return object;
}

void message_add_call(struct message *message, const char *id, const char *name, const cJSON *arguments)
{
    struct tool_call call = {.name = string_copy(name), .arguments = arguments_object(arguments)};
    set_optional(&call.id, id);
    message->calls = memory_grow(message->calls, &message->call_capacity, message->call_count + 1, sizeof call);
    message->calls[message->call_count++] = call;
}

void paragraph_append(struct buffer *out, const char *text)
{
    if (out->length && *text)
        buffer_append_text(out, "\n\n");
    buffer_append_text(out, text);
}
