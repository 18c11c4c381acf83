#include "server/bench/load/scrape.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"

static const char NAMESPACE[] = "vllm:";

struct scraped {
    char *name;
    double bound; /* a bucket's `le`, and otherwise 0 */
    double value;
};

static void accumulate(struct scrape *scrape, const char *name, double bound, double value)
{
    for (size_t i = 0; i < scrape->count; i++)
        if (scrape->samples[i].bound == bound && strcmp(scrape->samples[i].name, name) == 0) {
            scrape->samples[i].value += value;
            return;
        }
    scrape->samples = memory_grow(scrape->samples, &scrape->capacity, scrape->count + 1, sizeof *scrape->samples);
    scrape->samples[scrape->count++] = (struct scraped){string_copy(name), bound, value};
}

static double read_bound(const char *labels)
{
    static const char key[] = "le=\"";
    for (const char *found = labels; (found = strstr(found + 1, key));)
        if (strchr("{, ", found[-1]))
            return strtod(found + strlen(key), NULL);
    return 0;
}

/* A sample is `name value` or `name{labels} value`. */
static void read_sample(struct scrape *scrape, char *line, double sign)
{
    char *name_end = strpbrk(line, "{ "), *labels_end = strrchr(line, '}');
    if (!name_end)
        return;
    double bound = read_bound(name_end), value = strtod(labels_end ? labels_end + 1 : name_end, NULL);
    *name_end = '\0';
    accumulate(scrape, line, bound, sign * value);
}

bool scrape_add(struct scrape *scrape, const struct target *target, double sign)
{
    struct buffer text = {0};
    struct error ignored;
    bool fetched = target_fetch(target, "/metrics", NULL, &text, &ignored);
    for (char *rest = text.data; fetched && rest;) {
        char *line = strsep(&rest, "\n");
        if (strncmp(line, NAMESPACE, strlen(NAMESPACE)) == 0)
            read_sample(scrape, line + strlen(NAMESPACE), sign);
    }
    buffer_free(&text);
    return fetched;
}

void scrape_free(struct scrape *scrape)
{
    for (size_t i = 0; i < scrape->count; i++)
        free(scrape->samples[i].name);
    free(scrape->samples);
}

static bool is_named(const struct scraped *sample, const char *stem, const char *suffix)
{
    return strncmp(sample->name, stem, strlen(stem)) == 0 && strcmp(sample->name + strlen(stem), suffix) == 0;
}

static double find(const struct scrape *scrape, const char *stem, const char *suffix)
{
    for (size_t i = 0; i < scrape->count; i++)
        if (is_named(&scrape->samples[i], stem, suffix))
            return scrape->samples[i].value;
    return NAN;
}

double scrape_counter(const struct scrape *scrape, const char *name)
{
    return find(scrape, name, "");
}

double scrape_mean(const struct scrape *scrape, const char *histogram)
{
    double count = find(scrape, histogram, "_count");
    return count > 0 ? find(scrape, histogram, "_sum") / count : NAN;
}

double scrape_quantile_bound(const struct scrape *scrape, const char *histogram, double quantile)
{
    double count = find(scrape, histogram, "_count"), bound = NAN;
    for (size_t i = 0; count > 0 && i < scrape->count; i++) {
        const struct scraped *bucket = &scrape->samples[i];
        if (is_named(bucket, histogram, "_bucket") && bucket->value >= quantile * count)
            bound = fmin(bound, bucket->bound);
    }
    return bound;
}
