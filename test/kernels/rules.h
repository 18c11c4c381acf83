/* Seeded rules for the cases of sample(). One thread. */
#pragma once

#include "test/kernels/stage.h"

enum rule_kind {
    RULE_FREE,
    RULE_FEW_BIASES,   /* up and down, at both ends of the vocabulary too */
    RULE_MANY_BIASES,  /* as many as a draw may have, a third of them bans */
    RULE_BAN_THE_BEST, /* as when stop tokens are held back */
    RULE_HUGE_BIASES,  /* some overflow, with a penalty's help */
    RULE_FORCED,       /* one token */
    RULE_FORCED_LAST,
    RULE_SPARSE_MASK, /* fewer tokens than most top_k */
    RULE_NARROW_MASK, /* one run of ids */
    RULE_DENSE_MASK,  /* as inside a string, with the bits past the vocabulary set */
    RULE_MASK_AND_BIASES,
    RULE_MASK_AND_BANS,
    RULE_EMPTY_MASK,
    RULE_KINDS
};

/* On the device, with `kinds[row]` for each row of `logits`, which is packed and on the host. */
struct rulebook rules_new(struct stage *stage, const enum rule_kind *kinds, const float *logits, int rows,
                          int vocab_size);
