/* The routes that take a JSON body. Each reads it into a request and then answers that. Workers run them. */
#pragma once

#include "server/api/generator.h"
#include "server/api/request.h"

struct api_call {
    const struct served_model *model;
    struct generator *generator;
    struct exchange *exchange;
    const cJSON *body;
};

/* Sees that the reply gets finished, or returns false having sent nothing. */
typedef bool request_answerer(const struct api_call *call, struct api_request *request, struct error *err);

struct api_route {
    request_reader *read;
    request_answerer *answer;
};

extern const struct api_route route_chat_completions, route_completions;
extern const struct api_route route_responses, route_responses_input_tokens;
extern const struct api_route route_messages, route_messages_count_tokens;
extern const struct api_route route_tokenize, route_detokenize;

/* generator_submit(), and then the opening of the stream if the request asks for one. */
static inline bool api_call_generate(const struct api_call *call, struct api_request *request,
                                     const struct generation_sink *sink, void *reply, const char *keep_alive,
                                     struct error *err)
{
    if (!generator_submit(call->generator, &request->generation, sink, reply, call->exchange, err))
        return false;
    if (request->reply.stream)
        exchange_open_stream(call->exchange, keep_alive);
    return true;
}
