// A bitonic sorting network over entries in registers, and the kernel for short rows that is made of it.
#pragma once

#include "sort/sort_keys.cuh"

DEVICE void order_pair(Entry &low, Entry &high) {
    const Entry a = low, b = high;
    const bool swap = b < a;
    low = swap ? b : a;
    high = swap ? a : b;
}

template <int ITEMS> DEVICE void merge_in_thread(Entry (&mine)[ITEMS], int first_stride) {
    UNROLLED_FOR (int stride = ITEMS / 2; stride > 0; stride /= 2) {
        UNROLLED_FOR (int i = 0; i < ITEMS; i++) {
            if (stride <= first_stride && !(i & stride))
                order_pair(mine[i], mine[i + stride]);
        }
    }
}

// Compares with the thread at threadIdx.x ^ mask, whose entries are taken backwards if MIRRORED.
template <bool MIRRORED, int ITEMS>
DEVICE void order_with_thread(Entry (&mine)[ITEMS], u32 mask, bool keep_larger, bool active, Entry *shared) {
    Entry theirs[ITEMS];
    if (mask >= 32) {
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < ITEMS; i++) {
            if (active)
                shared[i * blockDim.x + threadIdx.x] = mine[MIRRORED ? ITEMS - 1 - i : i];
        }
        __syncthreads();
    }
    if (!active)
        return;
    if (mask >= 32) {
        UNROLLED_FOR (int i = 0; i < ITEMS; i++)
            theirs[i] = shared[i * blockDim.x + (threadIdx.x ^ mask)];
    } else {
        UNROLLED_FOR (int i = 0; i < ITEMS; i++) {
            const Entry sent = mine[MIRRORED ? ITEMS - 1 - i : i];
            theirs[i] = {__shfl_xor_sync(~0u, sent.position, mask), __shfl_xor_sync(~0u, sent.key, mask)};
        }
    }
    UNROLLED_FOR (int i = 0; i < ITEMS; i++)
        mine[i] = (theirs[i] < mine[i]) != keep_larger ? theirs[i] : mine[i];
}

// Each run of `team` threads, a power of two, sorts its entries; a thread ends with ITEMS neighbours.
// The whole block calls it, but warps that are not `active` only keep step. `shared` holds ITEMS for each thread.
template <int ITEMS> DEVICE void sort_by_network(Entry (&mine)[ITEMS], u32 team, bool active, Entry *shared) {
    UNROLLED_FOR (int size = 2; size <= ITEMS; size *= 2) {
        UNROLLED_FOR (int i = 0; i < ITEMS; i++) {
            if (!(i & size / 2))
                order_pair(mine[i], mine[i ^ (size - 1)]);
        }
        merge_in_thread(mine, size / 4);
    }
    for (u32 size = 2; size <= team; size *= 2) {
        order_with_thread<true>(mine, size - 1, threadIdx.x & size / 2, active, shared);
        for (u32 stride = size / 4; stride > 0; stride /= 2)
            order_with_thread<false>(mine, stride, threadIdx.x & stride, active, shared);
        if (active)
            merge_in_thread(mine, ITEMS / 2);
    }
}

// The smallest team that holds `count` entries.
template <int ITEMS> DEVICE u32 network_team(u32 count) {
    u32 team = 1;
    while (team * ITEMS < count)
        team *= 2;
    return team;
}

#if USES_NETWORK
// A block sorts as many rows as it has teams.
KERNEL(NETWORK_THREADS) sort_short_rows(GRID_CONSTANT Args args) {
    Entry *shared = (Entry *)dynamic_shared();
    const u32 team = network_team<NETWORK_ITEMS>(LENGTH), teams = NETWORK_THREADS / team;
    const i64 first_row = (i64)blockIdx.x * teams, row = first_row + threadIdx.x / team;
    pdl_wait();
    pdl_trigger();

    Entry mine[NETWORK_ITEMS];
    UNROLLED_FOR (int i = 0; i < NETWORK_ITEMS; i++) {
        mine[i] = row < ROWS ? input_entry(args, row, i * team + threadIdx.x % team) : padding_entry();
    }
    sort_by_network(mine, team, true, shared);

    // Through shared memory, so that neighbouring threads write neighbouring results. A gap after each thread's
    // entries avoids bank conflicts.
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < NETWORK_ITEMS; i++)
        shared[threadIdx.x * (NETWORK_ITEMS + 1) + i] = mine[i];
    __syncthreads();
    const u32 wanted = WANTED, results = (u32)min((i64)teams, (i64)ROWS - first_row) * wanted;
    for (u32 result = threadIdx.x; result < results; result += NETWORK_THREADS) {
        const u32 at = result / wanted * team * NETWORK_ITEMS + result % wanted;
        write_result(args, first_row + result / wanted, result % wanted, shared[at + at / NETWORK_ITEMS]);
    }
}
#endif
