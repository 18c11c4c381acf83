/* The server's socket. It is bound before the model loads, so that a port in use is reported at once, and listens only
 * when there is something to serve. The main thread. */
#pragma once

#include "engine/base/error.h"

enum { LISTENER_URL_BYTES = 128 };

struct listener {
    int socket;
    bool adopted;                 /* it outlives this process, and so do connections that wait on it */
    char url[LISTENER_URL_BYTES]; /* such as http://127.0.0.1:8000 */
};

/* Port 0 takes any free one. */
bool listener_bind(struct listener *listener, const char *host, int port, struct error *err);
/* Takes a socket that is already listening. */
bool listener_adopt(struct listener *listener, int descriptor, struct error *err);
bool listener_listen(const struct listener *listener, struct error *err);
/* Makes the URL say https. */
void listener_mark_secure(struct listener *listener);
/* Whether only this machine can connect. */
bool listener_is_local(const struct listener *listener);
void listener_close(struct listener *listener);
