// Sorts a row that fits one tile. It first tries to work out each key's place from the row's distribution, which takes
// one pass. If too many keys crowd together for that, it sorts by radix.
#pragma once

#include "sort/sort_tile.cuh"

constexpr int BIN_BITS = 10, BINS = 1 << BIN_BITS, LARGEST_BUCKET = 32;
constexpr int LEAST_BITS_TO_DISTRIBUTE = 2 * DIGIT_BITS + 1; // with fewer, a radix sort is as quick
static_assert(sizeof(TileShared::counters) >= BINS * sizeof(u32) && BINS % TILE_THREADS == 0, "room for the bins");

DEVICE int width_of(u32 key) { return 32 - __clz(key); }
DEVICE int width_of(u64 key) { return 64 - __clzll(key); }

DEVICE void widen_over_warp(Key &low, Key &high) {
    UNROLLED_FOR (int mask = 16; mask > 0; mask /= 2) {
        low = min(low, __shfl_xor_sync(~0u, low, mask));
        high = max(high, __shfl_xor_sync(~0u, high, mask));
    }
}

// In what follows, item i of a thread is part of the row if i < items.
DEVICE void find_range(TileShared &shared, const Key (&keys)[TILE_ITEMS], int items, Key &low, Key &high) {
    low = LAST_KEY, high = 0;
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        low = min(low, keys[i]);
        high = max(high, i < items ? keys[i] : 0);
    }
    widen_over_warp(low, high);
    if (threadIdx.x % 32 == 0)
        shared.keys[threadIdx.x / 32] = low, shared.keys[TILE_WARPS + threadIdx.x / 32] = high;
    __syncthreads();
    low = shared.keys[threadIdx.x % TILE_WARPS], high = shared.keys[TILE_WARPS + threadIdx.x % TILE_WARPS];
    widen_over_warp(low, high);
    __syncthreads();
}

// Counters lie so that a thread reads its PER_THREAD neighbours without bank conflicts.
template <int PER_THREAD> DEVICE u32 counter_at(u32 number) {
    return number % PER_THREAD * TILE_THREADS + number / PER_THREAD;
}

// Puts the sum of the counters before it into the upper half of each.
template <int PER_THREAD> DEVICE void note_starts(TileShared &shared, u32 *counters) {
    u32 total = 0;
    UNROLLED_FOR (int i = 0; i < PER_THREAD; i++)
        total += counters[i * TILE_THREADS + threadIdx.x];
    u32 start = sum_of_earlier<TILE_THREADS>(total, shared.warp_sums);
    UNROLLED_FOR (int i = 0; i < PER_THREAD; i++) {
        const u32 count = counters[i * TILE_THREADS + threadIdx.x];
        counters[i * TILE_THREADS + threadIdx.x] = start << 16 | count;
        start += count;
    }
    __syncthreads();
}

