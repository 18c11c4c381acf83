/* The server's socket. It is bound before the model loads, so that a port in use is reported at once, and listens only
 * when there is something to serve. The main thread. */
#pragma once

#include "engine/base/error.h"

enum { LISTENER_URL_BYTES = 128 };

struct listener {
    int socket;
    char url[LISTENER_URL_BYTES]; /* such as http://127.0.0.1:8000 */
};

/* Port 0 takes any free one. */
bool listener_bind(struct listener *listener, const char *host, int port, struct error *err);
bool listener_listen(const struct listener *listener, struct error *err);
void listener_close(struct listener *listener);
