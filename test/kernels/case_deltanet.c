/* The cases of the DeltaNet ops. One thread. */
#include <stdlib.h>
#include <sys/param.h>

#include "engine/base/memory.h"
#include "test/kernels/album.h"
#include "test/kernels/cases.h"
#include "test/kernels/script.h"
#include "test/kernels/timing.h"

enum {
    DIM = DELTANET_HEAD_DIM,
    STATE_FLOATS = DIM * DIM,
    LOG_FLOATS = LOG_RING * LOG_ENTRY_FLOATS,
    SEED_CONV = 1,
    SEED_BIAS,
    SEED_NORM,
};

/* It is rounded as often as a prefill's output. */
static const struct measure final_state = {"state", "sequence", "head", 0.012, 0.04};

static int conv_channels(const struct script *script)
{
    return (2 * script->shared_heads + script->heads) * DIM;
}

int deltanet_in_columns(const struct script *script)
{
    return conv_channels(script) + script->heads * (DIM + 2);
}

/* The heads' memories run from hundreds of tokens to less than one. */
void deltanet_make_weights(const struct script *script, struct deltanet_weights *weights)
{
    float slowest = script->pattern == INPUT_RANDOM ? 0.002F : 1, fastest = 4;
    random_fill(&weights->conv[0][0], sizeof weights->conv / sizeof(float), SEED_CONV, -0.5F, 0.5F);
    random_fill(weights->dt_bias, SCRIPT_MAX_HEADS, SEED_BIAS, -1, 1);
    random_fill(weights->norm, DIM, SEED_NORM, 0.5F, 1.5F);
    for (int head = 0; head < script->heads; head++)
        weights->decay_rate[head] = -slowest * powf(fastest / slowest, (float)head / (float)script->heads);
}

void deltanet_make_input(const struct script *script, float *row, int sequence, int position)
{
    bool repeated = script->pattern != INPUT_RANDOM;
    script_random_input(row, deltanet_in_columns(script), sequence, repeated ? 0 : position);
    float *betas = row + conv_channels(script) + (size_t)script->heads * DIM, *decays = betas + script->heads;
    for (int head = 0; repeated && head < script->heads; head++) {
        betas[head] = 8;
        decays[head] = script->pattern == INPUT_REPEAT_KEEPING ? -16 : 96; /* exp(96) overflows a careless softplus */
    }
}

static struct deltanet_args layer_new(struct stage *stage, const struct script *script, int slots)
{
    struct deltanet_weights *weights = memory_new(1, sizeof *weights);
    deltanet_make_weights(script, weights);
    size_t heads = (size_t)slots * script->heads;
    struct deltanet_args args = {
        .key_heads = script->shared_heads,
        .value_heads = script->heads,
        .output_gate = script->gate,
        .epsilon = script_epsilon,
        .conv = stage_copy(stage, weights->conv, conv_channels(script) * sizeof weights->conv[0]),
        .decay_rate = stage_copy(stage, weights->decay_rate, script->heads * sizeof(float)),
        .dt_bias = stage_copy(stage, weights->dt_bias, script->heads * sizeof(float)),
        .norm = stage_copy(stage, weights->norm, sizeof weights->norm),
        .states = stage_new(stage, heads * STATE_FLOATS * sizeof(float)),
        .logs = stage_new(stage, heads * LOG_FLOATS * sizeof(float)),
        .conv_rows =
            stage_new(stage, format_bytes(stage->ops->activation_format) * slots * CONV_RING * conv_channels(script)),
    };
    free(weights);
    return args;
}

static void enqueue(struct stage *stage, const void *layer, enum segment_kind kind, const struct table *out,
                    const struct table *in)
{
    struct deltanet_args args = *(const struct deltanet_args *)layer;
    args.out = out->data;
    args.in = in->data;
    args.in_stride = in->stride;
    (kind == SEGMENT_DECODE ? stage->ops->deltanet_decode : stage->ops->deltanet_prefill)(stage->device, &args);
}

static void check_slots(const struct play *play, const struct deltanet_args *args)
{
    struct stage *stage = play->stage;
    size_t heads = args->value_heads;
    size_t conv_bytes = format_bytes(stage->ops->activation_format) * CONV_RING * conv_channels(play->script);
    for (int i = 0; i < play->sequence_count; i++) {
        float *state = args->states + play->sequences[i].slot * heads * STATE_FLOATS;
        struct table states = {state, FORMAT_F32, args->value_heads, STATE_FLOATS, STATE_FLOATS};
        table_record_all(stage, &states, &final_state, play->sequences[i].id);
    }
    for (int slot = 0; slot < play->draft->slots; slot += 2) {
        stage_expect_poison(stage, args->states + slot * heads * STATE_FLOATS, heads * STATE_FLOATS * sizeof(float),
                            "an unused slot's state");
        stage_expect_poison(stage, args->logs + slot * heads * LOG_FLOATS, heads * LOG_FLOATS * sizeof(float),
                            "an unused slot's log");
        stage_expect_poison(stage, (char *)args->conv_rows + slot * conv_bytes, conv_bytes,
                            "an unused slot's conv rows");
    }
}

