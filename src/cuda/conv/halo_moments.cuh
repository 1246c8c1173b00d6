// The statistics of a norm, gathered from a convolution's results while those are in registers.
//
// Each warp leaves a record of Moments in the workspace for each PART of its columns, and a second kernel merges them.
// The workspace is [images, parts, tiles of an image, warps], so a group's records are one run.
#pragma once

#include "reduce/moments.cuh"

// A thread's results as they were stored, so that the statistics are of just what the norm will read.
template <int ROW_BLOCKS> struct HeldResults {
    static constexpr int RUN = 8, RUNS = TILE_N / (4 * RUN), RUN_PARTS = RUN / PART;
    Packed<Held, RUN> runs[ROW_BLOCKS][2][RUNS] = {};

    // As Epilogue::run takes it.
    DEVICE char *place(u32 row, u32 column) {
        row -= threadIdx.x % 32 / 4;
        return (char *)&runs[row / 16][row / 8 % 2][(column - threadIdx.x % 4 * RUN) / (4 * RUN)];
    }

    static DEVICE float sum_of_rows(float x) {
        UNROLLED_FOR (int distance = 4; distance < 32; distance *= 2)
            x += __shfl_xor_sync(~0U, x, distance);
        return x;
    }

    // `records` is the warp's for the image's first part, and those of the next lie `pitch` further on.
    template <typename Rows>
    DEVICE void leave(const Args &args, Rows rows, int first_column, Moments *records, i64 pitch) const {
        float count = 0;
        UNROLLED_FOR (int i = 0; i < 2 * ROW_BLOCKS; i++)
            count += rows.has(args, i / 2, i % 2) ? PART : 0;
        count = sum_of_rows(count);
        const float per_value = 1 / fmaxf(count, 1);
        UNROLLED_FOR (int part = 0; part < RUNS * RUN_PARTS; part++) {
            const int run = part / RUN_PARTS, first = part % RUN_PARTS * PART;
            // Squares are taken about one of the values, so that few digits cancel.
            float center = __shfl_sync(~0U, runs[0][0][run][first], threadIdx.x % 4), sum = 0, squares = 0;
            center = center - center == 0 ? center : 0;
            UNROLLED_FOR (int i = 0; i < 2 * ROW_BLOCKS * PART; i++) {
                const int row = i / PART;
                const float distance =
                    rows.has(args, row / 2, row % 2) ? runs[row / 2][row % 2][run][first + i % PART] - center : 0;
                sum += distance;
                squares = fmaf(distance, distance, squares);
            }
            sum = sum_of_rows(sum), squares = sum_of_rows(squares);
            const int column = first_column + (run * 4 + threadIdx.x % 4) * RUN + first;
            if (threadIdx.x % 32 / 4 == part % 8 && column < SHAPE_N)
                records[column / PART * pitch] = {count, fmaf(count, center, sum), fmaf(sum, per_value, center),
                                                  squares - sum * per_value * sum};
        }
    }
};

// A block for each group.
KERNEL(MERGE_THREADS) merge(GRID_CONSTANT Args args) {
    constexpr int WARPS = MERGE_THREADS / 32;
    __shared__ Moments of_warps[WARPS];
    const i64 count = (i64)GROUP_RECORDS, warp = threadIdx.x / 32, first = count * warp / WARPS;
    const Moments *records = (const Moments *)args.workspace + blockIdx.x * count + first;
    pdl_wait();
    pdl_trigger();
    const Moments own = merged<32>((int)(count * (warp + 1) / WARPS - first), [&](int i) { return records[i]; });
    if (threadIdx.x % 32 == 0)
        of_warps[warp] = own;
    __syncthreads();
    const Moments all = merged<32>(WARPS, [&](int i) { return of_warps[i]; });
    if (threadIdx.x == 0)
        store_group(args, blockIdx.x, &all);
}
