/* Reads a request to Anthropic's /v1/messages. Workers run it. */
#pragma once

#include "server/api/request.h"

/* As far as the prompt. */
request_reader messages_read_conversation;
request_reader messages_read;