/* In a step of its own, with no segments. */
static const struct state_copy *save(struct stage *stage, struct draft *draft, const struct deltanet_args *args,
                                     const struct state_copy *copies, int count)
{
    draft_reset(draft);
    draft->batch.snapshots.count = count;
    draft_begin(stage, draft);
    const struct state_copy *on_device = stage_copy(stage, copies, count * sizeof *copies);
    stage->ops->deltanet_save(stage->device, args, on_device, count);
    return on_device;
}

static void poison_slots(const struct play *play, const struct deltanet_args *args)
{
    const struct stage *stage = play->stage;
    size_t slots = play->draft->slots, heads = slots * args->value_heads;
    size_t ring_bytes = format_bytes(stage->ops->activation_format) * CONV_RING * conv_channels(play->script);
    stage->ops->fill(stage->device, args->states, POISON, heads * STATE_FLOATS * sizeof(float));
    stage->ops->fill(stage->device, args->logs, POISON, heads * LOG_FLOATS * sizeof(float));
    stage->ops->fill(stage->device, args->conv_rows, POISON, slots * ring_bytes);
}

/* A sequence with pending updates counts as having drawn. The others' cursors are stale, as between prefills. */
static void resume(struct play *play, const struct deltanet_args *args)
{
    struct state_copy at_end[DRAFT_MAX_SNAPSHOTS], before_end[DRAFT_MAX_SNAPSHOTS];
    int count = play->sequence_count;
    for (int i = 0; i < count; i++) {
        struct sequence *sequence = &play->sequences[i];
        bool drawn = sequence->cursor.folded < sequence->cursor.length;
        at_end[i] = (struct state_copy){sequence->slot, sequence->cursor.length, count - 1 - i, drawn};
        before_end[i] = (struct state_copy){sequence->slot, sequence->cursor.length - drawn, i, drawn};
        sequence->cursor.folded *= drawn;
    }
    play_set_cursors(play);
    save(play->stage, play->draft, args, before_end, count);
    album_record(play->stage, args, ++play->steps);

    const struct state_copy *copies = save(play->stage, play->draft, args, at_end, count);
    poison_slots(play, args);
    play->stage->ops->deltanet_restore(play->stage->device, args, copies, count);
    album_record(play->stage, args, ++play->steps);
}

static void check_snapshots(struct play *play, const void *layer, const struct move *move, bool last)
{
    if (play->draft->batch.snapshots.count)
        album_record(play->stage, layer, play->steps);
    if (move->resume && last)
        resume(play, layer);
}

static bool takes_snapshots(const struct script *script)
{
    for (int i = 0; i < SCRIPT_MAX_MOVES; i++)
        if (script->moves[i].cut || script->moves[i].resume)
            return true;
    return false;
}

/* Of four slots, the first is sound, and each of the others has one value that is not finite: in its state, in a
 * pending update, or in its conv window. */
void check_snapshot_faults(struct stage *stage, const struct kernel_case *self)
{
    enum { SLOTS = 4, POSITION = 5, ROWS = 2 };
    const struct script *script = self->shape;
    const struct ops *ops = stage->ops;
    struct draft *draft = draft_new(stage, SLOTS, 1, 1);
    struct deltanet_args args = layer_new(stage, script, SLOTS);
    args.batch = &draft->batch;
    album_open(stage, draft, &args);

    size_t heads = script->heads, value = format_bytes(ops->activation_format), row = value * conv_channels(script);
    ops->fill(stage->device, args.states, 0, SLOTS * heads * STATE_FLOATS * sizeof(float));
    ops->fill(stage->device, args.logs, 0, SLOTS * heads * LOG_FLOATS * sizeof(float));
    ops->fill(stage->device, args.conv_rows, 0, row * SLOTS * CONV_RING);
    ops->fill(stage->device, args.states + 2 * heads * STATE_FLOATS - 1, POISON, sizeof(float));
    ops->fill(stage->device, args.logs + 2 * heads * LOG_FLOATS + (POSITION - 1) * LOG_ENTRY_FLOATS, POISON,
              sizeof(float));
    ops->fill(stage->device, (char *)args.conv_rows + (3 * CONV_RING + POSITION - 1) * row, POISON, value);

    struct cursor cursors[SLOTS];
    struct state_copy copies[SLOTS];
    for (int slot = 0; slot < SLOTS; slot++) {
        cursors[slot] = (struct cursor){POSITION, POSITION - 1, 0};
        copies[slot] = (struct state_copy){slot, POSITION, slot, true};
    }
    draft_set_cursors(stage, draft, cursors);
    save(stage, draft, &args, copies, SLOTS);
    album_record_faults(stage, &draft->batch.snapshots, 0);

    draft_reset(draft);
    draft->cut = ROWS;
    for (int slot = SLOTS - 1; slot >= 0; slot--)
        draft_add_prefill(draft, slot, POSITION, ROWS, false);
    draft_begin(stage, draft);
    int columns = round_up(deltanet_in_columns(script), DIM), outputs = script->heads * DIM;
    struct table in = table_random(stage, ops->activation_format, SLOTS * ROWS, columns, 1, 1);
    struct table out = table_new(stage, ops->activation_format, SLOTS * ROWS, outputs, outputs);
    enqueue(stage, &args, SEGMENT_PREFILL, &out, &in);
    album_record_faults(stage, &draft->batch.snapshots, 1);
    free(draft);
}

