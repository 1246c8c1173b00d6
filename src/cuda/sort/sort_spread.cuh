// Radix sort of long rows by many blocks, lowest digit first.
// Before any sort, radix selection by many blocks can sift a row down to the entries that are wanted.
#pragma once

#include "sort/sort_tile.cuh"

// How often each digit occurs in each tile of a list, and after scan_counts, in all the tiles before it.
struct Counts {
    u32 *by_tile; // [row][digit][tile]
    u32 *totals;  // [row][digit]
    u32 tiles;
};

// A block has one tile of one row.
struct TileOfRow {
    i64 row;
    u32 tile, first;
};

DEVICE TileOfRow own_tile(const Counts &counts) {
    return {blockIdx.x / counts.tiles, blockIdx.x % counts.tiles, blockIdx.x % counts.tiles * TILE};
}

// For the digit that is this thread's number.
DEVICE u32 &count_in_tile(const Counts &counts, const TileOfRow &own) {
    return counts.by_tile[(own.row * RADIX + threadIdx.x) * counts.tiles + own.tile];
}

// Counts one digit of the keys that have `prefix` in the `known` bits.
DEVICE void count_tile(const Key (&keys)[TILE_ITEMS], u32 length, const Counts &counts, int shift, Key prefix,
                       Key known) {
    __shared__ u32 histogram[RADIX];
    const TileOfRow own = own_tile(counts);
    if (threadIdx.x < RADIX)
        histogram[threadIdx.x] = 0;
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        if (own.first + place_in_tile(i) < length && (keys[i] & known) == prefix)
            atomicAdd(&histogram[digit_of(keys[i], shift)], 1u);
    }
    pdl_trigger();
    __syncthreads();
    if (threadIdx.x < RADIX)
        count_in_tile(counts, own) = histogram[threadIdx.x];
}

// A warp for each digit of each row.
KERNEL(SCAN_THREADS) scan_counts(GRID_CONSTANT Args args, const Counts counts) {
    constexpr int LOADS = 8;
    const i64 digit = (i64)blockIdx.x * (SCAN_THREADS / 32) + threadIdx.x / 32;
    u32 *by_tile = counts.by_tile + digit * counts.tiles, total = 0;
    pdl_wait();
    pdl_trigger();
    for (u32 first = 0; first < counts.tiles; first += 32 * LOADS) {
        const u32 mine = first + threadIdx.x % 32 * LOADS;
        u32 loaded[LOADS], sum = 0;
        UNROLLED_FOR (int i = 0; i < LOADS; i++)
            sum += loaded[i] = mine + i < counts.tiles ? by_tile[mine + i] : 0;
        const u32 running = warp_running_sum(sum);
        u32 before = total + running - sum;
        UNROLLED_FOR (int i = 0; i < LOADS; i++) {
            if (mine + i < counts.tiles)
                by_tile[mine + i] = before;
            before += loaded[i];
        }
        total += __shfl_sync(~0u, running, 31);
    }
    if (threadIdx.x % 32 == 0)
        counts.totals[digit] = total;
}

#if USES_SPREAD
KERNEL(TILE_THREADS) count_digits(GRID_CONSTANT Args args, const List from, const Counts counts, int shift) {
    const TileOfRow own = own_tile(counts);
    Key keys[TILE_ITEMS];
    pdl_wait();
    load_tile(args, from, own.row, own.first, keys);
    count_tile(keys, from.length, counts, shift, 0, 0);
}

// Moves a tile's entries to their places by one digit. It orders them in shared memory first, so that they leave in
// runs.
KERNEL(TILE_THREADS, TILE_THREADS <= 512 ? 2 : 1)
spread_tile(GRID_CONSTANT Args args, const List from, const Counts counts, int shift, const List to) {
    TileShared &shared = *(TileShared *)dynamic_shared();
    const TileOfRow own = own_tile(counts);
    const u32 size = min(from.length - own.first, (u32)TILE);
    pdl_wait();

    Key keys[TILE_ITEMS];
    u32 slots[TILE_ITEMS] = {};
    load_tile(args, from, own.row, own.first, keys);
    const u32 total = threadIdx.x < RADIX ? counts.totals[own.row * RADIX + threadIdx.x] : 0;
    const u32 in_earlier_tiles = threadIdx.x < RADIX ? count_in_tile(counts, own) : 0;
    rank_tile(shared, keys, shift, slots);
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        shared.keys[slots[i]] = keys[i];
    u32 positions[TILE_ITEMS];
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        positions[i] = place_in_tile(i) < size ? position_in_list(from, own.row, own.first + place_in_tile(i)) : 0;
    }
    const u32 start = sum_of_earlier<RADIX>(total, shared.warp_sums) + in_earlier_tiles;
    if (threadIdx.x < RADIX)
        shared.shifts[threadIdx.x] = start - shared.counters[0][threadIdx.x];
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        keys[i] = shared.keys[place_in_tile(i)];
    __syncthreads();
    u32 *ordered_positions = (u32 *)shared.keys;
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        ordered_positions[slots[i]] = positions[i];
    __syncthreads();
    pdl_trigger();

    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        if (place_in_tile(i) >= size)
            break;
        const Entry entry = {ordered_positions[place_in_tile(i)], keys[i]};
        const u32 place = shared.shifts[digit_of(keys[i], shift)] + place_in_tile(i);
        if (to.keys) {
            to.keys[own.row * to.length + place] = entry.key;
            to.positions[own.row * to.length + place] = entry.position;
        } else if (place < (u32)WANTED) {
            write_result(args, own.row, place, entry);
        }
    }
}
#endif

