/* What a tool's schema says of its parameters' types. A call's values are untyped text, so this decides how they are
 * read, and what a grammar may write. Any thread. */
#pragma once

#include "engine/grammar/grammar.h"

/* The tool's "function" object among a conversation's tools, or NULL. */
const cJSON *tool_find(const cJSON *tools, const char *name);

/* Whether the object schema `parameters` lists a property of that name. */
bool tool_declares_parameter(const cJSON *parameters, const char *name);
/* The enum grammar_type bits of the types that a parameter may have: all of them where the schema does not tell, or if
 * `name` is NULL. */
unsigned tool_parameter_types(const cJSON *parameters, const char *name);
/* The one bit of a value. A number with a point or an exponent is a fraction. */
unsigned tool_value_type(const cJSON *value);
