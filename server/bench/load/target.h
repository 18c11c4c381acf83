/* The server under load: its address, and how a request reaches it. The main thread. */
#pragma once

#include <curl/curl.h>

#include "engine/base/json.h"
#include "server/bench/load/options.h"

enum { TARGET_STATUS_OK = 200 };

struct target {
    char *root; /* the URL, less any final "/" or "/v1" */
    char *model;
    struct curl_slist *headers;
    double timeout;
};

/* Asks the server for its model unless one is named. Close the target even if this fails. */
bool target_open(struct target *target, const struct load_options *options, struct error *err);
void target_close(struct target *target);

/* A transfer that POSTs `body`, or GETs if that is NULL. Release it with curl_easy_cleanup(). */
CURL *target_new_transfer(const struct target *target, const char *path, const cJSON *body);
/* Whether a finished transfer succeeded. `reply` is quoted if the server refused it. */
bool target_check(CURL *transfer, CURLcode result, const struct buffer *reply, struct error *err);

/* These wait for the whole reply. */
bool target_fetch(const struct target *target, const char *path, const cJSON *body, struct buffer *reply,
                  struct error *err);
cJSON *target_fetch_json(const struct target *target, const char *path, const cJSON *body, struct error *err);
