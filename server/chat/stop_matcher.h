/* Finds the first stop string to end in a stream of text, holding back what may yet become one. The work is linear in
 * the text for each stop string. One thread at a time. */
#pragma once

#include "engine/base/buffer.h"

struct stop_matcher {
    struct stop *stops;
    size_t count;
    bool include_stop;
    bool paused; /* the owner's to set: a stop string that ends meanwhile is text */
    struct buffer held;
    int matched; /* the index of the stop string that ended the text, or -1 */
};

/* `stops` are held as in engine/base/json.h. */
void stop_matcher_init(struct stop_matcher *matcher, const char *const *stops, size_t count, bool include_stop);
void stop_matcher_free(struct stop_matcher *matcher);

/* Takes whole characters, and appends whole characters to `out`. Ignores all that follows a match. */
void stop_matcher_feed(struct stop_matcher *matcher, const char *text, size_t length, struct buffer *out);
/* Releases what is held. Text that is fed afterwards starts afresh. */
void stop_matcher_finish(struct stop_matcher *matcher, struct buffer *out);
