#include "test/kernels/album.h"

#include <stdlib.h>
#include <sys/param.h>

#include "engine/base/memory.h"

enum {
    STATE_FLOATS = DELTANET_HEAD_DIM * DELTANET_HEAD_DIM,
    STATE_BYTES = STATE_FLOATS * sizeof(float),
    BLOCK_BYTES = 2 * STATE_BYTES,
    WINDOW_BYTES_IN_FIRST_BLOCK = 512,
};

static const struct measure saved_state = {"saved state", "step and snapshot", "head", 0.012, 0.04};
/* The inputs are exact in BF16, and only copied. */
static const struct measure saved_window = {"saved window", "step and snapshot", "row", 1e-6, 1e-6};
static const struct measure faults = {"faults", "step", "snapshot", 0, 0};

static int conv_channels(const struct deltanet_args *args)
{
    return (2 * args->key_heads + args->value_heads) * DELTANET_HEAD_DIM;
}

/* A snapshot's blocks run backwards, interleaved with those of the others. */
static int32_t block_of(const struct snapshots *snapshots, int snapshot, int index)
{
    return (snapshots->blocks_each - 1 - index) * DRAFT_MAX_SNAPSHOTS + snapshot;
}

static size_t arena_bytes(const struct snapshots *snapshots)
{
    return snapshots->block_bytes * snapshots->blocks_each * DRAFT_MAX_SNAPSHOTS;
}

void album_open(struct stage *stage, struct draft *draft, struct deltanet_args *args)
{
    size_t window_bytes = format_bytes(stage->ops->activation_format) * (CONV_WIDTH - 1) * conv_channels(args);
    args->snapshot_states = STATE_BYTES;
    args->snapshot_conv =
        (size_t)round_up((2 + args->value_heads) * STATE_BYTES, BLOCK_BYTES) - WINDOW_BYTES_IN_FIRST_BLOCK;

    struct snapshots *snapshots = &draft->batch.snapshots;
    snapshots->block_bytes = BLOCK_BYTES;
    snapshots->blocks_each = (int)howmany(args->snapshot_conv + window_bytes, BLOCK_BYTES);
    int count = DRAFT_MAX_SNAPSHOTS * snapshots->blocks_each;
    int32_t *blocks = memory_new(count, sizeof *blocks);
    for (int i = 0; i < count; i++)
        blocks[i] = block_of(snapshots, i / snapshots->blocks_each, i % snapshots->blocks_each);
    snapshots->blocks = stage_copy(stage, blocks, count * sizeof *blocks);
    snapshots->arena = stage_new(stage, arena_bytes(snapshots));
    free(blocks);
}

/* Moves a run of a snapshot into a table, and leaves poison behind. */
static void take(struct stage *stage, const struct snapshots *snapshots, int snapshot, size_t offset,
                 const struct table *table)
{
    size_t bytes = format_bytes(table->format) * table->rows * table->columns;
    for (size_t done = 0, piece; done < bytes; done += piece, offset += piece) {
        piece = MIN(bytes - done, BLOCK_BYTES - offset % BLOCK_BYTES);
        size_t block = block_of(snapshots, snapshot, (int)(offset / BLOCK_BYTES));
        char *from = snapshots->arena + block * BLOCK_BYTES + offset % BLOCK_BYTES;
        stage->ops->copy(stage->device, (char *)table->data + done, from, piece);
        stage->ops->fill(stage->device, from, POISON, piece);
    }
}

void album_record_faults(struct stage *stage, const struct snapshots *snapshots, int step)
{
    stage_record_word_rows(stage, &faults, step, snapshots->faults, snapshots->count, 1);
}

void album_record(struct stage *stage, const struct deltanet_args *args, int step)
{
    const struct snapshots *snapshots = &args->batch->snapshots;
    int channels = conv_channels(args);
    struct table states = table_new(stage, FORMAT_F32, args->value_heads, STATE_FLOATS, STATE_FLOATS);
    struct table window = table_new(stage, stage->ops->activation_format, CONV_WIDTH - 1, channels, channels);
    for (int i = 0; i < snapshots->count; i++) {
        take(stage, snapshots, i, args->snapshot_states, &states);
        table_record_all(stage, &states, &saved_state, 100 * step + i);
        take(stage, snapshots, i, args->snapshot_conv, &window);
        table_record_all(stage, &window, &saved_window, 100 * step + i);
    }
    album_record_faults(stage, snapshots, step);
    stage_expect_poison(stage, snapshots->arena, arena_bytes(snapshots), "the arena, outside the layer's snapshots");
}
