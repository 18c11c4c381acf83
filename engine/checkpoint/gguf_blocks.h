/* GGUF's quantised types, whose rows are blocks that hold codes and scales together. Any thread. */
#pragma once

#include "engine/checkpoint/quantization.h"
#include "engine/checkpoint/tensors.h"
#include "kernels/quantised.h"

#define GGUF_BLOCK_TYPES                                                                                               \
    "Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ2_XXS, IQ2_XS, IQ2_S, "                       \
    "IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS and MXFP4"

struct block_type {
    const char *name;
    int values, bytes;
    enum format format; /* that holds it without loss */
    /* Fills a run of zeros from number `index` of those that the blocks hold. */
    void (*read_run)(struct plain_run *run, const uint8_t *blocks, int index);
};

/* NULL if deltad reads no such type. */
const struct block_type *block_type_named(const char *name);
struct encoding block_type_encoding(const struct block_type *type);

/* Fills [rows, columns / QUANTISED_RUN_COLUMNS] runs from a matrix of such a type. */
bool blocks_read_runs(struct plain_run *runs, const struct tensor *tensor, struct rectangle rectangle,
                      struct error *err);
