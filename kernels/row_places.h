/* Counts through a batch's rows together with their segments, for ops that take a row at a time. Any thread, on the
 * host or the device.
 *
 * The places are those of the decodes or verifies, turn by turn, and then TILE_ROWS for each tile. */
#pragma once

#include "kernels/ops.h"

enum { NO_ROW = -1 };

struct row_place {
    const struct segment *segment;
    int index;    /* within the segment */
    int row;      /* within the batch; NO_ROW beyond the end of a short tile */
    bool live;    /* a row, and not padding */
    int snapshot; /* that receives the state after this row, or NO_SNAPSHOT */
};

EVERYWHERE int segment_row(const struct batch *batch, const struct segment *segment, int index)
{
    return segment->first_row + index * (segment->kind == SEGMENT_PREFILL ? 1 : batch->decodes);
}

/* `turns` is 1 unless the batch has verifies. */
EVERYWHERE int row_place_count(const struct batch *batch, int turns)
{
    return batch->decodes * turns + batch->tile_count * TILE_ROWS;
}

EVERYWHERE struct row_place row_place_at(const struct batch *batch, int turns, int number)
{
    struct row_place place = {NULL, 0, NO_ROW, false, NO_SNAPSHOT};
    int beyond = number - batch->decodes * turns;
    if (beyond < 0) {
        place.segment = &batch->segments[number % batch->decodes];
        place.index = number / batch->decodes;
    } else {
        const struct tile *tile = &batch->tiles[beyond / TILE_ROWS];
        int within = beyond % TILE_ROWS;
        if (within >= tile->rows)
            return place;
        place.segment = &batch->segments[tile->segment];
        place.index = tile->first_row - place.segment->first_row + within;
        place.snapshot = within == tile->rows - 1 ? tile->snapshot : NO_SNAPSHOT;
    }
    place.row = segment_row(batch, place.segment, place.index);
    place.live = place.segment->slot != NO_SLOT && place.index < place.segment->rows;
    return place;
}
