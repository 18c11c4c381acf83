/* A 16-bit matrix laid out for the tensor cores, and a warp's products with it.
 *
 * A tile is made of pieces of 8 rows by 64 columns, row-major among themselves. Inside a piece, the 16-byte vectors of
 * row r are permuted by XOR with r. That is free of bank conflicts for ldmatrix, and is wgmma's 128-byte swizzle. KV
 * pages have this layout in device memory too, so a plain copy of any multiple of 8 rows lands ready for use. */
#pragma once

#include "kernels/cuda/arithmetic.cuh"

constexpr int PIECE_ROWS = 8, PIECE_VECTORS = 8, PIECE_BYTES = 1024;
constexpr int MMA_DEPTH = 16; /* what one product sums over; also the rows of its result */

template <int ROWS, int COLUMNS, typename T = bf16>
struct swizzled {
    static constexpr int ROW_VECTORS = COLUMNS / VECTOR, VECTORS = ROWS * ROW_VECTORS;
    uint4 vectors[VECTORS];

    DEVICE int index(int row, int vector)
    {
        int piece = row / PIECE_ROWS * (ROW_VECTORS / PIECE_VECTORS) + vector / PIECE_VECTORS;
        return (piece * PIECE_ROWS + row % PIECE_ROWS) * PIECE_VECTORS + ((vector ^ row) % PIECE_VECTORS);
    }

    DEVICE int row_of(int index)
    {
        return index / (PIECE_ROWS * ROW_VECTORS) * PIECE_ROWS + index / PIECE_VECTORS % PIECE_ROWS;
    }

    /* The lane's address for load_matrices(): `row` starts a piece, `vector` is even, and the offsets depend on the
     * lane. Only four of these differ by more than a constant, which keeps the unrolled loops out of registers. */
    __device__ const uint4 *address(int row, int row_offset, int vector, int vector_offset) const
    {
        return vectors + index(row, vector - vector % PIECE_VECTORS) +
               index(row_offset, vector % PIECE_VECTORS + vector_offset);
    }

    /* The 16 x 16 square at (16 * down, 16 * across), as the left operand of mma(). */
    __device__ uint4 left(int down, int across) const
    {
        return load_matrices(address(16 * down, lane_index() % 16, 2 * across, lane_index() / 16));
    }

    /* That square as the right operand of multiply(). */
    __device__ uint4 right(int down, int across) const
    {
        return load_matrices_transposed(address(16 * down, lane_index() % 16, 2 * across, lane_index() / 16));
    }

    /* Its transpose as the right operand of multiply(). */
    __device__ uint4 right_transposed(int down, int across) const
    {
        int lane = lane_index();
        return load_matrices(address(16 * down, lane / 16 * 8 + lane % 8, 2 * across, lane / 8 % 2));
    }

    /* Its transpose as a left operand. */
    __device__ uint4 left_transposed(int down, int across) const
    {
        int lane = lane_index();
        return load_matrices_transposed(address(16 * down, lane / 16 * 8 + lane % 8, 2 * across, lane / 8 % 2));
    }

    /* Undoes left(). */
    __device__ void set_square(int down, int across, uint4 square)
    {
        uint32_t pairs[] = {square.x, square.y, square.z, square.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            ((uint32_t *)address(16 * down + i % 2 * 8, lane_index() / 4, 2 * across, i / 2))[lane_index() % 4] =
                pairs[i];
    }

    /* Undoes left_transposed(), on Hopper. */
    __device__ void set_square_transposed(int down, int across, uint4 square)
    {
        int lane = lane_index();
        store_matrices_transposed(address(16 * down, lane / 16 * 8 + lane % 8, 2 * across, lane / 8 % 2), square);
    }

    /* For wgmma, in shared memory aligned to a piece. Adding an index() moves it. */
    __device__ uint64_t operand() const
    {
        return wgmma_operand(vectors, PIECE_BYTES, PIECE_ROWS * ROW_VECTORS * sizeof(uint4));
    }
};

/* Where element i of a lane's share of mma()'s result number n lies, in a row of such results. */
DEVICE int fragment_row(int i)
{
    return lane_index() / 4 + i / 2 * 8;
}

DEVICE int fragment_column(int n, int i)
{
    return 8 * n + lane_index() % 4 * 2 + i % 2;
}

/* Of a left operand. */
DEVICE uint4 transpose_square(uint4 a)
{
    return {transpose_matrix(a.x), transpose_matrix(a.z), transpose_matrix(a.y), transpose_matrix(a.w)};
}

/* Square number `square` of c += a * b, for 16 x 16 operands. */
template <typename T = bf16, int N>
DEVICE void multiply(float (&c)[N][4], int square, uint4 a, uint4 b)
{
    mma<T>(c[2 * square], a, b.x, b.y);
    mma<T>(c[2 * square + 1], a, b.z, b.w);
}

/* Square number `square` of a result, rounded to be the next product's left operand. */
template <typename T = bf16, int N>
DEVICE uint4 as_left(const float (&c)[N][4], int square)
{
    const float *low = c[2 * square], *high = c[2 * square + 1];
    return {pack<T>(low[0], low[1]), pack<T>(low[2], low[3]), pack<T>(high[0], high[1]), pack<T>(high[2], high[3])};
}

template <typename T = bf16, int N>
DEVICE void round_to_left(uint4 (&left)[N / 2], const float (&c)[N][4])
{
#pragma unroll
    for (int square = 0; square < N / 2; square++)
        left[square] = as_left<T>(c, square);
}

/* c[16, 8 * N] += rows [16 * down, + 16) of a, times the transpose of b's first 8 * N rows. */
template <int N, int A_ROWS, int B_ROWS, int COLUMNS>
DEVICE void dot_rows(float (&c)[N][4], const swizzled<A_ROWS, COLUMNS> &a, int down, const swizzled<B_ROWS, COLUMNS> &b)
{
#pragma unroll
    for (int depth = 0; depth < COLUMNS / MMA_DEPTH; depth++) {
        uint4 left = a.left(down, depth);
#pragma unroll
        for (int square = 0; square < N / 2; square++)
            multiply(c, square, left, b.right_transposed(square, depth));
    }
}

/* c[16, COLUMNS] += weights[16, ROWS] * b */
template <int ROWS, int COLUMNS, typename T>
DEVICE void combine_rows(float (&c)[COLUMNS / 8][4], const uint4 (&weights)[ROWS / MMA_DEPTH],
                         const swizzled<ROWS, COLUMNS, T> &b)
{
#pragma unroll
    for (int depth = 0; depth < ROWS / MMA_DEPTH; depth++)
#pragma unroll
        for (int square = 0; square < COLUMNS / 16; square++)
            multiply<T>(c, square, weights[depth], b.right(depth, square));
}

/* THREADS threads, of which this is number `thread`, start copying one object to shared memory. */
template <int THREADS, typename T>
DEVICE void copy_object_async(T *to, const T *from, int thread)
{
    constexpr int VECTORS = sizeof(T) / sizeof(uint4);
#pragma unroll
    for (int first = 0; first < VECTORS; first += THREADS)
        if (first + THREADS <= VECTORS || first + thread < VECTORS)
            copy_async((uint4 *)to + first + thread, (const uint4 *)from + first + thread);
}
