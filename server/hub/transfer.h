/* HTTP requests to the hub, through libcurl. The main thread. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "engine/base/error.h"

enum { HUB_ETAG_BYTES = 128 };

struct hub_client;

/* What the hub says of a file before any redirect to its storage. */
struct hub_file_facts {
    char etag[HUB_ETAG_BYTES]; /* without quotes; empty if not given */
    int64_t size;              /* -1 if not given */
};

/* `token` may be NULL. It is sent to the endpoint's own scheme, host and port, and nowhere else. */
struct hub_client *hub_client_open(const char *endpoint, const char *token, struct error *err);
void hub_client_close(struct hub_client *client);

/* Paths are relative to the endpoint. A failure that may pass is ERROR_UNAVAILABLE. */
bool hub_client_describe(struct hub_client *client, const char *path, struct hub_file_facts *facts, struct error *err);
/* With a `label`, a terminal shows a progress bar. */
bool hub_client_get(struct hub_client *client, const char *path, FILE *out, const char *label, struct error *err);
