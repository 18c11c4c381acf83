/* Measures a model's weights and loads them, both by the walk in layout.c. The thread that opens the runner. */
#include "engine/model/weights.h"

#include <stdio.h>
#include <stdlib.h>

#include "engine/base/buffer.h"
#include "engine/base/clock.h"
#include "engine/base/log.h"
#include "engine/base/memory.h"
#include "engine/model/layout.h"
#include "engine/model/table.h"
#include "kernels/quantised.h"

static struct walk measure(const struct weight_source *source, const struct ops *ops, struct error *err)
{
    struct weights *weights = memory_new(1, sizeof *weights);
    struct walk walk = layout_walk(weights, source, ops, NULL, err);
    free(walk.pieces);
    free(weights);
    walk.pieces = NULL;
    walk.last_projection = NULL;
    return walk;
}

/* Adds to the error the numbers of ranks that would do. */
static void suggest_sizes(struct weight_source source, const struct ops *ops, struct error *err)
{
    struct buffer sizes = {0};
    struct config share;
    struct error cause = *err, other;
    for (source.shard = (struct shard){0, 1}; source.shard.size <= MAX_RANKS; source.shard.size++)
        if (shard_config(&share, source.config, source.shard.size, &other) && !measure(&source, ops, &other).cut_failed)
            buffer_printf(&sizes, "%s%d", sizes.length ? ", " : "", source.shard.size);
    error_format(err, cause.kind, "%s; --tensor-parallel-size can be %s", cause.message, buffer_text(&sizes));
    buffer_free(&sizes);
}

bool weights_measure(const struct weight_source *source, const struct ops *ops, size_t *bytes, struct error *err)
{
    struct walk walk = measure(source, ops, err);
    *bytes = walk.region.used;
    if (walk.cut_failed)
        suggest_sizes(*source, ops, err);
    if (walk.mtp_failed)
        error_prefix(err, "the MTP head, which --speculative-config off leaves out");
    return !walk.failed;
}

bool weights_support_mtp(const struct weight_source *source, const struct ops *ops, struct error *err)
{
    return !measure(source, ops, err).mtp_failed || err->kind != ERROR_UNSUPPORTED;
}

bool weights_measure_reads(const struct weight_source *source, const struct ops *ops, struct weight_reads *reads,
                           struct error *err)
{
    struct walk walk = measure(source, ops, err);
    *reads = walk.reads;
    return !walk.failed;
}

static void note_rounding(const struct walk *walk)
{
    for (size_t i = 0; i < walk->piece_count; i++) {
        const struct piece *piece = &walk->pieces[i];
        if (piece->format == FORMAT_BF16 && piece->tensor->format != FORMAT_BF16) {
            log_info("this back end holds matrices as BF16, so the checkpoint's %s ones are rounded",
                     piece->tensor->dtype);
            return;
        }
    }
}

/* All the tensors of a quantised module were accounted for when it was found. */
static void mark_used(bool *used, const struct tensors *files, const struct piece *piece)
{
    size_t count = 1, total = 0;
    const struct tensor *first = piece->tensor;
    if (format_is_quantised(piece->format)) {
        char *module = string_copy(first->name);
        strrchr(module, '.')[1] = '\0';
        first = tensors_under(files, module, &count);
        free(module);
    }
    memset(used + (first - tensors_list(files, &total)), true, count);
}

/* Vision and MTP tensors are expected, but a spare one in the text layers hints at the wrong config. */
static void note_unused_tensors(const struct walk *walk)
{
    char layers[SCOPE_BYTES];
    snprintf(layers, sizeof layers, "%slayers.", layout_prefix(walk->files));
    size_t total = 0, count = 0;
    const struct tensor *all = tensors_list(walk->files, &total), *tensors = tensors_under(walk->files, layers, &count);
    bool *used = memory_new(total, sizeof *used);
    for (size_t i = 0; i < walk->piece_count; i++)
        mark_used(used, walk->files, &walk->pieces[i]);
    for (size_t i = 0; i < count; i++) {
        if (!used[&tensors[i] - all] && !coded_is_spare(&tensors[i]) &&
            !(walk->config->ngram.width && strstr(tensors[i].name, TABLE_MODULE))) {
            log_warning("%s: tensor %s is no part of the model that config.json describes; such tensors are ignored",
                        tensors[i].path, tensors[i].name);
            break;
        }
    }
    free(used);
}

static bool fill_pieces(const struct walk *walk, const struct backend *backend, struct error *err)
{
    if (!walk->files)
        return pieces_seed(walk->pieces, walk->piece_count, backend, err);
    note_rounding(walk);
    note_unused_tensors(walk);
    return pieces_read(walk->pieces, walk->piece_count, backend, err);
}

static void upload_rotary_frequencies(float *to, float theta, const struct backend *backend)
{
    float frequencies[ROTARY_DIM / 2];
    for (int pair = 0; pair < ROTARY_DIM / 2; pair++)
        frequencies[pair] = 1 / powf(theta, (float)(2 * pair) / ROTARY_DIM);
    backend->ops->upload(backend->device, to, frequencies, sizeof frequencies);
}

bool weights_load(struct weights *weights, const struct weight_source *source, const struct backend *backend,
                  void *memory, struct error *err)
{
    double start = clock_now();
    struct walk walk = layout_walk(weights, source, backend->ops, memory, err);
    upload_rotary_frequencies(weights->rotary_frequencies, source->config->rope_theta, backend);
    bool ok = !walk.failed && fill_pieces(&walk, backend, err);
    if (ok && source->config->mtp && layout_copies_head(&weights->head.matrix))
        backend->ops->round_matrix(backend->device, (void *)weights->mtp.head.parts[0].data, &weights->head.matrix);
    if (ok)
        log_info("%s %.2f GiB of weights in %.1f s", source->files ? "loaded" : "seeded", gibibytes(walk.region.used),
                 clock_now() - start);
    free(walk.pieces);
    return ok;
}
