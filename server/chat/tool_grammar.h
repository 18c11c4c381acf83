/* The grammar of a reply after its reasoning: a JSON answer, tool calls, or a choice of the two. Any thread. */
#pragma once

#include "engine/grammar/grammar.h"

struct reply_form {
    const cJSON *tools;      /* as in a conversation; NULL if there are none, or none may be called */
    bool call_required;      /* the reply is calls and nothing else */
    const char *called_tool; /* the reply is one call of this tool; NULL if no tool is named */
    bool single_call;
    bool json;           /* an answer that is no call is JSON */
    const cJSON *schema; /* of that answer; NULL is any object */
};

/* Sets `*grammar` to NULL if the form needs none: no JSON, no forced call and no tool with "strict": true. */
bool tool_grammar_compile(const struct grammar_vocabulary *vocabulary, const struct reply_form *form,
                          struct grammar **grammar, struct error *err);
