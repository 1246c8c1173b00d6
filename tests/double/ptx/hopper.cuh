// The twin of cuda/ptx/hopper.cuh. Loads land at once, which shows a slot that is refilled too early.
#pragma once

#include "ptx/mma.cuh"

DEVICE bool elected() {
    __syncwarp();
    return emulated->thread.x % EMULATED_WARP == 0;
}

DEVICE void publish_shared_writes() {}

// ---- Barriers ----

struct EmulatedBarrier {
    i64 bytes : 24;
    u64 pending : 16, arrivals : 16, parity : 1, mark : 7;
    static constexpr u32 INITIALISED = 0x2a;
};

inline EmulatedBarrier &emulated_barrier(u32 address) {
    require_aligned("a barrier's address", address, 8);
    EmulatedBarrier &barrier = *(EmulatedBarrier *)emulator_shared_pointer(address, 8);
    if (barrier.mark != EmulatedBarrier::INITIALISED)
        emulator_fail("the barrier at %#x is not initialised", address);
    return barrier;
}

inline void barrier_update(u32 address, u32 arrivals, int bytes) {
    EmulatedBarrier &barrier = emulated_barrier(address);
    if (arrivals > barrier.pending)
        emulator_fail("the barrier at %#x has too many arrivals", address);
    barrier.pending -= arrivals;
    barrier.bytes += bytes;
    if (barrier.pending == 0 && barrier.bytes == 0) {
        barrier.pending = barrier.arrivals;
        barrier.parity ^= 1;
    }
}

DEVICE u32 in_block(u32 address, u32 rank) { return emulator_peer_address(address, rank); }

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
    *(EmulatedBarrier *)emulator_shared_pointer(barrier, 8) = {0, arrivals, arrivals, 0, EmulatedBarrier::INITIALISED};
}
DEVICE void barrier_arrive(u32 barrier) { barrier_update(barrier, 1, 0); }
DEVICE void barrier_arrive_in_block(u32 barrier, u32 rank) { barrier_update(in_block(barrier, rank), 1, 0); }
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) { barrier_update(barrier, 1, (int)bytes); }

template <bool FROM_CLUSTER = false> DEVICE void barrier_wait(u32 barrier, u32 parity) {
    wait_until("an mbarrier", [&] { return emulated_barrier(barrier).parity != (parity & 1); });
}

// ---- Clusters ----

template <bool ORDERED = true> DEVICE void cluster_arrive() { emulator_cluster_arrive(); }
DEVICE void cluster_wait() { emulator_cluster_wait(); }

DEVICE void send_to_block(u32 to, u32 barrier, u32 a, u32 b, u32 c, u32 d) {
    const u32 words[] = {a, b, c, d};
    require_aligned("the destination of st.async", to, sizeof words);
    __builtin_memcpy(emulator_shared_pointer(to, sizeof words), words, sizeof words);
    barrier_update(barrier, 0, -(int)sizeof words);
}

DEVICE void store_in_block(u32 to, const float (&x)[4]) {
    require_aligned("the destination of st.shared::cluster", to, sizeof x);
    __builtin_memcpy(emulator_shared_pointer(to, sizeof x), x, sizeof x);
}

// ---- TMA ----

struct alignas(64) TensorMap {
    u64 opaque[16];
};

inline const EmulatedTensorMap &map_contents(const TensorMap &map, int kind, int rank) {
    const EmulatedTensorMap &contents = *(const EmulatedTensorMap *)&map;
    if (contents.kind != kind || contents.rank != rank)
        emulator_fail("a tensor map is not of the kind or the rank that the copy needs");
    return contents;
}

// Moves `count` elements along the innermost axis, from the tensor to the shared memory at `shared`.
inline void move_run(const EmulatedTensorMap &map, const i64 *at, int count, u32 shared) {
    const u32 size = map.strides[0], mask = map.swizzle ? map.swizzle / 16 - 1 : 0;
    bool inside = true;
    char *run = map.data;
    for (int axis = 1; axis < map.rank; axis++) {
        inside = inside && (u64)at[axis] < map.sizes[axis];
        run += at[axis] * (i64)map.strides[axis];
    }
    require_aligned("the offset in bytes of a box's first element", at[0] * size, 16);
    for (int i = 0; i < count; i++, shared += size) {
        void *element = emulator_shared_pointer(shared ^ (shared >> 7 & mask) << 4, size);
        const bool exists = inside && (u64)(at[0] + i) < map.sizes[0];
        if (exists)
            __builtin_memcpy(element, run + (at[0] + i) * size, size);
        else
            __builtin_memset(element, 0, size);
    }
}

