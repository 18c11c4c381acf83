/* Whether, how hard and how long the model reasons. Clients have many spellings, and every format takes them all.
 * Workers read them. */
#pragma once

#include "server/api/request.h"

/* Sets the template's variables and the budget. */
bool thinking_read(struct api_request *request, const cJSON *body, struct error *err);
