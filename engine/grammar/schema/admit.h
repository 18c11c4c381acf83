/* Validates a given value, such as a member of an enum that stands beside other keywords. */
#pragma once

#include "engine/grammar/schema/document.h"

/* PATTERN_SURELY asks whether every validator admits the value, and PATTERN_MAYBE whether some might. */
bool admit_in_alternative(struct document *document, list_id alternative, const cJSON *value,
                          enum pattern_reading reading);
bool admit_name(struct document *document, list_id list, name_id name, enum pattern_reading reading);
