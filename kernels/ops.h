/* The one table of operations that a back end fills in.
 *
 * Operations are enqueued and run in order, and one thread at a time calls them. They return nothing: the first failure
 * sticks, and poll() and failure() report it. A struct of arguments is read during the call; the pointers in it are
 * device memory. An "activation" is a value in the back end's activation_format. Rows of activations are packed
 * unless they have a stride, and every row starts on a multiple of 16 bytes. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stddef.h>

#include "kernels/batch.h"
#include "kernels/matrix.h"
#include "kernels/noise.h"
#include "kernels/peers.h"
#include "kernels/sparse.h"

enum {
    ATTENTION_HEAD_DIM = 256,
    ROTARY_DIM = 64,
    MAX_QUERY_GROUP = 16,    /* query heads that share a KV head */
    MAX_NORM_COLUMNS = 8192, /* the widest row that the CUDA norm holds in registers */
    DELTANET_HEAD_DIM = 128,
    CONV_WIDTH = 4,
    CONV_RING = 16, /* pre-conv rows that a slot keeps; position p is at p % CONV_RING */
    LOG_RING = 16,  /* pending updates that a slot has room for; position p is at p % LOG_RING */
    LOG_FOLD = 8,   /* a decode that finds this many pending folds them into the state */
    LOG_ENTRY_FLOATS = 2 * DELTANET_HEAD_DIM + 4, /* key, corrected value, decay factor, padding */
};

/* Where a slot's sequence stands after its last draw. It lives on the device, so a decode needs nothing from the host.
 */
struct cursor {
    int32_t length; /* tokens computed */
    int32_t folded; /* of those, the ones in the recurrent state; the rest are pending in the log */
    int32_t token;  /* drawn, and not yet computed */
};

/* A cursor's `folded` once the segment has run. */
EVERYWHERE int32_t segment_folded_after(const struct segment *segment)
{
    if (segment->kind == SEGMENT_PREFILL)
        return segment->position + segment->rows;
    if (segment->kind == SEGMENT_VERIFY)
        return segment->fold_to;
    return segment->position - segment->folded >= LOG_FOLD ? segment->position : segment->folded;
}

EVERYWHERE bool sampling_has_penalties(const struct sampling *sampling)
{
    return sampling->presence_penalty != 0 || sampling->frequency_penalty != 0 || sampling->repetition_penalty != 1;
}

EVERYWHERE float logit_saturate(float logit)
{
    return fmaxf(fminf(logit, FLT_MAX), -FLT_MAX);
}

EVERYWHERE float sampling_penalise(const struct sampling *sampling, float logit, int32_t history)
{
    int32_t count = history & ~HISTORY_IN_PROMPT;
    if (history)
        logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    if (count)
        logit = logit - sampling->presence_penalty - (float)count * sampling->frequency_penalty;
    return history ? logit_saturate(logit) : logit;
}

EVERYWHERE int mask_words(int vocab_size)
{
    return (vocab_size + MASK_WORD_BITS - 1) / MASK_WORD_BITS;
}

/* NULL allows all. */
EVERYWHERE bool mask_allows(const uint32_t *mask, int token)
{
    return !mask || (mask[token / MASK_WORD_BITS] >> token % MASK_WORD_BITS & 1);
}

/* A step's rules, with what they refer to. */
struct rulebook {
    struct draw_rule *rules; /* [draws]; NULL leaves all draws free */
    struct bias *biases;
    uint32_t *masks; /* [any, mask_words] */
    int mask_words;
};

