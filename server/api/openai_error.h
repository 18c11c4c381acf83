/* Errors in OpenAI's shape, and JSON replies in general. Any thread. */
#pragma once

#include "server/http/exchange.h"

/* Takes `body`, leaving it empty. */
void openai_send_json(struct exchange *exchange, struct buffer *body);
void openai_send_error(struct exchange *exchange, const struct error *error);
void openai_send_refusal(struct exchange *exchange, int status, const char *message);
/* For a stream, whose status has gone. */
void openai_write_error(struct buffer *out, const struct error *error);
