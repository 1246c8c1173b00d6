// Stream-K for a convolution whose tiles leave out the taps that read only padding, and so have unequal steps.
//
// K runs over the window's outermost axis last, so the steps that a tile keeps are a range.
#pragma once

#include "gemm/stream_k.cuh"

struct StepRange {
    u32 begin, end;
    DEVICE u32 count() const { return end - begin; }
};

// For the rows from `first` to before `end`. There are at least FEWEST_STEPS, so that every block gets one.
DEVICE StepRange steps_with_data(const Args &args, u32 first, u32 end) {
    constexpr u32 TAP_SLICES = STEPS * SLICES_PER_STEP / OUTER_TAPS;
    const u32 top = first / (u32)OUTER_PITCH, bottom = (min(end, (u32)SHAPE_M) - 1) / (u32)OUTER_PITCH;
    if (top / (u32)OUTER_OUTPUTS != bottom / (u32)OUTER_OUTPUTS)
        return {0, STEPS};
    const auto window_start = [&](u32 line) { return (i64)(line % (u32)OUTER_OUTPUTS) * OUTER_STRIDE - OUTER_BEFORE; };
    const auto taps_within = [](i64 pixels) {
        return divide_up<u32>(min(max(pixels, (i64)0), (i64)OUTER_TAPS * OUTER_DILATION), OUTER_DILATION);
    };
    const u32 begin = min(taps_within(-window_start(bottom)) * TAP_SLICES / SLICES_PER_STEP, (u32)STEPS - FEWEST_STEPS);
    return {begin, max(divide_up<u32>(taps_within(OUTER_SIZE - window_start(top)) * TAP_SLICES, SLICES_PER_STEP),
                       begin + FEWEST_STEPS)};
}

// As Shares, but all tiles are streamed, and each has order.steps(tile). A whole warp constructs it.
template <typename Order> struct UnevenShares {
    const Order order;
    const u32 tiles, worker, workers;
    u32 total = 0;
    u32 last_tile = 0, last_tile_at = 0; // where the worker's run ends

    DEVICE UnevenShares(Order order, u32 tiles, u32 worker, u32 workers)
        : order(order), tiles(tiles), worker(worker), workers(workers) {
        const u32 lane = threadIdx.x % 32;
        const auto count = [&](u32 tile) { return tile < tiles ? order.steps(tile).count() : 0; };
        for (u32 base = 0; base < tiles; base += 32)
            total += __reduce_add_sync(~0U, count(base + lane));
        const u32 end = start_of(worker + 1);
        for (u32 base = 0, before = 0; before < end; base += 32) {
            const u32 own = count(base + lane);
            u32 through = own;
            UNROLLED_FOR (u32 distance = 1; distance < 32; distance *= 2) {
                const u32 earlier = __shfl_up_sync(~0U, through, distance);
                through += lane >= distance ? earlier : 0;
            }
            const bool is_passed = before + through < end;
            last_tile += __popc(__ballot_sync(~0U, is_passed));
            last_tile_at += __reduce_add_sync(~0U, is_passed ? own : 0);
            before += __shfl_sync(~0U, through, 31);
        }
    }

    DEVICE u32 start_of(u32 other) const { return (u64)other * total / workers; }

    // The worker's part of a tile whose steps start `at` that place among all.
    DEVICE Share of_tile(u32 tile, StepRange steps, u32 at) const {
        return {tile, steps.begin + max(start_of(worker), at) - at,
                steps.begin + min(start_of(worker + 1) - at, steps.count()), at, steps.end};
    }
    DEVICE Share first() const { return of_tile(last_tile, order.steps(last_tile), last_tile_at); }
    DEVICE Share after(Share share, u32 = 1) const {
        if (share.tile_at <= start_of(worker))
            return {tiles};
        const StepRange steps = order.steps(share.tile - 1);
        return of_tile(share.tile - 1, steps, share.tile_at - steps.count());
    }
};
