/* The table of routes, and those that only report. These run on the HTTP thread, so they answer under any load. */
#include "server/api/api.h"

#include <stdlib.h>

#include "engine/base/memory.h"
#include "server/api/json_writer.h"
#include "server/api/openai_error.h"
#include "server/api/routes.h"
#include "server/http/http.h"

struct api {
    const struct served_model *model;
    struct metrics *metrics;
    struct generator *generator;
    struct http_server *http;
};

static void get_health(void *context, struct exchange *exchange, const struct buffer *body)
{
    (void)body;
    const struct api *api = context;
    const struct error *failure = engine_failure(api->model->engine);
    if (failure)
        openai_send_refusal(exchange, HTTP_SERVICE_UNAVAILABLE, failure->message);
    else
        exchange_reply(exchange, HTTP_OK, "text/plain", &(struct buffer){0});
}

static void get_metrics(void *context, struct exchange *exchange, const struct buffer *body)
{
    (void)body;
    const struct api *api = context;
    struct buffer out = {0};
    metrics_print(api->metrics, &out);
    exchange_reply(exchange, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &out);
}

static void write_model(struct buffer *out, const struct served_model *model, const char *name)
{
    write_open(out, NULL, '{');
    write_text(out, "id", name);
    write_text(out, "object", "model");
    write_integer(out, "created", model->created);
    write_text(out, "owned_by", "deltad");
    write_text(out, "root", model->root);
    write_null(out, "parent");
    write_integer(out, "max_model_len", engine_info(model->engine)->context_len);
    write_close(out, '}');
}

static void get_models(void *context, struct exchange *exchange, const struct buffer *body)
{
    (void)body;
    const struct api *api = context;
    struct buffer out = {0};
    write_open(&out, NULL, '{');
    write_text(&out, "object", "list");
    write_open(&out, "data", '[');
    for (size_t i = 0; i < api->model->name_count; i++)
        write_model(&out, api->model, api->model->names[i]);
    write_close(&out, ']');
    write_close(&out, '}');
    openai_send_json(exchange, &out);
}

static cJSON *parse_body(const struct buffer *text, struct error *err)
{
    cJSON *body = json_parse(buffer_text(text), text->length, err);
    if (cJSON_IsObject(body))
        return body;
    if (body)
        error_format(err, ERROR_INVALID, "the body must be a JSON object");
    else
        error_prefix(err, "the body is not valid JSON");
    cJSON_Delete(body);
    return NULL;
}

static void post(const struct api *api, api_route *route, struct exchange *exchange, const struct buffer *text)
{
    struct error err;
    cJSON *body = parse_body(text, &err);
    const struct api_call call = {api->model, api->generator, exchange, body};
    if (!body || !served_model_check_name(api->model, body, &err) || !route(&call, &err))
        openai_send_error(exchange, &err);
    cJSON_Delete(body);
}

static void post_chat_completions(void *api, struct exchange *exchange, const struct buffer *body)
{
    post(api, route_chat_completions, exchange, body);
}

static void post_completions(void *api, struct exchange *exchange, const struct buffer *body)
{
    post(api, route_completions, exchange, body);
}

static void post_tokenize(void *api, struct exchange *exchange, const struct buffer *body)
{
    post(api, route_tokenize, exchange, body);
}

static void post_detokenize(void *api, struct exchange *exchange, const struct buffer *body)
{
    post(api, route_detokenize, exchange, body);
}

static const struct http_route routes[] = {
    {"POST", "/v1/chat/completions", post_chat_completions, .quick = false},
    {"POST", "/v1/completions", post_completions, .quick = false},
    {"POST", "/tokenize", post_tokenize, .quick = false},
    {"POST", "/detokenize", post_detokenize, .quick = false},
    {"GET", "/v1/models", get_models, .quick = true},
    {"GET", "/health", get_health, .quick = true},
    {"GET", "/metrics", get_metrics, .quick = true},
    {0},
};

struct api *api_start(const struct served_model *model, const struct listener *listener, void (*on_failure)(void),
                      struct error *err)
{
    struct api *api = memory_new(1, sizeof *api);
    api->model = model;
    api->metrics = metrics_new(model->engine, model->names[0]);
    api->generator = generator_start(model, api->metrics, on_failure);
    api->http = http_start(listener, &(struct http_application){routes, openai_send_refusal, api}, err);
    if (api->http)
        return api;
    api_stop(api);
    return NULL;
}

void api_stop(struct api *api)
{
    generator_stop(api->generator);
    if (api->http)
        http_stop(api->http);
    generator_free(api->generator);
    metrics_free(api->metrics);
    free(api);
}
