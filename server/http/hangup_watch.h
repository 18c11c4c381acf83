/* Notices clients that leave. libmicrohttpd does not look at a suspended connection, and most of a request's life is
 * spent in one. A thread of its own waits for the sockets; any thread may add and remove them. */
#pragma once

#include "server/http/exchange.h"

struct hangup_watch;

struct hangup_watch *hangup_watch_start(struct error *err);
void hangup_watch_stop(struct hangup_watch *watch);

bool hangup_watch_add(struct hangup_watch *watch, int socket, struct exchange *exchange);
/* Call it before the socket is closed. After it, the exchange is not touched. Harmless if the socket was not added. */
void hangup_watch_remove(struct hangup_watch *watch, int socket);