/* A finite logit under the rule: minus infinity if the token is struck out, and else finite. */
EVERYWHERE float rule_apply(const struct rulebook *book, struct draw_rule rule, int token, float logit)
{
    if (rule.mask != NO_MASK && !mask_allows(book->masks + (size_t)rule.mask * book->mask_words, token))
        return -INFINITY;
    for (int low = rule.first_bias, high = low + rule.bias_count; low < high;) {
        int middle = (low + high) / 2;
        struct bias bias = book->biases[middle];
        if (bias.token == token)
            return bias.value == -INFINITY ? -INFINITY : logit_saturate(logit + bias.value);
        if (bias.token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return logit;
}

/* The snapshots that a step names. Each is a run of bytes laid over a list of arena blocks. A block is a multiple of
 * one head's state, so a state is never cut. */
struct snapshots {
    char *arena;
    size_t block_bytes;
    const int32_t *blocks; /* [count, blocks_each] */
    int count, blocks_each;
    int32_t *faults; /* [count]; begin() clears them, and one becomes 1 when a value written there is not finite */
};

EVERYWHERE void *snapshot_address(const struct snapshots *snapshots, int snapshot, size_t offset)
{
    size_t block = snapshots->blocks[(size_t)snapshot * snapshots->blocks_each + offset / snapshots->block_bytes];
    return snapshots->arena + block * snapshots->block_bytes + offset % snapshots->block_bytes;
}

/* What a KV page holds: activations, or E4M3 codes with a scale for each key and each value (fp8.h). */
enum kv_format { KV_ACTIVATIONS, KV_FP8 };

/* The step in flight and the slots' bookkeeping. A graph keeps the counts that it was recorded with. */
struct batch {
    struct segment *segments;
    const struct tile *tiles;
    int32_t *tokens; /* [rows]; begin() fills the decodes' */
    int decodes;     /* padding included */
    int draws;       /* the first segments, decodes included */
    int segment_count, tile_count, rows;

    enum kv_format kv_format; /* of the pages in page_table */
    struct cursor *cursors;   /* [slots] */
    int32_t *page_table;      /* [slots, max_pages] */
    int32_t *history;         /* [slots, vocab_size] */
    int max_pages, vocab_size;
    struct snapshots snapshots;
};

struct begin_args {
    const struct batch *batch;
    const struct page_update *page_updates;
    const struct history_update *history_updates;
    int page_update_count, history_update_count;
};

/* A linear's prologue: x = residual + in, then rms(x) * weight. */
struct residual_norm {
    const float *residual; /* [rows, columns]; NULL is zero */
    float *sum;            /* [rows, columns], receives x; not `residual` itself; may be NULL */
    const float *weight;   /* [columns], with its + 1 folded in; NULL means no prologue */
    float epsilon;
};

enum epilogue {
    EPILOGUE_NONE,
    EPILOGUE_SWIGLU, /* silu(top half of the matrix) * bottom half */
    EPILOGUE_LOGITS, /* the output is FP32 */
};

struct linear_args {
    void *out; /* [rows, out_stride] */
    int out_stride;
    const void *in; /* [rows, columns]; with a residual, NULL is zero */
    int rows;
    struct residual_norm norm;
    const struct matrix *weight;
    enum epilogue epilogue;
    bool fp8_input;            /* where the weights are FP8, what they multiply may be rounded to FP8 too */
    const struct matrix *next; /* the matrix that will be read next, or NULL: a hint */
};

enum { MAX_EXPERTS = 512, MAX_CHOSEN_EXPERTS = 15 };

/* Feed-forward blocks of one width, each below the last. */
struct experts {
    struct matrix gate_up; /* [count, gate | up, hidden]; in two formats, a part of gates and a part of ups */
    struct matrix down;    /* [count, hidden, width] */
};

/* A mixture of experts. The hidden size is a multiple of 16. */
struct mixture {
    int experts, chosen;
    struct matrix router; /* [experts + 1, hidden]; the last row is the shared expert's gate */
    struct experts routed, shared;
};

/* Each row takes the `chosen` experts with the largest logits, and among equals the first. Their outputs are weighed by
 * the softmax of those logits, and the shared expert's by the sigmoid of its gate. */
struct mixture_args {
    void *out;      /* [rows, hidden]; it may be `in` */
    const void *in; /* [rows, hidden] */
    int rows;
    struct residual_norm norm; /* without one, the rows are used as they are */
    const struct mixture *weights;
    uint32_t *tally; /* grows by the number of distinct experts that were chosen */
};

enum gate { GATE_SILU, GATE_SIGMOID };

/* One Gated DeltaNet layer between its two projections. Value head j reads key head j / (value_heads / key_heads). */
struct deltanet_args {
    const struct batch *batch;
    void *out;      /* [rows, value_heads * 128] */
    const void *in; /* [rows, in_stride]: q | k | v | z | beta | decay */
    int in_stride;
    int key_heads, value_heads;
    enum gate output_gate;
    float epsilon;

    const float *conv;       /* [channels, CONV_WIDTH], where channels = (2 * key_heads + value_heads) * 128 */
    const float *decay_rate; /* [value_heads]: -exp(A_log) */
    const float *dt_bias;    /* [value_heads] */
    const float *norm;       /* [128] */

    /* This layer's share of the slots. What a new sequence finds there is never used. */
    float *states;   /* [slots, value_heads, 128 (key), 128 (value)] */
    float *logs;     /* [slots, value_heads, LOG_RING, LOG_ENTRY_FLOATS] */
    void *conv_rows; /* [slots, CONV_RING, channels] activations */

    /* This layer's offsets in a snapshot. */
    size_t snapshot_states; /* [value_heads, 128, 128] floats; a multiple of one head's bytes */
    size_t snapshot_conv;   /* [CONV_WIDTH - 1, channels] activations, oldest first and zero before position 0 */
};

/* One gated attention layer between its two projections. It stores the rows' keys and values, then attends. */
struct attention_args {
    const struct batch *batch;
    void *out;      /* [rows, query_heads * 256] */
    const void *in; /* [rows, in_stride]: (query | gate) for each head | k | v */
    int in_stride;
    int query_heads, kv_heads;
    float epsilon;
    bool hides_first; /* no decode attends to position 0, and none is at it */

    const float *query_norm, *key_norm; /* [256], with the + 1 folded in */
    const float *rotary_frequencies;    /* [ROTARY_DIM / 2]; an angle is the FP32 product with the position */

    /* This layer's share of arena block 0: kv_page_bytes() for each KV head, its keys and then its values, in an order
     * of the back end's own. Rows past a sequence's length hold anything, and its last page's may be overwritten. */
    void *pages;
    size_t block_bytes;
};

struct select_args {
    float *out;            /* [count, columns]: residual + pending, of the listed rows */
    const float *residual; /* [any, columns] */
    const void *pending;   /* [any, columns] activations */
    const int32_t *rows;   /* [count] */
    int count, columns;
};

/* Draws a token for each of the batch's first `draws` segments, for position `position + rows`. Moves their cursors and
 * counts the token in the history of those with penalties. */
struct sample_args {
    const struct batch *batch;
    int32_t *tokens; /* [draws]; NO_TOKEN for padding, a logit not finite or no token left (cursor gets 0) */
    struct score_query *queries; /* [draws]: the token, where its segment asks for log-probabilities */
    const float *logits;         /* [draws, stride]; one that is struck out must be finite too */
    int stride;
    struct rulebook rulebook;
};

enum { MAX_NOMINEES = 64, BALLOT_SPOILT = -1 };

/* It stands for `count` tokens with the same logit, and is the one of them with the most noise. */
struct nominee {
    int32_t token;
    float logit; /* after rules and penalties */
    int32_t count;
};

/* All that one rank's tokens can contribute to a draw. */
struct ballot {
    int32_t count; /* BALLOT_SPOILT if a logit is not finite */
    int32_t padding[3];
    struct nominee nominees[MAX_NOMINEES];
};

/* Without top-k, what top-p and min-p keep depends on the other ranks' logits and has no bound. */
EVERYWHERE bool sampling_fits_ballot(const struct sampling *sampling)
{
    return sampling->temperature == 0 ||
           (sampling->top_k ? sampling->top_k <= MAX_NOMINEES : sampling->top_p >= 1 && sampling->min_p == 0);
}

/* The draws of `sample` where each rank has the logits of some tokens only, and every draw fits a ballot. */
struct election_args {
    struct sample_args sample; /* its logits are those of this rank's tokens */
    int first_token, token_count;
    struct ballot *ballots; /* [ranks, draws] */
    int rank, ranks;
};

struct score_args {
    struct token_score *scores;        /* [rows]; only what is asked for is written */
    const struct score_query *queries; /* [rows] */
    const float *logits;               /* [rows, stride] */
    int rows, stride, vocab_size;
};

/* Between device memory and ordinary host memory. */
struct transfer {
    void *to;
    const void *from;
    size_t bytes;
    bool to_host;
};

/* Within the device. Sizes are in bytes. */
struct row_copy {
    void *to;
    const void *from;
    size_t to_stride, from_stride, width;
    int rows;
};

/* The largest work that a device will be given, from which it sizes its workspace. */
struct workload {
    int rows, segments, tiles; /* each row of a verify counts as a segment */
    int logit_rows;
    int hidden, ffn;
    int experts, chosen_experts, expert_width; /* 0 for a dense model */
    int key_heads, value_heads, query_heads, kv_heads;
    struct indexer_shape indexer;
    int max_pages; /* the batch's */
    int vocab_size;
    enum kv_format kv_format;
    bool quantised; /* some matrix is */
    bool fp8_input; /* a linear may ask for it */
};

enum open_status {
    OPEN_OK,
    OPEN_ABSENT,  /* this machine has no such device */
    OPEN_FAILED,  /* it has one, which cannot be used */
    OPEN_TOO_FEW, /* it has some, but none with that index */
};

enum fence_status { FENCE_PENDING, FENCE_REACHED, FENCE_FAILED };

enum { DEVICE_FENCES = 8, DEVICE_MESSAGE_BYTES = 256 };

struct device;
struct graph;
struct round_args; /* these three are in speculation.h */
struct accept_args;
struct pair_args;
struct blend_args; /* these two in streams.h */
struct stream_pair_args;
struct ngram_args; /* in ngram.h */

struct ops {
    const char *name;
    enum format activation_format;
    /* How a matrix is held that the file has in format i. A quantised one stays as it is. */
    enum format matrix_format[FORMAT_BF16 + 1];

    /* `portable` keeps to the kernels that every such device can run. With OPEN_OK, a message is a warning. Only the
     * thread that opened it may use a device whose index is not 0. */
    enum open_status (*open)(struct device **device, int index, bool portable, char message[DEVICE_MESSAGE_BYTES]);
    /* Like open(), but takes nothing of the device, which another process may hold. Only the next four entries work
     * then, and memory() tells what would be free with no other user. NULL where open() takes nothing either. */
    enum open_status (*survey)(struct device **device, int index, char message[DEVICE_MESSAGE_BYTES]);
    void (*close)(struct device *device);
    const char *(*describe)(struct device *device);
    void (*memory)(struct device *device, size_t *free_bytes, size_t *total_bytes);
    /* What reserve() takes, with an allowance for graphs and libraries. */
    size_t (*workspace_bytes)(struct device *device, const struct workload *workload);
    /* Connects it to the other ranks' devices, and waits for them. `peers` outlives the device. */
    bool (*join)(struct device *device, struct peers *peers);
    /* Once, before any arithmetic. It may add to `warning`. */
    bool (*reserve)(struct device *device, const struct workload *workload, char warning[DEVICE_MESSAGE_BYTES]);

    /* Aligned to 256 bytes, with any content; NULL when there is no room. */
    void *(*allocate)(struct device *device, size_t bytes);
    void (*release)(struct device *device, void *memory);
    /* Host memory that copies to and from without waiting, and that ops can read. It belongs to a copy until a later
     * fence is reached. */
    void *(*allocate_staging)(struct device *device, size_t bytes);
    void (*release_staging)(struct device *device, void *memory);
    /* With other host memory than staging, these two are finished with it when they return. */
    void (*upload)(struct device *device, void *to, const void *from, size_t bytes);
    void (*download)(struct device *device, void *to, const void *from, size_t bytes);
    /* Within the device. */
    void (*copy)(struct device *device, void *to, const void *from, size_t bytes);
    void (*copy_rows)(struct device *device, const struct row_copy *copy);
    /* These start once all that was enqueued before has run, and go on, in order, beside what is enqueued later. */
    void (*transfer)(struct device *device, const struct transfer *transfers, int count);
    /* How many calls of transfer() have finished. */
    uint64_t (*transfers_done)(struct device *device);
    void (*fill)(struct device *device, void *to, int byte, size_t bytes);
    /* to[i] = noise_in_window(window, i). A quantised format gets rows of window.width values: see quantised_seed(). */
    void (*fill_random)(struct device *device, void *to, enum format format, size_t count, struct noise_window window);
    /* Copies a matrix of one part, which is not quantised and at most MAX_NORM_COLUMNS wide, into DRAFT_FORMAT. */
    void (*round_matrix)(struct device *device, void *to, const struct matrix *from);
    /* Reads the memory as fast as the device can, to measure that. `bytes` is a multiple of 1 MiB. */
    void (*read)(struct device *device, const void *memory, size_t bytes);

    /* A fence, numbered below DEVICE_FENCES, is reached when all that was enqueued before its signal() has run. */
    void (*signal)(struct device *device, int fence);
    enum fence_status (*poll)(struct device *device, int fence);
    /* The cause of the first failure, or NULL. */
    const char *(*failure)(struct device *device);

    /* All NULL without graphs. Between the first two, the ops from embed() down are recorded and not run. */
    void (*graph_begin)(struct device *device);
    struct graph *(*graph_end)(struct device *device);
    void (*graph_launch)(struct device *device, struct graph *graph);
    void (*graph_release)(struct device *device, struct graph *graph);

    /* Opens a step: applies its updates, and completes its segments and tokens from the cursors. Padding gets token 0.
     */
    void (*begin)(struct device *device, const struct begin_args *args);
    /* Follows begin() in a step with verifies, and is never recorded. */
    void (*open_round)(struct device *device, const struct round_args *args);
    /* These two use neither `in` nor `out`, and are never recorded. A save takes a slot that has drawn at a position
     * from its cursor's `folded` to its `length`, and one that has not at the end of its prefill; it changes nothing in
     * the slot. A restore readies a slot for a prefill. */
    void (*deltanet_save)(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                          int count);
    void (*deltanet_restore)(struct device *device, const struct deltanet_args *args, const struct state_copy *copies,
                             int count);
    /* Likewise a save or a restore, of the n-gram embedding's records. */
    void (*ngram_copy)(struct device *device, const struct ngram_args *args, const struct state_copy *copies, int count,
                       bool restores);
    /* out[row] = table[tokens[row] - first_token], as activations; zero for a token that the table does not hold,
     * and for NO_TOKEN. */
    void (*embed)(struct device *device, void *out, const struct matrix *table, int first_token,
                  const struct batch *batch);
    void (*linear)(struct device *device, const struct linear_args *args);
    void (*mixture)(struct device *device, const struct mixture_args *args);
    void (*blend)(struct device *device, const struct blend_args *args);
    /* The first writes `embedded`. The second writes `sum`, and the records of the slots and of the tiles' snapshots.
     */
    void (*ngram_embed)(struct device *device, const struct ngram_args *args);
    void (*ngram_add)(struct device *device, const struct ngram_args *args);
    /* Each of these four computes the rows of its own kind of segment. A slot's prefills come before its decodes. */
    void (*deltanet_prefill)(struct device *device, const struct deltanet_args *args);
    void (*deltanet_decode)(struct device *device, const struct deltanet_args *args);
    void (*attention_prefill)(struct device *device, const struct attention_args *args);
    void (*attention_decode)(struct device *device, const struct attention_args *args);
    /* Leaves each row's update in the log, so that taking rows back is moving the cursor. */
    void (*deltanet_verify)(struct device *device, const struct deltanet_args *args, int turns);
    /* Only stores keys and values, of decodes or lines and of tiles. attention_decode() takes the lines of verifies
     * once they are stored. */
    void (*attention_store)(struct device *device, const struct attention_args *args);
    /* The three attention ops again, over the tokens that an indexer chooses. A prefill is never recorded, and a decode
     * itself stores the lines of verifies. */
    void (*sparse_prefill)(struct device *device, const struct attention_args *args,
                           const struct indexer_args *indexer);
    void (*sparse_decode)(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
    void (*sparse_store)(struct device *device, const struct attention_args *args, const struct indexer_args *indexer);
    void (*pair)(struct device *device, const struct pair_args *args);
    void (*pair_streams)(struct device *device, const struct stream_pair_args *args);
    void (*accept)(struct device *device, const struct accept_args *args);
    void (*select)(struct device *device, const struct select_args *args);
    void (*sample)(struct device *device, const struct sample_args *args);
    /* The first fills this rank's ballots. From those of all ranks, the second does what sample() does. */
    void (*nominate)(struct device *device, const struct election_args *args);
    void (*elect)(struct device *device, const struct election_args *args);
    void (*score)(struct device *device, const struct score_args *args);
    /* Every rank enqueues these alike, and gets the same bits. On a device that has joined none, they change nothing.
     * The first sums `count` activations in place. In the second, `parts` is [ranks, bytes], with this rank's filled.
     */
    void (*all_reduce)(struct device *device, void *activations, size_t count);
    void (*all_gather)(struct device *device, void *parts, size_t bytes);
};

extern const struct ops cpu_ops;

/* The CUDA back end is a shared object, next to the program, that exports `const struct ops cuda_ops`, and its
 * build's name as `const char cuda_build[]`. */
#define CUDA_LIBRARY "libdeltad-cuda.so"
#define CUDA_OPS_SYMBOL "cuda_ops"
#define CUDA_BUILD_SYMBOL "cuda_build"
