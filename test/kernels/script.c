/* Plays scripts. It moves the cursors itself, as sample() would. One thread. */
#include "test/kernels/script.h"

#include <stdlib.h>
#include <sys/param.h>

#include "engine/base/memory.h"

enum {
    STRIDE_MULTIPLE = 8,
    BLOCK_SCATTER = 37, /* odd, and so a permutation of a power of two */
    LONGEST_IN_CROWD = 90,
    RESTARTED_IDS = 1000,
    REJECTED_IDS = 500,
    PADDING_ID = -1,
    PARALLEL_ROWS = 256,
};

/* A chunked DeltaNet prefill rounds about ten intermediate values to BF16, at 0.0017 each. In attention, rounding
 * queries and keys moves each weight by 0.0024 times the scores' spread, which reaches 4 here. */
static const struct measure prefill_output = {"prefill", "sequence", "position", 0.012, 0.04};
static const struct measure decode_output = {"decode", "sequence", "position", 0.012, 0.04};

/* The buffers of a move, and the graph that its repeats replay. */
struct scene {
    struct table in, out;
    struct graph *graph;
};

static int prefill_rows(const struct move *move, int index)
{
    if (move->crowd)
        return index < move->crowd ? 1 + index * 29 % LONGEST_IN_CROWD : 0;
    return index < MOVE_MAX_PREFILLS ? move->prefills[index] : 0;
}

static int sequence_rows(const struct move *move, int sequence)
{
    return sequence < move->decodes ? MAX(move->turns, 1) : prefill_rows(move, sequence - move->decodes);
}

static int move_rows(const struct move *move)
{
    int rows = move->padding * MAX(move->turns, 1);
    for (int sequence = 0; sequence < SCRIPT_MAX_SEQUENCES; sequence++)
        rows += sequence_rows(move, sequence);
    return rows;
}

static int pages_for(int tokens)
{
    return round_up(tokens, PAGE_TOKENS) / PAGE_TOKENS;
}

void play_open(struct play *play, struct stage *stage, const struct script *script)
{
    *play = (struct play){.script = script, .stage = stage, .blocks = 1};
    int all_pages = 0, max_pages = 0;
    for (int sequence = 0; sequence < SCRIPT_MAX_SEQUENCES; sequence++) {
        int tokens = 0;
        for (const struct move *move = script->moves; move < script->moves + SCRIPT_MAX_MOVES; move++)
            tokens += sequence_rows(move, sequence) * (1 + move->repeats);
        if (tokens)
            play->sequence_count = sequence + 1;
        all_pages += pages_for(tokens);
        max_pages = pages_for(tokens) > max_pages ? pages_for(tokens) : max_pages;
    }
    while (play->blocks <= all_pages)
        play->blocks *= 2;
    for (int i = 0; i < play->sequence_count; i++)
        play->sequences[i] = (struct sequence){.id = i, .slot = 2 * (play->sequence_count - i) - 1};
    play->draft = draft_new(stage, 2 * play->sequence_count + 1, max_pages + 1, 1);
    play->draft->batch.kv_format = script->kv_format;
}

void play_close(struct play *play)
{
    free(play->draft);
}

int play_block(const struct play *play, int order)
{
    return (order + 1) * BLOCK_SCATTER % play->blocks;
}

void script_random_input(float *row, int columns, int sequence, int position)
{
    random_fill(row, columns, noise_bits(sequence, position), -2, 2);
}

static void restart(struct play *play)
{
    for (int i = 0; i < play->sequence_count; i++) {
        play->sequences[i].id += RESTARTED_IDS;
        play->sequences[i].cursor = (struct cursor){0};
        play->sequences[i].pages = 0;
    }
    play->blocks_given = 0;
}

/* Gives the sequence its pages, and moves its cursor past the segment. Returns the segment's rows. */
static struct span advance(struct play *play, struct sequence *sequence, struct segment segment)
{
    struct cursor *cursor = &sequence->cursor;
    while (sequence->pages < pages_for(cursor->length + segment.rows))
        draft_add_page(play->draft,
                       (struct page_update){sequence->slot, sequence->pages++, play_block(play, play->blocks_given++)});
    if (play->blocks_given > play->most_blocks_given)
        play->most_blocks_given = play->blocks_given;

