/* An error as a value: a kind for the program and a sentence for the person. Any thread. */
#pragma once

#include <stdbool.h>

enum error_kind {
    ERROR_NONE,
    ERROR_INVALID,     /* the input is wrong */
    ERROR_UNSUPPORTED, /* the input asks for something that deltad does not do */
    ERROR_TOO_LONG,    /* a prompt does not fit the context */
    ERROR_NOT_FOUND,
    ERROR_UNAVAILABLE, /* the same call may succeed later */
    ERROR_OVERLOADED,  /* likewise, once there is less other work */
    ERROR_SYSTEM,      /* the operating system or a library failed */
    ERROR_DEVICE,      /* the device is broken, or gave a result that cannot be used */
};

enum { ERROR_MESSAGE_BYTES = 512 };

struct error {
    enum error_kind kind;
    char message[ERROR_MESSAGE_BYTES];
};

/* A function that can fail returns false or NULL and fills its `err`. Both of these give false, to be returned. */
#define error_set(err, kind, ...) (error_format(err, kind, __VA_ARGS__), false)
/* Puts "context: " before the message. */
#define error_wrap(err, ...) (error_prefix(err, __VA_ARGS__), false)

void error_format(struct error *err, enum error_kind kind, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void error_prefix(struct error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));
