/* Unicode normalization form C, as the `tokenizers` package computes it. Any thread. */
#pragma once

#include "engine/base/buffer.h"

/* `text` must be valid UTF-8. */
void nfc_append(struct buffer *out, const char *text, size_t length);
