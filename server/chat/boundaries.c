#include "server/chat/boundaries.h"

#include <stdlib.h>
#include <string.h>

#include "server/chat/tags.h"

/* A tool result is spelled as a user's turn, so it is tried first. */
static const char *const header_texts[TURN_KINDS] = {
    [TURN_SYSTEM] = TAG_START_TURN "system\n",
    [TURN_TOOL_RESULT] = TAG_START_TURN "user\n" TAG_OPEN_RESULT,
    [TURN_QUERY] = TAG_START_TURN "user\n",
    [TURN_ASSISTANT] = TAG_START_TURN "assistant\n",
};

bool turn_markers_open(struct turn_markers *markers, const struct tokenizer *tokenizer, struct error *err)
{
    *markers = (struct turn_markers){.start = tokenizer_find_added(tokenizer, TAG_START_TURN)};
    for (int kind = 0; kind < TURN_KINDS && markers->start >= 0; kind++)
        if (!tokenizer_encode(tokenizer, header_texts[kind], strlen(header_texts[kind]), &markers->headers[kind], err))
            return false;
    return true;
}

void turn_markers_close(struct turn_markers *markers)
{
    for (int kind = 0; kind < TURN_KINDS; kind++)
        free(markers->headers[kind].ids);
}

/* TURN_KINDS if it is none of them. */
static enum turn_kind kind_at(const struct turn_markers *markers, const struct token_list *prompt, size_t position)
{
    enum turn_kind kind = 0;
    for (; kind < TURN_KINDS; kind++) {
        const struct token_list *header = &markers->headers[kind];
        if (header->count <= prompt->count - position &&
            memcmp(prompt->ids + position, header->ids, header->count * sizeof *header->ids) == 0)
            break;
    }
    return kind;
}

int boundaries_find(const struct turn_markers *markers, const struct token_list *prompt, int boundaries[MAX_BOUNDARIES])
{
    int system_end = 0, query_start = 0, query_end = 0, last_header_end = 0; /* 0 is none */
    bool past_system = false;
    for (int position = 0; position < (int)prompt->count; position++) {
        if (markers->start < 0 || prompt->ids[position] != markers->start)
            continue;
        enum turn_kind kind = kind_at(markers, prompt, position);
        if (!past_system && kind != TURN_SYSTEM) {
            past_system = true;
            system_end = position;
        }
        if (kind == TURN_QUERY) {
            query_start = position;
            query_end = 0;
        } else if (kind == TURN_ASSISTANT) {
            last_header_end = position + (int)markers->headers[kind].count;
            query_end = query_end ? query_end : last_header_end;
        }
    }

    const int found[MAX_BOUNDARIES] = {system_end, query_start, query_end, last_header_end};
    int count = 0;
    for (int i = 0; i < MAX_BOUNDARIES; i++)
        if (found[i] > (count ? boundaries[count - 1] : 0))
            boundaries[count++] = found[i];
    return count;
}
