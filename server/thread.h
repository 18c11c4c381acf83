/* Starting the server's threads. There are a fixed few, all made at start-up, so a refusal ends the process. */
#pragma once

#include <pthread.h>

/* `name` shows in top and in debuggers, and has at most 15 bytes. */
pthread_t thread_start(const char *name, void *(*run)(void *context), void *context);
