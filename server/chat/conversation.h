/* A chat history in no particular wire format. One thread at a time.
 *
 * A conversation owns copies of all that it is given. Its strings are held as in engine/base/json.h, so a parsed
 * request's strings go in as they are. */
#pragma once

#include "engine/base/json.h"

#define CUSTOM_TOOL_INPUT "input" /* the one parameter that the model is shown for a tool that takes raw text */

enum role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

struct tool_call {
    char *id; /* may be NULL */
    char *name;
    cJSON *arguments; /* an object */
};

struct message {
    enum role role;
    struct buffer text;
    struct buffer reasoning; /* an assistant's; its data is NULL if not given */
    char *tool_call_id;      /* the call that a tool result answers; NULL if not given */
    struct tool_call *calls;
    size_t call_count, call_capacity;
};

/* A zeroed one is empty. */
struct conversation {
    struct message *messages;
    size_t message_count, message_capacity;
    cJSON *tools;           /* an array of {"type": "function", "function": {...}}, or NULL */
    cJSON *custom_tools;    /* an object whose keys name those of them that take raw text, or NULL */
    cJSON *template_kwargs; /* an object of further variables for the template, or NULL */
    bool add_generation_prompt;
    bool continues; /* the reply goes on with the last message, an assistant's with no calls */
};

const char *role_name(enum role role);
/* `developer` is a name for ROLE_SYSTEM. The error lists the known names. */
bool role_from_name(const char *name, enum role *role, struct error *err);

/* The message stays where it is until the next one is added. */
struct message *conversation_add_message(struct conversation *conversation, enum role role);
/* NULL if there is none, or it has another role. */
struct message *conversation_last_message(const struct conversation *conversation, enum role role);
void conversation_add_tool(struct conversation *conversation, const cJSON *tool);
/* All but `name` may be NULL. */
void conversation_add_function(struct conversation *conversation, const char *name, const char *description,
                               const cJSON *parameters, const cJSON *strict);
/* A `pattern` for its text makes the tool strict. */
void conversation_add_custom_tool(struct conversation *conversation, const char *name, const char *description,
                                  const char *pattern);
/* A later value replaces an earlier one, so set the server's defaults first. */
void conversation_set_kwarg(struct conversation *conversation, const char *name, const cJSON *value);
void conversation_free(struct conversation *conversation);

/* Parts are joined with nothing between them. */
void message_add_text(struct message *message, const char *text);
/* For these two, NULL means not given. */
void message_add_reasoning(struct message *message, const char *reasoning);
void message_set_tool_call_id(struct message *message, const char *id);
/* `arguments` is an object or a string that spells one; NULL, null and a blank string mean none. Clients send back
 * whatever a model wrote, so nothing is refused: an object that was cut off is closed, and anything else becomes the
 * one argument "arguments". */
void message_add_call(struct message *message, const char *id, const char *name, const cJSON *arguments);

/* Appends `text`, after a blank line if both have something. */
void paragraph_append(struct buffer *out, const char *text);