    segment.position = sequence->settled = cursor->length;
    segment.folded = cursor->folded;
    *cursor = (struct cursor){segment.position + segment.rows, segment_folded_after(&segment), 0};
    return (struct span){segment.first_row, segment.rows, {sequence->id, segment.position}};
}

/* Sizes the verify, folds as late as a scheduler with a step in flight must, and takes some rows back. Those get inputs
 * of their own. */
static void verify(struct play *play, struct sequence *sequence, struct segment *segment, struct span *spans)
{
    const struct draft *draft = play->draft;
    uint64_t bits = noise_bits(sequence->id, play->steps);
    int position = sequence->cursor.length, folded = sequence->cursor.folded, settled = MAX(sequence->settled, folded);
    segment->rows = bits % 3 ? draft->round.turns : 1 + (int)(bits >> 8 & 0xff) % draft->round.turns;
    segment->fold_to = settled - folded >= LOG_FOLD || position + segment->rows - folded > LOG_RING ? settled : folded;
    advance(play, sequence, *segment);

    int kept = bits >> 16 & 1 ? segment->rows : 1 + (int)(bits >> 24 & 0xff) % segment->rows;
    sequence->cursor.length = position + kept;
    for (int turn = 0; turn < segment->rows; turn++)
        spans[segment->first_row + turn * draft->batch.decodes].place =
            (struct place){sequence->id + (turn < kept ? 0 : REJECTED_IDS), position + turn};
}

void play_set_cursors(const struct play *play)
{
    struct cursor cursors[2 * SCRIPT_MAX_SEQUENCES + 1] = {0};
    for (int i = 0; i < play->sequence_count; i++)
        cursors[play->sequences[i].slot] = play->sequences[i].cursor;
    draft_set_cursors(play->stage, play->draft, cursors);
}

static int decode_rows(const struct move *move)
{
    return (move->decodes + move->padding) * MAX(move->turns, 1);
}

/* Fills a span for each row of a decode or a verify, and for each prefill. */
static void begin_step(struct play *play, const struct move *move, struct span *spans)
{
    struct draft *draft = play->draft;
    play_set_cursors(play);
    draft_reset(draft);
    draft->cut = move->cut;
    for (int i = 0; i < move->decodes + move->padding; i++)
        draft_add_decode(draft, i < move->decodes ? play->sequences[i].slot : NO_SLOT);
    if (move->turns)
        draft_take_turns(draft, move->turns);
    for (int row = 0; row < decode_rows(move); row++)
        spans[row] = (struct span){row, 1, {PADDING_ID, row}};
    for (int i = 0; i < move->decodes; i++) {
        if (move->turns)
            verify(play, &play->sequences[i], &draft->segments[i], spans);
        else
            spans[i] = advance(play, &play->sequences[i], draft->segments[i]);
    }
    spans += decode_rows(move);
    for (int i = move->decodes; i < play->sequence_count; i++) {
        struct sequence *sequence = &play->sequences[i];
        int rows = sequence_rows(move, i);
        if (rows)
            *spans++ = advance(play, sequence,
                               *draft_add_prefill(draft, sequence->slot, sequence->cursor.length, rows, false));
    }
    draft_begin(play->stage, draft);
}

static void write_inputs(struct play *play, const struct mixer *mixer, const struct table *in, const struct span *spans,
                         int count)
{
    float *values = memory_new((size_t)in->rows * in->columns, sizeof *values);
    for (const struct span *span = spans; span < spans + count; span++) {
#pragma omp parallel for if (span->rows > PARALLEL_ROWS)
        for (int row = 0; row < span->rows; row++)
            mixer->make_input(play->script, values + (size_t)(span->first_row + row) * in->columns, span->place.group,
                              span->place.index + row);
    }
    table_write(play->stage, in, values);
    free(values);
}

