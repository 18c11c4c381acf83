/* Reads one streamed reply, of either endpoint, and notes when its tokens arrived. The main thread. */
#pragma once

#include <stdint.h>

#include "engine/base/buffer.h"

/* A chunk that brought tokens. */
struct arrival {
    double time;
    int64_t tokens;
};

/* A zeroed one is ready to read. */
struct reply {
    struct arrival *arrivals;
    size_t arrival_count, arrival_capacity;
    int64_t arrived_tokens;              /* one a chunk, unless chunks carry a running count */
    int64_t input_tokens, output_tokens; /* by the server's usage; 0 if it gave none */
    struct buffer answer;                /* less any reasoning */

    struct buffer unread; /* an unfinished line, or the body of a refusal */
    bool counts_as_it_goes, finished;
};

/* False if the stream holds an error, or something that is no chunk. */
bool reply_read(struct reply *reply, const char *bytes, size_t length, double now, struct error *err);
/* Call it when the stream has closed. False if that was too soon. */
bool reply_check_end(const struct reply *reply, struct error *err);
void reply_free(struct reply *reply);
