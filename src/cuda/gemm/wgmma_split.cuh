// The main loop's step for true float32 in cuda/gemm/wgmma.cu. See primitives/split_float.cuh for the arithmetic.
//
// A comes from shared memory as float32, and is split in registers. The weights were split when they were packed.
#pragma once

#include "primitives/split_float.cuh"
#include "ptx/wgmma.cuh"

DEFINE_WGMMA(multiply_terms, TILE_N)

constexpr int SLICE_DEPTH = ROW_BYTES / 4, TERM_ROW_BYTES = ROW_BYTES / 2, TERM_BYTES = 8 * TERM_ROW_BYTES;

struct SplitSums {
    static constexpr int SLICE_FRAGMENTS = SLICE_DEPTH / 16, FRAGMENTS = SLICES_PER_STEP * SLICE_FRAGMENTS;
    static_assert(BLOCKS == 1 && FRAGMENTS <= 2, "no registers for more");
    float (&sums)[TILE_N / 2];
    float leading[TILE_N / 2] = {}; // of one step
    float lesser[TILE_N / 2] = {};  // of the whole tile: what is cut off these is too small to matter

    DEVICE SplitSums(float (&sums)[TILE_N / 2]) : sums(sums) {
        pin_registers(leading);
        pin_registers(lesser);
    }

    DEVICE void add(float (&scaled)[TILE_N / 2]) {
        pin_registers(scaled);
        UNROLLED_FOR (int i = 0; i < TILE_N / 2; i++)
            sums[i] = fmaf(scaled[i], SPLIT_UNSCALE, sums[i]);
    }

    // `a` is the warp's first row. Lesser products keep the tensor cores busy while the next fragment is split and
    // while the leading sums are added. It calls previous_ended() once the step before no longer reads its stage.
    template <int A_SLICE, int B_SLICE, typename Ended> DEVICE void multiply_step(u32 a, u32 b, Ended previous_ended) {
        const u32 lane = threadIdx.x % 32;
        const u64 weights = tile_descriptor<TERM_ROW_BYTES>(b, 16, 3 * TERM_BYTES);
        UNROLLED_FOR (int i = 0; i < FRAGMENTS; i++) {
            const int slice = i / SLICE_FRAGMENTS, depth = i % SLICE_FRAGMENTS * 16;
            if (i == FRAGMENTS - 1) {
                wgmma_wait<FRAGMENTS - 1>();
                previous_ended();
            }
            const u32 offset = lane % 16 * ROW_BYTES + lane / 16 * 16 + 4 * depth;
            SplitFragment fragment;
            load_split(fragment, a + slice * A_SLICE + swizzle<ROW_BYTES>(offset),
                       a + slice * A_SLICE + swizzle<ROW_BYTES>(offset + 32));
            pin_registers(fragment);
            const auto term = [&](int number) {
                return weights + (slice * B_SLICE + number * TERM_BYTES + 2 * depth) / 16;
            };
            wgmma_begin();
            multiply_terms<bf16>(leading, term_of(fragment, 0), term(0), i > 0);
            if (i == FRAGMENTS - 1)
                wgmma_commit();
            for_lesser_products(
                [&](int of_a, int of_b) { multiply_terms<bf16>(lesser, term_of(fragment, of_a), term(of_b), true); });
            wgmma_commit();
        }
        wgmma_wait<1>();
        add(leading);
    }

    DEVICE void finish() {
        wgmma_wait<0>();
        add(lesser);
    }
};

// A weight, from its terms as cuda/gemm/packing.c lays them out. `place` is its column's among the packed ones.
DEVICE float packed_weight(const char *slice, u32 place, u32 depth) {
    const u32 position = depth / 16 * 16 + depth % 8 * 2 + depth / 8 % 2;
    const char *first =
        slice + (u64)(place / 8) * 3 * TERM_BYTES + swizzle<TERM_ROW_BYTES>(place % 8 * TERM_ROW_BYTES + 2 * position);
    const auto term = [&](int number) { return *(const bf16 *)(first + number * TERM_BYTES); };
    const float sum = widen(term(2)) + widen(term(1)) + widen(term(0));
    return sum == sum ? sum / SPLIT_SCALE : __uint_as_float((u32)term(2).bits << 16 | term(1).bits);
}

DEVICE void redo_sums(const Args &args, float (&sums)[TILE_N / 2], u32 batch, MatrixRows<64> rows, u32 first_column) {
    constexpr u32 CHANNELS = SHAPE_K / TAPS, TAP_SLICES = (CHANNELS + SLICE_DEPTH - 1) / SLICE_DEPTH;
    constexpr u64 PITCH = (u64)PACKED_COLUMNS * B_ROW_BYTES;
    const char *weights = (const char *)args.ports[B_PORT] + (SHARED_WEIGHTS ? 0 : batch) * PITCH * TAPS * TAP_SLICES;
    redo_unless_finite(sums, [&](int place) {
        const Index row = rows.at(args, 0, place / 2 % 2);
        const u32 column = first_column + place / 4 * 8 + threadIdx.x % 4 * 2 + place % 2;
        float sum = 0, a;
#pragma unroll 1
        for (u32 depth = 0; row < SHAPE_M && depth < SHAPE_K && sum == sum; depth++) {
            const u32 channel = depth % CHANNELS, slice = depth / CHANNELS * TAP_SLICES + channel / SLICE_DEPTH;
            read_a(args, batch, row, depth, a);
            sum = fmaf(a, packed_weight(weights + slice * PITCH, column, channel % SLICE_DEPTH), sum);
        }
        return sum;
    });
}
