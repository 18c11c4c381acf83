/* Who may use the server, over what, and how much of it. The main thread opens and closes it; between the two it is
 * read-only. */
#pragma once

#include "engine/base/json.h"
#include "server/http/api_keys.h"
#include "server/http/listener.h"
#include "server/http/tls.h"
#include "server/settings.h"

struct policy {
    struct setting_words keys, origins;
    const char *key_file;
    const char *certificate_file, *private_key_file;
    int max_queued_sequences; /* 0 goes by the engine's slots */
    size_t max_queued_tokens, max_buffered_bytes;
    double client_timeout; /* seconds */

    /* Made from those by policy_open(). Each is NULL if it was not asked for. */
    struct api_keys *api_keys;
    cJSON *allowed_origins; /* an array of strings */
    struct tls_identity *tls;
};

/* Fills a struct policy. */
extern const struct setting policy_settings[];

/* Reads the files and the environment, so that a fault in them is reported before the model loads. */
bool policy_open(struct policy *policy, struct listener *listener, struct error *err);
/* Also after a failure to open it, or no attempt. */
void policy_close(struct policy *policy);
