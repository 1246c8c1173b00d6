// Stream-K: where whole tiles would leave multiprocessors idle, all blocks take equal runs of the first tiles' steps.
//
// A block works through its run backwards. If that ends inside a tile, it leaves those sums in the workspace first. The
// block with the tile's last step adds them in a fixed order. So a block only waits for ones that start before it.
//
// The workspace may hold anything. Sums are announced by a random token, which their reader takes away again.
#pragma once

#include "ptx/counters.cuh"

// Some steps of one tile.
struct Share {
    u32 tile, begin, end;
    u32 tile_at, tile_end; // the place of the tile's first step among those of all tiles, and the end of its own
};

// A worker's shares of `tiles` tiles of `steps` steps. Each worker must get a step.
template <bool STREAMS> struct Shares {
    u32 tiles, steps, worker, workers;

    DEVICE Share of_tile(u32 tile, u32 begin, u32 end) const { return {tile, begin, end, tile * steps, steps}; }

    // The tiles after these make whole rounds.
    DEVICE u32 streamed() const { return STREAMS ? tiles - (max(tiles / workers, 1U) - 1) * workers : 0; }
    DEVICE u32 start_of(u32 other) const { return (u64)other * streamed() * steps / workers; }

    DEVICE Share before(u32 end) const {
        const u32 start = start_of(worker), tile = (end - 1) / steps;
        if (!STREAMS || end == start)
            return of_tile(streamed() + worker, 0, steps);
        return of_tile(tile, max(start, tile * steps) - tile * steps, end - tile * steps);
    }
    DEVICE Share first() const { return before(start_of(worker + 1)); }
    DEVICE Share after(Share share, u32 rounds = 1) const {
        if (STREAMS && share.tile < streamed())
            return before(share.tile * steps + share.begin);
        return of_tile(share.tile + rounds * workers, 0, steps);
    }
};

// The place of one warp's sums, of which each thread has COUNT.
template <typename Sum, int COUNT> struct PartialSums {
    typedef Vector<Sum, 4> Piece;
    static constexpr int BYTES = 32 * COUNT * sizeof(Sum) + 128;
    char *data;

    DEVICE PartialSums(const Args &args, u32 warp) : data(args.workspace + (u64)warp * BYTES) {}
    DEVICE u64 *flag() const { return (u64 *)(data + BYTES) - 1; }
    DEVICE Piece &piece(int i) const { return ((Piece *)data)[i * 8 + threadIdx.x % 32]; }

    DEVICE void leave(const Sum *sums, u64 token) const {
        UNROLLED_FOR (int i = 0; i < COUNT; i += 4)
            piece(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            give_token(flag(), token);
    }

    DEVICE void add_to(Sum *sums, u64 token) const {
        if (threadIdx.x % 32 == 0)
            take_token(flag(), token);
        __syncwarp();
        UNROLLED_FOR (int i = 0; i < COUNT; i += 4) {
            const Piece left = piece(i);
            UNROLLED_FOR (int j = 0; j < 4; j++)
                sums[i + j] += left.at[j];
        }
    }
};
