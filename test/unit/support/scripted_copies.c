/* The scripted executor's snapshots, and its transfers to and from the host tier. */
#include <string.h>

#include "engine/base/memory.h"
#include "kernels/ops.h"
#include "test/unit/support/scripted_device.h"

/* The rows of each of a snapshot's state blocks. */
enum { SAVED_STATE, SAVED_BAD, SAVED_POSITION, SAVED_INDEX };

struct block *script_fresh_block(struct script *script, int32_t index)
{
    require(0 <= index && index < script->executor.blocks);
    struct block *block = &script->device->blocks[index];
    require(block->last_step <= script->collected);
    block->last_step = script->enqueued;
    return block;
}

static void copy_rows(struct block *to, const struct block *from)
{
    memcpy(to->rows, from->rows, sizeof to->rows);
}

void script_write_snapshot(struct script *script, const struct pending_step *pending, int index, struct context context)
{
    const struct snapshot_copy *copy = &step_copies(pending->step)[index];
    const int32_t *blocks = step_snapshot_blocks(pending->step, index);
    int last = pending->step->limits.snapshot_blocks - 1;
    for (int i = 0; i < last; i++) {
        uint64_t *rows = script_fresh_block(script, blocks[i])->rows;
        rows[SAVED_STATE] = context.state;
        rows[SAVED_BAD] = context.bad;
        rows[SAVED_POSITION] = copy->position;
        rows[SAVED_INDEX] = i;
    }
    require((copy->page == NO_BLOCK) == (copy->position % PAGE_TOKENS == 0));
    if (copy->page != NO_BLOCK)
        copy_rows(script_fresh_block(script, blocks[last]), &script->device->blocks[copy->page]);
    pending->faults[index] = context.bad;
    script->copies[copy->kind]++;
}

/* Only what is still in the log can be undone, and only as far back as the conv window reaches. */
static void save(struct script *script, const struct pending_step *pending, int index)
{
    const struct snapshot_copy *copy = &step_copies(pending->step)[index];
    struct slot *slot = &script->device->slots[copy->slot];
    require(slot->reached - copy->position + CONV_WIDTH - 1 <= CONV_RING);
    require(copy->drawn == slot->has_drawn);
    require(slot->cursor.folded <= copy->position && copy->position <= slot->cursor.length);
    script_write_snapshot(script, pending, index,
                          copy->position == slot->cursor.length ? slot->context : *context_at(slot, copy->position));
}

static void restore(struct script *script, const struct step *step, int index)
{
    const struct snapshot_copy *copy = &step_copies(step)[index];
    const int32_t *blocks = step_snapshot_blocks(step, index);
    struct slot *slot = &script->device->slots[copy->slot];
    int last = step->limits.snapshot_blocks - 1;
    require(slot->last_step <= script->collected);
    slot->context = (struct context){.state = script->device->blocks[blocks[0]].rows[SAVED_STATE]};
    for (int i = 0; i < last; i++) {
        const uint64_t *rows = script->device->blocks[blocks[i]].rows;
        require(rows[SAVED_STATE] == slot->context.state && !rows[SAVED_BAD]);
        require(rows[SAVED_POSITION] == (uint64_t)copy->position && rows[SAVED_INDEX] == (uint64_t)i);
    }
    if (copy->page != NO_BLOCK)
        copy_rows(script_fresh_block(script, copy->page), &script->device->blocks[blocks[last]]);
    slot->cursor.length = slot->cursor.folded = slot->reached = copy->position;
    slot->has_drawn = false;
    script->copies[COPY_RESTORE]++;
}

static void start_transfers(struct script *script, const struct step *step)
{
    struct script_device *device = script->device;
    device->batches_started += step->transfer_count > 0;
    device->transfers = memory_grow(device->transfers, &device->transfer_capacity,
                                    device->transfer_count + step->transfer_count, sizeof *device->transfers);
    for (int i = 0; i < step->transfer_count; i++) {
        const struct block_transfer *transfer = &step_transfers(step)[i];
        require(0 <= transfer->host_block && transfer->host_block < script->executor.host_blocks);
        struct block *host = &device->host_blocks[transfer->host_block];
        struct block *to = transfer->to_host ? host : &device->blocks[transfer->block];
        require(to->last_step <= script->collected);
        memset(to->rows, 0xff, sizeof to->rows);
        device->transfers[device->transfer_count++] = (struct pending_transfer){
            to, transfer->to_host ? &device->blocks[transfer->block] : host, device->batches_started};
        *(transfer->to_host ? &script->blocks_to_host : &script->blocks_from_host) += 1;
    }
}

bool script_poll_transfers(struct executor *executor, uint64_t *done, struct error *err)
{
    (void)err;
    struct script *script = (struct script *)executor;
    struct script_device *device = script->device;
    while (device->transfer_count && ++device->polls > script->transfer_polls) {
        size_t finished = 0;
        device->polls = 0;
        device->batches_done++;
        for (; finished < device->transfer_count && device->transfers[finished].batch == device->batches_done;
             finished++)
            copy_rows(device->transfers[finished].to, device->transfers[finished].from);
        device->transfer_count -= finished;
        memmove(device->transfers, device->transfers + finished, device->transfer_count * sizeof *device->transfers);
    }
    *done = device->batches_done;
    return true;
}

void script_run_copies(struct script *script, const struct pending_step *pending)
{
    const struct step *step = pending->step;
    const struct snapshot_copy *copies = step_copies(step);
    memset(pending->faults, 0, step->copy_count * sizeof *pending->faults);
    for (int i = 0; i < step->copy_count; i++)
        if (copies[i].kind == COPY_SAVE)
            save(script, pending, i);
    start_transfers(script, step);
    for (int i = 0; i < step->copy_count; i++)
        if (copies[i].kind == COPY_RESTORE)
            restore(script, step, i);
}

bool script_transferring(const struct script *script)
{
    return script->device->transfer_count > 0;
}
