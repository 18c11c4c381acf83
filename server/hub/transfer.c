/* Redirects are followed here and not by libcurl, so that each hop decides anew whether it gets the token. */
#include "server/hub/transfer.h"

#include <curl/curl.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "server/progress.h"

enum { MAX_REDIRECTS = 10, CONNECT_SECONDS = 15, STALL_SECONDS = 120 };
enum {
    STATUS_OK = 200,
    STATUS_UNAUTHORIZED = 401,
    STATUS_FORBIDDEN = 403,
    STATUS_NOT_FOUND = 404,
    STATUS_TOO_MANY_REQUESTS = 429,
    STATUS_FIRST_SERVER_ERROR = 500,
};

struct hub_client {
    CURL *curl;
    char *endpoint; /* ends in a slash */
    size_t origin_length;
    struct curl_slist *authorization;
    char cause[CURL_ERROR_SIZE];
};

struct request {
    struct hub_client *client;
    FILE *out; /* NULL asks for the headers alone */
    int write_errno;
    struct progress progress;
    struct hub_file_facts own, linked; /* of the last reply, and of the file that it redirects to */
};

static bool is_web_address(const char *url)
{
    return strncasecmp(url, "https://", strlen("https://")) == 0 || strncasecmp(url, "http://", strlen("http://")) == 0;
}

static bool is_on_hub(const struct hub_client *client, const char *url)
{
    return strncasecmp(url, client->endpoint, client->origin_length) == 0;
}

static long reply_status(const struct hub_client *client)
{
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static const char *header_value(const char *line, const char *name)
{
    size_t length = strlen(name);
    if (strncasecmp(line, name, length) != 0 || line[length] != ':')
        return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

static void read_facts(struct hub_file_facts *facts, const char *line, const char *etag_name, const char *size_name)
{
    const char *etag = header_value(line, etag_name), *size = header_value(line, size_name);
    if (etag) {
        etag += strncmp(etag, "W/", 2) == 0 ? 2 : 0;
        etag += *etag == '"';
        snprintf(facts->etag, sizeof facts->etag, "%.*s", (int)strcspn(etag, "\"\r\n"), etag);
    }
    if (size)
        facts->size = strtoll(size, NULL, 10);
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context)
{
    struct request *request = context;
    char *line = string_format("%.*s", (int)(size * count), bytes);
    read_facts(&request->own, line, "ETag", "Content-Length");
    read_facts(&request->linked, line, "X-Linked-ETag", "X-Linked-Size");
    free(line);
    return size * count;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    struct request *request = context;
    if (reply_status(request->client) != STATUS_OK)
        return size * count;
    if (fwrite(bytes, size, count, request->out) < count) {
        request->write_errno = errno;
        return 0;
    }
    progress_advance(&request->progress, size * count, request->own.size);
    return size * count;
}

static bool exchange(struct request *request, const char *url, struct error *err)
{
    struct hub_client *client = request->client;
    if (!is_web_address(url))
        return error_set(err, ERROR_INVALID, "the hub redirects to an address that is not http or https");
    request->own = request->linked = (struct hub_file_facts){.size = -1};
    curl_easy_setopt(client->curl, CURLOPT_URL, url);
    curl_easy_setopt(client->curl, request->out ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, is_on_hub(client, url) ? client->authorization : NULL);
    curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, request);

    CURLcode result = curl_easy_perform(client->curl);
    if (request->write_errno)
        return error_set(err, ERROR_SYSTEM, "cannot write to the cache: %s", strerror(request->write_errno));
    return result == CURLE_OK || error_set(err, ERROR_UNAVAILABLE, "the transfer from %s failed: %s", client->endpoint,
                                           client->cause[0] ? client->cause : curl_easy_strerror(result));
}

static bool check_status(const struct hub_client *client, struct error *err)
{
    long status = reply_status(client);
    if (status == STATUS_UNAUTHORIZED || status == STATUS_FORBIDDEN)
        return error_set(err, ERROR_NOT_FOUND, "the hub refuses it (HTTP %ld); check the name, and %s", status,
                         client->authorization ? "that HF_TOKEN is valid and may read it"
                                               : "set HF_TOKEN if it is private or gated");
    if (status == STATUS_NOT_FOUND)
        return error_set(err, ERROR_NOT_FOUND, "the hub does not have it (HTTP %ld)", status);
    if (status == STATUS_TOO_MANY_REQUESTS || status >= STATUS_FIRST_SERVER_ERROR)
        return error_set(err, ERROR_UNAVAILABLE, "the hub is busy or down (HTTP %ld); try again later", status);
    return status == STATUS_OK || error_set(err, ERROR_INVALID, "the hub answers HTTP %ld", status);
}

static bool perform(struct request *request, const char *path, struct error *err)
{
    struct hub_client *client = request->client;
    char *url = string_format("%s%s", client->endpoint, path);
    bool answered = exchange(request, url, err);
    free(url);
    for (int redirects = 0; answered; redirects++) {
        const char *location = NULL;
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &location);
        if (!location)
            return check_status(client, err);
        if (!request->out && request->linked.etag[0])
            return true;
        if (redirects == MAX_REDIRECTS)
            return error_set(err, ERROR_INVALID, "the hub redirects more than %d times", MAX_REDIRECTS);
        answered = exchange(request, location, err);
    }
    return false;
}

bool hub_client_describe(struct hub_client *client, const char *path, struct hub_file_facts *facts, struct error *err)
{
    struct request request = {.client = client};
    bool answered = perform(&request, path, err);
    *facts = request.linked.etag[0] ? request.linked : request.own;
    return answered;
}

bool hub_client_get(struct hub_client *client, const char *path, FILE *out, const char *label, struct error *err)
{
    static const struct progress_unit megabytes = {"MB", 1e6, 1};
    struct request request = {.client = client, .out = out, .progress = progress_start(label, &megabytes)};
    bool answered = perform(&request, path, err);
    progress_finish(&request.progress);
    return answered;
}

static void configure(struct hub_client *client, const char *endpoint, const char *token)
{
    client->endpoint = string_format("%s%s", endpoint, endpoint[strlen(endpoint) - 1] == '/' ? "" : "/");
    const char *host = strstr(client->endpoint, "//") + strlen("//");
    client->origin_length = (size_t)(host - client->endpoint) + strcspn(host, "/") + 1;
    if (token) {
        char *header = string_format("Authorization: Bearer %s", token);
        client->authorization = curl_slist_append(NULL, header);
        free(header);
    }
    curl_easy_setopt(client->curl, CURLOPT_USERAGENT, "deltad");
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, client->cause);
    curl_easy_setopt(client->curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(client->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
}

static bool check_settings(const char *endpoint, const char *token, struct error *err)
{
    if (!is_web_address(endpoint))
        return error_set(err, ERROR_INVALID, "HF_ENDPOINT must start with http:// or https://, but is %s", endpoint);
    return !token || !strpbrk(token, "\r\n") || error_set(err, ERROR_INVALID, "HF_TOKEN holds a line break");
}

struct hub_client *hub_client_open(const char *endpoint, const char *token, struct error *err)
{
    if (!check_settings(endpoint, token, err))
        return NULL;
    CURL *curl = curl_easy_init();
    if (!curl) {
        error_format(err, ERROR_SYSTEM, "libcurl does not start");
        return NULL;
    }
    struct hub_client *client = memory_new(1, sizeof *client);
    client->curl = curl;
    configure(client, endpoint, token);
    return client;
}

void hub_client_close(struct hub_client *client)
{
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    free(client->endpoint);
    free(client);
}
