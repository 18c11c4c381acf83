/* What the model has said so far, as parts in their order. Only the last part grows, and nothing is taken back, so a
 * stream and a whole reply read the same thing. One thread at a time. */
#pragma once

#include "engine/base/buffer.h"

enum output_kind { OUTPUT_REASONING, OUTPUT_TEXT, OUTPUT_CALL };

struct output_part {
    enum output_kind kind;
    struct buffer text; /* whole UTF-8 characters, NULs among them; a call's is its arguments, as a JSON object */

    /* Of a call. */
    char *name;
    bool custom;    /* its text is the tool's raw input instead */
    bool whole;     /* it has reached its end */
    size_t settled; /* the length of its text up to the end of the last whole argument */
};

/* A zeroed one is empty. */
struct output {
    struct output_part *parts;
    size_t count, capacity;
};

/* The part stays where it is until the next one is added. */
struct output_part *output_add(struct output *output, enum output_kind kind);
/* Continues the last part if it is of that kind. No part is empty. */
void output_append(struct output *output, enum output_kind kind, const char *bytes, size_t length);
size_t output_count(const struct output *output, enum output_kind kind);
/* Whether it ends inside a call. */
bool output_is_cut_off(const struct output *output);
void output_free(struct output *output);

/* How far a reader has come. A zeroed one is at the start. */
struct output_cursor {
    size_t part, offset;
    bool begun;
};

/* What is new in one part. */
struct output_piece {
    const struct output_part *part;
    size_t index;
    const char *bytes;
    size_t length;
    bool begins, ends; /* each is true in one piece of a part */
};

/* False if nothing is new. `ended` says that the output will not grow. */
bool output_next(const struct output *output, bool ended, struct output_cursor *cursor, struct output_piece *piece);