#if USES_SIFT
// What a tile knows of the last wanted key, from the digits that have been counted so far.
struct Sieve {
    u64 prefix;
    u32 missing;                    // how many entries with that prefix are wanted
    u32 better_before, ties_before; // entries in earlier tiles that have a smaller prefix, and that have this one
};

// Takes in the counts of the digit at `shift`.
DEVICE Sieve refine_sieve(const Sieve &sieve, const Counts &counts, int shift) {
    __shared__ u64 warp_sums[RADIX / 32];
    __shared__ Sieve refined;
    const TileOfRow own = own_tile(counts);
    const u32 total = threadIdx.x < RADIX ? counts.totals[own.row * RADIX + threadIdx.x] : 0;
    const u32 earlier = threadIdx.x < RADIX ? count_in_tile(counts, own) : 0;
    const u64 sums = sum_of_earlier<RADIX>((u64)earlier << 32 | total, warp_sums);
    const u32 better = (u32)sums;
    if (better < sieve.missing && sieve.missing <= better + total)
        refined = {sieve.prefix | (u64)threadIdx.x << shift, sieve.missing - better,
                   sieve.better_before + (u32)(sums >> 32), earlier};
    __syncthreads();
    return refined;
}

// It runs for each digit, from the highest down.
KERNEL(TILE_THREADS) sift_digit(GRID_CONSTANT Args args, const Counts counts, Sieve *sieves, int shift) {
    const TileOfRow own = own_tile(counts);
    Key keys[TILE_ITEMS], known = 0;
    Sieve sieve = {0, (u32)WANTED, 0, 0};
    pdl_wait();
    load_tile(args, input_list(args), own.row, own.first, keys);
    if (shift + DIGIT_BITS < KEY_DIGITS * DIGIT_BITS) {
        sieve = refine_sieve(Sieve(sieves[blockIdx.x]), counts, shift + DIGIT_BITS);
        known = ~(Key)0 << (shift + DIGIT_BITS);
    }
    if (threadIdx.x == 0)
        sieves[blockIdx.x] = sieve;
    count_tile(keys, LENGTH, counts, shift, sieve.prefix, known);
}

// Lists the entries that are better than the last wanted key, then the first of those that equal it, each in order.
KERNEL(TILE_THREADS) gather_sifted(GRID_CONSTANT Args args, const Counts counts, const Sieve *sieves, const List to) {
    __shared__ u32 found[TILE_WARPS]; // better entries in the lower half, and ties in the upper
    const TileOfRow own = own_tile(counts);
    Key keys[TILE_ITEMS];
    pdl_wait();
    load_tile(args, input_list(args), own.row, own.first, keys);
    const Sieve sieve = refine_sieve(Sieve(sieves[blockIdx.x]), counts, 0);
    const Key last = sieve.prefix;

    // Padding can only tie, and comes after all the ties that are wanted.
    u32 mine = 0;
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++)
        mine += keys[i] < last ? 1 : keys[i] == last ? 1 << 16 : 0;
    const u32 in_warp = __shfl_sync(~0u, warp_running_sum(mine), 31);
    if (threadIdx.x % 32 == 0)
        found[threadIdx.x / 32] = in_warp;
    __syncthreads();
    pdl_trigger();
    if (!in_warp)
        return;
    const u32 lane = threadIdx.x % 32;
    const u32 before = __shfl_sync(~0u, warp_running_sum(lane < threadIdx.x / 32 ? found[lane] : 0), 31);
    u32 next_better = sieve.better_before + (u16)before;
    u32 next_tie = to.length - sieve.missing + sieve.ties_before + (before >> 16);
    UNROLLED_FOR (int i = 0; i < TILE_ITEMS; i++) {
        const u32 better = __ballot_sync(~0u, keys[i] < last), ties = __ballot_sync(~0u, keys[i] == last);
        const u32 place =
            keys[i] < last ? next_better + __popc(better & lanes_before()) : next_tie + __popc(ties & lanes_before());
        if (keys[i] <= last && place < to.length) {
            to.keys[own.row * to.length + place] = keys[i];
            to.positions[own.row * to.length + place] = own.first + place_in_tile(i);
        }
        next_better += __popc(better);
        next_tie += __popc(ties);
    }
}
#endif
