/* Building a conversation, and laying it out as chat templates expect it. One thread at a time. */
#include "server/chat/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

static const char *const ROLE_NAMES[] = {
    [ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant", [ROLE_TOOL] = "tool"};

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

void conversation_add_tool(struct conversation *conversation, const cJSON *tool)
{
    if (!conversation->tools)
        conversation->tools = cJSON_CreateArray();
    cJSON_AddItemToArray(conversation->tools, cJSON_Duplicate(tool, true));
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
    free(message->reasoning);
    buffer_free(&message->text);
}

void conversation_free(struct conversation *conversation)
{
    for (size_t i = 0; i < conversation->message_count; i++)
        message_free(&conversation->messages[i]);
    free(conversation->messages);
    cJSON_Delete(conversation->tools);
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

void message_set_reasoning(struct message *message, const char *reasoning)
{
    set_optional(&message->reasoning, reasoning);
}

void message_set_tool_call_id(struct message *message, const char *id)
{
    set_optional(&message->tool_call_id, id);
}

static cJSON *parse_arguments(const cJSON *given, struct error *err)
{
    const char *spelling = cJSON_GetStringValue(given);
    if (spelling && !spelling[strspn(spelling, " \t\r\n")])
        return cJSON_CreateObject();
    cJSON *arguments = spelling ? json_parse(spelling, strlen(spelling), err) : cJSON_Duplicate(given, true);
    if (cJSON_IsObject(arguments) || (spelling && !arguments))
        return arguments;

    bool none = !arguments || cJSON_IsNull(arguments);
    cJSON_Delete(arguments);
    if (!none)
        error_format(err, ERROR_INVALID, "must be a JSON object");
    return none ? cJSON_CreateObject() : NULL;
}

bool message_add_call(struct message *message, const char *id, const char *name, const cJSON *arguments,
                      struct error *err)
{
    struct tool_call call = {.arguments = parse_arguments(arguments, err)};
    if (!call.arguments)
        return error_wrap(err, "the arguments of the call to '%.64s'", name);
    call.name = string_copy(name);
    set_optional(&call.id, id);
    message->calls = memory_grow(message->calls, &message->call_capacity, message->call_count + 1, sizeof call);
    message->calls[message->call_count++] = call;
    return true;
}

static void add_optional(cJSON *object, const char *key, const char *text)
{
    if (text)
        cJSON_AddStringToObject(object, key, text);
}

static cJSON *call_variable(const struct tool_call *call)
{
    cJSON *variable = cJSON_CreateObject();
    add_optional(variable, "id", call->id);
    cJSON_AddStringToObject(variable, "type", "function");
    cJSON *function = cJSON_AddObjectToObject(variable, "function");
    cJSON_AddStringToObject(function, "name", call->name);
    cJSON_AddItemToObject(function, "arguments", cJSON_Duplicate(call->arguments, true));
    return variable;
}

static cJSON *message_variable(const struct message *message)
{
    cJSON *variable = cJSON_CreateObject();
    cJSON_AddStringToObject(variable, "role", ROLE_NAMES[message->role]);
    cJSON_AddStringToObject(variable, "content", buffer_text(&message->text));
    add_optional(variable, "reasoning_content", message->reasoning);
    add_optional(variable, "tool_call_id", message->tool_call_id);
    if (message->call_count) {
        cJSON *calls = cJSON_AddArrayToObject(variable, "tool_calls");
        for (size_t i = 0; i < message->call_count; i++)
            cJSON_AddItemToArray(calls, call_variable(&message->calls[i]));
    }
    return variable;
}

/* The published templates raise on a second system message. Returns how many messages it covered. */
static size_t add_leading_system(cJSON *messages, const struct conversation *conversation)
{
    struct message merged = {.role = ROLE_SYSTEM};
    size_t count = 0;
    for (; count < conversation->message_count && conversation->messages[count].role == ROLE_SYSTEM; count++) {
        const struct buffer *text = &conversation->messages[count].text;
        if (merged.text.length && text->length)
            message_add_text(&merged, "\n\n");
        message_add_text(&merged, buffer_text(text));
    }
    if (count)
        cJSON_AddItemToArray(messages, message_variable(&merged));
    message_free(&merged);
    return count;
}

static bool check_kwargs(const cJSON *kwargs, struct error *err)
{
    static const char *const RESERVED[] = {"messages", "tools", "add_generation_prompt"};
    for (size_t i = 0; i < sizeof RESERVED / sizeof *RESERVED; i++)
        if (cJSON_GetObjectItemCaseSensitive(kwargs, RESERVED[i]))
            return error_set(err, ERROR_INVALID, "chat_template_kwargs cannot set '%s'; use the request's own field",
                             RESERVED[i]);
    return true;
}

cJSON *conversation_variables(const struct conversation *conversation, struct error *err)
{
    const cJSON *kwargs = conversation->template_kwargs, *tools = conversation->tools;
    if (!check_kwargs(kwargs, err))
        return NULL;
    cJSON *variables = kwargs ? cJSON_Duplicate(kwargs, true) : cJSON_CreateObject();
    cJSON_AddItemToObject(variables, "tools", tools ? cJSON_Duplicate(tools, true) : cJSON_CreateNull());
    cJSON_AddBoolToObject(variables, "add_generation_prompt", conversation->add_generation_prompt);
    cJSON *messages = cJSON_AddArrayToObject(variables, "messages");
    for (size_t i = add_leading_system(messages, conversation); i < conversation->message_count; i++)
        cJSON_AddItemToArray(messages, message_variable(&conversation->messages[i]));
    return variables;
}
