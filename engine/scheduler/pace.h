/* How much prefill fits beside running streams, which wait for the whole step. The model's shape says what rows cost
 * relative to each other, and the times of past steps say how many fit. The engine thread only. */
#pragma once

#include "engine/model/step.h"

/* Work is counted in prefill rows at position 0. */
struct pace {
    double attention_parity; /* see struct executor */
    double budget;           /* the work that makes a step take the target time */
};

struct pace pace_new(double attention_parity);
void pace_observe(struct pace *pace, const struct step *step, double seconds);

/* However slow the device, it covers a tile at `position`. */
double pace_budget(const struct pace *pace, int position);
double pace_work(const struct pace *pace, int position, int rows);
/* How many of `rows` from `position` on take no more than `work`. */
int pace_rows_within(const struct pace *pace, int position, int rows, double work);
