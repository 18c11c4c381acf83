#include "server/thread.h"

#include <errno.h>
#include <stdlib.h>

#include "engine/base/log.h"

pthread_t thread_start(const char *name, void *(*run)(void *context), void *context)
{
    pthread_t thread;
    int refusal = pthread_create(&thread, NULL, run, context);
    if (refusal) {
        errno = refusal;
        log_error("cannot start the %s thread: %m", name);
        _Exit(EXIT_FAILURE);
    }
    pthread_setname_np(thread, name);
    return thread;
}