// With a swizzle, a run takes its whole width in shared memory.
inline u32 run_pitch(const EmulatedTensorMap &map, int count) {
    return map.swizzle ? map.swizzle : count * map.strides[0];
}

// Returns the number of bytes.
inline int move_box(const EmulatedTensorMap &map, const int *corner, u32 shared) {
    require_aligned("a box's shared address", shared, 128);
    int runs = 1, counts[5];
    for (int axis = 1; axis < map.rank; axis++)
        runs *= counts[axis] = (map.box[axis] + map.steps[axis] - 1) / map.steps[axis];
    for (int run = 0; run < runs; run++) {
        i64 at[5] = {corner[0]};
        for (int axis = 1, rest = run; axis < map.rank; rest /= counts[axis++])
            at[axis] = corner[axis] + rest % counts[axis] * map.steps[axis];
        move_run(map, at, map.box[0], shared + run * run_pitch(map, map.box[0]));
    }
    return runs * map.box[0] * map.strides[0];
}

DEVICE void prefetch_map(const TensorMap &) {}

template <int RANK> DEVICE void tma_load(u32 to, const TensorMap &map, u32 barrier, const int (&at)[RANK]) {
    barrier_update(barrier, 0, -move_box(map_contents(map, EMULATED_TILED_MAP, RANK), at, to));
}

template <int RANK>
DEVICE void tma_load_im2col(u32 to, const TensorMap &opaque, u32 barrier, const int (&first)[RANK],
                            const u16 (&tap)[RANK - 2]) {
    const EmulatedTensorMap &map = map_contents(opaque, EMULATED_IM2COL_MAP, RANK);
    require_aligned("a box's shared address", to, 128);
    i64 window[RANK];
    for (int axis = 0; axis < RANK; axis++)
        window[axis] = first[axis];
    const auto beyond = [&](int axis) { return window[axis] >= (i64)map.sizes[axis] + map.upper[axis - 1]; };
    for (int axis = 1; axis < RANK - 1; axis++)
        if (window[axis] < map.lower[axis - 1] || beyond(axis) || tap[axis - 1] >= 1 << 16 / (RANK - 2))
            emulator_fail("an im2col load starts outside its bounding box, or its offset is too large");
    for (int pixel = 0; pixel < map.pixels; pixel++) {
        i64 at[RANK];
        for (int axis = 0; axis < RANK; axis++)
            at[axis] = window[axis] + (axis > 0 && axis < RANK - 1 ? tap[axis - 1] : 0);
        move_run(map, at, map.channels, to + pixel * run_pitch(map, map.channels));
        for (int axis = 1; window[axis] += map.steps[axis], axis < RANK - 1 && beyond(axis); axis++)
            window[axis] = map.lower[axis - 1];
    }
    barrier_update(barrier, 0, -(int)(map.pixels * map.channels * map.strides[0]));
}

template <int RECEIVERS = 1> DEVICE void bulk_load(u32 to, const void *from, u32 bytes, u32 barrier, u32 first = 0) {
    require_aligned("a bulk copy's address or size", to | (u64)from | bytes, 16);
    for (u32 rank = first; rank < first + RECEIVERS; rank++) {
        __builtin_memcpy(emulator_shared_pointer(RECEIVERS > 1 ? in_block(to, rank) : to, bytes), from, bytes);
        barrier_update(RECEIVERS > 1 ? in_block(barrier, rank) : barrier, 0, -(int)bytes);
    }
}

DEVICE void prefetch_to_l2(const void *from, u32 bytes) {
    require_aligned("a prefetch's address or size", (u64)from | bytes, 16);
    (void)((const volatile char *)from)[bytes - 1];
}
