/* Python's string operations, on UTF-8. Those that give a part of their input do not copy it. A task's thread. */
#pragma once

#include <stdint.h>

#include "server/chat/jinja/task.h"

#define TEXT_NOT_FOUND SIZE_MAX

enum text_ends { TEXT_LEFT = 1, TEXT_RIGHT = 2, TEXT_BOTH = TEXT_LEFT | TEXT_RIGHT };

struct text text_of(const char *string);
/* Offsets are in bytes. */
struct text text_before(struct text text, size_t offset);
struct text text_from(struct text text, size_t offset);

int text_compare(struct text left, struct text right);
bool text_equal(struct text left, struct text right);
bool text_is(struct text text, const char *string);
bool text_starts_with(struct text text, struct text prefix);
bool text_ends_with(struct text text, struct text suffix);
/* Whether `word` is one of `words`, which are separated by spaces. */
bool text_is_among(struct text word, const char *words);

/* These take a character off one end of a text that is not empty. */
int32_t text_pop_first(struct text *text);
int32_t text_pop_last(struct text *text);
bool text_is_space(int32_t character);
void text_write_character(struct task *task, int32_t character);

size_t text_count_characters(struct task *task, struct text text);
size_t text_find(struct task *task, struct text text, struct text needle);
size_t text_find_last(struct task *task, struct text text, struct text needle);
/* With no `characters`, strips white space. */
struct text text_strip(struct task *task, struct text text, const struct text *characters, enum text_ends ends);
/* A negative `limit` replaces all. */
struct text text_replace(struct task *task, struct text text, struct text old, struct text replacement, int64_t limit);

struct text text_lower(struct task *task, struct text text);
struct text text_upper(struct task *task, struct text text);
struct text text_capitalize(struct task *task, struct text text);
