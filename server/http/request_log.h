/* The one line that is logged for each request. It holds no body, no error's text (which may quote a body) and no
 * header but X-Request-Id. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { REQUEST_LOG_METHOD_BYTES = 16, REQUEST_LOG_TEXT_BYTES = 129 };

/* The event thread's part, all zero unless the request reached the engine. */
struct generation_record {
    const char *finish; /* a constant */
    int64_t prompt_tokens, cached_tokens, output_tokens;
    double queue_seconds, first_token_seconds; /* of the first choice; the latter is zero if it had no token */
};

struct request_record {
    uint64_t id;
    char id_text[sizeof "0123456789abcdef"];
    char client_id[REQUEST_LOG_TEXT_BYTES]; /* its X-Request-Id, or empty */
    char method[REQUEST_LOG_METHOD_BYTES], path[REQUEST_LOG_TEXT_BYTES];
    struct generation_record generation;
};

/* `client_id` may be NULL. One that is too long, or not printable ASCII, is dropped. */
void request_record_open(struct request_record *record, const char *method, const char *path, const char *client_id);
/* The value of the reply's X-Request-Id. */
const char *request_record_header(const struct request_record *record);
/* `status` is 0 if no reply was begun. */
void request_record_log(const struct request_record *record, int status, bool client_left, double seconds);
