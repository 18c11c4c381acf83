#include "server/api/openai_error.h"

#include "server/api/json_writer.h"

static const char json_type[] = "application/json";

static const struct {
    int status;
    const char *code;
} error_forms[] = {
    [ERROR_NONE] = {HTTP_INTERNAL_ERROR, NULL},
    [ERROR_INVALID] = {HTTP_BAD_REQUEST, "invalid_value"},
    [ERROR_UNSUPPORTED] = {HTTP_BAD_REQUEST, "unsupported_parameter"},
    [ERROR_TOO_LONG] = {HTTP_BAD_REQUEST, "context_length_exceeded"},
    [ERROR_NOT_FOUND] = {HTTP_NOT_FOUND, "model_not_found"},
    [ERROR_UNAVAILABLE] = {HTTP_SERVICE_UNAVAILABLE, "unavailable"},
    [ERROR_SYSTEM] = {HTTP_INTERNAL_ERROR, "system_error"},
    [ERROR_DEVICE] = {HTTP_INTERNAL_ERROR, "device_error"},
};

static void write_error(struct buffer *out, int status, const char *code, const char *message)
{
    write_open(out, NULL, '{');
    write_open(out, "error", '{');
    write_text(out, "message", message);
    write_text(out, "type", status < HTTP_INTERNAL_ERROR ? "invalid_request_error" : "server_error");
    write_null(out, "param");
    write_text(out, "code", code);
    write_close(out, '}');
    write_close(out, '}');
}

void openai_send_json(struct exchange *exchange, struct buffer *body)
{
    exchange_reply(exchange, HTTP_OK, json_type, body);
}

void openai_send_error(struct exchange *exchange, const struct error *error)
{
    struct buffer body = {0};
    openai_write_error(&body, error);
    exchange_reply(exchange, error_forms[error->kind].status, json_type, &body);
}

void openai_send_refusal(struct exchange *exchange, int status, const char *message)
{
    struct buffer body = {0};
    write_error(&body, status, NULL, message);
    exchange_reply(exchange, status, json_type, &body);
}

void openai_write_error(struct buffer *out, const struct error *error)
{
    write_error(out, error_forms[error->kind].status, error_forms[error->kind].code, error->message);
}
