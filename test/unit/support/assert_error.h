/* Asserts on the words of an error. */
#pragma once

#include <criterion/criterion.h>
#include <string.h>

#include "engine/base/error.h"

static inline void assert_mentions(const struct error *err, const char *words)
{
    cr_assert_not_null(strstr(err->message, words), "'%s' does not mention '%s'", err->message, words);
}
