/* Lays a conversation out as the family's chat templates insist on having it. Any thread. */
#pragma once

#include "engine/tokenizer/tokenizer.h"
#include "server/chat/conversation.h"

/* A noncharacter that marks where a continued message ends. Its last occurrence in a prompt is the mark. */
#define LAYOUT_CONTINUE_HERE "\xEF\xB7\x91"

/* The variables that a template reads, as an object for the caller to delete. With a tokenizer, their strings are
 * escaped text. Refuses a template kwarg that would replace the conversation itself. docs/chat-templates.md lists what
 * is rearranged. */
cJSON *layout_variables(const struct conversation *conversation, const struct tokenizer *tokenizer, struct error *err);
