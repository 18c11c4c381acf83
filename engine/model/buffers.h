/* The device memory that steps work in, and the cache's memory as the layers see it. Sizes and addresses only. */
#pragma once

#include "engine/checkpoint/config.h"
#include "engine/model/step.h"

/* All that sizes them, beside the model's shape. */
struct capacity {
    struct step_limits limits; /* there is a segment for each slot */
    int logit_rows;            /* at least a step's draws */
    int max_pages;             /* of one sequence */
    int ranks;
    enum format activation_format;
    enum kv_format kv_format;
};

struct buffers {
    float *residuals[2]; /* [rows, streams, hidden]; a prologue reads one and writes the other */
    void *pending;       /* [rows, hidden]: a block's output, not yet added to the residual */
    void *projected;     /* [rows, stride]: a mixer's input */
    void *mixed;         /* [rows, any]: the input of a block's last projection */

    /* These are NULL where the config lacks their part. */
    float *gains;                     /* [rows, streams]: see struct streams */
    void *blend_space;                /* see struct blend_args */
    void *ngram_records, *ngram_ring; /* see struct ngram_args */

    float *selected;                     /* [logit_rows, hidden] */
    float *logits;                       /* [logit_rows, stride], of the whole vocabulary */
    float *logit_shares;                 /* [ranks, rows, share's stride]; with one rank, the same memory */
    struct ballot *ballots;              /* [ranks, draws]; NULL with one rank */
    struct score_query *draw_queries;    /* [draws] */
    struct segment *lines, *draft_lines; /* [draws]: see struct round_args */
    void *inbox, *rulebox, *outbox;
    uint32_t *expert_tally; /* see struct mixture_args; NULL for a dense model */

    struct cursor *cursors; /* [slots] */
    int32_t *page_table;    /* [slots, max_pages] */
    int32_t *history;       /* [slots, vocab_size] */
    void *kept;             /* see struct pair_args; NULL without an MTP head */
};

/* One DeltaNet layer's share of the slots: see struct deltanet_args. */
struct slot_memory {
    float *states, *logs;
    void *conv_rows;
};

/* Rows that start on a multiple of this many values suit cuBLAS and whole-sector loads. */
enum { STRIDE_MULTIPLE = 64 };

int padded_stride(int width);
/* Of a row of one rank's logits. */
int logit_share_stride(int vocab_size, int ranks);

/* Both return the bytes that they take, and with a NULL base only measure. */
size_t buffers_place(struct buffers *buffers, void *base, const struct config *config, const struct capacity *capacity);
size_t slot_memory_place(struct slot_memory *memory, void *base, const struct config *config,
                         const struct capacity *capacity);

/* One attention layer's share of a block, and the whole, which is padded to a multiple of one head's state. */
size_t layer_page_bytes(const struct config *config, const struct capacity *capacity);
size_t block_bytes(const struct config *config, const struct capacity *capacity);
/* Of a layer's share: its keys and values, which come before an indexer's keys. */
size_t layer_kv_bytes(const struct config *config, const struct capacity *capacity);
/* Of a layer's share: what a decode reads of every page, however long the context. */
size_t layer_scan_bytes(const struct config *config, const struct capacity *capacity);

/* Where a DeltaNet layer lies in a snapshot: see struct deltanet_args. All states come first, then all conv windows. */
size_t snapshot_states_offset(const struct config *config, int index);
size_t snapshot_conv_offset(const struct config *config, enum format format, int index);
/* The n-gram embedding's records follow. */
size_t snapshot_ngram_offset(const struct config *config, enum format format);
/* With an MTP head, the last hidden state follows. It lies within one block. */
size_t snapshot_kept_offset(const struct config *config, enum format format);
/* With the one for its unfinished KV page. */
int snapshot_block_count(const struct config *config, const struct capacity *capacity);
