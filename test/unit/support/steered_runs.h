/* Requests with every kind of steering, through a whole engine on the test model. The test's thread. */
#pragma once

#include "kernels/ops.h"

/* All at once, twice, so that the second round hits the cache. */
void check_steering_is_obeyed(const struct ops *ops);
/* The same on `ops`, against each request alone and cold on `reference`: tokens and log-probabilities are equal. */
void check_steering_is_invariant(const struct ops *reference, const struct ops *ops);