static void verify(struct stage *stage, const void *layer, const struct draft *draft, const struct table *out,
                   const struct table *in)
{
    struct deltanet_args args = *(const struct deltanet_args *)layer;
    args.out = out->data;
    args.in = in->data;
    args.in_stride = in->stride;
    stage->ops->deltanet_verify(stage->device, &args, draft->round.turns);
}

void check_deltanet(struct stage *stage, const struct kernel_case *self)
{
    const struct script *script = self->shape;
    struct play play;
    play_open(&play, stage, script);
    struct deltanet_args args = layer_new(stage, script, play.draft->slots);
    args.batch = &play.draft->batch;
    if (takes_snapshots(script))
        album_open(stage, play.draft, &args);
    play_run(&play, &(struct mixer){
                        .in_columns = deltanet_in_columns(script),
                        .out_columns = script->heads * DIM,
                        .make_input = deltanet_make_input,
                        .enqueue = enqueue,
                        .verify = verify,
                        .after_step = check_snapshots,
                        .layer = &args,
                    });
    check_slots(&play, &args);
    play_close(&play);
}

/* Calls take turns among copies of the slots, and among steps that give a stream each count of pending updates. */
struct rotation {
    struct deltanet_args args;
    struct draft *drafts[LOG_FOLD];
    struct table in, out;
    int streams, copies;
    size_t slot_conv_bytes;
};

static void enqueue_in_turn(struct stage *stage, const void *context, int call)
{
    const struct rotation *rotation = context;
    struct deltanet_args args = rotation->args;
    size_t first_slot = (size_t)(call % rotation->copies) * rotation->streams;
    args.batch = &rotation->drafts[call % LOG_FOLD]->batch;
    args.states += first_slot * args.value_heads * STATE_FLOATS;
    args.logs += first_slot * args.value_heads * LOG_FLOATS;
    args.conv_rows = (char *)args.conv_rows + first_slot * rotation->slot_conv_bytes;
    if (rotation->drafts[0]->round.turns)
        verify(stage, &args, rotation->drafts[0], &rotation->out, &rotation->in);
    else
        enqueue(stage, &args, args.batch->decodes ? SEGMENT_DECODE : SEGMENT_PREFILL, &rotation->out, &rotation->in);
}

void time_deltanet(struct stage *stage, const struct kernel_case *self)
{
    static const struct script heads = {.heads = 32, .shared_heads = 16};
    const float small = 0.05F;
    const struct mixer_load *load = self->shape;
    enum format format = stage->ops->activation_format;
    int rows = load->streams * (load->prefill_rows ? load->prefill_rows : MAX(load->turns, 1));
    size_t state_bytes = sizeof(float) * load->streams * heads.heads * STATE_FLOATS;

    struct rotation rotation = {
        .in = table_noise(stage, format, rows, deltanet_in_columns(&heads), 2),
        .out = table_noise(stage, format, rows, heads.heads * DIM, 1),
        .streams = load->streams,
        .copies = timing_copies(state_bytes),
        .slot_conv_bytes = format_bytes(format) * CONV_RING * conv_channels(&heads),
    };
    size_t slots = (size_t)rotation.copies * load->streams;
    const struct deltanet_args *args = &rotation.args;
    rotation.args = layer_new(stage, &heads, (int)slots);
    stage->ops->fill_random(stage->device, args->states, FORMAT_F32, slots * heads.heads * STATE_FLOATS,
                            noise_between(1, 0, small));
    stage->ops->fill_random(stage->device, args->logs, FORMAT_F32, slots * heads.heads * LOG_FLOATS,
                            noise_between(2, 0, small));
    stage->ops->fill_random(stage->device, args->conv_rows, format, slots * CONV_RING * conv_channels(&heads),
                            noise_between(3, 0, 1));
    for (int phase = 0; phase < LOG_FOLD; phase++)
        rotation.drafts[phase] = load_begin(stage, load, 0, phase);

    double row_bytes = (double)format_bytes(format) * (rotation.in.columns + rotation.out.columns);
    double bytes = rows * row_bytes + (double)state_bytes * (load->prefill_rows ? 1 : 1 + 1.0 / LOG_FOLD);
    double flops = 3 * 2.0 * rows * heads.heads * STATE_FLOATS; /* two reads of the state and its update */
    timing_run(stage, &(struct timed_op){self->name, rows, bytes, flops, enqueue_in_turn, &rotation, false});
    for (int phase = 0; phase < LOG_FOLD; phase++)
        free(rotation.drafts[phase]);
}
