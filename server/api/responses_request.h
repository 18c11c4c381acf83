/* Reads a request to /v1/responses, which must carry its whole history. Workers run it. */
#pragma once

#include "server/api/request.h"

/* The model knows a tool in a namespace by both names, with this between them. */
#define RESPONSES_NAMESPACE_JOINT "."

/* As far as the prompt. */
request_reader responses_read_conversation;
request_reader responses_read;

/* Codex offers every server a hosted search, unasked. The model is not shown it. */
bool responses_tool_is_left_out(const cJSON *tool);
/* Whether a tool's `format` is a grammar that the model is shown but not held to. */
bool responses_format_is_only_shown(const cJSON *tool);
