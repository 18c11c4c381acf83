/* What the main thread does while the others serve: it feeds the watchdog, waits for a signal or a failure, and
 * drains. */
#pragma once

#include "server/api/api.h"

/* Until this is called, SIGINT and SIGTERM end the process at once. */
void lifecycle_catch_signals(void);
/* Ends lifecycle_run() with no drain. Any thread. */
void lifecycle_abort(void);
/* Returns when the API should be stopped. After SIGTERM, open requests first get up to `drain_seconds` to finish. */
void lifecycle_run(struct api *api, struct engine *engine, double drain_seconds);
