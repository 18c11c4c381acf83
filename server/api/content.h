/* What the wire formats' histories have in common: text in parts, and the declaration of a tool. Workers read them. */
#pragma once

#include "server/api/request.h"

/* The text of one part or block. One that is no text is refused by its type. */
bool content_part_text(const cJSON *part, const char **text, struct error *err);

typedef void text_appender(struct buffer *out, const char *text);
/* Appends the member `name`, a string or an array of text parts, each with `append`. */
bool content_read(const cJSON *object, const char *name, text_appender *append, struct buffer *text, struct error *err);

/* It points into the body. */
struct declared_tool {
    const char *name;
    const char *description; /* may be NULL */
    const cJSON *parameters; /* may be NULL */
    const cJSON *strict;     /* NULL if not given: a forced call is then strict, and no other */
};

/* `schema_name` is the member that holds the parameters. */
bool content_read_tool(struct declared_tool *tool, const cJSON *object, const char *schema_name, struct error *err);
/* OpenAI's `tool_choice` and `parallel_tool_calls`, in the spelling of chat or of responses. */
bool content_read_tool_choice(struct api_request *request, const cJSON *body, struct error *err);
