/* The built-in page, whose files are part of the program. Any thread. */
#pragma once

#include "server/http/exchange.h"

/* Replies with a file of server/page/. Returns false, and sends nothing, if the page has none of that name. */
bool page_send(struct exchange *exchange, const char *name);
