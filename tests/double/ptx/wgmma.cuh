// The twin of cuda/ptx/wgmma.cuh.
#pragma once

#include "ptx/mma.cuh"

// One thread's part in one instruction.
struct WarpgroupProduct {
    EmulatedCombine combine;
    void *d;
    u64 a, b;
    u32 fragment[4];
    bool a_in_registers, accumulate;
    void run() { emulator_warpgroup_collective(this, combine); }
};

// Reads an operand's rows from shared memory, by the canonical layouts of the PTX manual.
template <typename T, bool TRANSPOSED> inline void read_tile(OperandRow<T> *rows, int count, u64 descriptor) {
    const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
    const u32 stride = (descriptor >> 32 & 0x3fff) << 4, width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
    const u32 window = shared_address(emulated->dynamic_shared) & ~0x3ffffU;
    constexpr u32 UNIT_BYTES = TRANSPOSED ? sizeof(T) : 16;
    for (int row = 0; row < count; row++)
        for (u32 byte = 0; byte < 32; byte += UNIT_BYTES) {
            const u32 k = byte / sizeof(T), across = row * sizeof(T);
            u32 at = start;
            if (!TRANSPOSED)
                at += row / 8 * stride + row % 8 * width + (width == 16 ? byte / 16 * leading : byte);
            else if (width == 16)
                at += across / 16 * stride + across % 16 + k / 8 * leading + k % 8 * 16;
            else
                at += across / width * leading + across % width + k / 8 * stride + k % 8 * width;
            at ^= (at >> 7 & (width / 16 - 1)) << 4;
            rows[row].set(byte, emulator_shared_pointer(window + at, UNIT_BYTES), UNIT_BYTES);
        }
}

template <typename T, bool TRANSPOSE_B, typename Sum, int N>
inline void combine_wgmma(WarpgroupProduct *const *threads) {
    OperandRow<T> a[64];
    OperandRow<typename RightOperand<T>::Type> b[N];
    read_tile<typename RightOperand<T>::Type, TRANSPOSE_B>(b, N, threads[0]->b);
    if (threads[0]->a_in_registers)
        for (int i = 0; i < EMULATED_WARPGROUP; i++)
            set_from_fragment(a + i / EMULATED_WARP * 16, i % EMULATED_WARP, threads[i]->fragment);
    else
        read_tile<T, false>(a, 64, threads[0]->a);
    for (int i = 0; i < EMULATED_WARPGROUP; i++) {
        Sum *d = (Sum *)threads[i]->d;
        if (threads[i]->a != threads[0]->a || threads[i]->b != threads[0]->b)
            emulator_fail("the threads of a warpgroup gave different descriptors");
        if (!threads[i]->accumulate)
            __builtin_memset(d, 0, N / 2 * sizeof(Sum));
        for (int group = 0; group < N / 8; group++)
            add_product(d + 4 * group, i % EMULATED_WARP, a + i / EMULATED_WARP * 16, b + 8 * group);
    }
}

DEVICE void wgmma_begin() {}
DEVICE void wgmma_commit() { deferred<WarpgroupProduct>(DEFERRED_PRODUCTS).commit(); }
template <int PENDING> DEVICE void wgmma_wait() {
    deferred<WarpgroupProduct>(DEFERRED_PRODUCTS).finish_all_but(PENDING);
}
template <typename T, int COUNT> DEVICE void pin_registers(T (&)[COUNT]) {}
template <int COUNT> DEVICE void shrink_registers() {}
template <int COUNT> DEVICE void grow_registers() {}

template <typename T, bool TRANSPOSE_B, int N, typename Sum> inline void issue_wgmma(Sum *d, WarpgroupProduct product) {
    product.combine = combine_records<WarpgroupProduct, combine_wgmma<T, TRANSPOSE_B, Sum, N>>;
    product.d = d;
    deferred<WarpgroupProduct>(DEFERRED_PRODUCTS).add(product);
}

#define DEFINE_WGMMA(name, N)                                                                                    \
    template <typename T, bool TRANSPOSE_B = false, typename Sum>                                                \
    DEVICE void name(Sum(&d)[N / 2], u64 a, u64 b, bool accumulate) {                                            \
        issue_wgmma<T, TRANSPOSE_B, N>(d, {nullptr, nullptr, a, b, {}, false, accumulate});                      \
    }                                                                                                            \
    template <typename T, bool TRANSPOSE_B = false, typename Sum>                                                \
    DEVICE void name(Sum(&d)[N / 2], const u32(&a)[4], u64 b, bool accumulate) {                                 \
        issue_wgmma<T, TRANSPOSE_B, N>(d, {nullptr, nullptr, 0, b, {a[0], a[1], a[2], a[3]}, true, accumulate}); \
    }
