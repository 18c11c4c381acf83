/* A step's traffic with the cache: saves, restores, the pages of captures, and transfers. No graph holds any of it. The
 * engine thread. */
#include "engine/model/pass.h"

static char *arena_block(const struct model *model, int32_t block)
{
    return model->memory[MEMORY_BLOCKS] + block * model->plan.block_bytes;
}

static void copy_unfinished_pages(const struct pass *pass, const struct step *step, enum copy_kind kind)
{
    const struct model *model = pass->model;
    const struct snapshot_copy *copies = step_copies(step);
    for (int i = 0; i < step->copy_count; i++) {
        if (copies[i].kind != (int32_t)kind || copies[i].page == NO_BLOCK)
            continue;
        char *own = arena_block(model, copies[i].page);
        char *kept = arena_block(model, step_snapshot_blocks(step, i)[step->limits.snapshot_blocks - 1]);
        bool restores = kind == COPY_RESTORE;
        pass->ops->copy(pass->device, restores ? own : kept, restores ? kept : own, model->plan.block_bytes);
    }
}

/* The MTP head's next row needs the hidden state before it. */
static void copy_hidden_states(const struct pass *pass, const struct step *step, enum copy_kind kind)
{
    const struct model *model = pass->model;
    enum format format = pass->ops->activation_format;
    size_t offset = snapshot_kept_offset(&model->config, format), block_bytes = model->plan.block_bytes;
    const struct snapshot_copy *copies = step_copies(step);
    for (int i = 0; model->config.mtp && i < step->copy_count; i++) {
        if (copies[i].kind != (int32_t)kind || !copies[i].position)
            continue;
        const struct segment *prefill = step_segments(step);
        while (kind == COPY_CAPTURE && prefill->slot != copies[i].slot)
            prefill++;
        char *own = kind == COPY_CAPTURE ? mtp_prefilled_state(pass, prefill, copies[i].position)
                                         : mtp_kept_state(pass, copies[i].slot, copies[i].position);
        char *saved = arena_block(model, step_snapshot_blocks(step, i)[offset / block_bytes]) + offset % block_bytes;
        bool restores = kind == COPY_RESTORE;
        pass->ops->copy(pass->device, restores ? own : saved, restores ? saved : own,
                        format_bytes(format) * config_state_width(&model->config));
    }
}

static void copy_states(const struct pass *pass, const struct state_copy *copies, int count, bool restores)
{
    const struct model *model = pass->model;
    for (int i = 0; count && i < model->config.layer_count; i++) {
        const struct layer *layer = &model->weights.layers[i];
        if (config_has_ngram_before(&model->config, i)) {
            struct ngram_args args = ngram_arguments(pass);
            pass->ops->ngram_copy(pass->device, &args, copies, count, restores);
        }
        if (layer->kind == LAYER_DELTANET) {
            struct deltanet_args args = deltanet_arguments(pass, &layer->deltanet);
            (restores ? pass->ops->deltanet_restore : pass->ops->deltanet_save)(pass->device, &args, copies, count);
        }
    }
}

static void start_transfers(const struct pass *pass, const struct step *step)
{
    const struct model *model = pass->model;
    const struct block_transfer *blocks = step_transfers(step);
    size_t bytes = model->plan.block_bytes;
    for (int i = 0; i < step->transfer_count; i++) {
        char *device = arena_block(model, blocks[i].block), *host = model->host_tier + blocks[i].host_block * bytes;
        model->transfers[i] = blocks[i].to_host ? (struct transfer){host, device, bytes, true}
                                                : (struct transfer){device, host, bytes, false};
    }
    if (step->transfer_count)
        pass->ops->transfer(pass->device, model->transfers, step->transfer_count);
}

void snapshots_before_forward(const struct pass *pass, const struct step *step)
{
    copy_states(pass, pass->inbox.saves, pass->counts.saves, false);
    copy_unfinished_pages(pass, step, COPY_SAVE);
    copy_hidden_states(pass, step, COPY_SAVE);
    start_transfers(pass, step);
    copy_states(pass, pass->inbox.restores, pass->counts.restores, true);
    copy_unfinished_pages(pass, step, COPY_RESTORE);
    copy_hidden_states(pass, step, COPY_RESTORE);
}

void snapshots_after_forward(const struct pass *pass, const struct step *step)
{
    copy_unfinished_pages(pass, step, COPY_CAPTURE);
    copy_hidden_states(pass, step, COPY_CAPTURE);
}
