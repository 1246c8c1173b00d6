// What the producers of the wgmma GEMM kernels share.
#pragma once

#include "gemm/weight_prefetch.cuh"
#include "primitives/pipeline.cuh"
#include "ptx/wgmma.cuh"

// The block's first four warps share the work: a warp's lanes could only take turns.
template <u32 COUNT> DEVICE void init_barriers(u32 first, u32 arrivals, u32 warp) {
    if (warp < 4 && elected()) {
        UNROLLED_FOR (u32 i = 0; i < COUNT; i += 4) {
            if (i + warp < COUNT)
                barrier_init(first + 8 * (i + warp), arrivals);
        }
    }
}

// Source comes from tma_define.
template <typename Source>
DEVICE void load_slice(const Args &args, const TensorMap &map, u32 batch, int line, u32 slice, u32 to, u32 barrier) {
    int at[Source::RANK];
    u16 tap[Source::IM2COL ? Source::RANK - 2 : 1];
    Source::locate(args, batch, line, slice, at, tap);
    if constexpr (Source::IM2COL)
        tma_load_im2col(to, map, barrier, at, tap);
    else
        tma_load(to, map, barrier, at);
}

// Starts to bring this block's share into the L2 cache. One thread calls it.
DEVICE void prefetch_in_bulk(WeightPrefetch weights) {
    constexpr u32 PIECE_BYTES = 4096;
    for (u32 at = blockIdx.x * PIECE_BYTES; at < weights.size; at += gridDim.x * PIECE_BYTES)
        prefetch_to_l2(weights.data + at, min(PIECE_BYTES, (u32)weights.size - at));
}
