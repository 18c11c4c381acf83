/* The table of routes, and those that only report. These run on the HTTP thread, so they answer under any load. */
#include "server/api/api.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "server/api/errors.h"
#include "server/api/fields.h"
#include "server/api/json_writer.h"
#include "server/api/routes.h"
#include "server/http/http.h"
#include "server/page/page.h"

#define MESSAGES_PATH "/v1/messages"

enum { USUAL_WAITING_SEQUENCES = 2048 };

struct api {
    const struct served_model *model;
    struct metrics *metrics;
    struct generator *generator;
    struct http_server *http;
    atomic_bool draining;
};

static void get_health(void *context, const struct http_request *request)
{
    const struct api *api = context;
    struct error err;
    if (!engine_healthy(api->model->engine, &err))
        api_send_error(request->exchange, DIALECT_OPENAI, &err);
    else if (api->draining)
        api_send_refusal(request->exchange, DIALECT_OPENAI, HTTP_SERVICE_UNAVAILABLE, "the server is stopping");
    else
        exchange_reply(request->exchange, HTTP_OK, "text/plain", &(struct buffer){0});
}

static void get_metrics(void *context, const struct http_request *request)
{
    const struct api *api = context;
    struct buffer out = {0};
    metrics_print(api->metrics, &out);
    exchange_reply(request->exchange, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &out);
}

static void get_page(void *context, const struct http_request *request)
{
    (void)context;
    if (!page_send(request->exchange, request->route->details ? request->route->details : request->rest))
        api_send_refusal(request->exchange, DIALECT_OPENAI, HTTP_NOT_FOUND, "the page has no such file");
}

/* OpenAI's members, then vLLM's, then Anthropic's: their clients all ask the same path. */
static void write_model(struct buffer *out, const struct served_model *model, const char *name)
{
    char created[sizeof "2000-01-01T00:00:00Z"];
    strftime(created, sizeof created, "%FT%TZ", gmtime_r(&model->created, &(struct tm){0}));
    write_open(out, NULL, '{');
    write_text(out, "id", name);
    write_text(out, "object", "model");
    write_integer(out, "created", model->created);
    write_text(out, "owned_by", "deltad");
    write_text(out, "root", model->root);
    write_null(out, "parent");
    write_integer(out, "max_model_len", model->context_len);
    write_text(out, "type", "model");
    write_text(out, "display_name", name);
    write_text(out, "created_at", created);
    write_text(out, "lifecycle", "active");
    write_integer(out, "max_input_tokens", model->context_len);
    write_close(out, '}');
}

static void get_models(void *context, const struct http_request *request)
{
    const struct api *api = context;
    struct buffer out = {0};
    write_open(&out, NULL, '{');
    write_text(&out, "object", "list");
    write_open(&out, "data", '[');
    for (size_t i = 0; i < api->model->name_count; i++)
        write_model(&out, api->model, api->model->names[i]);
    write_close(&out, ']');
    write_switch(&out, "has_more", false);
    write_close(&out, '}');
    exchange_reply(request->exchange, HTTP_OK, HTTP_JSON, &out);
}

static void get_model(void *context, const struct http_request *request)
{
    const struct api *api = context;
    struct error err;
    if (!served_model_check_name(api->model, request->rest, &err)) {
        api_send_error(request->exchange, DIALECT_OPENAI, &err);
        return;
    }
    struct buffer out = {0};
    write_model(&out, api->model, request->rest);
    exchange_reply(request->exchange, HTTP_OK, HTTP_JSON, &out);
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

static enum dialect dialect_of(const char *path)
{
    return strncmp(path, MESSAGES_PATH, strlen(MESSAGES_PATH)) == 0 ? DIALECT_ANTHROPIC : DIALECT_OPENAI;
}

static bool serve_call(const struct api_route *route, const struct api_call *call, struct error *err)
{
    const char *name = "";
    struct api_request request;
    request_init(&request, call->model);
    bool served = field_text(call->body, "model", &name, err) && served_model_check_name(call->model, name, err) &&
                  route->read(&request, call->model, call->body, err) && route->answer(call, &request, err);
    request_free(&request);
    return served;
}

static void send_error(void *context, struct exchange *exchange, const char *path, const struct error *error)
{
    const struct api *api = context;
    if (error->kind == ERROR_OVERLOADED)
        metrics_count(api->metrics, COUNTER_REJECTIONS);
    api_send_error(exchange, dialect_of(path), error);
}

static void post(void *context, const struct http_request *request)
{
    const struct api *api = context;
    struct error err;
    cJSON *body = parse_body(request->body, &err);
    const struct api_call call = {api->model, api->generator, request->exchange, body};
    if (!body || !serve_call(request->route->details, &call, &err))
        send_error(context, request->exchange, request->route->path, &err);
    cJSON_Delete(body);
}

static void refuse(struct exchange *exchange, const char *path, int status, const char *message)
{
    api_send_refusal(exchange, dialect_of(path), status, message);
}

static const struct http_route routes[] = {
    {"POST", "/v1/chat/completions", post, .details = &route_chat_completions},
    {"POST", "/v1/completions", post, .details = &route_completions},
    {"POST", "/v1/responses", post, .details = &route_responses},
    {"POST", "/v1/responses/input_tokens", post, .details = &route_responses_input_tokens},
    {"POST", MESSAGES_PATH, post, .details = &route_messages},
    {"POST", MESSAGES_PATH "/count_tokens", post, .details = &route_messages_count_tokens},
    {"POST", "/tokenize", post, .details = &route_tokenize},
    {"POST", "/detokenize", post, .details = &route_detokenize},
    {"GET", "/v1/models", get_models, .quick = true},
    {"GET", "/v1/models/*", get_model, .quick = true},
    {"GET", "/health", get_health, .quick = true, .keyless = true},
    {"GET", "/metrics", get_metrics, .quick = true, .keyless = true},
    {"GET", "/", get_page, .details = "index.html", .quick = true, .keyless = true},
    {"GET", "/page/*", get_page, .quick = true, .keyless = true},
    {0},
};

static struct workload queue_limit(const struct served_model *model, const struct policy *policy)
{
    int usual = engine_info(model->engine)->slots + USUAL_WAITING_SEQUENCES;
    return (struct workload){policy->max_queued_sequences ? policy->max_queued_sequences : usual,
                             policy->max_queued_tokens};
}

struct api *api_start(const struct served_model *model, const struct listener *listener, const struct policy *policy,
                      void (*on_failure)(void), struct error *err)
{
    struct api *api = memory_new(1, sizeof *api);
    api->model = model;
    api->metrics = metrics_new(model->engine, model->names[0]);
    api->generator = generator_start(model, api->metrics, queue_limit(model, policy), on_failure);
    api->http = http_start(listener, policy, &(struct http_application){routes, refuse, send_error, api}, err);
    if (api->http)
        return api;
    api_stop(api);
    return NULL;
}

void api_drain(struct api *api)
{
    http_drain(api->http);
    api->draining = true;
}

int api_open_requests(struct api *api)
{
    return http_open_requests(api->http);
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
