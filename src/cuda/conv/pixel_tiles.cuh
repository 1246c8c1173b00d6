// Works on a channels-last image: a thread takes WIDTH neighbouring channels of a small tile of pixels.
// With SUMS_PIXELS, each block also leaves the sum of its pixels in the workspace, as float [samples, PARTS, channels].
//
// From the prelude: CHANNEL_THREADS, PIXEL_THREADS, CHANNEL_BLOCKS, TILES, PARTS, EARLY_CONSTANTS and make_tile().
#pragma once

KERNEL(CHANNEL_THREADS *PIXEL_THREADS) pixel_tiles(GRID_CONSTANT Args args) {
    const int channel_thread = threadIdx.x % CHANNEL_THREADS, pixel_thread = threadIdx.x / CHANNEL_THREADS;
    const u32 channel_block = blockIdx.x % CHANNEL_BLOCKS, part_of_batch = blockIdx.x / CHANNEL_BLOCKS;
    const Index sample = part_of_batch / (u32)PARTS,
                tile = (Index)(part_of_batch % (u32)PARTS) * PIXEL_THREADS + pixel_thread;

    if (!EARLY_CONSTANTS)
        pdl_wait();
    // Threads past the end redo the last tile without storing it, since the others may wait for them.
    const auto finish = make_tile(args, sample, smaller(tile, TILES - 1),
                                  channel_block * CHANNEL_THREADS + channel_thread, tile < TILES);
    if (EARLY_CONSTANTS)
        pdl_wait();
    pdl_trigger();
    float sums[WIDTH];
    finish(sums);

#if SUMS_PIXELS
    // Two rounds keep the chains of additions short.
    constexpr int THREADS = CHANNEL_THREADS * PIXEL_THREADS, OWN = CHANNEL_THREADS * WIDTH;
    constexpr int ADDERS = THREADS < 2 * OWN ? 1 : THREADS / OWN;
    __shared__ __align__(16) float columns[PIXEL_THREADS][OWN];
    UNROLLED_FOR (int lane = 0; lane < WIDTH; lane++) {
        columns[pixel_thread][channel_thread * WIDTH + lane] = sums[lane];
    }
    __syncthreads();
    if (ADDERS > 1) {
        const int adder = threadIdx.x / OWN, channel = threadIdx.x % OWN;
        if (adder < ADDERS) {
            float sum = 0;
            UNROLLED_FOR (int row = 0; row < PIXEL_THREADS; row += ADDERS) {
                sum += row + adder < PIXEL_THREADS ? columns[row + adder][channel] : 0;
            }
            columns[adder][channel] = sum;
        }
        __syncthreads();
    }
    for (int channel = threadIdx.x; channel < OWN; channel += THREADS) {
        float sum = 0;
        UNROLLED_FOR (int row = 0; row < (ADDERS > 1 ? ADDERS : PIXEL_THREADS); row++) {
            sum += columns[row][channel];
        }
        ((float *)args.workspace)[(i64)blockIdx.x * OWN + channel] = sum;
    }
#endif
}
