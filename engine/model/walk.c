#include "engine/model/walk.h"

#include <stdlib.h>
#include <string.h>

#include "engine/base/memory.h"
#include "engine/model/holding.h"

void walk_refuse(struct walk *walk, const struct tensor *tensor, const char *cause)
{
    if (!walk->failed)
        error_format(walk->err, ERROR_UNSUPPORTED, "%s: tensor %s %s", tensor->path, tensor->name, cause);
    walk->failed = true;
}

bool walk_has(const struct walk *walk, const char *name)
{
    char *full_name = string_format("%s%s", walk->scope, name);
    bool found = walk->files && tensors_find(walk->files, full_name);
    free(full_name);
    return found;
}

const struct tensor *walk_find_longer(const struct walk *walk, const char *name)
{
    size_t count = 0;
    char *start = string_format("%s%s", walk->scope, name);
    const struct tensor *tensors = walk->files ? tensors_under(walk->files, start, &count) : NULL;
    size_t exact = count && strcmp(tensors->name, start) == 0;
    free(start);
    return count > exact ? &tensors[exact] : NULL;
}

static struct piece whole_piece(int rows, int columns)
{
    float bound = sqrtf(3 / (float)columns);
    return (struct piece){
        .tensor_columns = columns,
        .rows = all_of(rows),
        .columns = all_of(columns),
        .low = -bound,
        .high = bound,
    };
}

struct piece walk_find(struct walk *walk, const char *name, struct tensor_shape shape)
{
    int columns = shape.dimensions > 1 ? (int)shape.sizes[shape.dimensions - 1] : 1;
    struct piece piece = whole_piece((int)shape.sizes[0], columns);
    if (walk->files && !walk->failed) {
        char *full_name = string_format("%s%s", walk->scope, name);
        piece.tensor = tensors_require(walk->files, full_name, &shape, walk->err);
        walk->failed = !piece.tensor;
        free(full_name);
    }
    return piece;
}

struct piece walk_find_plain(struct walk *walk, const char *name, struct tensor_shape shape)
{
    struct piece piece = walk_find(walk, name, shape);
    piece.format = walk->matrix_format[piece.tensor ? piece.tensor->format : FORMAT_BF16];
    return piece;
}

struct encoding walk_expect(const struct walk *walk, const char *module)
{
    if (walk->files)
        return (struct encoding){0};
    char *full_name = string_format("%s%s", walk->scope, module);
    struct encoding encoding = quantization_expect(walk->quantization, full_name);
    free(full_name);
    return encoding;
}

bool walk_has_module(const struct walk *walk, const char *module)
{
    char *prefix = string_format("%s.", module);
    bool found = walk_find_longer(walk, prefix);
    free(prefix);
    return found;
}

static void find_codes(struct walk *walk, struct piece *piece, const char *module)
{
    int columns = piece->tensor_columns;
    char *full_name = string_format("%s%s", walk->scope, module);
    walk->failed =
        !coded_find(&piece->coded, walk->files, walk->quantization, full_name, piece->rows.count, columns, walk->err);
    free(full_name);
    piece->tensor = piece->coded.codes.tensor;
    struct encoding encoding = piece->coded.encoding;
    if (walk->failed || !format_is_quantised(encoding.format) ||
        holding_format(&piece->format, encoding, all_of(columns)))
        return;
    error_format(walk->err, ERROR_UNSUPPORTED,
                 "%s: tensor %s has %d columns in groups of %d; a quantised row must be a multiple of %d up to %d, and "
                 "an int4 group at least %d",
                 piece->tensor->path, piece->tensor->name, columns,
                 encoding.group_columns == WHOLE_SIDE ? columns : encoding.group_columns, QUANTISED_RUN_COLUMNS,
                 QUANTISED_MAX_COLUMNS, quantised_group(FORMAT_INT4_G32));
    walk->failed = true;
}

struct piece walk_find_matrix(struct walk *walk, const char *module, int rows, int columns, struct encoding seeded)
{
    struct piece piece = whole_piece(rows, columns);
    if (walk->files && !walk->failed)
        find_codes(walk, &piece, module);
    else if (holding_format(&piece.format, seeded, all_of(columns)))
        piece.coded.encoding = seeded;
    if (format_is_quantised(piece.format))
        return piece;

    char *name = string_format("%s.weight", module);
    piece = walk_find_plain(walk, name, (struct tensor_shape){2, {rows, columns}});
    free(name);
    return piece;
}

static struct span columns_of(struct shard shard, const struct config *config, int columns, enum cut cut)
{
    return cut == CUT_FFN ? shard_ffn(shard, config) : shard_span(shard, columns, 1);
}

/* Every rank must refuse what one of them cannot hold. */
void walk_cut_columns(struct walk *walk, struct piece *piece, const char *module, enum cut cut)
{
    int columns = piece->tensor_columns;
    piece->columns = columns_of(walk->shard, walk->config, columns, cut);
    if (walk->failed || !format_is_quantised(piece->format))
        return;
    for (struct shard other = {0, walk->shard.size}; other.rank < other.size && !walk->failed; other.rank++) {
        enum format format = piece->format;
        walk->failed = walk->cut_failed =
            !holding_format(&format, piece->coded.encoding, columns_of(other, walk->config, columns, cut));
        if (other.rank == walk->shard.rank)
            piece->format = format;
    }
    if (walk->failed)
        error_format(walk->err, ERROR_INVALID,
                     "%s%s is quantised, and its %d columns cannot be cut into %d slices and keep their scales",
                     walk->scope, module, columns, walk->shard.size);
}

void *walk_place(struct walk *walk, struct piece piece, bool continues)
{
    size_t row_bytes = format_row_bytes(piece.format, piece.columns.count);
    piece.to = (continues ? region_extend : region_take)(&walk->region, piece.rows.count, row_bytes);
    double stored_row_bytes = (double)piece.coded.encoding.bits * piece.columns.count / NBBY;
    if (format_is_quantised(piece.format))
        walk->surplus_bytes += (size_t)(((double)row_bytes - stored_row_bytes) * piece.rows.count);
    walk->pieces = memory_grow(walk->pieces, &walk->piece_capacity, walk->piece_count + 1, sizeof piece);
    walk->pieces[walk->piece_count++] = piece;
    return piece.to;
}

void walk_append(struct walk *walk, struct matrix *matrix, struct piece piece)
{
    bool continues = matrix->part_count && matrix->parts[matrix->part_count - 1].format == piece.format;
    if (!continues && matrix->part_count == MATRIX_MAX_PARTS) {
        if (piece.tensor)
            walk_refuse(walk, piece.tensor,
                        "is one change of format too many among the matrices that it is fused with");
        else if (!walk->failed)
            error_format(walk->err, ERROR_UNSUPPORTED, "%s has too many formats among its fused matrices", walk->scope);
        walk->failed = true;
        return;
    }
    const void *data = walk_place(walk, piece, continues);
    if (!continues)
        matrix->parts[matrix->part_count++] = (struct matrix_part){.data = data, .format = piece.format};
    matrix->parts[matrix->part_count - 1].rows += piece.rows.count;
    matrix->rows += piece.rows.count;
    matrix->columns = piece.columns.count;
}
