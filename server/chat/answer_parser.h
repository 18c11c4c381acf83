/* Splits what follows the reasoning into text and tool calls, and ends it at a stop string. It never fails: what is no
 * call is text. One thread at a time. */
#pragma once

#include "server/chat/call_arguments.h"
#include "server/chat/stop_matcher.h"

/* The trees must outlive the parser. */
struct call_options {
    const cJSON *tools;        /* as in a conversation; NULL if no call is to be looked for */
    const cJSON *custom_tools; /* likewise */
    bool single;               /* the answer ends where a second call would begin */
};

struct answer_parser {
    /* Set by the owner, with all else zero. */
    struct call_options calls;
    struct output *output;
    struct stop_matcher stops; /* they apply to the text alone */

    int call_count;
    int repairs; /* tags that were missing */
    bool ended;  /* by a stop string or a second call; the rest is ignored */

    enum { ANSWER_TEXT, ANSWER_CALL, ANSWER_VALUE_START, ANSWER_VALUE } state;
    struct buffer pending;   /* may be the start of a tag */
    struct buffer space;     /* framing if a call comes next */
    struct buffer stray;     /* what stands between a call's tags; it follows the call as text */
    struct buffer spelled;   /* scratch */
    const cJSON *parameters; /* the schema of the call's tool */
    struct call_argument argument;
    bool framed, in_frame; /* the value began with a newline; that newline has yet to be passed */
};

/* Takes whole characters, and CALL_OPEN and CALL_CLOSE. */
void answer_parser_feed(struct answer_parser *parser, const char *text, size_t length);
/* Releases what was held back. A call whose value is open stays unfinished, as does any open call if `cut_off`. */
void answer_parser_finish(struct answer_parser *parser, bool cut_off);
void answer_parser_free(struct answer_parser *parser);

/* Appends the text with CALL_OPEN and CALL_CLOSE as their tags. */
void answer_spell(struct buffer *out, const char *text, size_t length);
