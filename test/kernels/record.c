/* Keeps a case's outputs and compares them. One thread. */
#include "test/kernels/record.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/base/memory.h"
#include "kernels/cpu/format.h"

enum { LISTED_GROUPS = 12 };

struct squares {
    double difference, reference;
};

struct verdict {
    struct squares total;
    double worst_row;
    size_t bad_rows, first_bad_row;
    int bad_groups[LISTED_GROUPS];
    int bad_group_count;
};

static struct channel *channel_of(struct record *record, const struct measure *measure)
{
    for (int i = 0; i < record->channel_count; i++)
        if (record->channels[i].measure == measure)
            return &record->channels[i];
    assert(record->channel_count < RECORD_MAX_CHANNELS);
    record->channels[record->channel_count].measure = measure;
    return &record->channels[record->channel_count++];
}

float *record_add_row(struct record *record, const struct measure *measure, struct place place, int columns)
{
    struct channel *channel = channel_of(record, measure);
    size_t start = channel->value_count;
    channel->rows = memory_grow(channel->rows, &channel->row_capacity, channel->row_count + 1, sizeof *channel->rows);
    channel->rows[channel->row_count++] = (struct record_row){place, start, columns};
    channel->value_count += columns;
    channel->values = memory_grow(channel->values, &channel->value_capacity, channel->value_count, sizeof(float));
    return channel->values + start;
}

void record_fault(struct record *record, const char *format, ...)
{
    if (record->fault.length)
        return;
    char text[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    buffer_append_text(&record->fault, text);
}

static bool is_exact(const struct measure *measure)
{
    return measure->row_tolerance == 0;
}

static struct squares squares_of(const struct measure *measure, const float *tested, const float *reference, int count)
{
    struct squares squares = {0};
    if (is_exact(measure))
        return (struct squares){memcmp((const char *)tested, reference, count * sizeof(float)) != 0, 1};
    for (int i = 0; i < count; i++) {
        double difference = (double)tested[i] - reference[i];
        squares.difference += difference * difference;
        squares.reference += (double)reference[i] * reference[i];
    }
    return squares;
}

static double error_of(struct squares squares)
{
    return squares.difference == 0 ? 0 : sqrt(squares.difference / squares.reference);
}

static void note_bad_row(struct verdict *verdict, size_t row, int group)
{
    if (verdict->bad_rows++ == 0)
        verdict->first_bad_row = row;
    for (int i = 0; i < verdict->bad_group_count; i++)
        if (verdict->bad_groups[i] == group)
            return;
    if (verdict->bad_group_count < LISTED_GROUPS)
        verdict->bad_groups[verdict->bad_group_count++] = group;
}

static struct verdict judge(const struct channel *tested, const struct channel *reference)
{
    struct verdict verdict = {0};
    for (size_t i = 0; i < reference->row_count; i++) {
        const struct record_row *row = &reference->rows[i];
        struct squares squares =
            squares_of(reference->measure, tested->values + row->start, reference->values + row->start, row->columns);
        double error = error_of(squares);
        verdict.total.difference += squares.difference;
        verdict.total.reference += squares.reference;
        if (isnan(error) || error > verdict.worst_row)
            verdict.worst_row = error;
        if (!(error <= reference->measure->row_tolerance))
            note_bad_row(&verdict, i, row->place.group);
    }
    return verdict;
}

/* A row that is beyond its tolerance has such a column. */
static int first_bad_column(const struct measure *measure, const float *tested, const float *reference, int columns)
{
    double typical = sqrt(squares_of(measure, tested, reference, columns).reference / columns);
    int column = 0;
    for (; column < columns - 1; column++) {
        if (is_exact(measure) ? float_to_bits(tested[column]) != float_to_bits(reference[column])
                              : !(fabsf(tested[column] - reference[column]) <= measure->row_tolerance * typical))
            break;
    }
    return column;
}

static void describe_bad_rows(struct buffer *report, const struct verdict *verdict, const struct channel *tested,
                              const struct channel *reference)
{
    const struct measure *measure = reference->measure;
    const struct record_row *row = &reference->rows[verdict->first_bad_row];
    const float *got = tested->values + row->start, *wanted = reference->values + row->start;
    int column = first_bad_column(measure, got, wanted, row->columns);

    buffer_printf(report, " [%zu of %zu rows bad, in %s", verdict->bad_rows, reference->row_count, measure->group);
    for (int i = 0; i < verdict->bad_group_count; i++)
        buffer_printf(report, "%c%d", i ? ',' : ' ', verdict->bad_groups[i]);
    buffer_printf(report, "; first at %s %d, column %d: ", measure->index, row->place.index, column);
    if (is_exact(measure))
        buffer_printf(report, "%d, not %d]", (int)float_to_bits(got[column]), (int)float_to_bits(wanted[column]));
    else
        buffer_printf(report, "%g, not %g]", got[column], wanted[column]);
}

static bool compare_channel(const struct channel *tested, const struct channel *reference, struct buffer *report)
{
    const struct measure *measure = reference->measure;
    if (tested->measure != measure || tested->value_count != reference->value_count) {
        buffer_printf(report, "  %s [%zu values, not %zu]", measure->name, tested->value_count, reference->value_count);
        return false;
    }
    struct verdict verdict = judge(tested, reference);
    bool close = error_of(verdict.total) <= measure->rms_tolerance;
    if (is_exact(measure))
        buffer_printf(report, "  %s %s", measure->name, close ? "equal" : "unequal");
    else
        buffer_printf(report, "  %s %.2g/%.2g", measure->name, error_of(verdict.total), verdict.worst_row);

    if (verdict.bad_rows)
        describe_bad_rows(report, &verdict, tested, reference);
    else if (!close)
        buffer_printf(report, " [above %g]", measure->rms_tolerance);
    return close && !verdict.bad_rows;
}

bool record_compare(const struct record *tested, const struct record *reference, struct buffer *report)
{
    bool agree = reference->channel_count > 0 && !tested->fault.length && !reference->fault.length;
    for (int i = 0; i < reference->channel_count; i++)
        agree &= compare_channel(&tested->channels[i], &reference->channels[i], report);
    if (tested->fault.length)
        buffer_printf(report, "  [%s]", tested->fault.data);
    if (reference->fault.length)
        buffer_printf(report, "  [on the CPU: %s]", reference->fault.data);
    return agree;
}

void record_free(struct record *record)
{
    for (int i = 0; i < record->channel_count; i++) {
        free(record->channels[i].rows);
        free(record->channels[i].values);
    }
    buffer_free(&record->fault);
    *record = (struct record){0};
}
