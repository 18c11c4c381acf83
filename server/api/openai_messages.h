/* From OpenAI's `messages` and `tools` to a conversation, for chat and for /tokenize. Workers run it. */
#pragma once

#include "server/chat/conversation.h"

/* Whether or not it succeeds, the conversation is the caller's to free. */
bool openai_read_conversation(struct conversation *conversation, const cJSON *body, struct error *err);
