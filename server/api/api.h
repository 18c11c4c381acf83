/* The HTTP API over one served model. The main thread starts and stops it. */
#pragma once

#include "server/api/served_model.h"
#include "server/policy.h"

struct api;

/* `on_failure` is called, on another thread, if the engine fails. The other arguments must outlive the API. */
struct api *api_start(const struct served_model *model, const struct listener *listener, const struct policy *policy,
                      void (*on_failure)(void), struct error *err);
/* Requests that have begun go on. Later ones are refused, and /health says so. */
void api_drain(struct api *api);
int api_open_requests(struct api *api);
/* Stops the engine. Requests that are under way get an error. */
void api_stop(struct api *api);