static void enqueue_decodes(struct play *play, const struct mixer *mixer, const struct scene *scene)
{
    if (play->draft->round.turns)
        mixer->verify(play->stage, mixer->layer, play->draft, &scene->out, &scene->in);
    else
        mixer->enqueue(play->stage, mixer->layer, SEGMENT_DECODE, &scene->out, &scene->in);
}

/* Each kind gets a freshly poisoned output, so that it shows if it writes the other's rows. */
static void run_step(struct play *play, const struct mixer *mixer, const struct move *move, const struct scene *scene,
                     bool last)
{
    struct stage *stage = play->stage;
    const struct batch *batch = &play->draft->batch;
    struct span spans[STAGE_MAX_SEGMENTS] = {0};
    begin_step(play, move, spans);
    int prefills = batch->segment_count - batch->decodes;
    write_inputs(play, mixer, &scene->in, spans, decode_rows(move) + prefills);

    if (batch->decodes) {
        table_poison(stage, &scene->out);
        if (scene->graph)
            stage->ops->graph_launch(stage->device, scene->graph);
        else
            enqueue_decodes(play, mixer, scene);
        table_record(stage, &scene->out, &decode_output, spans, decode_rows(move));
    }
    if (batch->tile_count) {
        table_poison(stage, &scene->out);
        mixer->enqueue(stage, mixer->layer, SEGMENT_PREFILL, &scene->out, &scene->in);
        table_record(stage, &scene->out, &prefill_output, spans + decode_rows(move), prefills);
    }
    if (mixer->after_step)
        mixer->after_step(play, mixer->layer, move, last);
    play->steps++;
}

static void run_move(struct play *play, const struct mixer *mixer, const struct move *move)
{
    struct stage *stage = play->stage;
    const struct ops *ops = stage->ops;
    int rows = move_rows(move), in_stride = round_up(mixer->in_columns, STRIDE_MULTIPLE) + STRIDE_MULTIPLE;
    struct scene scene = {
        .in = table_new(stage, ops->activation_format, rows, mixer->in_columns, in_stride),
        .out = table_new(stage, ops->activation_format, rows, mixer->out_columns, mixer->out_columns),
    };
    if (move->restart)
        restart(play);
    run_step(play, mixer, move, &scene, !move->repeats);

    if (move->repeats && !play->draft->batch.tile_count && ops->graph_begin) {
        ops->graph_begin(stage->device);
        enqueue_decodes(play, mixer, &scene);
        scene.graph = ops->graph_end(stage->device);
    }
    for (int i = 0; i < move->repeats; i++)
        run_step(play, mixer, move, &scene, i == move->repeats - 1);
    if (scene.graph)
        ops->graph_release(stage->device, scene.graph);
}

void play_run(struct play *play, const struct mixer *mixer)
{
    const struct move *moves = play->script->moves;
    for (int i = 0; i < SCRIPT_MAX_MOVES && move_rows(&moves[i]) && stage_wait(play->stage); i++)
        run_move(play, mixer, &moves[i]);
}

struct draft *load_begin(struct stage *stage, const struct mixer_load *load, int pages, int phase)
{
    struct draft *draft = draft_new(stage, load->streams, PUBLISHED_MAX_PAGES, 1);
    draft->batch.kv_format = load->kv_format;
    struct cursor cursors[STAGE_MAX_SEGMENTS];
    for (int slot = 0; slot < load->streams; slot++) {
        cursors[slot] = (struct cursor){load->context, load->context - 1 - (slot + phase) % LOG_FOLD, 0};
        for (int page = 0; page < pages; page++)
            draft_add_page(draft, (struct page_update){slot, page, page * load->streams + slot});
        if (load->prefill_rows)
            draft_add_prefill(draft, slot, load->context, load->prefill_rows, true);
        else
            draft_add_decode(draft, slot);
    }
    if (load->turns)
        draft_take_turns(draft, load->turns);
    for (int slot = 0; load->turns && slot < load->streams; slot++) {
        draft->segments[slot].rows = load->turns;
        draft->segments[slot].fold_to = (slot + phase) % 3 ? cursors[slot].folded : load->context;
    }
    draft_set_cursors(stage, draft, cursors);
    draft_begin(stage, draft);
    return draft;
}
