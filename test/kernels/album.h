/* The snapshots of a case: one DeltaNet layer's share of each, laid over scattered blocks. One thread. */
#pragma once

#include "test/kernels/draft.h"

/* Gives the draft's batch an arena of poisoned snapshots, and the layer its offsets in them. Its states do not start a
 * block, and a row of its conv window lies in two. */
void album_open(struct stage *stage, struct draft *draft, struct deltanet_args *args);
/* Records the snapshots and the faults of the draft's step, checks that nothing else was written, and poisons all. */
void album_record(struct stage *stage, const struct deltanet_args *args, int step);
void album_record_faults(struct stage *stage, const struct snapshots *snapshots, int step);
