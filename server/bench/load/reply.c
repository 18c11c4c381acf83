#include "server/bench/load/reply.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/json.h"
#include "engine/base/memory.h"

enum { MAX_LINE_BYTES = 16 << 20, QUOTED_BYTES = 200 };

static bool has_text(const cJSON *object, const char *key)
{
    const char *text = json_get_string(object, key);
    return text && *text;
}

/* Returns whether the choice holds any output: a role alone is sent before the first token by some servers. */
static bool read_output(struct reply *reply, const cJSON *choice)
{
    const cJSON *delta = json_get(choice, "delta");
    const char *answer = delta ? json_get_string(delta, "content") : json_get_string(choice, "text");
    if (answer)
        buffer_append_text(&reply->answer, answer);
    return (answer && *answer) || has_text(delta, "reasoning") || has_text(delta, "reasoning_content");
}

static void read_choice(struct reply *reply, const cJSON *choice, double now)
{
    bool has_output = read_output(reply, choice), is_last = has_text(choice, "finish_reason");
    /* A reply that is only a stop token has no text at all. */
    int64_t tokens = has_output || (is_last && !reply->arrival_count);
    if (reply->counts_as_it_goes && reply->output_tokens)
        tokens = reply->output_tokens - reply->arrived_tokens;
    reply->finished |= is_last;
    if (tokens <= 0)
        return;
    reply->arrivals =
        memory_grow(reply->arrivals, &reply->arrival_capacity, reply->arrival_count + 1, sizeof *reply->arrivals);
    reply->arrivals[reply->arrival_count++] = (struct arrival){now, tokens};
    reply->arrived_tokens += tokens;
}

static bool read_chunk(struct reply *reply, const cJSON *chunk, double now, struct error *err)
{
    const cJSON *failure = json_get(chunk, "error"), *usage = json_get(chunk, "usage");
    if (failure) {
        const char *message = cJSON_IsString(failure) ? failure->valuestring : json_get_string(failure, "message");
        return error_set(err, ERROR_UNAVAILABLE, "the stream reported an error: %s", message ? message : "no message");
    }
    int64_t count;
    if (json_to_integer(json_get(usage, "prompt_tokens"), &count))
        reply->input_tokens = count;
    if (json_to_integer(json_get(usage, "completion_tokens"), &count))
        reply->output_tokens = count;

    const cJSON *choice = cJSON_GetArrayItem(json_get(chunk, "choices"), 0);
    if (choice) {
        /* The first chunk with tokens decides: some servers put the total on their last choice alone. */
        if (!reply->arrival_count)
            reply->counts_as_it_goes = usage != NULL;
        read_choice(reply, choice, now);
    }
    return true;
}

static bool read_line(struct reply *reply, const char *line, double now, struct error *err)
{
    static const char field[] = "data:", done[] = "[DONE]";
    if (strncmp(line, field, strlen(field)) != 0)
        return true;
    const char *data = line + strlen(field);
    data += strspn(data, " \r");
    if (!*data || strncmp(data, done, strlen(done)) == 0)
        return true;

    cJSON *chunk = json_parse(data, strlen(data), err);
    if (!chunk)
        return error_set(err, ERROR_UNAVAILABLE, "an event is not JSON: %.*s", QUOTED_BYTES, data);
    bool ok = read_chunk(reply, chunk, now, err);
    cJSON_Delete(chunk);
    return ok;
}

bool reply_read(struct reply *reply, const char *bytes, size_t length, double now, struct error *err)
{
    buffer_append(&reply->unread, bytes, length);
    char *line = reply->unread.data, *end = line + reply->unread.length;
    for (char *newline; (newline = memchr(line, '\n', end - line)); line = newline + 1) {
        *newline = '\0';
        if (!read_line(reply, line, now, err))
            return false;
    }
    buffer_drop_front(&reply->unread, line - reply->unread.data);
    return reply->unread.length <= MAX_LINE_BYTES ||
           error_set(err, ERROR_UNAVAILABLE, "a line of the stream is longer than %d bytes", MAX_LINE_BYTES);
}

bool reply_check_end(const struct reply *reply, struct error *err)
{
    if (!reply->arrival_count)
        return error_set(err, ERROR_UNAVAILABLE, "the reply is not a stream of tokens");
    return reply->finished || error_set(err, ERROR_UNAVAILABLE, "the stream ended without a finish_reason");
}

void reply_free(struct reply *reply)
{
    free(reply->arrivals);
    buffer_free(&reply->answer);
    buffer_free(&reply->unread);
    *reply = (struct reply){0};
}
