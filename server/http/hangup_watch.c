#include "server/http/hangup_watch.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "engine/base/memory.h"
#include "server/http/exchange_connection.h"
#include "server/thread.h"

enum { EVENTS_AT_ONCE = 64 };

struct hangup_watch {
    int sockets; /* an epoll set */
    int stop;    /* an eventfd */
    pthread_t thread;
    pthread_mutex_t lock; /* held from reading an event until it is handled, so that its exchange stays alive */
};

static void report_hangups(struct hangup_watch *watch)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    pthread_mutex_lock(&watch->lock);
    int count = epoll_wait(watch->sockets, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++)
        exchange_hang_up(events[i].data.ptr);
    pthread_mutex_unlock(&watch->lock);
}

static void *run(void *context)
{
    struct hangup_watch *watch = context;
    struct pollfd waits[] = {{.fd = watch->stop, .events = POLLIN}, {.fd = watch->sockets, .events = POLLIN}};
    while (!waits[0].revents)
        if (poll(waits, 2, -1) > 0)
            report_hangups(watch);
    return NULL;
}

struct hangup_watch *hangup_watch_start(struct error *err)
{
    int sockets = epoll_create1(EPOLL_CLOEXEC);
    int stop = sockets < 0 ? -1 : eventfd(0, EFD_CLOEXEC);
    if (stop < 0) {
        error_format(err, ERROR_SYSTEM, "cannot watch for hang-ups: %m");
        if (sockets >= 0)
            close(sockets);
        return NULL;
    }

    struct hangup_watch *watch = memory_new(1, sizeof *watch);
    watch->sockets = sockets;
    watch->stop = stop;
    pthread_mutex_init(&watch->lock, NULL);
    watch->thread = thread_start("hangups", run, watch);
    return watch;
}

void hangup_watch_stop(struct hangup_watch *watch)
{
    eventfd_write(watch->stop, 1);
    pthread_join(watch->thread, NULL);
    close(watch->stop);
    close(watch->sockets);
    pthread_mutex_destroy(&watch->lock);
    free(watch);
}

bool hangup_watch_add(struct hangup_watch *watch, int socket, struct exchange *exchange)
{
    struct epoll_event event = {.events = EPOLLRDHUP | EPOLLONESHOT, .data.ptr = exchange};
    pthread_mutex_lock(&watch->lock);
    bool added = epoll_ctl(watch->sockets, EPOLL_CTL_ADD, socket, &event) == 0;
    pthread_mutex_unlock(&watch->lock);
    return added;
}

void hangup_watch_remove(struct hangup_watch *watch, int socket)
{
    pthread_mutex_lock(&watch->lock);
    epoll_ctl(watch->sockets, EPOLL_CTL_DEL, socket, NULL);
    pthread_mutex_unlock(&watch->lock);
}