// A coarse histogram, taken as even within each bin, puts every key into a bucket near its place. A bucket holds about
// one, and within it they are compared. Returns false if one is too full; else the shared tile is sorted.
DEVICE bool sort_by_distribution(TileShared &shared, const Key (&keys)[TILE_ITEMS], int items, int width) {
    constexpr int THREAD_BINS = BINS / TILE_THREADS, KEY_BITS = 8 * sizeof(Key);
    u32 *bins = (u32 *)shared.counters, *buckets = (u32 *)shared.keys;
    const auto fraction_of = [&](Key key) { return (u32)(key << (KEY_BITS - width) >> (KEY_BITS - 32)); };
    const auto bin_of = [&](Key key) { return bins + counter_at<THREAD_BINS>(fraction_of(key) >> (32 - BIN_BITS)); };
    UNROLLED_FOR (int i = 0; i < THREAD_BINS; i++)
        bins[i * TILE_THREADS + threadIdx.x] = 0;
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        buckets[i * TILE_THREADS + threadIdx.x] = 0;
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        if (i < items)
            atomicAdd(bin_of(keys[i]), 1u);
    }
    __syncthreads();
    note_starts<THREAD_BINS>(shared, bins);

    // In its lowest byte, a slot has the key's turn in its bucket. Above that is first the bucket, then the bucket's
    // size and start, and at last the key's place.
    u32 slots[TILE_ITEMS] = {}, latest = 0;
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        if (i < items) {
            const u32 bin = *bin_of(keys[i]), within = __umulhi(fraction_of(keys[i]) << BIN_BITS, (u16)bin);
            const u32 bucket = counter_at<TILE_ITEMS>((bin >> 16) + within), turn = atomicAdd(&buckets[bucket], 1u);
            slots[i] = bucket << 16 | turn;
            latest = max(latest, turn);
        }
    }
    if (__syncthreads_or(latest >= LARGEST_BUCKET))
        return false;
    note_starts<TILE_ITEMS>(shared, buckets);
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        const u32 bucket = buckets[slots[i] >> 16];
        slots[i] = bucket >> 16 << 16 | (u8)bucket << 8 | (u8)slots[i];
    }
    __syncthreads();

    const auto place_all = [&] {
        UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
            const u32 place = (slots[i] >> 16) + (u8)slots[i];
            if (i < items)
                shared.keys[place] = keys[i], shared.origins[place] = place_in_tile(i);
        }
        __syncthreads();
    };
    place_all();
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        const u32 start = slots[i] >> 16, own = start + (u8)slots[i], last = start + (u8)(slots[i] >> 8) - 1;
        u32 place = start;
#pragma unroll 1
        for (u32 at = start; i < items && at < last; at++) {
            const u32 other = at + (at >= own);
            const Key key = shared.keys[other];
            place += key < keys[i] || (key == keys[i] && shared.origins[other] < place_in_tile(i));
        }
        slots[i] = place << 16;
    }
    __syncthreads();
    place_all();
    return true;
}

DEVICE void sort_by_radix(TileShared &shared, Key (&keys)[TILE_ITEMS], int width) {
    u32 slots[TILE_ITEMS]; // the upper half is where the key started
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        slots[i] = place_in_tile(i) << 16;
#pragma unroll 1
    for (int shift = 0;; shift += DIGIT_BITS) {
        rank_tile(shared, keys, shift, slots);
        UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
            shared.keys[(u16)slots[i]] = keys[i];
            shared.origins[(u16)slots[i]] = slots[i] >> 16;
        }
        __syncthreads();
        if (shift + DIGIT_BITS >= width)
            return;
        UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
            keys[i] = shared.keys[place_in_tile(i)];
            slots[i] = (u32)shared.origins[place_in_tile(i)] << 16;
        }
    }
}

KERNEL(TILE_THREADS, 1024 / TILE_THREADS) sort_on_chip(GRID_CONSTANT Args args, const List given) {
    TileShared &shared = *(TileShared *)dynamic_shared();
    const List from = USES_SIFT ? given : input_list(args);
    const i64 row = blockIdx.x;
    const int items = from.length >= TILE ? TILE_ITEMS : ((int)from.length - (int)place_in_tile(0) + 31) / 32;
    pdl_wait();

    Key keys[TILE_ITEMS], low, high;
    load_tile(args, from, row, 0, keys);
    find_range(shared, keys, items, low, high);
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        keys[i] = i < items ? keys[i] - low : LAST_KEY;
    const int width = width_of(high - low);
    const bool distributes = KEY_DIGITS >= 4 && width >= LEAST_BITS_TO_DISTRIBUTE;
    if (!distributes || !sort_by_distribution(shared, keys, items, width))
        sort_by_radix(shared, keys, width);

    pdl_trigger();
#pragma unroll 4
    for (u32 place = threadIdx.x; place < (u32)WANTED; place += TILE_THREADS) {
        write_result(args, row, place, {position_in_list(from, row, shared.origins[place]), shared.keys[place] + low});
    }
}
