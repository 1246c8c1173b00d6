// Barriers in shared memory, the tensor copy engine (TMA) and clusters: sm_90 and later.
#pragma once

#include "ptx/mma.cuh"

// True in one lane of a converged warp, always the same one.
DEVICE bool elected() {
    u32 yes;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(yes));
    return yes;
}

// Each thread that wrote shared memory calls this before the barrier after which TMA or wgmma read it.
DEVICE void publish_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Clusters ----

// The same place in the shared memory of another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// The halves of a barrier among all the threads of the cluster that have not ended. Unless ORDERED, it orders nothing
// but barrier_init, and is cheaper.
template <bool ORDERED = true> DEVICE void cluster_arrive() {
    if constexpr (ORDERED)
        asm volatile("barrier.cluster.arrive;" ::: "memory");
    else
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes 16 bytes to another block, and counts them on a barrier of that block. Both addresses come from in_block.
DEVICE void send_to_block(u32 to, u32 barrier, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to),
                 "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
}

// The same without a barrier. The next ordered barrier of the cluster makes it visible.
DEVICE void store_in_block(u32 to, const float (&x)[4]) {
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]),
                 "f"(x[3])
                 : "memory");
}

// ---- Barriers of 8 bytes. A phase ends when all arrivals and all announced bytes have come. ----

// The barrier can be used after the next barrier of the block or of the cluster.
DEVICE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(barrier),
                 "r"(arrivals)
                 : "memory");
}
DEVICE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_in_block(u32 barrier, u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the phase of this parity to end; on a new barrier, parity 1 counts as ended. FROM_CLUSTER is for data that
// other blocks wrote. It traps after 2^26 polls, so call pdl_wait() first: the previous kernel may be slow.
// A clock would not do, since it runs on during another process's turn, and differs between multiprocessors.
template <bool FROM_CLUSTER = false> DEVICE void barrier_wait(u32 barrier, u32 parity) {
#define BARRIER_WAIT(scope)                                                                               \
    asm volatile("{ .reg .pred p; .reg .u32 polls;\n"                                                     \
                 "mbarrier.try_wait.parity.acquire." scope ".shared::cta.b64 p, [%0], %1; @p bra DONE;\n" \
                 "mov.u32 polls, 0;\n"                                                                    \
                 "AGAIN:\n"                                                                               \
                 "mbarrier.try_wait.parity.acquire." scope ".shared::cta.b64 p, [%0], %1; @p bra DONE;\n" \
                 "add.u32 polls, polls, 1; setp.lt.u32 p, polls, 0x4000000;\n"                            \
                 "@p bra AGAIN; trap;\n"                                                                  \
                 "DONE: }" ::"r"(barrier),                                                                \
                 "r"(parity)                                                                              \
                 : "memory")
    if constexpr (FROM_CLUSTER)
        BARRIER_WAIT("cluster");
    else
        BARRIER_WAIT("cta");
#undef BARRIER_WAIT
}

// ---- TMA. One thread issues a copy. Coordinates run innermost first, and shared addresses are multiples of 128.
// What lies outside the tensor loads as zeros, and still counts as bytes. ----

// A GRID_CONSTANT parameter, from gpu_tiled_map or gpu_im2col_map.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE void prefetch_map(const TensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// clang-format off
// Every rank names all five coordinates as operands, and uses its own.
#define COORDINATES "r"(at[0]), "r"(at[1]), "r"(at[2 % RANK]), "r"(at[3 % RANK]), "r"(at[4 % RANK])

template <int RANK> DEVICE void tma_load(u32 to, const TensorMap &map, u32 barrier, const int (&at)[RANK]) {
#define COPY(rank, list)                                                                                  \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes "     \
                 "[%5], [%6, " list "], [%7];" :: COORDINATES, "r"(to), "l"(&map), "r"(barrier) : "memory")
    if constexpr (RANK == 2) COPY("2d", "{%0, %1}");
    else if constexpr (RANK == 3) COPY("3d", "{%0, %1, %2}");
    else if constexpr (RANK == 4) COPY("4d", "{%0, %1, %2, %3}");
    else COPY("5d", "{%0, %1, %2, %3, %4}");
#undef COPY
}

// `at` is the channel, the first pixel of the first window (negative in the padding) and the image. TMA walks on from
// there across rows and images, and adds `tap` to every pixel.
template <int RANK>
DEVICE void tma_load_im2col(u32 to, const TensorMap &map, u32 barrier, const int (&at)[RANK], const u16 (&tap)[RANK - 2]) {
#define COPY(rank, list, offsets)                                                                             \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes "  \
                 "[%5], [%6, " list "], [%7], " offsets ";" :: COORDINATES, "r"(to), "l"(&map), "r"(barrier), \
                 "h"(tap[0]), "h"(tap[1 % (RANK - 2)]), "h"(tap[2 % (RANK - 2)]) : "memory")
    if constexpr (RANK == 3) COPY("3d", "{%0, %1, %2}", "{%8}");
    else if constexpr (RANK == 4) COPY("4d", "{%0, %1, %2, %3}", "{%8, %9}");
    else COPY("5d", "{%0, %1, %2, %3, %4}", "{%8, %9, %10}");
#undef COPY
}

#undef COORDINATES
// clang-format on

// Plain runs of bytes: both addresses and the size are multiples of 16. It writes to the same place, and signals the
// same barrier, in RECEIVERS blocks of a cluster, from the rank `first` on.
template <int RECEIVERS = 1> DEVICE void bulk_load(u32 to, const void *from, u32 bytes, u32 barrier, u32 first = 0) {
#define COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    if constexpr (RECEIVERS == 1)
        asm volatile(COPY " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
    else
        asm volatile(COPY ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes),
                     "r"(barrier), "h"((u16)(((1 << RECEIVERS) - 1) << first))
                     : "memory");
#undef COPY
}
DEVICE void prefetch_to_l2(const void *from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
