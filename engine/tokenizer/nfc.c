/* utf8proc decomposes and composes. The ordering of marks between the two is ours, because utf8proc's is quadratic in
 * the length of a run of marks. */
#include "engine/tokenizer/nfc.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "engine/base/memory.h"
#include "engine/base/utf8.h"

enum { FIRST_COMBINING_MARK = 0x300, LONGEST_DECOMPOSITION = 4 };

static const utf8proc_option_t nfc_options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

/* Code points that stay where and as they are. The reference has the tables of Unicode 9, so these are the marks and
 * compositions added since; and U+11A7, which utf8proc 2.8 swallows after a Hangul syllable. */
static const struct range {
    int32_t first, last;
} inert_ranges[] = {
    {0x05C8, 0x05C9},   {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x11A7, 0x11A7},   {0x1715, 0x1715},
    {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF}, {0x10D00, 0x10FFF},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11AAF},
    {0x11D00, 0x11FFF}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1D127, 0x1D128},
    {0x1D250, 0x1D281}, {0x1E030, 0x1E7FF},
};

struct code_points {
    int32_t *items;
    size_t count, capacity;
};

static int compare_to_range(const void *code_point, const void *item)
{
    const struct range *range = item;
    int32_t value = *(const int32_t *)code_point;
    return (value > range->last) - (value < range->first);
}

static bool is_inert(int32_t code_point)
{
    return bsearch(&code_point, inert_ranges, sizeof inert_ranges / sizeof *inert_ranges, sizeof *inert_ranges,
                   compare_to_range);
}

static int combining_class(int32_t code_point)
{
    return utf8proc_get_property(code_point)->combining_class;
}

/* A counting sort by class, which keeps marks of one class in their order. */
static void sort_marks(int32_t *marks, size_t count)
{
    size_t starts[UINT8_MAX + 2] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i <= UINT8_MAX; i++)
        starts[i] += starts[i - 1];

    int32_t *unsorted = memory_copy(marks, count, sizeof *marks);
    for (size_t i = 0; i < count; i++)
        marks[starts[combining_class(unsorted[i])]++] = unsorted[i];
    free(unsorted);
}

static void order_marks(struct code_points *pending)
{
    for (size_t start = 0, end = 0; start < pending->count; start = ++end) {
        while (end < pending->count && combining_class(pending->items[end]))
            end++;
        if (end - start > 1)
            sort_marks(pending->items + start, end - start);
    }
}

static void decompose(struct code_points *pending, int32_t code_point)
{
    pending->items =
        memory_grow(pending->items, &pending->capacity, pending->count + LONGEST_DECOMPOSITION, sizeof *pending->items);
    pending->count += (size_t)utf8proc_decompose_char(code_point, pending->items + pending->count,
                                                      LONGEST_DECOMPOSITION, nfc_options, NULL);
}

static void compose(struct buffer *out, struct code_points *pending)
{
    if (!pending->count)
        return;
    order_marks(pending);
    utf8proc_ssize_t count = utf8proc_normalize_utf32(pending->items, (utf8proc_ssize_t)pending->count, nfc_options);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        utf8_append_code_point(out, pending->items[i]);
    pending->count = 0;
}

/* Text below the first combining mark is normal, but for its last character, which a mark may follow. */
static size_t settled_length(const char *text, size_t length)
{
    for (size_t at = 0, last = 0; at < length;) {
        int32_t code_point;
        size_t span = utf8_decode(text + at, length - at, &code_point);
        if (code_point >= FIRST_COMBINING_MARK)
            return last;
        last = at;
        at += span;
    }
    return length;
}

void nfc_append(struct buffer *out, const char *text, size_t length)
{
    size_t at = settled_length(text, length);
    buffer_append(out, text, at);

    struct code_points pending = {0};
    while (at < length) {
        int32_t code_point;
        at += utf8_decode(text + at, length - at, &code_point);
        if (is_inert(code_point)) {
            compose(out, &pending);
            utf8_append_code_point(out, code_point);
        } else {
            decompose(&pending, code_point);
        }
    }
    compose(out, &pending);
    free(pending.items);
}
