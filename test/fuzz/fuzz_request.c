/* Every route that takes a body, from reading it to writing the reply. A request is refused with a reason, or its reply
 * is finished once and is JSON throughout. The generator and the exchange are stand-ins, linked in place of the real
 * ones, so there is no engine, thread or socket.
 *
 *   {"route": NAME, "body": {...}, "output": [text or token, ...], "cut_off": true, "fails": true} */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "server/api/routes.h"
#include "test/fuzz/fuzz.h"

enum { CONTEXT_LEN = 1024, MAX_SEQUENCES = 8 };

struct generator {
    struct token_list output; /* of every choice */
    bool cut_off, fails;
};

struct exchange {
    bool streaming, finished;
};

void exchange_reply(struct exchange *exchange, int status, const char *content_type, struct buffer *body)
{
    (void)status, (void)content_type;
    require(!exchange->streaming && !exchange->finished);
    require_json(buffer_text(body), body->length);
    exchange->finished = true;
    buffer_free(body);
}

void exchange_open_stream(struct exchange *exchange, const char *keep_alive)
{
    (void)keep_alive;
    exchange->streaming = true;
}

void exchange_send_event(struct exchange *exchange, const char *name, struct buffer *data)
{
    (void)name;
    require(!exchange->finished && !strpbrk(buffer_text(data), "\r\n"));
    if (strcmp(buffer_text(data), "[DONE]") != 0)
        require_json(buffer_text(data), data->length);
    exchange->streaming = true;
    buffer_truncate(data, 0);
}

uint64_t exchange_id(const struct exchange *exchange)
{
    (void)exchange;
    return 0;
}

void exchange_finish_stream(struct exchange *exchange)
{
    require(exchange->streaming && !exchange->finished);
    exchange->finished = true;
}

static struct engine_logprobs logprobs_of(int32_t token, int top_count)
{
    struct engine_logprobs logprobs = {.logprob = -1, .rank = 1, .top_count = top_count};
    for (int i = 0; i < top_count; i++) {
        logprobs.top_tokens[i] = (token + i) % tokenizer_size(fuzz_tokenizer());
        logprobs.top_logprobs[i] = (float)(-1 - i);
    }
    return logprobs;
}

/* One request on its way to its sink. */
struct recital {
    const struct generator *generator;
    const struct generation_request *request;
    const struct generation_sink *sink;
    void *reply;
};

static void recite_prompt(const struct recital *recital, int choice, const struct token_list *prompt)
{
    const struct generation_request *request = recital->request;
    if (request->prompt_logprobs == ENGINE_NO_LOGPROBS || (request->scores_prompt_once && choice % request->choices))
        return;
    for (size_t i = 1; i < prompt->count; i++) {
        struct engine_logprobs logprobs = logprobs_of(prompt->ids[i], request->prompt_logprobs);
        recital->sink->prompt_token(recital->reply, choice, prompt->ids[i], &logprobs);
    }
}

static void conclude(const struct recital *recital, struct output_parser *parser, struct generation_progress *progress)
{
    output_parser_finish(parser, recital->generator->cut_off);
    int matched = output_parser_facts(parser).matched_stop;
    progress->stop_string = matched < 0 ? NULL : recital->request->output.stops[matched];
    if (recital->generator->cut_off || output_is_cut_off(&progress->output))
        progress->finish = FINISH_LENGTH;
    else
        progress->finish = output_count(&progress->output, OUTPUT_CALL) ? FINISH_CALLS : FINISH_STOP;
}

static void recite_output(const struct recital *recital, int choice)
{
    const struct generation_request *request = recital->request;
    const struct token_list *output = &recital->generator->output;
    struct generation_progress progress = {.stop_token = -1};
    struct output_parser *parser = output_parser_new(fuzz_tokenizer(), &request->output, &progress.output);
    bool goes_on = true;
    for (size_t i = 0; goes_on && i < MIN(output->count, (size_t)request->max_tokens); i++) {
        struct engine_logprobs logprobs = logprobs_of(output->ids[i], request->logprobs);
        if (recital->sink->token)
            recital->sink->token(recital->reply, choice, output->ids[i],
                                 request->logprobs == ENGINE_NO_LOGPROBS ? NULL : &logprobs);
        goes_on = output_parser_feed(parser, output->ids[i]);
        progress.usage.output_tokens++;
        recital->sink->progress(recital->reply, choice, &progress);
    }
    if (!recital->generator->fails) {
        conclude(recital, parser, &progress);
        recital->sink->progress(recital->reply, choice, &progress);
    }
    output_parser_free(parser);
    output_free(&progress.output);
}

bool generator_submit(struct generator *generator, struct generation_request *request,
                      const struct generation_sink *sink, void *reply, struct exchange *exchange, struct error *err)
{
    (void)exchange;
    const struct recital recital = {generator, request, sink, reply};
    int count = request->prompt_count * request->choices;
    if (count > MAX_SEQUENCES) {
        sink->release(reply);
        return error_set(err, ERROR_INVALID, "so many sequences would only slow the search");
    }
    for (int choice = 0; choice < count; choice++) {
        recite_prompt(&recital, choice, &request->prompts[choice / request->choices]);
        recite_output(&recital, choice);
    }
    if (generator->fails)
        sink->fail(reply, &(struct error){ERROR_DEVICE, "the device has failed"});
    else
        sink->finish(reply, &(struct usage){0});
    sink->release(reply);
    return true;
}

static const struct served_model *test_model(void)
{
    static const struct served_model *model;
    struct error err;
    if (!model)
        model = served_model_open_text(
            &(struct served_model_options){.root = "m", .engine = {.folder = FUZZ_MODEL, .max_model_len = CONTEXT_LEN}},
            &err);
    require(model);
    return model;
}

static const struct api_route *find_route(const cJSON *input)
{
    static const struct {
        const char *name;
        const struct api_route *route;
    } routes[] = {
        {"completions", &route_completions},
        {"responses", &route_responses},
        {"input_tokens", &route_responses_input_tokens},
        {"messages", &route_messages},
        {"count_tokens", &route_messages_count_tokens},
        {"tokenize", &route_tokenize},
        {"detokenize", &route_detokenize},
    };
    for (size_t i = 0; i < sizeof routes / sizeof *routes; i++)
        if (json_has_text(input, "route", routes[i].name))
            return routes[i].route;
    return &route_chat_completions;
}

static void serve(const struct api_route *route, const struct api_call *call)
{
    struct error err = {0};
    struct api_request request;
    request_init(&request, call->model);
    if (route->read(&request, call->model, call->body, &err) && route->answer(call, &request, &err)) {
        require(call->exchange->finished);
    } else {
        require_explained(&err);
        require(!call->exchange->streaming && !call->exchange->finished);
    }
    request_free(&request);
}

void fuzz_one(const char *bytes, size_t length)
{
    cJSON *input = fuzz_parse_object(bytes, length);
    struct generator generator = {.cut_off = fuzz_switch(input, "cut_off"), .fails = fuzz_switch(input, "fails")};
    fuzz_read_tokens(json_get(input, "output"), &generator.output);
    const struct api_call call = {test_model(), &generator, &(struct exchange){0}, json_get(input, "body")};
    if (cJSON_IsObject(call.body))
        serve(find_route(input), &call);
    free(generator.output.ids);
    cJSON_Delete(input);
}
