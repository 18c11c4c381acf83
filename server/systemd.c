#include "server/systemd.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "engine/base/buffer.h"
#include "engine/base/log.h"

enum {
    FIRST_PASSED_DESCRIPTOR = 3,
    LOADING_PATIENCE_SECONDS = 300,
    EXIT_SECONDS = 30,
    SEND_SECONDS = 1,
    MICROSECONDS = 1000000,
};

static atomic_bool loading;
static atomic_flag warned = ATOMIC_FLAG_INIT;

/* `name` is a path, or "@" and a name in the abstract namespace. */
static bool send_datagram(const char *name, const char *message)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(name, sizeof address.sun_path);
    memcpy(address.sun_path, name, length);
    if (*name == '@')
        address.sun_path[0] = '\0';

    int descriptor = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0)
        return false;
    setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_sec = SEND_SECONDS}, sizeof(struct timeval));
    ssize_t sent = sendto(descriptor, message, strlen(message), MSG_NOSIGNAL, (struct sockaddr *)&address,
                          offsetof(struct sockaddr_un, sun_path) + length);
    close(descriptor);
    return sent >= 0;
}

/* Any of the three may be NULL or 0. */
static void notify(const char *state, const char *status, double more_seconds)
{
    const char *name = getenv("NOTIFY_SOCKET");
    if (!name || !*name)
        return;
    struct buffer message = {0};
    if (state)
        buffer_printf(&message, "%s\n", state);
    if (status)
        buffer_printf(&message, "STATUS=%.*s\n", (int)strcspn(status, "\n"), status);
    if (more_seconds > 0)
        buffer_printf(&message, "EXTEND_TIMEOUT_USEC=%.0f\n", more_seconds * MICROSECONDS);
    if (!send_datagram(name, buffer_text(&message)) && !atomic_flag_test_and_set(&warned))
        log_warning("cannot notify systemd at %s: %m", name);
    buffer_free(&message);
}

void systemd_begin_loading(void)
{
    loading = true;
    log_observe(systemd_progress);
    systemd_progress("starting");
}

void systemd_progress(const char *status)
{
    if (loading)
        notify(NULL, status, LOADING_PATIENCE_SECONDS);
}

void systemd_ready(const char *status)
{
    loading = false;
    log_observe(NULL);
    notify("READY=1", status, 0);
}

void systemd_stopping(double drain_seconds)
{
    notify("STOPPING=1", "stopping", drain_seconds + EXIT_SECONDS);
}

void systemd_status(const char *status)
{
    notify(NULL, status, 0);
}

static long long number_in(const char *variable, long long if_unset)
{
    const char *value = getenv(variable);
    return value ? strtoll(value, NULL, 10) : if_unset;
}

double systemd_watchdog_seconds(void)
{
    long long microseconds = number_in("WATCHDOG_USEC", 0);
    bool is_ours = number_in("WATCHDOG_PID", getpid()) == getpid();
    return is_ours && microseconds > 0 ? (double)microseconds / MICROSECONDS : 0;
}

void systemd_feed_watchdog(void)
{
    notify("WATCHDOG=1", NULL, 0);
}

bool systemd_passed_socket(int *descriptor, struct error *err)
{
    long long count = number_in("LISTEN_PID", 0) == getpid() ? number_in("LISTEN_FDS", 0) : 0;
    *descriptor = count > 0 ? FIRST_PASSED_DESCRIPTOR : SYSTEMD_NO_SOCKET;
    return count <= 1 ||
           error_set(err, ERROR_INVALID, "systemd passed %lld sockets; give the socket unit one ListenStream", count);
}
