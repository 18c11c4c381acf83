/* Multiplies out $ref, allOf, anyOf and oneOf. An *alternative* is a list of nodes of which only their own keywords
 * count. */
#pragma once

#include "engine/grammar/schema/document.h"

/* A list of alternatives, every value of which `list` admits. Those of a oneOf are narrowed until no other branch
 * admits their values, and where that cannot be done the work fails. */
list_id alternatives_within(struct document *document, list_id list);
/* A list of alternatives that together hold every value that `list` admits. */
list_id alternatives_around(struct document *document, list_id list);

/* The types to write for an alternative. With no "type", they are those that its keywords speak of. */
unsigned alternative_types(const struct limits *limits);
/* The constants that an alternative with an enum or a const admits. Release `items` with free(). */
struct words alternative_constants(struct document *document, list_id alternative, const struct limits *limits);
