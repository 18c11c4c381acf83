/* From OpenAI's `messages` and `tools` to a prompt, for chat and for /tokenize. Workers run it. */
#pragma once

#include "server/api/request.h"

request_reader openai_read_conversation;
