/* systemd's service protocols: notifications, the watchdog and socket activation. Outside a service, all of this does
 * nothing. The main thread, except that progress may come from any. */
#pragma once

#include "engine/base/error.h"

enum { SYSTEMD_NO_SOCKET = -1 };

/* From now until systemd_ready(), each line of the log counts as progress. */
void systemd_begin_loading(void);
/* While loading: shows `status` and extends the start timeout. A load that stops making progress still times out. */
void systemd_progress(const char *status);
void systemd_ready(const char *status);
/* Asks for the time that the drain may take, and some to exit in. */
void systemd_stopping(double drain_seconds);
/* What `systemctl status` shows. */
void systemd_status(const char *status);

/* The longest that the watchdog waits, or 0 if there is none. */
double systemd_watchdog_seconds(void);
void systemd_feed_watchdog(void);

/* The socket that was passed to this process, or SYSTEMD_NO_SOCKET. More than one is an error. */
bool systemd_passed_socket(int *descriptor, struct error *err);
