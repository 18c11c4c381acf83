/* The items of an array. */
#include <stdlib.h>

#include "engine/base/memory.h"
#include "engine/grammar/schema/members.h"
#include "engine/grammar/schema/writer.h"

enum { MAX_SET_VALUES = 12 }; /* each subset of them is a part */

/* False unless the list admits only constants. */
static bool list_constants(struct document *document, list_id list, struct words *constants)
{
    struct intern_entry alternatives = document_words(document, alternatives_within(document, list));
    for (size_t i = 0; i < alternatives.count; i++) {
        struct limits limits = document_limits(document, alternatives.words[i]);
        if (limits.constants == ABSENT)
            return false;
        struct words admitted = alternative_constants(document, alternatives.words[i], &limits);
        words_extend(constants, admitted.items, admitted.count);
        free(admitted.items);
    }
    words_sort(constants);
    return true;
}

/* Some of the values, each at most once, in any order. */
static struct contents write_set(struct writer *writer, const struct words *constants, struct range range)
{
    struct grammar_builder *builder = writer->builder;
    grammar_part values[MAX_SET_VALUES], next[MAX_SET_VALUES];
    for (size_t i = 0; i < constants->count; i++)
        values[i] = writer_constant(writer, writer->document.constant_values[constants->items[i]]);
    size_t subsets = (size_t)1 << constants->count;
    grammar_part *after = memory_new(subsets, sizeof *after); /* by the set of those written */
    struct contents rest = {0};
    for (size_t written = subsets; written--;) {
        int32_t count = __builtin_popcountl(written);
        size_t choices = 0;
        for (size_t i = 0; i < constants->count && count < range.max; i++)
            if (!(written >> i & 1))
                next[choices++] = GRAMMAR_SEQUENCE(builder, values[i], after[written | (size_t)1 << i]);
        rest = (struct contents){grammar_choice(builder, next, choices), count >= range.min};
        after[written] = writer_more(writer, writer->comma, rest);
    }
    free(after);
    return rest;
}

static struct contents write_unique_items(struct writer *writer, list_id alternative, struct range range)
{
    struct document *document = &writer->document;
    struct words constants = {0};
    struct contents contents = {0};
    if (!members_prefix_length(document, alternative) &&
        list_constants(document, members_item(document, alternative, 0), &constants) &&
        constants.count <= MAX_SET_VALUES) {
        contents = write_set(writer, &constants, range);
    } else {
        (void)work_fail(document->work, "it is supported only where the items are an enum of at most %d values",
                        MAX_SET_VALUES);
        writer_blame(writer, alternative, "uniqueItems");
    }
    free(constants.items);
    return contents;
}

struct contents writer_items(struct writer *writer, list_id alternative, const struct limits *limits)
{
    struct document *document = &writer->document;
    struct range range = limits->items;
    int32_t prefix = members_prefix_length(document, alternative);
    if (range.min > range.max)
        return (struct contents){PART_NEVER, false};
    /* A tuple gets no items that nothing describes. */
    if (prefix && !limits->has_items && prefix < range.max)
        range.max = range.min > prefix ? range.min : prefix;
    if (limits->unique_items && range.max > 1)
        return write_unique_items(writer, alternative, range);

    int32_t at = prefix < range.max ? prefix : range.max;
    struct contents rest = {PART_NEVER, at >= range.min};
    if (at < range.max) {
        grammar_part item = writer_value(writer, members_item(document, alternative, at), AS_JSON);
        rest.some = writer_run(writer, item, writer->comma, range, at);
    }
    while (at-- && !document->work->failed) {
        grammar_part item = writer_value(writer, members_item(document, alternative, at), AS_JSON);
        rest = (struct contents){GRAMMAR_SEQUENCE(writer->builder, item, writer_more(writer, writer->comma, rest)),
                                 at >= range.min};
    }
    return rest;
}
