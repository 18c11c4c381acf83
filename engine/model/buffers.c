/* Places the activations, the slots' bookkeeping and the recurrent states. Pure; any thread. */
#include "engine/model/buffers.h"

#include <math.h>

#include "engine/model/mailbox.h"
#include "engine/model/region.h"
#include "kernels/fp8.h"
#include "kernels/speculation.h"

int padded_stride(int width)
{
    return roundup(width, STRIDE_MULTIPLE);
}

int logit_share_stride(int vocab_size, int ranks)
{
    return padded_stride(howmany(vocab_size, ranks));
}

static void place_logits(struct buffers *buffers, struct region *region, int vocab_size,
                         const struct capacity *capacity)
{
    size_t rows = capacity->logit_rows, ranks = capacity->ranks;
    buffers->logits = buffers->logit_shares = region_take(region, rows * padded_stride(vocab_size), sizeof(float));
    if (ranks == 1)
        return;
    buffers->logit_shares =
        region_take(region, ranks * rows * logit_share_stride(vocab_size, capacity->ranks), sizeof(float));
    buffers->ballots = region_take(region, ranks * capacity->limits.segments, sizeof(struct ballot));
}

static size_t config_record_bytes(const struct config *config, enum format format)
{
    return ngram_record_bytes(config_state_width(config), format);
}

static void place_parts(struct buffers *buffers, struct region *region, const struct config *config,
                        const struct capacity *capacity)
{
    enum format format = capacity->activation_format;
    size_t rows = capacity->limits.rows, slots = capacity->limits.segments;
    if (config->streams) {
        size_t blended = MAX(rows, (size_t)capacity->logit_rows);
        buffers->gains = region_take(region, rows * config->streams, sizeof(float));
        buffers->blend_space =
            region_take(region, blend_space_bytes(blended, config_state_width(config), config->stream_rank, format), 1);
    }
    if (config->ngram.width) {
        buffers->ngram_records = region_take(region, rows, config_record_bytes(config, format));
        buffers->ngram_ring = region_take(region, slots * NGRAM_RING, config_record_bytes(config, format));
    }
}

size_t buffers_place(struct buffers *buffers, void *base, const struct config *config, const struct capacity *capacity)
{
    struct region region = {.base = base};
    struct step_counts most = step_count_most(&capacity->limits);
    size_t rows = capacity->limits.rows;
    size_t slots = capacity->limits.segments;
    size_t draws = step_most_draws(&capacity->limits), logit_rows = capacity->logit_rows;
    size_t activation = format_bytes(capacity->activation_format);
    int mixer_inputs = MAX(config_deltanet_inputs(config), config_attention_inputs(config));
    int mixer_outputs = MAX(config->value_heads * DELTANET_HEAD_DIM, config->query_heads * ATTENTION_HEAD_DIM);
    int width = config_state_width(config), pair = config->mtp ? MAX(2 * config->hidden, width) : 0;
    int keys_values = config->ngram.width ? width + config->hidden : 0;
    int projected = MAX(padded_stride(MAX(mixer_inputs, keys_values)), config->mtp ? config->hidden : 0);
    int mixed = MAX(MAX(mixer_outputs, config->ffn), MAX(pair, config->ngram.width));

    buffers->residuals[0] = region_take(&region, rows * width, sizeof(float));
    buffers->residuals[1] = region_take(&region, rows * width, sizeof(float));
    buffers->pending = region_take(&region, rows * config->hidden, activation);
    buffers->projected = region_take(&region, rows * projected, activation);
    buffers->mixed = region_take(&region, rows * mixed, activation);
    place_parts(buffers, &region, config, capacity);

    buffers->selected = region_take(&region, logit_rows * config->hidden, sizeof(float));
    place_logits(buffers, &region, config->vocab_size, capacity);
    buffers->draw_queries = region_take(&region, draws, sizeof(struct score_query));
    buffers->lines = region_take(&region, draws, sizeof(struct segment));
    buffers->draft_lines = region_take(&region, draws, sizeof(struct segment));
    buffers->inbox = region_take(&region, inbox_at(NULL, &most).bytes, 1);
    buffers->rulebox = region_take(&region, rulebox_most_bytes(&capacity->limits), 1);
    buffers->outbox = region_take(&region, outbox_at(NULL, &most).bytes, 1);
    buffers->expert_tally = config->experts ? region_take(&region, 1, sizeof(uint32_t)) : NULL;

    buffers->cursors = region_take(&region, slots, sizeof(struct cursor));
    buffers->page_table = region_take(&region, slots * capacity->max_pages, sizeof(int32_t));
    buffers->history = region_take(&region, slots * config->vocab_size, sizeof(int32_t));
    buffers->kept = config->mtp ? region_take(&region, slots * KEPT_RING * width, activation) : NULL;
    return region.used;
}

