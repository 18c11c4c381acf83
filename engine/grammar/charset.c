#include "engine/grammar/charset.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { CATEGORIES = UTF8PROC_CATEGORY_CO + 1 };

static struct words categories[CATEGORIES];
static pthread_once_t categories_once = PTHREAD_ONCE_INIT;

/* Keeps the code points that are in at least `needed` of the two sets. */
static void combine(struct words *set, const int32_t *flips, size_t count, size_t needed)
{
    struct words result = {0};
    for (size_t i = 0, j = 0; i < set->count || j < count;) {
        int32_t point = j == count || (i < set->count && set->items[i] < flips[j]) ? set->items[i] : flips[j];
        i += i < set->count && set->items[i] == point;
        j += j < count && flips[j] == point;
        if ((i % 2 + j % 2 >= needed) != result.count % 2 && point < CODE_POINTS)
            words_push(&result, point);
    }
    free(set->items);
    *set = result;
}

void charset_add(struct words *set, const int32_t *flips, size_t count)
{
    combine(set, flips, count, 1);
}

void charset_intersect(struct words *set, const struct words *other)
{
    combine(set, other->items, other->count, 2);
}

void charset_invert(struct words *set)
{
    struct words result = {0};
    bool had_zero = set->count && set->items[0] == 0;
    if (!had_zero)
        words_push(&result, 0);
    for (size_t i = had_zero; i < set->count; i++)
        words_push(&result, set->items[i]);
    free(set->items);
    *set = result;
}

static void find_categories(void)
{
    for (int32_t point = 0, previous = -1; point < CODE_POINTS; point++) {
        int32_t category = utf8proc_category(point);
        if (category == previous)
            continue;
        if (previous >= 0)
            words_push(&categories[previous], point);
        words_push(&categories[category], point);
        previous = category;
    }
}

bool charset_add_category(struct words *set, const char *name)
{
    pthread_once(&categories_once, find_categories);
    bool found = false;
    for (const struct words *category = categories; category < categories + CATEGORIES; category++) {
        if (*name && category->count && !strncmp(utf8proc_category_string(category->items[0]), name, strlen(name))) {
            charset_add(set, category->items, category->count);
            found = true;
        }
    }
    return found;
}
