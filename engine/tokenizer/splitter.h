/* Cuts text into the words that BPE merges within, by a tokenizer's regular expression. Read-only once open. */
#pragma once

#include <stddef.h>

#include "engine/base/error.h"

struct splitter;

typedef void splitter_visit(void *context, const char *word, size_t length);

struct splitter *splitter_open(const char *pattern, struct error *err);
void splitter_close(struct splitter *splitter);

/* Visits every match and every stretch between matches, in order. `text` must be valid UTF-8. */
bool splitter_run(const struct splitter *splitter, const char *text, size_t length, splitter_visit *visit,
                  void *context, struct error *err);
