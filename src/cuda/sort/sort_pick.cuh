// Top-k for a small k: one block picks a row's first entries by radix selection, and sorts just those.
//
// A long row is first cut into segments, and the best key of each is noted, in one pass over memory whose time does
// not depend on the data. The k best entries lie in the k best segments, so the block reads only those again.
#pragma once

#include "sort/sort_network.cuh"

constexpr int PICK_ITEMS = PICK_CAPACITY / PICK_THREADS, PICK_LOADS = 8, POSITION_DIGITS = 4;
constexpr int HISTOGRAMS = 3; // one is filled while one is still read and one is cleared

struct PickShared {
    Entry picked[PICK_CAPACITY];
    u32 segments[PICK_CAPACITY];
    Vector<u32, 4> histograms[HISTOGRAMS][RADIX / 4];
    u32 taken;
};

// Calls use(read(i)) for each i below `count`, and perhaps for some padding.
template <typename Read, typename Use> DEVICE void for_each_entry(u32 count, Read read, Use use) {
    for (u32 first = threadIdx.x; first < count; first += PICK_LOADS * PICK_THREADS) {
        Entry entries[PICK_LOADS];
        UNROLLED_FOR (int i = 0; i < PICK_LOADS; i++) {
            const u32 at = first + i * PICK_THREADS;
            entries[i] = at < count ? read(at) : padding_entry();
        }
        UNROLLED_FOR (int i = 0; i < PICK_LOADS; i++) {
            if (first + i * PICK_THREADS < count)
                use(entries[i]);
        }
    }
}

struct Bin {
    u32 digit, before, size;
};

// The bin that holds the entry of this rank, counted from 1. Every warp works it out for itself.
DEVICE Bin find_bin(const Vector<u32, 4> *histogram, u32 rank) {
    constexpr int PER_LANE = RADIX / 32;
    const u32 lane = threadIdx.x % 32;
    const Vector<u32, 4> sizes[] = {histogram[2 * lane], histogram[2 * lane + 1]};
    u32 total = 0;
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++)
        total += sizes[i / 4].at[i % 4];
    u32 before = warp_running_sum(total) - total;
    const int holder = __popc(__ballot_sync(~0u, before < rank)) - 1;
    Bin bin = {};
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++) {
        if (before < rank)
            bin = {lane * PER_LANE + i, before, sizes[i / 4].at[i % 4]};
        before += sizes[i / 4].at[i % 4];
    }
    return {__shfl_sync(~0u, bin.digit, holder), __shfl_sync(~0u, bin.before, holder),
            __shfl_sync(~0u, bin.size, holder)};
}

// Calls keep(slot, entry), in any order, for the first `wanted` of `count` entries, whose positions are below `limit`.
// It narrows down digit by digit, through the key and then the position, until a whole bin is wanted.
template <typename Read, typename Keep>
DEVICE void pick_first(PickShared &shared, u32 count, u32 wanted, u32 limit, Read read, Keep keep) {
    for (u32 i = threadIdx.x; i < RADIX / 4; i += PICK_THREADS)
        shared.histograms[0][i] = {};
    if (threadIdx.x == 0)
        shared.taken = 0;
    __syncthreads();

    Entry prefix = {}, known = {};
    u32 turn = 0;
    for (int level = KEY_DIGITS + POSITION_DIGITS - 1; level >= 0; level--) {
        const bool in_key = level >= POSITION_DIGITS;
        const int shift = (in_key ? level - POSITION_DIGITS : level) * DIGIT_BITS;
        if (!in_key && (limit - 1) >> shift == 0 && shift > 0) {
            known.position |= (RADIX - 1u) << shift;
            continue;
        }
        Vector<u32, 4> *histogram = shared.histograms[turn];
        turn = (turn + 1) % HISTOGRAMS;
        for (u32 i = threadIdx.x; i < RADIX / 4; i += PICK_THREADS)
            shared.histograms[turn][i] = {};
        for_each_entry(count, read, [&](Entry entry) {
            if ((entry.key & known.key) == prefix.key && (entry.position & known.position) == prefix.position)
                atomicAdd((u32 *)histogram + digit_of(in_key ? entry.key : entry.position, shift), 1u);
        });
        __syncthreads();
        const Bin bin = find_bin(histogram, wanted);
        if (in_key)
            prefix.key |= (Key)bin.digit << shift, known.key |= (Key)(RADIX - 1) << shift;
        else
            prefix.position |= bin.digit << shift, known.position |= (RADIX - 1u) << shift;
        wanted -= bin.before;
        if (wanted == bin.size)
            break;
    }
    for_each_entry(count, read, [&](Entry entry) {
        if (!(prefix < Entry{entry.position & known.position, entry.key & known.key}))
            keep(atomicAdd(&shared.taken, 1u), entry);
    });
    __syncthreads();
}

