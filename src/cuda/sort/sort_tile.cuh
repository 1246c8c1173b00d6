// A tile is the part of a row that one block holds, and ranks by a digit.
#pragma once

#include "sort/sort_keys.cuh"

constexpr int TILE = TILE_THREADS * TILE_ITEMS, TILE_WARPS = TILE_THREADS / 32;
static_assert(TILE_THREADS >= RADIX && TILE < 1 << 16, "a thread for each digit, and places of 16 bits");

// Rows of entries in the workspace. Without keys, it stands for the input or for the results.
struct List {
    Key *keys;
    u32 *positions;
    u32 length;
};

DEVICE List input_list(const Args &args) { return {nullptr, nullptr, (u32)LENGTH}; }

struct TileShared {
    u64 warp_sums[32];
    u32 shifts[RADIX];
    u16 counters[TILE_WARPS][RADIX];
    Key keys[TILE];
    u16 origins[TILE]; // only sort_on_chip has room for these
};

// Each warp holds a run of the tile, so the order of warps, items and lanes is that of the row.
DEVICE u32 place_in_tile(int item) { return threadIdx.x / 32 * (32 * TILE_ITEMS) + item * 32 + threadIdx.x % 32; }

DEVICE u32 lanes_before() { return (1u << threadIdx.x % 32) - 1; }

DEVICE void load_tile(const Args &args, const List &from, i64 row, u32 first, Key (&keys)[TILE_ITEMS]) {
    const u32 mine = first + place_in_tile(0);
    const int left = from.length - mine;
    if (from.keys) {
        const Key *own = from.keys + row * from.length + mine;
        UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
            keys[i] = 32 * i < left ? own[32 * i] : LAST_KEY;
    } else {
        const Bits *own = input_row(args, row) + mine;
        UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
            keys[i] = 32 * i < left ? own[32 * i] : 0;
        UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
            keys[i] = 32 * i < left ? key_of(keys[i]) : LAST_KEY;
    }
}

DEVICE u32 position_in_list(const List &list, i64 row, u32 at) {
    return list.keys ? list.positions[row * list.length + at] : at;
}

// For each of the first COUNT threads, the sum over those before it. The whole block calls it.
template <int COUNT, typename T> DEVICE T sum_of_earlier(T value, u64 *warp_sums) {
    T sum = 0;
    if (threadIdx.x < COUNT) {
        sum = warp_running_sum(value);
        if (threadIdx.x % 32 == 31)
            warp_sums[threadIdx.x / 32] = sum;
    }
    __syncthreads();
    if (threadIdx.x < COUNT) {
        const u32 warp = threadIdx.x % (COUNT / 32);
        T earlier = warp < threadIdx.x / 32 ? warp_sums[warp] : 0;
        UNROLLED_FOR (int mask = COUNT / 64; mask > 0; mask /= 2)
            earlier += __shfl_xor_sync(~0u, earlier, mask);
        sum += earlier;
    }
    return sum - value;
}

DEVICE u32 lanes_with_digit(u32 digit) {
    u32 lanes = ~0u;
    UNROLLED_FOR (int bit = 0; bit < DIGIT_BITS; bit++) {
        const int everywhere = (int)(digit << (31 - bit)) >> 31;
        lanes &= ~(__ballot_sync(~0u, everywhere < 0) ^ everywhere);
    }
    return lanes;
}

// Adds to each slot the place that its key takes when the tile is stably sorted by one digit.
// shared.counters[0] is left holding the first place of each digit.
DEVICE void rank_tile(TileShared &shared, const Key (&keys)[TILE_ITEMS], int shift, u32 (&slots)[TILE_ITEMS]) {
    u16 *counters = shared.counters[threadIdx.x / 32];
    ((Vector<u32, 4> *)counters)[threadIdx.x % 32] = {};
    __syncwarp();
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        const u32 digit = digit_of(keys[i], shift), earlier = counters[digit], peers = lanes_with_digit(digit);
        const u32 rank = earlier + __popc(peers & lanes_before());
        slots[i] += rank;
        __syncwarp();
        if (peers >> threadIdx.x % 32 == 1) // the last of them
            counters[digit] = rank + 1;
        __syncwarp();
    }
    __syncthreads();
    u32 total = 0;
    if (threadIdx.x < RADIX) {
        UNROLLED_FOR (int warp = 0; warp < TILE_WARPS; warp++)
            total += shared.counters[warp][threadIdx.x];
    }
    u32 place = sum_of_earlier<RADIX>(total, shared.warp_sums);
    if (threadIdx.x < RADIX) {
#pragma unroll 8
        for (int warp = 0; warp < TILE_WARPS; warp++) {
            const u32 count = shared.counters[warp][threadIdx.x];
            shared.counters[warp][threadIdx.x] = place;
            place += count;
        }
    }
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        slots[i] += counters[digit_of(keys[i], shift)];
}
