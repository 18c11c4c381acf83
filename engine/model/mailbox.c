/* Lays out a step's traffic, and packs the step: pads it, cuts its tiles and lists the rows that reach the head. The
 * engine thread. */
#include "engine/model/mailbox.h"

#include <string.h>

#include "engine/model/region.h"

struct step_counts step_count(const struct step *step, int padding)
{
    struct step_counts counts = {
        .decodes = step->decodes + padding,
        .draws = step->draws + padding,
        .segments = step->segment_count + padding,
        .rows = step->rows + padding,
        .page_updates = step->page_update_count,
        .history_updates = step->history_update_count,
        .prompt_queries = step->prompt_query_count,
    };
    const struct segment *segments = step_segments(step);
    for (int i = step->decodes; i < step->segment_count; i++)
        counts.tiles += howmany(segments[i].rows, TILE_ROWS);
    return counts;
}

struct step_counts step_count_most(const struct step_limits *limits)
{
    return (struct step_counts){
        .decodes = limits->segments,
        .draws = limits->segments,
        .segments = limits->segments,
        .tiles = limits->segments + (limits->rows - limits->segments) / TILE_ROWS,
        .rows = limits->rows,
        .page_updates = limits->page_updates,
        .history_updates = limits->history_updates,
        .prompt_queries = limits->rows,
    };
}

struct inbox inbox_at(void *base, const struct step_counts *counts)
{
    struct region region = {.base = base};
    struct inbox inbox;
    inbox.segments = region_take(&region, counts->segments, sizeof *inbox.segments);
    inbox.tokens = region_take(&region, counts->rows, sizeof *inbox.tokens);
    inbox.tiles = region_take(&region, counts->tiles, sizeof *inbox.tiles);
    inbox.page_updates = region_take(&region, counts->page_updates, sizeof *inbox.page_updates);
    inbox.history_updates = region_take(&region, counts->history_updates, sizeof *inbox.history_updates);
    inbox.query_rows = region_take(&region, counts->prompt_queries, sizeof *inbox.query_rows);
    inbox.queries = region_take(&region, counts->prompt_queries, sizeof *inbox.queries);
    inbox.draw_rows = region_take(&region, counts->draws, sizeof *inbox.draw_rows);
    inbox.bytes = region.used;
    return inbox;
}

struct outbox outbox_at(void *base, const struct step_counts *counts)
{
    struct region region = {.base = base};
    struct outbox outbox;
    outbox.tokens = region_take(&region, counts->draws, sizeof *outbox.tokens);
    outbox.token_bytes = region.used;
    outbox.scores = region_take(&region, counts->draws, sizeof *outbox.scores);
    outbox.prompt_scores = region_take(&region, counts->prompt_queries, sizeof *outbox.prompt_scores);
    outbox.bytes = region.used;
    return outbox;
}

static struct segment padding_segment(int row)
{
    return (struct segment){
        .kind = SEGMENT_DECODE,
        .slot = NO_SLOT,
        .first_row = row,
        .rows = 1,
        .sampling = {.top_p = 1, .repetition_penalty = 1, .logprobs = NO_LOGPROBS},
    };
}

static void cut_tiles(const struct inbox *inbox, const struct step_counts *counts)
{
    int tile = 0;
    for (int i = 0; i < counts->segments; i++) {
        struct segment *segment = &inbox->segments[i];
        segment->first_tile = tile;
        for (int row = 0; segment->kind == SEGMENT_PREFILL && row < segment->rows; row += TILE_ROWS)
            inbox->tiles[tile++] = (struct tile){i, segment->first_row + row, MIN(segment->rows - row, TILE_ROWS)};
        segment->tiles = tile - segment->first_tile;
    }
}

static void list_head_rows(const struct inbox *inbox, const struct step *step, const struct step_counts *counts)
{
    for (int i = 0; i < counts->draws; i++)
        inbox->draw_rows[i] = inbox->segments[i].first_row + inbox->segments[i].rows - 1;
    const struct prompt_query *queries = step_prompt_queries(step);
    for (int i = 0; i < counts->prompt_queries; i++) {
        inbox->query_rows[i] = queries[i].row;
        inbox->queries[i] = queries[i].query;
    }
}

void inbox_fill(const struct inbox *inbox, const struct step *step, const struct step_counts *counts)
{
    memcpy(inbox->segments, step_segments(step), step->segment_count * sizeof *inbox->segments);
    memcpy(inbox->tokens, step_tokens(step), step->rows * sizeof *inbox->tokens);
    memcpy(inbox->page_updates, step_page_updates(step), step->page_update_count * sizeof *inbox->page_updates);
    memcpy(inbox->history_updates, step_history_updates(step),
           step->history_update_count * sizeof *inbox->history_updates);
    for (int row = step->segment_count; row < counts->segments; row++)
        inbox->segments[row] = padding_segment(row);
    cut_tiles(inbox, counts);
    list_head_rows(inbox, step, counts);
}
