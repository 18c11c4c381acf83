/* One parse or one render: its memory, its output, its limits and its way out. One thread.
 *
 * A task owns all that is allocated for it. So a failure can jump straight back to where the task began, and no
 * function on the way has anything to check or release. */
#pragma once

#include <setjmp.h>

#include "engine/base/buffer.h"

/* UTF-8 that someone else owns. It may hold NULs and need not end in one. */
struct text {
    const char *bytes;
    size_t length;
};

/* The arguments for "%.*s". */
#define TEXT_FORMAT(text) (int)(text).length, (text).bytes

struct task {
    jmp_buf on_failure;
    struct error *err;
    int line; /* of the template, for errors; 0 before the first */
    int depth;
    size_t steps, allocated;
    struct task_block *blocks;
    struct buffer output;
};

struct task *task_new(struct error *err);
void task_free(struct task *task);

/* Zeroed. */
void *task_allocate(struct task *task, size_t count, size_t size) __attribute__((returns_nonnull));

/* The template or its data is wrong. */
_Noreturn void task_fail(struct task *task, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The thing named is outside the subset. */
_Noreturn void task_refuse(struct task *task, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The template's own verdict, which gets no line number. */
_Noreturn void task_raise(struct task *task, struct text message);

/* Whatever recurses, loops or reads through a text accounts for it here, and fails past a limit. */
void task_enter(struct task *task);
void task_leave(struct task *task);
void task_step(struct task *task);
void task_scan(struct task *task, size_t bytes);

void task_write(struct task *task, struct text text);
void task_write_string(struct task *task, const char *string);
/* For numbers and escapes: at most a few dozen bytes. */
void task_printf(struct task *task, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The output is also where strings are built: note its length, write, and take back what came after the mark. */
size_t task_mark(const struct task *task);
struct text task_take(struct task *task, size_t mark);
