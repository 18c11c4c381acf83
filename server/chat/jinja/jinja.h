/* The part of Jinja that chat templates use, set up as transformers sets it: trim_blocks, lstrip_blocks, break and
 * continue, Python's tojson, raise_exception and strftime_now. A construct outside it is ERROR_UNSUPPORTED, named with
 * its line. A parsed template is read-only, so any number of threads may render it at once. */
#pragma once

#include "engine/base/json.h"

struct jinja_template;

struct jinja_template *jinja_parse(const char *source, size_t length, struct error *err);
void jinja_free(struct jinja_template *parsed);

/* `variables` is an object. On failure `out` is left as it was. */
bool jinja_render(const struct jinja_template *parsed, const cJSON *variables, struct buffer *out, struct error *err);
