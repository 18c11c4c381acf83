#include "server/http/worker_pool.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "engine/base/memory.h"
#include "server/thread.h"

enum { WORKERS = 4 };

struct entry {
    void *task;
    STAILQ_ENTRY(entry) link;
};

struct worker_pool {
    void (*work)(void *task);
    pthread_t threads[WORKERS];

    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t changed;
    STAILQ_HEAD(, entry) queue;
    bool finishing;
};

/* NULL when the pool is finishing and nothing is left. */
static struct entry *take(struct worker_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    while (STAILQ_EMPTY(&pool->queue) && !pool->finishing)
        pthread_cond_wait(&pool->changed, &pool->lock);
    struct entry *entry = STAILQ_FIRST(&pool->queue);
    if (entry)
        STAILQ_REMOVE_HEAD(&pool->queue, link);
    pthread_mutex_unlock(&pool->lock);
    return entry;
}

static void *run(void *context)
{
    struct worker_pool *pool = context;
    for (struct entry *entry = take(pool); entry; entry = take(pool)) {
        pool->work(entry->task);
        free(entry);
    }
    return NULL;
}

struct worker_pool *worker_pool_start(void (*work)(void *task))
{
    struct worker_pool *pool = memory_new(1, sizeof *pool);
    pool->work = work;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    STAILQ_INIT(&pool->queue);
    for (int i = 0; i < WORKERS; i++)
        pool->threads[i] = thread_start("worker", run, pool);
    return pool;
}

bool worker_pool_add(struct worker_pool *pool, void *task)
{
    pthread_mutex_lock(&pool->lock);
    bool accepted = !pool->finishing;
    if (accepted) {
        struct entry *entry = memory_new(1, sizeof *entry);
        entry->task = task;
        STAILQ_INSERT_TAIL(&pool->queue, entry, link);
        pthread_cond_signal(&pool->changed);
    }
    pthread_mutex_unlock(&pool->lock);
    return accepted;
}

void worker_pool_finish(struct worker_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->finishing = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < WORKERS; i++)
        pthread_join(pool->threads[i], NULL);
}

void worker_pool_free(struct worker_pool *pool)
{
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
