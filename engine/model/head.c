/* From hidden states to logits, scores and drawn tokens. Only the rows that need logits get them, and a rank computes
 * those of its own tokens. The engine thread. */
#include "engine/model/pass.h"

#include <sys/param.h>

static int logit_stride(const struct pass *pass)
{
    return padded_stride(pass->batch.vocab_size);
}

static int share_stride(const struct pass *pass)
{
    return logit_share_stride(pass->batch.vocab_size, pass->model->shard.size);
}

static float *logit_share(const struct pass *pass, int rank, int rows)
{
    return pass->model->buffers.logit_shares + (size_t)rank * rows * share_stride(pass);
}

/* Puts all ranks' shares side by side, in whole rows. */
static void gather_logits(const struct pass *pass, int rows)
{
    const struct model *model = pass->model;
    size_t stride_bytes = share_stride(pass) * sizeof(float);
    if (model->shard.size == 1)
        return;
    pass->ops->all_gather(pass->device, model->buffers.logit_shares, rows * stride_bytes);
    for (struct shard shard = {0, model->shard.size}; shard.rank < shard.size; shard.rank++) {
        struct span tokens = shard_tokens(shard, pass->batch.vocab_size);
        struct row_copy copy = {
            .to = model->buffers.logits + tokens.first,
            .from = logit_share(pass, shard.rank, rows),
            .to_stride = logit_stride(pass) * sizeof(float),
            .from_stride = stride_bytes,
            .width = tokens.count * sizeof(float),
            .rows = rows,
        };
        pass->ops->copy_rows(pass->device, &copy);
    }
}

static const float *select_rows(const struct pass *pass, const int32_t *picks, int rows)
{
    struct select_args args = {
        .out = pass->model->buffers.selected,
        .residual = pass->streams.residual,
        .pending = pass->streams.pending,
        .rows = picks,
        .count = rows,
        .columns = pass->streams.hidden,
    };
    pass->ops->select(pass->device, &args);
    return args.out;
}

/* Of the picked rows, or with NULL of the first ones. */
static void project_logits(const struct pass *pass, const int32_t *picks, int rows, const struct connection *connection,
                           const struct matrix *head)
{
    const struct model *model = pass->model;
    struct linear_args args = {
        .out = logit_share(pass, model->shard.rank, rows),
        .out_stride = share_stride(pass),
        .rows = rows,
        .weight = head,
        .epilogue = EPILOGUE_LOGITS,
    };
    if (model->config.streams) {
        args.in = streams_reduce(pass, connection, picks, rows);
    } else {
        args.in = picks ? NULL : pass->streams.pending;
        args.norm = (struct residual_norm){.residual = picks ? select_rows(pass, picks, rows) : pass->streams.residual,
                                           .weight = connection->norm,
                                           .epsilon = model->config.epsilon};
    }
    pass->ops->linear(pass->device, &args);
}

static void compute_logits(const struct pass *pass, const int32_t *picks, int rows)
{
    const struct weights *weights = &pass->model->weights;
    project_logits(pass, picks, rows, &weights->to_head, &weights->head.matrix);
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
        compute_logits(pass, pass->inbox.query_rows + first, count);
        gather_logits(pass, count);
        score_logits(pass, pass->outbox.prompt_scores + first, pass->inbox.queries + first, count);
    }
}

void head_forward(const struct pass *pass)
{
    const struct batch *batch = &pass->batch;
    score_prompts(pass);
    if (batch->decodes == batch->segment_count)
        compute_logits(pass, NULL, batch->rows);
    else if (batch->draws)
        compute_logits(pass, pass->inbox.draw_rows, counts_draws(&pass->counts));
}

/* The ranks exchange only the few tokens that could be drawn. */
static void hold_election(const struct pass *pass, const struct sample_args *sample)
{
    struct shard shard = pass->model->shard;
    struct span tokens = shard_tokens(shard, pass->batch.vocab_size);
    struct election_args args = {*sample,    tokens.first, tokens.count, pass->model->buffers.ballots,
                                 shard.rank, shard.size};
    pass->ops->nominate(pass->device, &args);
    pass->ops->all_gather(pass->device, args.ballots, sample->batch->draws * sizeof *args.ballots);
    pass->ops->elect(pass->device, &args);
}

/* Rows of logits, and where their draws go. */
struct drawing {
    int rows;
    bool whole_rows;
    int32_t *tokens;
    struct rulebook rulebook;
};

/* The batch's draws, which start at row `first`. */
static void draw(const struct pass *pass, const struct drawing *drawing, const struct batch *batch, size_t first)
{
    const struct model *model = pass->model;
    bool elects = !drawing->whole_rows && model->shard.size > 1;
    struct sample_args args = {
        .batch = batch,
        .tokens = drawing->tokens + first,
        .queries = model->buffers.draw_queries + first,
        .logits = elects ? logit_share(pass, model->shard.rank, drawing->rows) : model->buffers.logits,
        .stride = elects ? share_stride(pass) : logit_stride(pass),
        .rulebook = drawing->rulebook,
    };
    args.logits += first * args.stride;
    if (args.rulebook.rules)
        args.rulebook.rules += first;
    if (elects)
        hold_election(pass, &args);
    else
        pass->ops->sample(pass->device, &args);
}

/* Turn by turn, so each draw sees the penalties and leaves the cursor that a plain decode would. */
static void draw_round(const struct pass *pass, const struct drawing *drawing)
{
    int decodes = pass->batch.decodes;
    struct accept_args args = {pass_round(pass), 0, drawing->tokens, drawing->rulebook.rules, pass->outbox.runs};
    for (; args.turn < args.round.turns; args.turn++) {
        struct batch lines = pass_lines(pass, args.round.lines, args.turn * decodes, decodes);
        pass->ops->accept(pass->device, &args);
        draw(pass, drawing, &lines, (size_t)args.turn * decodes);
    }
    struct batch prefills = pass->batch;
    prefills.segments += decodes;
    prefills.segment_count = prefills.draws -= decodes;
    prefills.decodes = 0;
    if (prefills.draws)
        draw(pass, drawing, &prefills, counts_decode_rows(&pass->counts));
}

void pass_finish(const struct pass *pass, bool whole_rows)
{
    struct drawing drawing = {counts_draws(&pass->counts), whole_rows, pass->outbox.tokens, pass->rulebook};
    if (!drawing.rows)
        return;
    if (whole_rows)
        gather_logits(pass, drawing.rows);
    if (pass->counts.turns)
        draw_round(pass, &drawing);
    else
        draw(pass, &drawing, &pass->batch, 0);
    if (whole_rows)
        score_logits(pass, pass->outbox.scores, pass->model->buffers.draw_queries, drawing.rows);
}

/* A draft has the noise of the true draw, so it mostly equals it if the two distributions are alike. */
void head_draft(const struct pass *pass, int32_t *tokens)
{
    enum { MOST_ROWS_FOR_THE_COPY = 64 }; /* with more, unpacking it costs more than its size saves */
    const struct weights *weights = &pass->model->weights;
    const struct matrix *head = pass->batch.rows <= MOST_ROWS_FOR_THE_COPY ? &weights->mtp.head : &weights->head.matrix;
    project_logits(pass, NULL, pass->batch.rows, &weights->mtp.to_head, head);
    draw(pass, &(struct drawing){.rows = pass->batch.rows, .tokens = tokens}, &pass->batch, 0);
}
