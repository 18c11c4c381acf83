/* What a sparse attention layer's indexer is given under a script, and its choice in double precision. Any thread. */
#pragma once

#include "test/kernels/script.h"

struct indexer_weights {
    float query_norm[MAX_INDEX_DIM], key_norm[MAX_INDEX_DIM];
};

/* 0 for a dense layer. */
int indexer_in_columns(const struct script *script);
void indexer_make_weights(const struct script *script, struct indexer_weights *weights);
void indexer_make_input(const struct script *script, float *columns, int sequence, int position);

/* Fills `seen`, unless it is NULL, for each position up to this one. Returns by how much the worst group that was
 * chosen beat the best that was not. */
double indexer_choose(const struct script *script, bool *seen, int sequence, int position);
/* Whether rounding to BF16 could change the row's choice. */
bool indexer_is_in_doubt(const struct script *script, int sequence, int position);
