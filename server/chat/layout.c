#include "server/chat/layout.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "server/chat/tags.h"

enum { MAX_ORDERED_CALLS = 256 }; /* ordering results is quadratic */

/* A message as the template will see it. */
struct turn {
    enum role role;
    struct buffer text;
    const struct message *source; /* NULL if the layout made it up */
};

struct turns {
    struct turn *items;
    size_t count;
};

static void add_turn(struct turns *turns, enum role role, const struct message *source, struct buffer *text)
{
    turns->items[turns->count++] = (struct turn){role, *text, source};
    *text = (struct buffer){0};
}

/* The templates take one system message, the first. A later one joins the user's text or the tool result next to it,
 * since moving it up would change the head of the prompt, and as a user's message it would be a new query, which
 * strips the reasoning before it. */
static void fold_system_messages(struct turns *turns, const struct conversation *conversation)
{
    struct buffer text = {0};
    for (size_t i = 0; i < conversation->message_count; i++) {
        const struct message *message = &conversation->messages[i];
        struct turn *last = turns->count ? &turns->items[turns->count - 1] : NULL;
        bool is_late_system = last && message->role == ROLE_SYSTEM;
        if (message->role == ROLE_ASSISTANT && text.length)
            add_turn(turns, ROLE_TOOL, NULL, &text);
        paragraph_append(is_late_system && last->role != ROLE_ASSISTANT ? &last->text : &text,
                         buffer_text(&message->text));
        if (!is_late_system)
            add_turn(turns, message->role, message, &text);
    }
    if (text.length)
        add_turn(turns, ROLE_TOOL, NULL, &text);
    buffer_free(&text);
}

static bool answers(const struct turn *result, const struct tool_call *call)
{
    const char *id = result->source ? result->source->tool_call_id : NULL;
    return id && call->id && strcmp(id, call->id) == 0;
}

/* No id reaches the prompt, so only its place says which call a result answers. */
static void order_results(const struct message *caller, struct turn *results, const struct turn *end)
{
    for (size_t i = 0; i < caller->call_count && caller->call_count <= MAX_ORDERED_CALLS; i++) {
        struct turn *found = results;
        while (found < end && found->role == ROLE_TOOL && !answers(found, &caller->calls[i]))
            found++;
        if (found == end || found->role != ROLE_TOOL)
            continue;
        struct turn result = *found;
        memmove(results + 1, results, (size_t)(found - results) * sizeof *results);
        *results++ = result;
    }
}

/* Some clients wrap tool results themselves, and the templates know them by that. */
static bool is_wrapped_result(const struct turn *turn)
{
    const char *start = buffer_text(&turn->text), *end = start + turn->text.length;
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (start < end && isspace((unsigned char)end[-1]))
        end--;
    size_t closing = strlen(TAG_CLOSE_RESULT);
    return turn->role == ROLE_USER && strncmp(start, TAG_OPEN_RESULT, strlen(TAG_OPEN_RESULT)) == 0 &&
           (size_t)(end - start) >= closing && memcmp(end - closing, TAG_CLOSE_RESULT, closing) == 0;
}

/* The templates refuse a history with no query, which compaction can leave. An empty one stands in. */
static void ensure_query(struct turns *turns)
{
    for (size_t i = 0; i < turns->count; i++)
        if (turns->items[i].role == ROLE_USER && !is_wrapped_result(&turns->items[i]))
            return;
    if (!turns->count)
        return;
    size_t place = turns->items[0].role == ROLE_SYSTEM;
    memmove(turns->items + place + 1, turns->items + place, (turns->count++ - place) * sizeof *turns->items);
    turns->items[place] = (struct turn){.role = ROLE_USER};
}

static const char *const no_tags[] = {NULL};

/* `text` is one that cJSON will free. */
static void escape_text(const struct tokenizer *tokenizer, char **text, const char *const *kept)
{
    if (!tokenizer || !*text)
        return;
    struct buffer escaped = {0};
    tokenizer_escape(tokenizer, *text, kept, &escaped);
    free(*text);
    *text = escaped.data;
}

