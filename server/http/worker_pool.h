/* A few threads that take tasks in order, so that parsing and tokenizing a large prompt stalls no stream. Any thread
 * may add tasks. */
#pragma once

#include <stdbool.h>

struct worker_pool;

struct worker_pool *worker_pool_start(void (*work)(void *task));
/* False once the pool is finishing. */
bool worker_pool_add(struct worker_pool *pool, void *task);
/* Takes no more tasks, and waits for those it has. */
void worker_pool_finish(struct worker_pool *pool);
void worker_pool_free(struct worker_pool *pool);
