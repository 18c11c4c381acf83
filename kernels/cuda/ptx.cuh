/* Every line of inline PTX, behind a name. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <type_traits>

typedef __nv_bfloat16 bf16;

#define DEVICE static __device__ __forceinline__

DEVICE uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* threadIdx.x, read anew. What is computed from it stays inside its loop, and holds no register outside. */
DEVICE unsigned thread_index_here()
{
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

/* From sm_90 on, a kernel may start while the one before it still runs. Until await_previous_kernel() it may touch only
 * what no other kernel of the step does: weights, the batch, its own layer's cache. Some block of it must call that.
 * The exception is a kernel that is admitted only after the one before it has waited and fenced: once it has passed
 * sync_cluster(), which empties L1, it may read what that one could, and what await_flag() vouches for. */
DEVICE void await_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The next kernel starts once every block has called this or ended. */
DEVICE void admit_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* For a kernel that runs beside this one. It vouches for the stores of this thread, and of those it has synced with. */
DEVICE void raise_flag(int *flag)
{
    asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(flag) : "memory");
}

DEVICE void prefetch_to_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* For data that is read once. L2 fetches the whole line, so that a later load of the rest need not wait for memory. */
DEVICE uint4 load_with_its_line(const uint4 *from)
{
    uint4 v;
    asm volatile("ld.global.cs.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

/* 16 bytes to shared memory, past L1. Where not `valid` it writes zeros and reads nothing. */
DEVICE void copy_async(void *to, const void *from, bool valid = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

/* The same, and L2 fetches the 256 bytes around them. */
DEVICE void copy_async_with_neighbours(void *to, const void *from)
{
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void copy_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's committed groups are unfinished. */
template <int PENDING>
DEVICE void copy_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void copy_wait_all()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void barrier_init(uint64_t *barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(uint64_t *barrier)
{
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

/* Arrives once this thread's copy_async() calls so far have landed. */
DEVICE void barrier_arrive_after_copies(uint64_t *barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define BARRIER_POLL "try_wait"
#else
#define BARRIER_POLL "test_wait"
#endif

/* Waits until the barrier has completed phase number `phase`, counted from 0. */
DEVICE void barrier_wait(uint64_t *barrier, int phase)
{
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier." BARRIER_POLL ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(shared_address(barrier)),
                 "r"(phase & 1)
                 : "memory");
}

/* Shows this thread's stores to shared memory to wgmma and the copy engine. */
DEVICE void fence_async_proxy()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* Barrier 0 is __syncthreads(). */
DEVICE void sync_named(int barrier, int threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE float fast_exp2(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float fast_reciprocal(float x)
{
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Digit i of `choice` names byte i among those of `low` and `high`. With 8 added, that byte's sign fills it. */
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choice)
{
    uint32_t word;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(choice));
    return word;
}

/* word & mask | set, which the compiler would make two instructions of. */
DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t set)
{
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(set));
    return word;
}

/* These three take pairs of BF16, and keep subnormal values. */
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b)
{
    __nv_bfloat162 product = __hmul2(*(__nv_bfloat162 *)&a, *(__nv_bfloat162 *)&b);
    return *(uint32_t *)&product;
}

DEVICE uint32_t add_pairs(uint32_t a, uint32_t b)
{
    __nv_bfloat162 sum = __hadd2(*(__nv_bfloat162 *)&a, *(__nv_bfloat162 *)&b);
    return *(uint32_t *)&sum;
}

DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c)
{
    __nv_bfloat162 sum = __hfma2(*(__nv_bfloat162 *)&a, *(__nv_bfloat162 *)&b, *(__nv_bfloat162 *)&c);
    return *(uint32_t *)&sum;
}

/* These two cost nothing as an operand of those. */
DEVICE uint32_t low_twice(uint32_t pair)
{
    __nv_bfloat162 twice = __low2bfloat162(*(__nv_bfloat162 *)&pair);
    return *(uint32_t *)&twice;
}

DEVICE uint32_t high_twice(uint32_t pair)
{
    __nv_bfloat162 twice = __high2bfloat162(*(__nv_bfloat162 *)&pair);
    return *(uint32_t *)&twice;
}

/* Four 8x8 BF16 matrices; lane l names row l % 8 of matrix l / 8. */
DEVICE uint4 load_matrices(const void *row)
{
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

DEVICE uint4 load_matrices_transposed(const void *row)
{
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

/* An 8x8 BF16 matrix of which lane l holds columns 2 * (l % 4) and the next, of row l / 4. */
DEVICE uint32_t transpose_matrix(uint32_t pair)
{
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* c[16, 8] += a[16, 16] * b[16, 8]. Lane l holds, in c, columns 2 * (l % 4) and the next of rows l / 4 and l / 4 + 8.
 */
template <typename T = bf16>
DEVICE void mma(float (&c)[4], uint4 a, uint32_t b_low, uint32_t b_high)
{
#define MMA(type)                                                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "   \
        "{%0, %1, %2, %3};"                                                                                            \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                               \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))
    if constexpr (std::is_same_v<T, half>)
        MMA("f16");
    else
        MMA("bf16");
#undef MMA
}

/* The rest is for Hopper kernels. Other builds have them too, but never launch them. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool BUILD_HAS_HOPPER = true;
#define HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool BUILD_HAS_HOPPER = false;
#define HOPPER_ASM(...) __trap()
#endif

/* Arrives at the barrier, whose phase then also waits for copy_bulk() to land this many bytes. */
DEVICE void barrier_expect(uint64_t *barrier, int bytes)
{
    HOPPER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/* How readily L2 gives up what a copy reads. Weights leave first, so that activations, norms and code stay. */
DEVICE uint64_t read_once()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

DEVICE uint64_t read_again()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

DEVICE void copy_bulk(void *to, const void *from, int bytes, uint64_t *barrier, uint64_t policy = read_again())
{
    HOPPER_ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
               : "memory");
}

/* For a whole warp. After it, its copy_bulk() sees what raise_flag() vouched for. */
DEVICE void await_flag(const int *flag)
{
    for (int raised = 0; !__all_sync(0xffffffff, raised);)
        HOPPER_ASM("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
    HOPPER_ASM("fence.proxy.async.global;" ::: "memory");
}

DEVICE void prefetch_bulk_to_l2(const void *from, int bytes, uint64_t policy)
{
    HOPPER_ASM("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy));
}

/* `map` is from tensor_map(). The box starts at `corner`: a column, a row and a layer. */
DEVICE void copy_box(void *to, const void *map, int3 corner, uint64_t *barrier, uint64_t policy)
{
    HOPPER_ASM("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
               "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(barrier)), "l"(policy)
               : "memory");
}

/* To the same place and barrier in each of the cluster's `blocks`. */
DEVICE void copy_box_to_cluster(void *to, const void *map, int3 corner, uint64_t *barrier, int blocks)
{
    HOPPER_ASM("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
               "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(barrier)),
               "h"((uint16_t)((1 << blocks) - 1))
               : "memory");
}

DEVICE void store_box(const void *map, int3 corner, const void *from)
{
    HOPPER_ASM("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
               "cp.async.bulk.commit_group;" ::"l"(map),
               "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(from))
               : "memory");
}

/* Until this thread's store_box() calls have no more use for shared memory. */
DEVICE void store_box_await_reads()
{
    HOPPER_ASM("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Undoes load_matrices_transposed(). */
DEVICE void store_matrices_transposed(const void *row, uint4 m)
{
    HOPPER_ASM("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

DEVICE void prefetch_map(const void *map)
{
    HOPPER_ASM("prefetch.tensormap [%0];" ::"l"(map));
}

/* __syncthreads() for all the blocks of a cluster. */
DEVICE void sync_cluster()
{
    HOPPER_ASM("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/* A block may not end while another reads its shared memory. This waits for no stores. */
DEVICE void outlast_cluster_reads()
{
    HOPPER_ASM("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/* From the same place in the shared memory of one of the cluster's blocks. */
DEVICE float4 load_from_cluster(const float *place, int block)
{
    float4 x = {};
    HOPPER_ASM("{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5;\n"
               "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
               : "r"(shared_address(place)), "r"(block));
    return x;
}

/* Likewise, at its barrier. */
DEVICE void barrier_arrive_in_cluster(uint64_t *barrier, int block)
{
    HOPPER_ASM("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(barrier)),
               "r"(block)
               : "memory");
}

/* Likewise, a store that its barrier counts as it does the bytes of copy_bulk(). */
DEVICE void send_in_cluster(float (&place)[4], const float (&x)[4], uint64_t *barrier, int block)
{
    HOPPER_ASM(
        "{ .reg .b32 there, counter; mapa.shared::cluster.u32 there, %0, %2;\n"
        "mapa.shared::cluster.u32 counter, %1, %2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [there], {%3, %4, %5, %6}, [counter]; }" ::"r"(
            shared_address(place)),
        "r"(shared_address(barrier)), "r"(block), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
        : "memory");
}

/* True in one lane of a whole warp. Unlike a test of the lane's index, it lets the compiler use uniform registers. */
DEVICE bool elect_one_lane()
{
    int elected = 0;
    HOPPER_ASM("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
    return elected;
}

template <int COUNT>
DEVICE void registers_give_up()
{
    HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void registers_claim()
{
    HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* An operand in shared memory, made of swizzled 8 x 64 pieces: see tile.cuh. */
DEVICE uint64_t wgmma_operand(const void *start, int bytes_to_next_columns, int bytes_to_next_rows)
{
    const uint64_t swizzle_128_bytes = 1ULL << 62;
    return (shared_address(start) & 0x3ffff) >> 4 | (uint64_t)(bytes_to_next_columns >> 4) << 16 |
           (uint64_t)(bytes_to_next_rows >> 4) << 32 | swizzle_128_bytes;
}

DEVICE void wgmma_begin()
{
    HOPPER_ASM("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit()
{
    HOPPER_ASM("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE void wgmma_wait()
{
    HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of accumulators across wgmma_begin() or wgmma_wait(). */
template <int N>
DEVICE void wgmma_pin(float (&c)[N][4])
{
#pragma unroll
    for (int n = 0; n < N; n++)
        asm volatile("" : "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])::"memory");
}

#define ACCUMULATORS_4(c, n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define ACCUMULATORS_16(c, n)                                                                                          \
    ACCUMULATORS_4(c, n), ACCUMULATORS_4(c, n + 1), ACCUMULATORS_4(c, n + 2), ACCUMULATORS_4(c, n + 3)
#define ACCUMULATORS_32(c, n) ACCUMULATORS_16(c, n), ACCUMULATORS_16(c, n + 4)
#define OPERANDS_0_TO_7 "%0, %1, %2, %3, %4, %5, %6, %7"
#define OPERANDS_0_TO_15 OPERANDS_0_TO_7 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OPERANDS_0_TO_31                                                                                               \
    OPERANDS_0_TO_15 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_32_TO_63                                                                                              \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, "   \
    "%54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS_64_TO_127                                                                                             \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, "   \
    "%86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, " \
    "%107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, "     \
    "%125, %126, %127"

/* c[64, 8 * N] = a[64, 16] * b[8 * N, 16]^T, plus c if `accumulate`. Each of four warps holds 16 rows, as mma() would.
 */
template <int N>
DEVICE void wgmma_dot(float (&c)[N][4], uint64_t a, uint64_t b, bool accumulate)
{
#define WGMMA_DOT(columns, sums, a_and_b, flag, ...)                                                                   \
    HOPPER_ASM("{ .reg .pred keep; setp.ne.b32 keep, " flag ", 0;\n"                                                   \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" sums "}, " a_and_b                   \
               ", keep, 1, 1, 0, 0; }"                                                                                 \
               : __VA_ARGS__                                                                                           \
               : "l"(a), "l"(b), "r"((int)accumulate))
    static_assert(N == 2 || N == 4 || N == 8 || N == 16);
    if constexpr (N == 2)
        WGMMA_DOT(16, OPERANDS_0_TO_7, "%8, %9", "%10", ACCUMULATORS_4(c, 0), ACCUMULATORS_4(c, 1));
    else if constexpr (N == 4)
        WGMMA_DOT(32, OPERANDS_0_TO_15, "%16, %17", "%18", ACCUMULATORS_16(c, 0));
    else if constexpr (N == 8)
        WGMMA_DOT(64, OPERANDS_0_TO_31, "%32, %33", "%34", ACCUMULATORS_32(c, 0));
    else
        WGMMA_DOT(128, OPERANDS_0_TO_31 ", " OPERANDS_32_TO_63, "%64, %65", "%66", ACCUMULATORS_32(c, 0),
                  ACCUMULATORS_32(c, 8));
#undef WGMMA_DOT
}

/* The same with a in registers. */
template <int N>
DEVICE void wgmma_dot(float (&c)[N][4], uint4 a, uint64_t b, bool accumulate)
{
#define WGMMA_DOT(columns, sums, a_and_b, flag, ...)                                                                   \
    HOPPER_ASM("{ .reg .pred keep; setp.ne.b32 keep, " flag ", 0;\n"                                                   \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" sums "}, " a_and_b                   \
               ", keep, 1, 1, 0; }"                                                                                    \
               : __VA_ARGS__                                                                                           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)accumulate))
    static_assert(N == 4 || N == 8 || N == 16);
    if constexpr (N == 4)
        WGMMA_DOT(32, OPERANDS_0_TO_15, "{%16, %17, %18, %19}, %20", "%21", ACCUMULATORS_16(c, 0));
    else if constexpr (N == 8)
        WGMMA_DOT(64, OPERANDS_0_TO_31, "{%32, %33, %34, %35}, %36", "%37", ACCUMULATORS_32(c, 0));
    else
        WGMMA_DOT(128, OPERANDS_0_TO_31 ", " OPERANDS_32_TO_63, "{%64, %65, %66, %67}, %68", "%69",
                  ACCUMULATORS_32(c, 0), ACCUMULATORS_32(c, 8));
#undef WGMMA_DOT
}

/* c[64, 128] = a[64, 32] * b[128, 32]^T in E4M3, plus c if `accumulate`. */
DEVICE void wgmma_dot_fp8(float (&c)[16][4], uint64_t a, uint64_t b, bool accumulate)
{
    HOPPER_ASM("{ .reg .pred keep; setp.ne.b32 keep, %66, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" OPERANDS_0_TO_31 ", " OPERANDS_32_TO_63
               "}, %64, %65, keep, 1, 1; }"
               : ACCUMULATORS_32(c, 0), ACCUMULATORS_32(c, 8)
               : "l"(a), "l"(b), "r"((int)accumulate));
}

/* c[64, 64] = a[64, 16] * b[16, 64] in FP16, plus c if `accumulate`. */
DEVICE void wgmma_combine_half(float (&c)[8][4], uint4 a, uint64_t b, bool accumulate)
{
    HOPPER_ASM("{ .reg .pred keep; setp.ne.b32 keep, %37, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" OPERANDS_0_TO_31
               "}, {%32, %33, %34, %35}, %36, keep, 1, 1, 1; }"
               : ACCUMULATORS_32(c, 0)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)accumulate));
}

/* c[64, 128] += a[64, 16] * b[16, 128] */
DEVICE void wgmma_combine(float (&c)[16][4], uint4 a, uint64_t b)
{
    HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" OPERANDS_0_TO_31 ", " OPERANDS_32_TO_63
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
               : ACCUMULATORS_32(c, 0), ACCUMULATORS_32(c, 8)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

/* c[64, 256] += a[64, 16] * b[16, 256] */
DEVICE void wgmma_combine(float (&c)[32][4], uint4 a, uint64_t b)
{
    HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" OPERANDS_0_TO_31 ", " OPERANDS_32_TO_63
               ", " OPERANDS_64_TO_127 "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
               : ACCUMULATORS_32(c, 0), ACCUMULATORS_32(c, 8), ACCUMULATORS_32(c, 16), ACCUMULATORS_32(c, 24)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}