static cJSON *escape_tree(const struct tokenizer *tokenizer, cJSON *node)
{
    if (cJSON_IsString(node))
        escape_text(tokenizer, &node->valuestring, no_tags);
    for (cJSON *child = node->child; child; child = child->next) {
        escape_text(tokenizer, &child->string, no_tags);
        escape_tree(tokenizer, child);
    }
    return node;
}

/* Clients that parse the model's tags themselves send them back in the assistant's text. */
static const char *const *tags_kept_in(const struct turn *turn)
{
    static const char *const model_tags[] = {TAG_OPEN_REASONING, TAG_CLOSE_REASONING, TAG_OPEN_CALL, TAG_CLOSE_CALL,
                                             NULL};
    static const char *const result_tags[] = {TAG_OPEN_RESULT, TAG_CLOSE_RESULT, NULL};
    if (turn->role == ROLE_ASSISTANT)
        return model_tags;
    return is_wrapped_result(turn) ? result_tags : no_tags;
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

static void add_details(cJSON *variable, const struct message *message)
{
    add_optional(variable, "reasoning_content", message->reasoning.data);
    add_optional(variable, "tool_call_id", message->tool_call_id);
    cJSON *calls = message->call_count ? cJSON_AddArrayToObject(variable, "tool_calls") : NULL;
    for (size_t i = 0; i < message->call_count; i++)
        cJSON_AddItemToArray(calls, call_variable(&message->calls[i]));
}

/* A message with reasoning and no text is continued inside its reasoning. */
static void mark_continuation(cJSON *variable)
{
    cJSON *text = cJSON_GetObjectItemCaseSensitive(variable, "content");
    cJSON *reasoning = cJSON_GetObjectItemCaseSensitive(variable, "reasoning_content");
    if (!*text->valuestring && reasoning && *reasoning->valuestring)
        text = reasoning;
    char *marked = string_format("%s" LAYOUT_CONTINUE_HERE, text->valuestring);
    free(text->valuestring);
    text->valuestring = marked;
}

static cJSON *turn_variable(const struct turn *turn, const struct tokenizer *tokenizer, bool continued)
{
    cJSON *variable = cJSON_CreateObject();
    cJSON_AddStringToObject(variable, "role", role_name(turn->role));
    cJSON *content = cJSON_AddStringToObject(variable, "content", "");
    if (turn->source)
        add_details(variable, turn->source);
    escape_tree(tokenizer, variable);
    cJSON_SetValuestring(content, buffer_text(&turn->text));
    escape_text(tokenizer, &content->valuestring, tags_kept_in(turn));
    if (continued)
        mark_continuation(variable);
    return variable;
}

static cJSON *messages_variable(const struct conversation *conversation, const struct tokenizer *tokenizer)
{
    struct turns turns = {memory_new(conversation->message_count + 1, sizeof *turns.items), 0};
    fold_system_messages(&turns, conversation);
    ensure_query(&turns);

    cJSON *messages = cJSON_CreateArray();
    for (struct turn *turn = turns.items, *end = turn + turns.count; turn < end; turn++) {
        if (turn->role == ROLE_ASSISTANT)
            order_results(turn->source, turn + 1, end);
        cJSON_AddItemToArray(messages, turn_variable(turn, tokenizer, conversation->continues && turn + 1 == end));
        buffer_free(&turn->text);
    }
    free(turns.items);
    return messages;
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

cJSON *layout_variables(const struct conversation *conversation, const struct tokenizer *tokenizer, struct error *err)
{
    const cJSON *kwargs = conversation->template_kwargs, *tools = conversation->tools;
    if (!check_kwargs(kwargs, err))
        return NULL;
    cJSON *variables = kwargs ? cJSON_Duplicate(kwargs, true) : cJSON_CreateObject();
    cJSON_AddItemToObject(variables, "tools", tools ? cJSON_Duplicate(tools, true) : cJSON_CreateNull());
    cJSON_AddBoolToObject(variables, "add_generation_prompt", conversation->add_generation_prompt);
    cJSON_AddItemToObject(escape_tree(tokenizer, variables), "messages", messages_variable(conversation, tokenizer));
    return variables;
}
