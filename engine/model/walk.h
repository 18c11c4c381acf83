/* The steps of a walk over a model's weights: finding a tensor, in the files or seeded, and giving a piece of it a
 * place on the device. Only this knows where tensors come from. The thread that opens the runner. */
#pragma once

#include "engine/model/region.h"
#include "engine/model/weights.h"

enum { SCOPE_BYTES = 96 };

struct walk {
    const struct config *config;
    const struct tensors *files;
    const struct quantization *quantization;
    struct shard shard;
    const enum format *matrix_format;

    char scope[SCOPE_BYTES]; /* what comes before the names in hand */
    struct region region;
    struct piece *pieces;
    size_t piece_count, piece_capacity;
    struct projection *last_projection;
    size_t routed_bytes, lookup_bytes; /* of the experts, and of an embedding that is not the head */
    size_t surplus_bytes;              /* that the device's formats take beyond the files' */
    struct weight_reads reads;

    bool failed;     /* the first error sticks, and the walk goes on as if seeded */
    bool cut_failed; /* and it is that a matrix cannot be cut for so many ranks */
    bool mtp_failed; /* and it is in the MTP head */
    struct error *err;
};

static inline struct span all_of(int count)
{
    return (struct span){0, count};
}

/* Of what has been placed, as the files would hold it. A limit is counted from these. */
static inline size_t walk_stored_bytes(const struct walk *walk)
{
    return walk->region.used - walk->surplus_bytes;
}

/* Fails the walk, unless it has failed. `cause` follows the tensor's name. */
void walk_refuse(struct walk *walk, const struct tensor *tensor, const char *cause);

/* Every `name` follows the scope. */
bool walk_has(const struct walk *walk, const char *name);
/* The first tensor whose name starts so and goes on, or NULL. */
const struct tensor *walk_find_longer(const struct walk *walk, const char *name);
/* A whole tensor that is not quantised, seen as rows. Seeded, a product with it keeps the size of its input. */
struct piece walk_find(struct walk *walk, const char *name, struct tensor_shape shape);
/* Likewise, in the format that the back end holds it in as a matrix. */
struct piece walk_find_plain(struct walk *walk, const char *name, struct tensor_shape shape);

/* A `module` is like "mlp.down_proj". This is what config.json says of it. */
struct encoding walk_expect(const struct walk *walk, const char *module);
bool walk_has_module(const struct walk *walk, const char *module);
/* A module's whole matrix, quantised or not. `seeded` is for when there are no files. */
struct piece walk_find_matrix(struct walk *walk, const char *module, int rows, int columns, struct encoding seeded);
/* Narrows the module's matrix to this rank's share of the columns. */
enum cut { CUT_EQUALLY, CUT_FFN };
void walk_cut_columns(struct walk *walk, struct piece *piece, const char *module, enum cut cut);

/* A piece that continues an array follows the previous piece with no gap. */
void *walk_place(struct walk *walk, struct piece piece, bool continues);
void walk_append(struct walk *walk, struct matrix *matrix, struct piece piece);
