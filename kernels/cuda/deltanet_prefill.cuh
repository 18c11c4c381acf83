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
 * Q, K and the first line need no state, so `prepare` computes them for many tiles at once. `scan` walks each
 * sequence's tiles in order. It makes V itself, which has no other reader. */
#pragma once

#include "kernels/cuda/deltanet.cuh"
#include "kernels/cuda/tile.cuh"

constexpr int TILE_SQUARES = TILE_ROWS / MMA_DEPTH;
constexpr int GROUP_THREADS = TILE_SQUARES * WARP; /* which take a tile together */

DEVICE int group_thread()
{
    return thread_index_here() % GROUP_THREADS;
}

/* For each tile and key head. Rows past the tile's end are zero, here and in V. */
struct tile_keys {
    swizzled<TILE_ROWS, HEAD> query, key;
};

/* For each tile and value head. */
struct tile_mixing {
    /* T^T. With repeated keys the rows of T nearly cancel, and BF16's rounding would add up over the whole tile. */
    swizzled<TILE_ROWS, TILE_ROWS, half> solution;
    swizzled<TILE_ROWS, TILE_ROWS> scores; /* P */
    float from_start[TILE_ROWS];           /* exp(G) */
    float to_end[TILE_ROWS];               /* exp(G[last] - G) */
    __align__(16) int snapshot;            /* the tile's, so that it reaches `scan` with the rest */
};

struct prepared {
    tile_keys *keys;     /* [tiles, key_heads] */
    tile_mixing *mixing; /* [tiles, value_heads] */
    int *ready;          /* [tiles, key_heads]: 1 once the keys and their heads' mixing are there */
};

/* The next kernel may start once `ready` is cleared. The tiles follow in order, from no more than `sms` SMs. */
void deltanet_prepare(struct device *device, const deltanet &d, prepared tiles, int sms);
/* Either runs `prepare` too. */
void deltanet_scan(struct device *device, const deltanet &d, prepared tiles);
void deltanet_scan_hopper(struct device *device, const deltanet &d, prepared tiles);
