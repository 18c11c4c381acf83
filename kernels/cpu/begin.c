/* Opens a step: page and history updates, and what the decodes take from their cursors. The calling thread runs it. */
#include <string.h>

#include "kernels/cpu/cpu.h"

static void complete_segments(const struct batch *batch)
{
    for (int i = 0; i < batch->segment_count; i++) {
        struct segment *segment = &batch->segments[i];
        if (segment->kind == SEGMENT_PREFILL) {
            segment->folded = segment->position;
            continue;
        }
        struct cursor cursor = segment->slot == NO_SLOT ? (struct cursor){0} : batch->cursors[segment->slot];
        segment->position = cursor.length;
        segment->folded = cursor.folded;
        batch->tokens[segment->first_row] = cursor.token;
    }
}

static void update_histories(const struct begin_args *args)
{
    const struct batch *batch = args->batch;
    size_t vocab_size = batch->vocab_size;
    for (int i = batch->decodes; i < batch->draws; i++)
        if (sampling_has_penalties(&batch->segments[i].sampling))
            memset(batch->history + batch->segments[i].slot * vocab_size, 0, vocab_size * sizeof *batch->history);
    for (int i = 0; i < args->history_update_count; i++) {
        const struct history_update *update = &args->history_updates[i];
        batch->history[update->slot * vocab_size + update->token] = update->value;
    }
}

void cpu_begin(struct device *device, const struct begin_args *args)
{
    (void)device;
    const struct batch *batch = args->batch;
    for (int i = 0; i < args->page_update_count; i++) {
        const struct page_update *update = &args->page_updates[i];
        batch->page_table[(size_t)update->slot * batch->max_pages + update->index] = update->block;
    }
    for (int i = 0; i < batch->snapshots.count; i++)
        batch->snapshots.faults[i] = 0;
    update_histories(args);
    complete_segments(batch);
}
