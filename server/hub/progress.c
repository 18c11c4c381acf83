#include "server/hub/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "engine/base/clock.h"

#define REDRAW_SECONDS 0.1
#define MEGABYTE 1e6
#define ERASE_REST_OF_LINE "\033[K"

/* The whole line fits 80 columns. */
enum { LABEL_COLUMNS = 32 };
static const char full_bar[] = "####################";

static void draw(const struct progress *progress)
{
    int columns = sizeof full_bar - 1;
    double share = progress->total >= progress->done ? (double)progress->done / (double)progress->total : 0;
    double megabytes = (double)progress->done / MEGABYTE;
    fprintf(stderr, "\r%-*.*s [%-*.*s] %8.1f MB %6.1f MB/s" ERASE_REST_OF_LINE, LABEL_COLUMNS, LABEL_COLUMNS,
            progress->label, columns, (int)(share * columns), full_bar, megabytes,
            megabytes / (clock_now() - progress->started));
}

struct progress progress_start(const char *label)
{
    return (struct progress){.label = isatty(STDERR_FILENO) ? label : NULL, .started = clock_now()};
}

void progress_advance(struct progress *progress, size_t bytes, int64_t total)
{
    progress->done += (int64_t)bytes;
    progress->total = total;
    if (progress->label && progress->done && clock_now() - progress->drawn >= REDRAW_SECONDS) {
        progress->drawn = clock_now();
        draw(progress);
    }
}

void progress_finish(const struct progress *progress)
{
    if (progress->label && progress->done) {
        draw(progress);
        fputc('\n', stderr);
    }
}
