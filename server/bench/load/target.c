#include "server/bench/load/target.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

enum { MAX_REPLY_BYTES = 64 << 20, QUOTED_BYTES = 300 };

CURL *target_new_transfer(const struct target *target, const char *path, const cJSON *body)
{
    CURL *transfer = curl_easy_init();
    char *url = string_format("%s%s", target->root, path);
    curl_easy_setopt(transfer, CURLOPT_URL, url);
    free(url);
    /* A proxy's delays would be charged to the server. */
    curl_easy_setopt(transfer, CURLOPT_PROXY, "");
    curl_easy_setopt(transfer, CURLOPT_USERAGENT, "deltad");
    curl_easy_setopt(transfer, CURLOPT_HTTPHEADER, target->headers);
    curl_easy_setopt(transfer, CURLOPT_TIMEOUT_MS, lround(target->timeout * 1e3));
    curl_easy_setopt(transfer, CURLOPT_NOSIGNAL, 1L);
    if (body) {
        struct buffer text = {0};
        json_print(&text, body, JSON_COMPACT);
        curl_easy_setopt(transfer, CURLOPT_COPYPOSTFIELDS, text.data);
        buffer_free(&text);
    }
    return transfer;
}

bool target_check(CURL *transfer, CURLcode result, const struct buffer *reply, struct error *err)
{
    long status = 0;
    curl_easy_getinfo(transfer, CURLINFO_RESPONSE_CODE, &status);
    if (status && status != TARGET_STATUS_OK)
        return error_set(err, ERROR_UNAVAILABLE, "HTTP %ld: %.*s", status, QUOTED_BYTES, buffer_text(reply));
    return result == CURLE_OK || error_set(err, ERROR_UNAVAILABLE, "%s", curl_easy_strerror(result));
}

static size_t collect(char *bytes, size_t size, size_t count, void *context)
{
    struct buffer *reply = context;
    buffer_append(reply, bytes, size * count);
    return reply->length <= MAX_REPLY_BYTES ? size * count : 0;
}

bool target_fetch(const struct target *target, const char *path, const cJSON *body, struct buffer *reply,
                  struct error *err)
{
    CURL *transfer = target_new_transfer(target, path, body);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, reply);
    bool ok = target_check(transfer, curl_easy_perform(transfer), reply, err);
    curl_easy_cleanup(transfer);
    return ok;
}

cJSON *target_fetch_json(const struct target *target, const char *path, const cJSON *body, struct error *err)
{
    struct buffer reply = {0};
    cJSON *tree =
        target_fetch(target, path, body, &reply, err) ? json_parse(buffer_text(&reply), reply.length, err) : NULL;
    buffer_free(&reply);
    return tree;
}

static bool discover_model(struct target *target, struct error *err)
{
    cJSON *list = target_fetch_json(target, "/v1/models", NULL, err);
    if (!list)
        return error_wrap(err, "%s/v1/models", target->root);
    const char *name = json_get_string(cJSON_GetArrayItem(json_get(list, "data"), 0), "id");
    target->model = name ? string_copy(name) : NULL;
    cJSON_Delete(list);
    return target->model || error_set(err, ERROR_INVALID, "%s lists no model; name one with --model", target->root);
}

static void drop_suffix(char *text, const char *suffix)
{
    size_t length = strlen(text), suffix_length = strlen(suffix);
    if (length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0)
        text[length - suffix_length] = '\0';
}

static struct curl_slist *make_headers(const char *api_key)
{
    /* Left alone, libcurl spends a round trip asking leave to send a large body. */
    struct curl_slist *headers = curl_slist_append(NULL, "Expect:");
    headers = curl_slist_append(headers, "Content-Type: application/json");
    if (api_key && *api_key) {
        char *authorization = string_format("Authorization: Bearer %s", api_key);
        headers = curl_slist_append(headers, authorization);
        free(authorization);
    }
    return headers;
}

bool target_open(struct target *target, const struct load_options *options, struct error *err)
{
    *target = (struct target){
        .root = string_copy(options->url), .headers = make_headers(options->api_key), .timeout = options->timeout};
    if (strncmp(options->url, "http://", strlen("http://")) != 0 &&
        strncmp(options->url, "https://", strlen("https://")) != 0)
        return error_set(err, ERROR_INVALID, "--url: '%s' does not start with http:// or https://", options->url);
    if (options->api_key && strpbrk(options->api_key, "\r\n"))
        return error_set(err, ERROR_INVALID, "the API key holds a line break");
    drop_suffix(target->root, "/");
    drop_suffix(target->root, "/v1");
    if (!options->model)
        return discover_model(target, err);
    target->model = string_copy(options->model);
    return true;
}

void target_close(struct target *target)
{
    curl_slist_free_all(target->headers);
    free(target->model);
    free(target->root);
}
