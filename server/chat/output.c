#include "server/chat/output.h"

#include <stdlib.h>

#include "engine/base/memory.h"

struct output_part *output_add(struct output *output, enum output_kind kind)
{
    output->parts = memory_grow(output->parts, &output->capacity, output->count + 1, sizeof *output->parts);
    struct output_part *part = &output->parts[output->count++];
    *part = (struct output_part){.kind = kind};
    return part;
}

static bool ends_with(const struct output *output, enum output_kind kind)
{
    return output->count && output->parts[output->count - 1].kind == kind;
}

void output_append(struct output *output, enum output_kind kind, const char *bytes, size_t length)
{
    if (!length)
        return;
    if (!ends_with(output, kind))
        output_add(output, kind);
    buffer_append(&output->parts[output->count - 1].text, bytes, length);
}

size_t output_count(const struct output *output, enum output_kind kind)
{
    size_t count = 0;
    for (size_t i = 0; i < output->count; i++)
        count += output->parts[i].kind == kind;
    return count;
}

bool output_is_cut_off(const struct output *output)
{
    return ends_with(output, OUTPUT_CALL) && !output->parts[output->count - 1].whole;
}

void output_free(struct output *output)
{
    for (size_t i = 0; i < output->count; i++) {
        buffer_free(&output->parts[i].text);
        free(output->parts[i].name);
    }
    free(output->parts);
    *output = (struct output){0};
}

bool output_next(const struct output *output, bool ended, struct output_cursor *cursor, struct output_piece *piece)
{
    if (cursor->part == output->count)
        return false;
    const struct output_part *part = &output->parts[cursor->part];
    *piece = (struct output_piece){
        .part = part,
        .index = cursor->part,
        .bytes = buffer_text(&part->text) + cursor->offset,
        .length = part->text.length - cursor->offset,
        .begins = !cursor->begun,
        .ends = ended || part->whole || cursor->part + 1 < output->count,
    };
    *cursor = piece->ends ? (struct output_cursor){.part = cursor->part + 1}
                          : (struct output_cursor){cursor->part, part->text.length, .begun = true};
    return piece->begins || piece->length || piece->ends;
}
