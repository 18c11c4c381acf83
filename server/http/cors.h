/* Which web pages a browser may let use the API. The main thread makes the list, and the HTTP thread applies it. */
#pragma once

#include "engine/base/json.h"
#include "server/http/exchange.h"

/* Adds an origin, "*", or a JSON array of them to `*origins`, which starts as NULL. */
bool cors_allow(cJSON **origins, const char *text, struct error *err);

/* Gives the reply to come the headers that its request's origin is due. Returns whether that origin is allowed. */
bool cors_mark_reply(const cJSON *origins, struct exchange *exchange);
bool cors_is_preflight(const struct exchange *exchange, const char *method);
/* For an origin that is allowed. */
void cors_grant_preflight(struct exchange *exchange);