size_t slot_memory_place(struct slot_memory *memory, void *base, const struct config *config,
                         const struct capacity *capacity)
{
    struct region region = {.base = base};
    size_t slots = capacity->limits.segments;
    size_t heads = slots * config->value_heads;
    memory->states = region_take(&region, heads * DELTANET_HEAD_DIM * DELTANET_HEAD_DIM, sizeof(float));
    memory->logs = region_take(&region, heads * LOG_RING * LOG_ENTRY_FLOATS, sizeof(float));
    memory->conv_rows = region_take(&region, slots * CONV_RING * config_conv_channels(config),
                                    format_bytes(capacity->activation_format));
    return roundup(region.used, REGION_ALIGNMENT);
}

size_t layer_kv_bytes(const struct config *config, const struct capacity *capacity)
{
    return config->kv_heads * kv_page_bytes(capacity->kv_format, capacity->activation_format);
}

size_t layer_page_bytes(const struct config *config, const struct capacity *capacity)
{
    return layer_kv_bytes(config, capacity) +
           (config->indexer.chosen ? index_page_bytes(&config->indexer, capacity->activation_format) : 0);
}

size_t layer_scan_bytes(const struct config *config, const struct capacity *capacity)
{
    const struct indexer_shape *indexer = &config->indexer;
    return indexer->chosen ? format_bytes(capacity->activation_format) * indexer->dim * index_page_groups(indexer)
                           : layer_kv_bytes(config, capacity);
}

size_t block_bytes(const struct config *config, const struct capacity *capacity)
{
    size_t pages = config_kv_layers(config) * layer_page_bytes(config, capacity);
    return roundup(pages, sizeof(float) * DELTANET_HEAD_DIM * DELTANET_HEAD_DIM);
}

size_t snapshot_states_offset(const struct config *config, int index)
{
    return sizeof(float) * index * config->value_heads * DELTANET_HEAD_DIM * DELTANET_HEAD_DIM;
}

size_t snapshot_conv_offset(const struct config *config, enum format format, int index)
{
    return snapshot_states_offset(config, config_count_layers(config, LAYER_DELTANET)) +
           format_bytes(format) * index * (CONV_WIDTH - 1) * config_conv_channels(config);
}

size_t snapshot_ngram_offset(const struct config *config, enum format format)
{
    return snapshot_conv_offset(config, format, config_count_layers(config, LAYER_DELTANET));
}

static size_t snapshot_layer_bytes(const struct config *config, enum format format)
{
    size_t records = config->ngram.width ? ngram_window(config->ngram.longest, config->ngram.taps) : 0;
    return snapshot_ngram_offset(config, format) + records * config_record_bytes(config, format);
}

size_t snapshot_kept_offset(const struct config *config, enum format format)
{
    size_t widest = config->streams ? MAX_STREAM_VALUES : MAX_NORM_COLUMNS;
    return roundup(snapshot_layer_bytes(config, format), sizeof(float) * widest);
}

int snapshot_block_count(const struct config *config, const struct capacity *capacity)
{
    enum format format = capacity->activation_format;
    size_t bytes = config->mtp
                       ? snapshot_kept_offset(config, format) + format_bytes(format) * config_state_width(config)
                       : snapshot_layer_bytes(config, format);
    return (int)ceil((double)bytes / (double)block_bytes(config, capacity)) + 1;
}
