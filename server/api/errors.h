/* Errors in each API's own shape. Any thread. */
#pragma once

#include "server/http/exchange.h"

enum dialect { DIALECT_OPENAI, DIALECT_ANTHROPIC };

void api_send_error(struct exchange *exchange, enum dialect dialect, const struct error *error);
/* For what the HTTP server turns down by itself. */
void api_send_refusal(struct exchange *exchange, enum dialect dialect, int status, const char *message);
/* For a stream, whose status has gone. */
void api_write_error(struct buffer *out, enum dialect dialect, const struct error *error);
