/* What the kernels of block-sparse attention share. Four stages follow one another through the workspace:
 *
 *   store    the rows' keys into their pages, and their indexer's queries into `queries`
 *   score    every group that a row can see, into `scores`
 *   choose   from a row's scores, its list of tokens
 *   attend   to the tokens of that list
 *
 * Decodes and prefills take the same kernels. A launch has either decodes or tiles, and each of those is a run.
 * Tiles early in a sequence may instead get masks from `choose`, for the kernel of dense attention. */
#pragma once

#include "kernels/cuda/attention_fp8.cuh"

constexpr int INDEX_VECTORS = MAX_INDEX_DIM / VECTOR;
constexpr int WARP_GROUPS = 32; /* that a warp scores at once */
constexpr int MOST_MASKED_TOKENS = 32768;

/* A query or a key of the indexer, zero from its own width on. */
struct index_vector {
    uint4 vectors[INDEX_VECTORS];
};

/* Consecutive rows of one sequence. */
struct run {
    int segment, slot;
    int first_row, rows;
    int position; /* of the first row */
};

struct sparse : attention {
    indexer_args indexer;
    int first_run = 0; /* blockIdx.y counts from here */

    index_vector *queries = NULL; /* [rows, heads]; a store leaves them out if this is NULL */
    float *scores = NULL;         /* [the launch's runs, run_rows(), score_stride] */
    /* [rows, list_stride]: a token is its block * PAGE_TOKENS + its row. The last fills up a multiple of MMA_DEPTH. */
    int32_t *lists = NULL;
    int score_stride = 0, list_stride = 0;
    bool masked = false; /* in place of its list, a row has its words of a struct token_masks */

    sparse(const struct attention_args *args, const struct indexer_args *indexer) : attention(args), indexer(*indexer)
    {
    }

    __host__ __device__ int run_rows() const
    {
        return step.decodes ? 1 : TILE_ROWS;
    }

    __device__ run own_run() const
    {
        int index = first_run + blockIdx.y;
        tile t = step.decodes ? tile{index, step.segments[index].first_row, 1, NO_SNAPSHOT} : step.tiles[index];
        const segment &s = step.segments[t.segment];
        return {t.segment, s.slot, t.first_row, t.rows, s.position + t.first_row - s.first_row};
    }

    /* Of a run's row. Padding sees nothing. */
    __device__ sight sight_of(const run &r, int row) const
    {
        return r.slot == NO_SLOT ? sight{} : sight_at(&indexer.shape, hides_first, r.position + row);
    }

    __device__ int block_at(int slot, int position) const
    {
        return step.page_table[(size_t)slot * step.max_pages + position / PAGE_TOKENS];
    }

    __device__ index_vector *raw_key(int slot, int position) const
    {
        return index_page(slot, position) + position % PAGE_TOKENS;
    }

    __device__ index_vector *group_key(int slot, int last_position) const
    {
        return index_page(slot, last_position) + index_group_row(&indexer.shape, last_position);
    }

    __device__ float *scores_of(int row) const
    {
        return scores + ((size_t)blockIdx.y * run_rows() + row) * score_stride;
    }

    __device__ int32_t *list_of(const run &r, int row) const
    {
        return lists + (size_t)(r.first_row + row) * list_stride;
    }

  private:
    __device__ index_vector *index_page(int slot, int position) const
    {
        return (index_vector *)((char *)indexer.pages + block_at(slot, position) * block_bytes);
    }
};

/* Each takes `runs` runs from first_run on. The first leaves the keys and values of tiles to store_tiles(). */
void sparse_store_runs(struct device *device, const sparse &a, int runs);
void sparse_choose(struct device *device, const sparse &a, int runs);
/* `partials` has room for sparse_partials_bytes(). */
void sparse_attend(struct device *device, const sparse &a, int runs, void *partials);
size_t sparse_partials_bytes(const struct device *device);
