/* From hidden states to logits, scores and drawn tokens. Only the rows that need logits get them. The engine thread. */
#include "engine/model/pass.h"

#include <sys/param.h>

static int logit_stride(const struct pass *pass)
{
    return padded_stride(pass->batch.vocab_size);
}

static void compute_logits(const struct pass *pass, const float *residual, const void *pending, int rows)
{
    const struct model *model = pass->model;
    struct linear_args args = {
        .out = model->buffers.logits,
        .out_stride = logit_stride(pass),
        .in = pending,
        .rows = rows,
        .norm = {.residual = residual, .weight = model->weights.final_norm, .epsilon = model->config.epsilon},
        .weight = &model->weights.head.matrix,
        .epilogue = EPILOGUE_LOGITS,
    };
    pass->ops->linear(pass->device, &args);
}

static void compute_selected_logits(const struct pass *pass, const int32_t *rows, int count)
{
    const struct model *model = pass->model;
    struct select_args args = {
        .out = model->buffers.selected,
        .residual = pass->residual,
        .pending = model->buffers.pending,
        .rows = rows,
        .count = count,
        .columns = model->config.hidden,
    };
    pass->ops->select(pass->device, &args);
    compute_logits(pass, args.out, NULL, count);
}

static void score_logits(const struct pass *pass, struct token_score *scores, const struct score_query *queries,
                         int rows)
{
    struct score_args args = {
        .scores = scores,
        .queries = queries,
        .logits = pass->model->buffers.logits,
        .rows = rows,
        .stride = logit_stride(pass),
        .vocab_size = pass->batch.vocab_size,
    };
    pass->ops->score(pass->device, &args);
}

/* In slices: the logits of a whole chunk would take gigabytes. */
static void score_prompts(const struct pass *pass)
{
    int slice = pass->model->plan.capacity.logit_rows;
    for (int first = 0; first < pass->counts.prompt_queries; first += slice) {
        int count = MIN(slice, pass->counts.prompt_queries - first);
        compute_selected_logits(pass, pass->inbox.query_rows + first, count);
        score_logits(pass, pass->outbox.prompt_scores + first, pass->inbox.queries + first, count);
    }
}

void head_forward(const struct pass *pass)
{
    const struct batch *batch = &pass->batch;
    score_prompts(pass);
    if (batch->decodes == batch->rows)
        compute_logits(pass, pass->residual, pass->model->buffers.pending, batch->rows);
    else if (batch->draws)
        compute_selected_logits(pass, pass->inbox.draw_rows, batch->draws);
}

void pass_finish(const struct pass *pass, bool scored)
{
    if (!pass->batch.draws)
        return;
    const struct buffers *buffers = &pass->model->buffers;
    struct sample_args args = {
        .batch = &pass->batch,
        .tokens = pass->outbox.tokens,
        .queries = buffers->draw_queries,
        .logits = buffers->logits,
        .stride = logit_stride(pass),
        .rulebook = pass->rulebook,
    };
    pass->ops->sample(pass->device, &args);
    if (scored)
        score_logits(pass, pass->outbox.scores, args.queries, pass->batch.draws);
}
