/* Sets of code points, each held as the ascending points at which membership flips. Any thread. */
#pragma once

#include "engine/grammar/intern.h"

enum { CODE_POINTS = 0x110000, FIRST_SURROGATE = 0xD800, FIRST_LOW_SURROGATE = 0xDC00, LAST_SURROGATE = 0xDFFF };

void charset_add(struct words *set, const int32_t *flips, size_t count);
void charset_intersect(struct words *set, const struct words *other);
void charset_invert(struct words *set);
/* Adds a general category such as "Lu", or a group of them such as "L". False if there is none of that name. */
bool charset_add_category(struct words *set, const char *name);
