/* Chunked Gated DeltaNet: what its kernels hand one another.
 *
 * Take a tile's rows of Q, K and V, the running sum G of its log decays, and the state S that enters it. With
 * D[i][j] = exp(G[i] - G[j]) for j <= i, and 0 above the diagonal:
 *
 *     T = (I + diag(beta) * strictly_lower(K K^T . D))^-1 * diag(beta)        P = Q K^T . D
 *     U = T * (V - diag(exp G) * K S)
 *     O = diag(exp G) * Q S + P U
 *     S = exp(G[last]) * S + K^T * diag(exp(G[last] - G)) * U
 *
 * The first line needs no state, so `prepare` computes it for all tiles at once. `scan` walks each sequence's tiles in
 * order, and `gate` finishes the rows. V, then O, then the result, all live in the op's output. */
#pragma once

#include "kernels/cuda/deltanet.cuh"
#include "kernels/cuda/tile.cuh"

typedef swizzled<TILE_ROWS, HEAD> head_tile;

constexpr int TILE_SQUARES = TILE_ROWS / MMA_DEPTH;

/* The 16 x 16 squares of a lower-triangular matrix, each stored as the right operand that multiplies by its transpose.
 */
struct triangle {
    uint4 squares[TILE_SQUARES * (TILE_SQUARES + 1) / 2][WARP];

    __device__ uint4 *square(int down, int across)
    {
        return squares[down * (down + 1) / 2 + across];
    }
};

/* For each tile and key head. Rows past the tile's end are zero. */
struct tile_keys {
    head_tile query, key;
};

/* For each tile and value head. */
struct tile_mixing {
    /* T, as the sum of two BF16 parts. With repeated keys its rows nearly cancel, and one part's rounding would add up
     * over the whole tile. */
    triangle solve, solve_rest;
    triangle scores;             /* P */
    float from_start[TILE_ROWS]; /* exp(G) */
    float to_end[TILE_ROWS];     /* exp(G[last] - G) */
};

struct prepared {
    tile_keys *keys;     /* [tiles, key_heads] */
    tile_mixing *mixing; /* [tiles, value_heads] */
};

void deltanet_prepare(struct device *device, const deltanet &d, prepared to);
void deltanet_scan(struct device *device, const deltanet &d, prepared from);
