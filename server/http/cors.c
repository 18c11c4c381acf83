#include "server/http/cors.h"

#include <string.h>
#include <strings.h>

#include "server/http/exchange_connection.h"

#define ANY_ORIGIN "*"
#define PREFLIGHT_LIFETIME_SECONDS "600"

/* Anything else would silently match no browser's request. */
static bool is_origin(const char *text)
{
    const char *separator = strstr(text, "://");
    const char *host = separator ? separator + strlen("://") : "";
    return strcmp(text, ANY_ORIGIN) == 0 || (separator != text && *host && !strpbrk(host, "/*?#, "));
}

static bool add_origin(cJSON *origins, const char *text, struct error *err)
{
    if (!is_origin(text))
        return error_set(err, ERROR_INVALID, "'%s' is neither * nor an origin with no path, like https://example.com",
                         text);
    return cJSON_AddItemToArray(origins, json_new_string(text, strlen(text)));
}

bool cors_allow(cJSON **origins, const char *text, struct error *err)
{
    if (!*origins)
        *origins = cJSON_CreateArray();
    if (text[0] != '[')
        return add_origin(*origins, text, err);

    cJSON *list = json_parse(text, strlen(text), err);
    bool added = list;
    for (const cJSON *item = list ? list->child : NULL; item && added; item = item->next)
        added = cJSON_IsString(item) ? add_origin(*origins, item->valuestring, err)
                                     : error_set(err, ERROR_INVALID, "the array must hold only strings");
    cJSON_Delete(list);
    return added;
}

bool cors_mark_reply(const cJSON *origins, struct exchange *exchange)
{
    if (!origins)
        return false;
    exchange_add_header(exchange, MHD_HTTP_HEADER_VARY, "Origin");
    const char *origin = exchange_request_header(exchange, "Origin");
    for (const cJSON *allowed = origins->child; origin && allowed; allowed = allowed->next) {
        bool any = strcmp(allowed->valuestring, ANY_ORIGIN) == 0;
        if (any || strcasecmp(allowed->valuestring, origin) == 0) {
            exchange_add_header(exchange, "Access-Control-Allow-Origin", any ? ANY_ORIGIN : origin);
            exchange_add_header(exchange, "Access-Control-Expose-Headers", "*");
            return true;
        }
    }
    return false;
}

bool cors_is_preflight(const struct exchange *exchange, const char *method)
{
    return strcmp(method, MHD_HTTP_METHOD_OPTIONS) == 0 && exchange_request_header(exchange, "Origin") &&
           exchange_request_header(exchange, "Access-Control-Request-Method");
}

void cors_grant_preflight(struct exchange *exchange)
{
    /* They are echoed because a wildcard does not cover Authorization. */
    const char *headers = exchange_request_header(exchange, "Access-Control-Request-Headers");
    if (headers)
        exchange_add_header(exchange, "Access-Control-Allow-Headers", headers);
    exchange_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST");
    exchange_add_header(exchange, "Access-Control-Max-Age", PREFLIGHT_LIFETIME_SECONDS);
    exchange_reply(exchange, HTTP_OK, "text/plain", &(struct buffer){0});
}
