/* What the replies of Responses and Messages share: one choice, whose parts are items, and a stream of named events. A
 * worker starts a reply; from then on it belongs to the event thread. */
#pragma once

#include "server/api/errors.h"
#include "server/api/routes.h"

struct item_reply;

/* What differs between the wire formats. */
struct item_format {
    enum dialect dialect;
    const char *keep_alive;
    bool numbers_events;
    /* Writes a reply that is not streamed into `out`, under `key`. */
    void (*write_whole)(struct item_reply *reply, const char *key, const struct generation_progress *progress);
    /* A stream starts with its first token, when it is known how much of the prompt was cached. */
    void (*send_start)(struct item_reply *reply, const struct generation_progress *progress);
    void (*send_piece)(struct item_reply *reply, const struct output_piece *piece,
                       const struct generation_progress *progress);
    void (*send_end)(struct item_reply *reply, const struct generation_progress *progress);
    /* In place of the end, and perhaps before the start. */
    void (*send_failure)(struct item_reply *reply, const struct error *error);
};

struct item_reply {
    const struct item_format *format;
    const struct served_model *model;
    struct exchange *exchange;
    bool stream;
    uint64_t id; /* an item's is this plus its index */
    struct output_cursor cursor;
    int64_t events_sent;
    const char *event; /* the name of the one that is being written */
    struct buffer out;

    /* The format's own, and freed with the reply. */
    struct buffer head;
    cJSON *notes;
};

struct item_reply *item_reply_new(const struct api_call *call, const struct item_format *format,
                                  const struct api_request *request);
/* Starts the generation, and takes the reply whether or not that succeeds. */
bool item_reply_start(struct item_reply *reply, const struct api_call *call, struct api_request *request,
                      struct error *err);

/* An event's further members are written to `out` between these two. */
void item_reply_open_event(struct item_reply *reply, const char *name);
void item_reply_send_event(struct item_reply *reply);
