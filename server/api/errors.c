#include "server/api/errors.h"

#include "server/api/json_writer.h"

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
    [ERROR_OVERLOADED] = {HTTP_SERVICE_UNAVAILABLE, "overloaded"},
    [ERROR_SYSTEM] = {HTTP_INTERNAL_ERROR, "system_error"},
    [ERROR_DEVICE] = {HTTP_INTERNAL_ERROR, "device_error"},
};

static void write_openai_error(struct buffer *out, int status, const char *code, const char *message)
{
    write_open(out, "error", '{');
    write_text(out, "message", message);
    write_text(out, "type", status < HTTP_INTERNAL_ERROR ? "invalid_request_error" : "server_error");
    write_null(out, "param");
    write_text(out, "code", code);
    write_close(out, '}');
}

static const char *anthropic_type(int status)
{
    switch (status) {
    case HTTP_UNAUTHORIZED:
        return "authentication_error";
    case HTTP_FORBIDDEN:
        return "permission_error";
    case HTTP_NOT_FOUND:
        return "not_found_error";
    case HTTP_CONTENT_TOO_LARGE:
        return "request_too_large";
    case HTTP_SERVICE_UNAVAILABLE:
        return "overloaded_error";
    default:
        return status < HTTP_INTERNAL_ERROR ? "invalid_request_error" : "api_error";
    }
}

static void write_anthropic_error(struct buffer *out, int status, const char *message)
{
    write_text(out, "type", "error");
    write_open(out, "error", '{');
    write_text(out, "type", anthropic_type(status));
    write_text(out, "message", message);
    write_close(out, '}');
}

static void write_error(struct buffer *out, enum dialect dialect, int status, const char *code, const char *message)
{
    write_open(out, NULL, '{');
    if (dialect == DIALECT_ANTHROPIC)
        write_anthropic_error(out, status, message);
    else
        write_openai_error(out, status, code, message);
    write_close(out, '}');
}

void api_send_error(struct exchange *exchange, enum dialect dialect, const struct error *error)
{
    struct buffer body = {0};
    api_write_error(&body, dialect, error);
    exchange_reply(exchange, error_forms[error->kind].status, HTTP_JSON, &body);
}

void api_send_refusal(struct exchange *exchange, enum dialect dialect, int status, const char *message)
{
    struct buffer body = {0};
    write_error(&body, dialect, status, status == HTTP_UNAUTHORIZED ? "invalid_api_key" : NULL, message);
    exchange_reply(exchange, status, HTTP_JSON, &body);
}

void api_write_error(struct buffer *out, enum dialect dialect, const struct error *error)
{
    write_error(out, dialect, error_forms[error->kind].status, error_forms[error->kind].code, error->message);
}
