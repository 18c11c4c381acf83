#include "engine/scheduler/pace.h"

#include <math.h>

/* Long enough for large, efficient chunks; short enough that a stream stays under 150 ms a token while the budget
 * grows by its most. */
static const double TARGET_SECONDS = 0.08;
/* Over the work of the step that was timed, and over the budget. A step seems short if the host was late to see the one
 * before it end, and one that ran beside no stream may be far larger than the budget. */
static const double MOST_GROWTH = 1.5;
static const double FIRST_BUDGET = 512;

struct pace pace_new(double attention_parity)
{
    return (struct pace){attention_parity, FIRST_BUDGET};
}

double pace_work(const struct pace *pace, int position, int rows)
{
    return rows * (1 + (position + rows / 2.0) / pace->attention_parity);
}

int pace_rows_within(const struct pace *pace, int position, int rows, double work)
{
    if (pace_work(pace, position, rows) <= work)
        return rows;
    double reach = pace->attention_parity + position;
    return (int)(sqrt(reach * reach + 2 * pace->attention_parity * fmax(work, 0)) - reach);
}

double pace_budget(const struct pace *pace, int position)
{
    return fmax(pace->budget, pace_work(pace, position, TILE_ROWS));
}

/* A step's time includes its decodes and its pass over the weights, so a small one understates the device. It may
 * raise the budget, but only one that overran lowers it. */
void pace_observe(struct pace *pace, const struct step *step, double seconds)
{
    const struct segment *segments = step_segments(step);
    double work = 0;
    for (int i = step->decodes; i < step->segment_count; i++)
        work += pace_work(pace, segments[i].position, segments[i].rows);
    if (work == 0)
        return;
    double fitting = fmin(work * TARGET_SECONDS / seconds, MOST_GROWTH * fmin(work, pace->budget));
    pace->budget = seconds > TARGET_SECONDS ? fitting : fmax(pace->budget, fitting);
}
