// Combining one value from each of the ROW_THREADS threads that stage a row: one warp, or several in a row.
#pragma once

// Every thread of the row gets the same result. Each use needs its own SITE.
template <int SITE, typename Combine> DEVICE float across_row(float value, Combine combine) {
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
    if constexpr (ROW_THREADS > 32) {
        // A block with rows this wide stages all its rows at once, so nothing here is written twice.
        __shared__ float parts[N_WARPS * K_WARPS];
        if (threadIdx.x % 32 == 0)
            parts[threadIdx.x / 32] = value;
        __syncthreads();
        const float *const own = parts + threadIdx.x / ROW_THREADS * (ROW_THREADS / 32);
        value = own[0];
        UNROLLED_FOR (int i = 1; i < ROW_THREADS / 32; i++)
            value = combine(value, own[i]);
    }
    return value;
}
