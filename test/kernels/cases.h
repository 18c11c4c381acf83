/* The cases that check and time a back end. To add one, add a line to the table in cases.c. One thread. */
#pragma once

#include "kernels/quantised.h"
#include "test/kernels/stage.h"

enum case_use {
    CASE_SMALL, /* a check; together these reach every path of every kernel, and suit a sanitizer */
    CASE_LARGE, /* a check */
    CASE_TIMED,
};

struct kernel_case {
    const char *name;
    enum case_use use;
    void (*run)(struct stage *stage, const struct kernel_case *self);
    const void *shape;
};

extern const struct kernel_case kernel_cases[];
extern const int kernel_case_count;

/* These take no shape. */
void check_copies(struct stage *stage, const struct kernel_case *self);
void check_transfers(struct stage *stage, const struct kernel_case *self);
void check_fill_random(struct stage *stage, const struct kernel_case *self);
void check_begin(struct stage *stage, const struct kernel_case *self);
void check_embed(struct stage *stage, const struct kernel_case *self);
void check_quantised_embed(struct stage *stage, const struct kernel_case *self);
void check_select(struct stage *stage, const struct kernel_case *self);
void check_round(struct stage *stage, const struct kernel_case *self);
void check_pair(struct stage *stage, const struct kernel_case *self);
void check_round_matrix(struct stage *stage, const struct kernel_case *self);
void time_read(struct stage *stage, const struct kernel_case *self);

enum prologue {
    PROLOGUE_NONE,
    PROLOGUE_FULL,
    PROLOGUE_NO_RESIDUAL,
    PROLOGUE_NO_INPUT,
    PROLOGUE_NO_SUM,
};

/* Each is run at several counts of rows. */
struct linear_shape {
    int outputs, columns; /* a SwiGLU's matrix has twice the outputs */
    enum prologue prologue;
    enum epilogue epilogue;
    bool mixed_formats;
    int max_rows;                    /* of the input; 0 for the usual counts */
    enum format format, tail_format; /* of a quantised matrix, and of its last `tail_rows` */
    int tail_rows;
    bool fp8_input; /* only for timing */
};

void check_linear(struct stage *stage, const struct kernel_case *self);
void check_fp8_input(struct stage *stage, const struct kernel_case *self);
void time_linear(struct stage *stage, const struct kernel_case *self);
/* A matrix of a BF16 file or, if mixed, of one with all three formats, as the stage's back end holds it. */
struct matrix matrix_random(struct stage *stage, int rows, int columns, bool mixed_formats);

/* Each is run at several counts of rows, up to `max_rows`. */
struct mixture_shape {
    int experts, chosen, hidden, width;
    enum format routed, shared;
    int max_rows;
    enum format ups; /* if it is quantised, that of every expert's up */
    bool no_norm;
};

void check_mixture(struct stage *stage, const struct kernel_case *self);
void time_mixture(struct stage *stage, const struct kernel_case *self);
/* What a struct plain_row points to. */
struct plain_values {
    uint8_t codes[QUANTISED_MAX_COLUMNS], zeros[QUANTISED_MAX_COLUMNS / 16];
    float scales[QUANTISED_MAX_COLUMNS / 16], row_scale;
};

/* Any code, any zero, and scales of both signs. Products with such rows keep about the size of their inputs. */
void plain_row_random(struct plain_values *row, enum format format, int columns, uint64_t seed);
/* These two take any format of a file. The second is filled on the device. */
struct matrix_part part_random(struct stage *stage, enum format format, int rows, int columns, uint64_t seed);
struct matrix_part part_noise(struct stage *stage, enum format format, int rows, int columns);

struct streams_shape {
    int streams, hidden;
    int rank, max_rows; /* of a blend */
    enum format format;
    int longest_ngram, taps;
};

void check_blend(struct stage *stage, const struct kernel_case *self);
void time_blend(struct stage *stage, const struct kernel_case *self);
void check_pair_streams(struct stage *stage, const struct kernel_case *self);
void check_ngram(struct stage *stage, const struct kernel_case *self);

/* A struct script is the shape of these three. */
void check_snapshot_faults(struct stage *stage, const struct kernel_case *self);
void check_deltanet(struct stage *stage, const struct kernel_case *self);
void check_attention(struct stage *stage, const struct kernel_case *self);

/* Each stream has `context` tokens behind it. With `prefill_rows` there is one, which prefills them. */
struct mixer_load {
    int streams, context, prefill_rows;
    enum kv_format kv_format;
    int turns;   /* if not 0, the streams verify so many rows each */
    bool sparse; /* attention: that of Flash-Next */
};

void time_deltanet(struct stage *stage, const struct kernel_case *self);
void time_attention(struct stage *stage, const struct kernel_case *self);

enum logits_pattern {
    LOGITS_BELL,
    LOGITS_TIED, /* a few distinct values, both zeros among them */
    LOGITS_EQUAL,
    LOGITS_BROKEN, /* most rows have a NaN or an infinity */
};

struct logits_shape {
    enum logits_pattern pattern;
    int vocab_size, rows;
    int steps; /* each gives the rows other settings */
    int ranks; /* that hold an election, with settings that fit a ballot; 0 samples whole rows */
};

void check_sample(struct stage *stage, const struct kernel_case *self);
void check_ruled_sample(struct stage *stage, const struct kernel_case *self);
void check_score(struct stage *stage, const struct kernel_case *self);
void time_sample(struct stage *stage, const struct kernel_case *self);
void logits_fill(float *logits, const struct logits_shape *shape, uint64_t seed);
