/* Plays several sequences through a DeltaNet or attention layer, step by step, with scattered slots and pages. A
 * token's input depends on its sequence and position alone, so two scripts can cut the same tokens differently.
 * One thread. */
#pragma once

#include "test/kernels/cases.h"
#include "test/kernels/draft.h"

enum { MOVE_MAX_PREFILLS = 6, SCRIPT_MAX_MOVES = 10, SCRIPT_MAX_SEQUENCES = 130 };

/* A step in which the first sequences decode, and the next ones prefill. An empty one ends the script. */
struct move {
    int decodes, padding;
    int turns; /* if not 0, the decodes are verifies of up to so many rows, and some of those are taken back */
    int prefills[MOVE_MAX_PREFILLS]; /* rows; a sequence with 0 sits out */
    int crowd;                       /* instead of those: this many prefills of assorted lengths */
    int repeats;                     /* further steps like it, which replay a graph if they only decode */
    bool restart;                    /* new sequences first take over the slots and the pages */
    int cut;                         /* see struct draft */
    bool resume; /* DeltaNet: afterwards the sequences are saved, lose their slots' content, and are restored */
};

enum input_pattern {
    INPUT_RANDOM,
    INPUT_REPEAT_KEEPING,    /* DeltaNet: one token, beta near 1, decay near 1 */
    INPUT_REPEAT_FORGETTING, /* the same with decay near 0 */
    INPUT_PEAKED,            /* attention: a few keys take most of the weight */
    INPUT_SELF_MATCHING,     /* attention: a token's own score overflows exp() */
    INPUT_UNEVEN, /* attention: each key and value needs a scale of its own, and values are far beyond FP8's range */
};

struct script {
    int heads, shared_heads; /* value and key heads, or query and KV heads */
    enum gate gate;
    enum input_pattern pattern;
    struct move moves[SCRIPT_MAX_MOVES];
    enum kv_format kv_format;
    bool hides_first;
    bool stores_prefills;         /* and gives them zeros as their output */
    struct indexer_shape indexer; /* of sparse attention */
    bool exact_scores;            /* see indexer.c; a script with verifies needs them */
};

struct sequence {
    int id; /* its index, until a restart */
    int slot;
    struct cursor cursor;
    int pages;
    int settled; /* its length before its last step */
};

/* A script in progress. Odd slots are used, and blocks out of order. */
struct play {
    const struct script *script;
    struct stage *stage;
    struct draft *draft;
    struct sequence sequences[SCRIPT_MAX_SEQUENCES];
    int sequence_count;
    int steps;
    int blocks, blocks_given, most_blocks_given;
};

/* The layer under a script. */
struct mixer {
    int in_columns, out_columns;
    void (*make_input)(const struct script *script, float *row, int sequence, int position);
    void (*enqueue)(struct stage *stage, const void *layer, enum segment_kind kind, const struct table *out,
                    const struct table *in);
    void (*verify)(struct stage *stage, const void *layer, const struct draft *draft, const struct table *out,
                   const struct table *in);
    /* May be NULL. `last` is whether the step ends the move. */
    void (*after_step)(struct play *play, const void *layer, const struct move *move, bool last);
    const void *layer;
};

void play_open(struct play *play, struct stage *stage, const struct script *script);
void play_run(struct play *play, const struct mixer *mixer);
/* Uploads the sequences' cursors. */
void play_set_cursors(const struct play *play);
/* The block that is given out `order`th. Those from most_blocks_given on are never used. */
int play_block(const struct play *play, int order);
void play_close(struct play *play);

/* A step of the load, to be timed. Each stream has `pages`, and a count of pending updates that goes with `phase`. */
struct draft *load_begin(struct stage *stage, const struct mixer_load *load, int pages, int phase);

/* Fills a row with the random input of a token. */
void script_random_input(float *row, int columns, int sequence, int position);

enum { SCRIPT_MAX_HEADS = 48 };

struct deltanet_weights {
    float conv[3 * SCRIPT_MAX_HEADS * DELTANET_HEAD_DIM][CONV_WIDTH];
    float decay_rate[SCRIPT_MAX_HEADS], dt_bias[SCRIPT_MAX_HEADS];
    float norm[DELTANET_HEAD_DIM];
};

struct attention_weights {
    float query_norm[ATTENTION_HEAD_DIM], key_norm[ATTENTION_HEAD_DIM];
    float rotary_frequencies[ROTARY_DIM / 2];
};

/* What the two layers are given under a script. */
static const float script_epsilon = 1e-6F;
void deltanet_make_weights(const struct script *script, struct deltanet_weights *weights);
void deltanet_make_input(const struct script *script, float *row, int sequence, int position);
int deltanet_in_columns(const struct script *script);
float rotary_frequency(int pair);
void attention_make_weights(const struct script *script, struct attention_weights *weights);
void attention_make_input(const struct script *script, float *row, int sequence, int position);
/* How many times larger than usual INPUT_UNEVEN makes a value, at most. */
float uneven_value_size(int dimension);
int attention_in_columns(const struct script *script);
