/* A chat history in no particular wire format. One thread at a time.
 *
 * A conversation owns copies of all that it is given. Its strings are held as in engine/base/json.h, so a parsed
 * request's strings go in as they are. */
#pragma once

#include "engine/base/json.h"

enum role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

struct tool_call {
    char *id; /* may be NULL */
    char *name;
    cJSON *arguments; /* an object */
};

struct message {
    enum role role;
    struct buffer text;
    char *reasoning;    /* an assistant's; NULL if not given */
    char *tool_call_id; /* the call that a tool result answers; NULL if not given */
    struct tool_call *calls;
    size_t call_count, call_capacity;
};

/* A zeroed one is empty. */
struct conversation {
    struct message *messages;
    size_t message_count, message_capacity;
    cJSON *tools;           /* an array of {"type": "function", "function": {...}}, or NULL */
    cJSON *template_kwargs; /* an object of further variables for the template, or NULL */
    bool add_generation_prompt;
};

/* `developer` is a name for ROLE_SYSTEM. The error lists the known names. */
bool role_from_name(const char *name, enum role *role, struct error *err);

/* The message stays where it is until the next one is added. */
struct message *conversation_add_message(struct conversation *conversation, enum role role);
void conversation_add_tool(struct conversation *conversation, const cJSON *tool);
/* A later value replaces an earlier one, so set the server's defaults first. */
void conversation_set_kwarg(struct conversation *conversation, const char *name, const cJSON *value);
void conversation_free(struct conversation *conversation);

/* Parts are joined with nothing between them. */
void message_add_text(struct message *message, const char *text);
/* For these two, NULL means not given. */
void message_set_reasoning(struct message *message, const char *reasoning);
void message_set_tool_call_id(struct message *message, const char *id);
/* `arguments` is an object or a string that spells one; NULL, null and a blank string mean none. */
bool message_add_call(struct message *message, const char *id, const char *name, const cJSON *arguments,
                      struct error *err);

/* The variables that a chat template reads, as an object for the caller to delete. Leading system messages become one,
 * with a blank line between them. Refuses a template kwarg that would replace the conversation itself. */
cJSON *conversation_variables(const struct conversation *conversation, struct error *err);
