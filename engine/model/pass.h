/* One step's trip through the model. Its functions only enqueue ops, so a graph can record them. The engine thread. */
#pragma once

#include "engine/model/mailbox.h"
#include "engine/model/model.h"
#include "kernels/speculation.h"

struct pass {
    const struct model *model;
    const struct ops *ops;
    struct device *device;

    struct step_counts counts;
    struct inbox inbox; /* both on the device */
    struct outbox outbox;
    struct inbox staged; /* the host's copy of the inbox; empty in a graph */
    struct batch batch;
    struct rulebook rulebook; /* empty in a graph */
    bool fp8_input;           /* see struct linear_args */

    struct streams streams;        /* the hidden state; a single stream has no gains, and always something pending */
    struct residual_norm prologue; /* of the block in hand; none with several streams */
};

struct pass pass_new(const struct model *model, const struct step_counts *counts);
/* Applies the step's updates. Their number varies, so no graph holds this. */
void pass_begin(const struct pass *pass);
void snapshots_before_forward(const struct pass *pass, const struct step *step);
void snapshots_after_forward(const struct pass *pass, const struct step *step);
/* Has the MTP head write the drafts of the step's verifies. It comes before pass_forward(). */
void pass_draft(const struct pass *pass);
/* Up to the logits of the draws, and the scores of prompt tokens. */
void pass_forward(struct pass *pass);
/* The draws. With `whole_rows` of logits, they may have any settings, and those that ask are scored. Without, each must
 * fit a ballot if there are several ranks. */
void pass_finish(const struct pass *pass, bool whole_rows);

struct round_args pass_round(const struct pass *pass);
/* Of `rows` of a round's lines from `first` on, as decodes. */
struct batch pass_lines(const struct pass *pass, struct segment *lines, int first, int rows);

/* Writes the embeddings of the batch's tokens. */
void embed_rows(const struct pass *pass, void *out);
void run_layer(struct pass *pass, const struct layer *layer);
/* From here on the hidden state is the sum of these two. */
void residual_start(struct pass *pass, const float *residual, const void *pending);
/* The buffer that does not hold the residual. */
float *residual_spare(const struct pass *pass);
/* The next block reads the hidden state through this connection. */
void residual_read(struct pass *pass, const struct connection *connection);
/* Does that for several streams, and leaves the block's input in the pending buffer. */
void streams_read(struct pass *pass, const struct connection *connection);
/* Returns the head's input for the picked rows, or with NULL for the first ones. The hidden state stays as it is. */
const void *streams_reduce(const struct pass *pass, const struct connection *connection, const int32_t *picks,
                           int rows);
/* A block's first projection, from the normed hidden state. */
void project_in(const struct pass *pass, void *out, int stride, const struct projection *projection,
                enum epilogue epilogue);
/* A block's last projection, summed over the ranks. The next prologue adds it to the residual. */
void project_out(const struct pass *pass, const void *in, const struct projection *projection);
/* Of the batch's rows of activations. */
void sum_rows(const struct pass *pass, void *rows, int columns);
/* Of the pending buffer, when a block has written its share there. */
void sum_over_ranks(const struct pass *pass);

struct deltanet_args deltanet_arguments(const struct pass *pass, const struct deltanet *deltanet);
void deltanet_forward(const struct pass *pass, const struct deltanet *deltanet);
/* Only stores the keys and values of the rows of `batch`. */
void attention_store(const struct pass *pass, const struct attention *attention, const struct batch *batch);
void attention_forward(const struct pass *pass, const struct attention *attention);
struct ngram_args ngram_arguments(const struct pass *pass);
void ngram_forward(struct pass *pass);
void ffn_forward(const struct pass *pass, const struct ffn *ffn);
void mixture_forward(const struct pass *pass, const struct mixture *mixture);
void head_forward(const struct pass *pass);
/* Draws a token for each of the batch's rows from the MTP head's hidden state. */
void head_draft(const struct pass *pass, int32_t *tokens);
/* Gives the MTP head the keys and values of the step's rows, and keeps the hidden states that later steps need. It uses
 * up the hidden state. */
void mtp_follow(struct pass *pass);
/* Where mtp_follow() has left the hidden state before a position, which lies inside or at the end of a prefill. */
void *mtp_prefilled_state(const struct pass *pass, const struct segment *prefill, int position);
/* Where a slot keeps the hidden state before a position. */
void *mtp_kept_state(const struct pass *pass, int slot, int position);