// `best_keys` is NULL if the rows are not cut into segments.
KERNEL(PICK_THREADS) pick_rows(GRID_CONSTANT Args args, const Key *best_keys) {
    PickShared &shared = *(PickShared *)dynamic_shared();
    const i64 row = blockIdx.x;
    const u32 wanted = WANTED;
    const bool segmented = USES_SEGMENTS && best_keys;
    pdl_wait();
    pdl_trigger();

    if (segmented) {
        const u32 segments = divide_up<u32>(LENGTH, SEGMENT);
        pick_first(
            shared, segments, wanted, segments,
            [&](u32 i) {
                return Entry{i, best_keys[row * segments + i]};
            },
            [&](u32 slot, Entry entry) { shared.segments[slot] = entry.position; });
    }
    pick_first(
        shared, segmented ? wanted * SEGMENT : (u32)LENGTH, wanted, LENGTH,
        [&](u32 i) {
            return input_entry(args, row, segmented ? shared.segments[i / SEGMENT] * SEGMENT + i % SEGMENT : i);
        },
        [&](u32 slot, Entry entry) { shared.picked[slot] = entry; });

    Entry mine[PICK_ITEMS];
    UNROLLED_FOR (int i = 0; i < PICK_ITEMS; i++) {
        const u32 slot = threadIdx.x * PICK_ITEMS + i;
        mine[i] = slot < wanted ? shared.picked[slot] : padding_entry();
    }
    const u32 team = network_team<PICK_ITEMS>(wanted);
    sort_by_network(mine, team, threadIdx.x / 32 * 32 < team, shared.picked);
    UNROLLED_FOR (int i = 0; i < PICK_ITEMS; i++) {
        if (threadIdx.x * PICK_ITEMS + i < wanted)
            write_result(args, row, threadIdx.x * PICK_ITEMS + i, mine[i]);
    }
}

#if USES_SEGMENTS
// SEGMENT_LANES neighbouring threads read a segment, SEGMENT_VECTOR elements at a time.
KERNEL(SEGMENT_THREADS) find_best_keys(GRID_CONSTANT Args args, Key *best_keys) {
    constexpr int SPAN = SEGMENT_LANES * SEGMENT_VECTOR, LOADS = SEGMENT / SPAN;
    typedef Vector<Bits, SEGMENT_VECTOR> Elements;
    const u32 segments = divide_up<u32>(LENGTH, SEGMENT), lane = threadIdx.x % SEGMENT_LANES;
    const Index segment = (Index)blockIdx.x * (SEGMENT_THREADS / SEGMENT_LANES) + threadIdx.x / SEGMENT_LANES;
    const bool exists = segment < ROWS * (Index)segments;
    const Bits *row = input_row(args, exists ? segment / segments : 0);
    const u32 start = segment % segments * SEGMENT;
    pdl_wait();

    Elements loaded[LOADS];
    UNROLLED_FOR (int i = 0; i < LOADS; i++) { // past the row's end, read the segment's start again
        const u32 position = start + i * SPAN + lane * SEGMENT_VECTOR;
        loaded[i] = *(const Elements *)(row + (position < (u32)LENGTH ? position : start));
    }
    Key best = LAST_KEY;
    UNROLLED_FOR (int i = 0; i < LOADS; i++) {
        UNROLLED_FOR (int j = 0; j < SEGMENT_VECTOR; j++)
            best = min(best, key_of(loaded[i].at[j]));
    }
    UNROLLED_FOR (int mask = SEGMENT_LANES / 2; mask > 0; mask /= 2)
        best = min(best, __shfl_xor_sync(~0u, best, mask));
    if (exists && lane == 0)
        best_keys[segment] = best;
    pdl_trigger();
}
#endif
