/* The routes that take a JSON body, one file for each wire format. Workers run them. */
#pragma once

#include "server/api/generator.h"

struct api_call {
    const struct served_model *model;
    struct generator *generator;
    struct exchange *exchange;
    const cJSON *body; /* an object, which names no other model */
};

/* Sees that the reply gets finished, or returns false having sent nothing. */
typedef bool api_route(const struct api_call *call, struct error *err);

api_route route_chat_completions, route_completions, route_tokenize, route_detokenize;
