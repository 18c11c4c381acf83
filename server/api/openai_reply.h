/* What chat and completion replies share: the envelope, usage, token ids and prompt log-probabilities, and the framing
 * of a stream. What happens is collected, and goes out after each batch in a stream or else all at the end, so the two
 * cannot differ. A worker starts a reply; from then on it belongs to the event thread. */
#pragma once

#include "server/api/routes.h"

struct openai_choice;

/* What differs between the wire formats. */
struct openai_format {
    const char *id_prefix, *object, *chunk_object;
    bool is_chat; /* the prompt's fields go on the reply, not on its choice, and usage counts reasoning */
    /* Adds an output token, or an echoed prompt token, to the choice's logprob_lists. `logprobs` is NULL for the first
     * token of the prompt. */
    void (*collect_logprobs)(struct openai_choice *choice, int32_t token, const struct engine_logprobs *logprobs);
    /* Writes what is new of a choice's output, and its log-probabilities, into `out`. */
    void (*write_choice)(struct openai_choice *choice, const struct generation_progress *progress, struct buffer *out);
};

enum { OPENAI_LOGPROB_LISTS = 4 };

struct openai_choice {
    struct openai_reply *reply;
    bool begun; /* a chunk of it has gone */
    struct output_cursor cursor;
    int calls_begun;
    struct buffer whole; /* its JSON, once it has ended, unless it is streamed */

    /* Collected since its last chunk. All but `text`, which starts with any echo, are the elements of JSON arrays. */
    struct buffer text;
    struct buffer prompt_token_ids, prompt_logprobs, token_ids;
    struct buffer logprob_lists[OPENAI_LOGPROB_LISTS]; /* the format's own */
    int64_t text_offset;                               /* the format's own */
    bool in_output;                                    /* the prompt's tokens are past */
};

struct openai_reply {
    const struct openai_format *format;
    const struct served_model *model;
    struct exchange *exchange;
    struct reply_options options;
    bool echoes_logprobs;
    bool skip_special_tokens;

    struct buffer head; /* the members that every chunk starts with */
    struct buffer out;

    int choice_count;
    struct openai_choice choices[];
};

/* Appends the text that precedes a prompt's output, where `echo` is asked for. */
typedef void echo_writer(const struct api_call *call, const struct api_request *request, int prompt,
                         struct buffer *text);

/* Starts the generation, whose reply then goes to the call's exchange. */
bool openai_reply_start(const struct api_call *call, const struct openai_format *format, struct api_request *request,
                        echo_writer *write_echo, struct error *err);

/* Appends a token as log-probabilities name it: whole characters, with U+FFFD for part of one. */
void openai_reply_label(const struct openai_reply *reply, int32_t token, struct buffer *label);
void openai_reply_write_label(const struct openai_reply *reply, struct buffer *out, const char *key, int32_t token);
