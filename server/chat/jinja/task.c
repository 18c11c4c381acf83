/* A task's arena and limits. One thread. */
#include "server/chat/jinja/task.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "engine/base/memory.h"

enum {
    MEBIBYTE = 1 << 20,
    MAX_MEMORY_BYTES = 512 * MEBIBYTE,
    MAX_OUTPUT_BYTES = 64 * MEBIBYTE,
    MAX_DEPTH = 512,
    BYTES_PER_STEP = 32,
    MAX_PRINTF_BYTES = 48,
};

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
/* The sanitizer sees an overrun only at the end of a block, and an endless loop would take up the search's time. */
enum { BLOCK_BYTES = 0, MAX_STEPS = 20 * 1000 };
#else
/* A published template takes a few hundred steps for each message. */
enum { BLOCK_BYTES = 32 << 10, MAX_STEPS = 20 * 1000 * 1000 };
#endif

struct task_block {
    struct task_block *previous;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
};

struct task *task_new(struct error *err)
{
    struct task *task = memory_new(1, sizeof *task);
    task->err = err;
    return task;
}

void task_free(struct task *task)
{
    while (task->blocks) {
        struct task_block *block = task->blocks;
        task->blocks = block->previous;
        free(block);
    }
    buffer_free(&task->output);
    free(task);
}

static void add_block(struct task *task, size_t capacity)
{
    struct task_block *block = memory_new(1, sizeof *block + capacity);
    block->previous = task->blocks;
    block->capacity = capacity;
    task->blocks = block;
    task->allocated += capacity;
}

void *task_allocate(struct task *task, size_t count, size_t size)
{
    if (count > MAX_MEMORY_BYTES / size || task->allocated + count * size > MAX_MEMORY_BYTES)
        task_fail(task, "the template needs more than %d MiB of memory", MAX_MEMORY_BYTES / MEBIBYTE);

    size_t bytes = count * size;
    size_t start = task->blocks ? roundup(task->blocks->used, alignof(max_align_t)) : 0;
    if (!task->blocks || start + bytes > task->blocks->capacity) {
        add_block(task, MAX(bytes, BLOCK_BYTES));
        start = 0;
    }
    task->blocks->used = start + bytes;
    return task->blocks->bytes + start;
}

static _Noreturn void abandon_at_line(struct task *task)
{
    if (task->line)
        error_prefix(task->err, "line %d", task->line);
    longjmp(task->on_failure, 1);
}

void task_fail(struct task *task, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    task->err->kind = ERROR_INVALID;
    vsnprintf(task->err->message, sizeof task->err->message, format, arguments);
    va_end(arguments);
    abandon_at_line(task);
}

void task_refuse(struct task *task, const char *format, ...)
{
    char construct[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(construct, sizeof construct, format, arguments);
    va_end(arguments);
    error_format(task->err, ERROR_UNSUPPORTED, "%s is not supported", construct);
    abandon_at_line(task);
}

void task_raise(struct task *task, struct text message)
{
    error_format(task->err, ERROR_INVALID, "%.*s", TEXT_FORMAT(message));
    longjmp(task->on_failure, 1);
}

void task_enter(struct task *task)
{
    task_step(task);
    if (++task->depth > MAX_DEPTH)
        task_fail(task, "the template nests or recurses more than %d levels deep", MAX_DEPTH);
}

void task_leave(struct task *task)
{
    task->depth--;
}

void task_step(struct task *task)
{
    if (++task->steps > MAX_STEPS)
        task_fail(task, "the template takes more than %d steps", MAX_STEPS);
}

void task_scan(struct task *task, size_t bytes)
{
    task->steps += bytes / BYTES_PER_STEP;
    task_step(task);
}

void task_write(struct task *task, struct text text)
{
    if (task->output.length + text.length > MAX_OUTPUT_BYTES)
        task_fail(task, "the template writes more than %d MiB", MAX_OUTPUT_BYTES / MEBIBYTE);
    task_scan(task, text.length);
    buffer_append(&task->output, text.bytes, text.length);
}

void task_write_string(struct task *task, const char *string)
{
    task_write(task, (struct text){string, strlen(string)});
}

void task_printf(struct task *task, const char *format, ...)
{
    char text[MAX_PRINTF_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    task_write_string(task, text);
}

size_t task_mark(const struct task *task)
{
    return task->output.length;
}

struct text task_take(struct task *task, size_t mark)
{
    size_t length = task->output.length - mark;
    char *bytes = memcpy(task_allocate(task, length, 1), buffer_text(&task->output) + mark, length);
    buffer_truncate(&task->output, mark);
    return (struct text){bytes, length};
}
