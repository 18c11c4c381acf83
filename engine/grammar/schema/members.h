/* What a list of nodes asks of the items of an array and of the members of an object. */
#pragma once

#include "engine/grammar/schema/document.h"

/* The longest of their prefixItems. */
int32_t members_prefix_length(struct document *document, list_id list);
list_id members_item(struct document *document, list_id list, int32_t index);

/* Those that a node declares or requires, each once. The declared ones come first, in their order. */
list_id members_names(struct document *document, list_id list);
bool members_require(struct document *document, list_id list, name_id name);
bool members_declare(struct document *document, list_id list, name_id name);
/* Where validators may disagree on whether a pattern holds the name, PATTERN_SURELY satisfies all of them. */
list_id members_value(struct document *document, list_id list, name_id name, enum pattern_reading reading);
/* For an undeclared name that matches no pattern but `pattern`, which may be NULL. */
list_id members_other_value(struct document *document, list_id list, const struct pattern_property *pattern);
/* What propertyNames asks of every name. */
list_id members_name_schemas(struct document *document, list_id list);
