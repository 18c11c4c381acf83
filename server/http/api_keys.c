#include "server/http/api_keys.h"

#include <ctype.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/buffer.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "server/thread.h"

enum { MAX_KEY_BYTES = 1024 };

static const char *const variables[] = {"DELTAD_API_KEY", "VLLM_API_KEY"};

/* Padded with zeros, so that a comparison betrays no length. */
struct key {
    uint64_t words[MAX_KEY_BYTES / sizeof(uint64_t)];
};

struct key_list {
    struct key *items;
    size_t count, capacity;
};

struct api_keys {
    struct key_list fixed;
    const char *file;
    pthread_t reader;
    bool has_reader;
    atomic_bool closing;

    pthread_mutex_t lock; /* guards the keys from the file */
    struct key_list from_file;
};

static sem_t reread_requested;

static bool add_key(struct key_list *list, const char *text, size_t length, struct error *err)
{
    if (!length || length > MAX_KEY_BYTES)
        return error_set(err, ERROR_INVALID, "a key must have from 1 to %d characters", MAX_KEY_BYTES);
    for (size_t i = 0; i < length; i++)
        if (!isgraph((unsigned char)text[i]))
            return error_set(err, ERROR_INVALID, "a key must be printable ASCII with no spaces");
    list->items = memory_grow(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    struct key *key = &list->items[list->count++];
    *key = (struct key){0};
    memcpy(key->words, text, length);
    return true;
}

static bool add_line(struct key_list *list, const char *start, const char *end, struct error *err)
{
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (start < end && isspace((unsigned char)end[-1]))
        end--;
    return start == end || *start == '#' || add_key(list, start, end - start, err);
}

/* A failure leaves the keys as they were. */
static bool read_file(struct api_keys *keys, struct error *err)
{
    struct buffer text = {0};
    struct key_list list = {0};
    bool read = buffer_append_file(&text, keys->file, err);
    for (size_t start = 0, number = 1; read && start < text.length; number++) {
        const char *line = text.data + start, *newline = memchr(line, '\n', text.length - start);
        const char *end = newline ? newline : text.data + text.length;
        read = add_line(&list, line, end, err) || error_wrap(err, "%s, line %zu", keys->file, number);
        start += end - line + 1;
    }
    buffer_free(&text);
    if (read) {
        pthread_mutex_lock(&keys->lock);
        struct key_list old = keys->from_file;
        keys->from_file = list;
        list = old;
        pthread_mutex_unlock(&keys->lock);
    }
    free(list.items);
    return read;
}

static void *reread_on_request(void *context)
{
    struct api_keys *keys = context;
    for (;;) {
        while (sem_wait(&reread_requested) != 0)
            continue;
        if (atomic_load(&keys->closing))
            return NULL;
        struct error err;
        if (read_file(keys, &err))
            log_info("reread %s; keys in it: %zu", keys->file, keys->from_file.count);
        else
            log_error("the API keys stay as they were: %s", err.message);
    }
}

static void on_hangup_signal(int number)
{
    (void)number;
    sem_post(&reread_requested);
}

static void start_reader(struct api_keys *keys)
{
    sem_init(&reread_requested, 0, 0);
    keys->reader = thread_start("keys", reread_on_request, keys);
    keys->has_reader = true;
    sigaction(SIGHUP, &(struct sigaction){.sa_handler = on_hangup_signal, .sa_flags = SA_RESTART}, NULL);
}

/* An empty variable is an error: it is what a script leaves when its secret is missing. */
static bool gather(struct api_keys *keys, const char *const *given, size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++)
        if (!add_key(&keys->fixed, given[i], strlen(given[i]), err))
            return error_wrap(err, "--api-key");
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *key = getenv(variables[i]);
        if (key && !add_key(&keys->fixed, key, strlen(key), err))
            return error_wrap(err, "%s", variables[i]);
    }
    if (!keys->file)
        return true;
    if (!read_file(keys, err)) {
        err->kind = ERROR_INVALID;
        return error_wrap(err, "--api-key-file");
    }
    return keys->fixed.count || keys->from_file.count ||
           error_set(err, ERROR_INVALID, "--api-key-file: %s holds no key", keys->file);
}

bool api_keys_open(struct api_keys **keys, const char *const *given, size_t count, const char *file, struct error *err)
{
    /* A service manager's reload must not end a daemon that has nothing to reread. A terminal that closes still does.
     */
    if (!isatty(STDERR_FILENO))
        sigaction(SIGHUP, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);

    struct api_keys *made = memory_new(1, sizeof *made);
    made->file = file;
    pthread_mutex_init(&made->lock, NULL);
    bool gathered = gather(made, given, count, err);
    if (gathered && file)
        start_reader(made);
    if (gathered && (file || made->fixed.count))
        *keys = made;
    else
        api_keys_close(made);
    return gathered;
}

void api_keys_close(struct api_keys *keys)
{
    if (!keys)
        return;
    if (keys->has_reader) {
        atomic_store(&keys->closing, true);
        sem_post(&reread_requested);
        pthread_join(keys->reader, NULL);
    }
    pthread_mutex_destroy(&keys->lock);
    free(keys->fixed.items);
    free(keys->from_file.items);
    free(keys);
}

static size_t count_matches(const struct key_list *list, const struct key *offered)
{
    size_t matches = 0;
    for (size_t k = 0; k < list->count; k++) {
        const struct key *key = &list->items[k];
        volatile uint64_t difference = 0; /* so that the compiler cannot leave the loop early */
        for (size_t i = 0; i < sizeof key->words / sizeof *key->words; i++)
            difference |= key->words[i] ^ offered->words[i];
        matches += difference == 0;
    }
    return matches;
}

bool api_keys_accept(struct api_keys *keys, const char *offered)
{
    struct key padded = {0};
    size_t length = strlen(offered);
    if (length > MAX_KEY_BYTES)
        return false;
    memcpy(padded.words, offered, length);
    pthread_mutex_lock(&keys->lock);
    size_t matches = count_matches(&keys->fixed, &padded) + count_matches(&keys->from_file, &padded);
    pthread_mutex_unlock(&keys->lock);
    return matches > 0;
}
