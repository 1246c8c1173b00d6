// Combining one value from each of the threads that share a row.
//
// A block has ROW_THREADS x COLUMN_THREADS threads, both powers of two, and at least a warp. Whichever of the two runs
// along memory is the faster index.
#pragma once

constexpr int THREADS = ROW_THREADS * COLUMN_THREADS, WARPS = THREADS / 32;
constexpr int COLUMN_SPACING = ROWS_ARE_ADJACENT ? ROW_THREADS : 1; // between the threads of one row

DEVICE int row_thread() { return ROWS_ARE_ADJACENT ? threadIdx.x % ROW_THREADS : threadIdx.x / COLUMN_THREADS; }
DEVICE int column_thread() { return threadIdx.x / COLUMN_SPACING % COLUMN_THREADS; }

template <typename T> DEVICE T exchange(T value, int distance) {
    if constexpr (sizeof(T) < 4)
        return (T)__shfl_xor_sync(~0u, (int)value, distance);
    else
        return __shfl_xor_sync(~0u, value, distance);
}

// Every thread of the row gets the same result, in an order that never changes. Each use needs its own SITE.
template <int SITE, typename T, typename Combine> DEVICE T across_row(T value, Combine combine) {
    constexpr int SPAN = COLUMN_SPACING * COLUMN_THREADS;
    UNROLLED_FOR (int distance = COLUMN_SPACING; distance < SPAN && distance < 32; distance *= 2) {
        value = combine(value, exchange(value, distance));
    }
    if constexpr (SPAN > 32 && COLUMN_THREADS > 1) {
        constexpr int APART = COLUMN_SPACING > 32 ? COLUMN_SPACING : 32, PARTS = SPAN / APART;
        __shared__ T parts[THREADS / APART][COLUMN_SPACING];
        const int first = threadIdx.x / SPAN * PARTS, place = threadIdx.x % COLUMN_SPACING;
        if (threadIdx.x % APART < COLUMN_SPACING)
            parts[threadIdx.x / APART][place] = value;
        __syncthreads();
        value = parts[first][place];
        UNROLLED_FOR (int i = 1; i < PARTS; i++) {
            value = combine(value, parts[first + i][place]);
        }
    }
    return value;
}
