// The weights that a kernel brings into the L2 cache for a later one.
#pragma once

#include "ptx/mma.cuh"

// From gpu_weight_prefetch.
struct WeightPrefetch {
    const char *data;
    u64 size;
};

// Starts on this block's share. All its threads call it.
DEVICE void prefetch_by_lines(WeightPrefetch weights) {
    constexpr u64 BYTES = 64;
#pragma unroll 1
    for (u64 at = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * BYTES; at < weights.size;
         at += (u64)gridDim.x * blockDim.x * BYTES)
        prefetch_line(weights.data + at);
}
