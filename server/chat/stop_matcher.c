/* One Knuth-Morris-Pratt automaton for each stop string. One thread at a time. */
#include "server/chat/stop_matcher.h"

#include <stdlib.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"

struct stop {
    struct buffer bytes;
    size_t *fallback; /* [length + 1]: for each prefix, the longest shorter one that it ends with */
    size_t progress;  /* the longest prefix that the text ends with */
};

static size_t advance(const struct stop *stop, size_t progress, char byte)
{
    while (progress && stop->bytes.data[progress] != byte)
        progress = stop->fallback[progress];
    return progress + (stop->bytes.data[progress] == byte);
}

void stop_matcher_init(struct stop_matcher *matcher, const char *const *stops, size_t count, bool include_stop)
{
    *matcher = (struct stop_matcher){.count = count, .include_stop = include_stop, .matched = -1};
    matcher->stops = memory_new(count, sizeof *matcher->stops);
    for (size_t i = 0; i < count; i++) {
        struct stop *stop = &matcher->stops[i];
        json_append_string(&stop->bytes, stops[i]);
        stop->fallback = memory_new(stop->bytes.length + 1, sizeof *stop->fallback);
        for (size_t length = 1; length < stop->bytes.length; length++)
            stop->fallback[length + 1] = advance(stop, stop->fallback[length], stop->bytes.data[length]);
    }
}

void stop_matcher_free(struct stop_matcher *matcher)
{
    for (size_t i = 0; i < matcher->count; i++) {
        buffer_free(&matcher->stops[i].bytes);
        free(matcher->stops[i].fallback);
    }
    free(matcher->stops);
    buffer_free(&matcher->held);
}

/* Returns how many of the last bytes belong to a stop string, or may yet. Of two that end here, the longer wins. */
static size_t match_byte(struct stop_matcher *matcher, char byte)
{
    size_t longest_begun = 0, longest_ended = 0;
    for (size_t i = 0; i < matcher->count; i++) {
        struct stop *stop = &matcher->stops[i];
        if (!stop->bytes.length)
            continue;
        stop->progress = advance(stop, stop->progress, byte);
        if (matcher->paused && stop->progress == stop->bytes.length)
            stop->progress = stop->fallback[stop->progress];
        if (stop->progress > longest_begun)
            longest_begun = stop->progress;
        if (stop->progress == stop->bytes.length && stop->progress > longest_ended) {
            longest_ended = stop->progress;
            matcher->matched = (int)i;
        }
    }
    return longest_ended ? longest_ended : longest_begun;
}

void stop_matcher_feed(struct stop_matcher *matcher, const char *text, size_t length, struct buffer *out)
{
    if (!length || matcher->matched >= 0)
        return;
    size_t taken = 0, withheld = 0;
    while (taken < length && matcher->matched < 0)
        withheld = match_byte(matcher, text[taken++]);
    buffer_append(&matcher->held, text, taken);

    size_t released = matcher->held.length - (matcher->include_stop ? 0 : withheld);
    buffer_append(out, matcher->held.data, released);
    buffer_drop_front(&matcher->held, matcher->matched >= 0 ? matcher->held.length : released);
}

void stop_matcher_finish(struct stop_matcher *matcher, struct buffer *out)
{
    buffer_append(out, matcher->held.data, matcher->held.length);
    buffer_truncate(&matcher->held, 0);
    for (size_t i = 0; i < matcher->count; i++)
        matcher->stops[i].progress = 0;
}
