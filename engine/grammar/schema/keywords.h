/* Reads a document's keywords. Each is enforced, or is a known annotation, or fails the work by its name. */
#pragma once

#include "engine/grammar/schema/document.h"

/* Reads the root, and all that it leads to. */
schema_id keywords_read(struct document *document);
/* Adds a node's bounds and multipleOf to the rule. */
void keywords_bound_number(struct document *document, schema_id id, struct number_rule *rule);
