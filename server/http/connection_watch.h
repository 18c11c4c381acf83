/* Notices clients that leave, and keeps silent streams alive. libmicrohttpd does not look at a suspended connection,
 * and most of a request's life is spent in one. A thread of its own waits for the sockets; any thread may add and
 * remove them. */
#pragma once

#include "server/http/exchange.h"

struct connection_watch;

struct connection_watch *connection_watch_start(struct error *err);
void connection_watch_stop(struct connection_watch *watch);

bool connection_watch_add(struct connection_watch *watch, int socket, struct exchange *exchange);
/* Call it before the socket is closed. After it, the exchange is not touched. Harmless if the socket was not added. */
void connection_watch_remove(struct connection_watch *watch, int socket);
