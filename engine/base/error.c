#include "engine/base/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_format(struct error *err, enum error_kind kind, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    err->kind = kind;
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
}

void error_prefix(struct error *err, const char *format, ...)
{
    char context[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);

    struct error cause = *err;
    error_format(err, cause.kind, "%s: %s", context, cause.message);
}
