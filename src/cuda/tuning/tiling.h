// The arithmetic by which tactics choose the sizes of vectors, tiles and blocks.
#pragma once

#include "ir/dim.h"

enum { WARP = 32 };

// Cost models count cycles of a multiprocessor.
static const double CYCLES_PER_US = 1700;

// The smallest that is at least `value`.
static inline int64_t power_of_two_above(int64_t value) {
    int64_t power = 1;
    while (power < value && power <= INT64_MAX / 2)
        power *= 2;
    return power;
}

static inline int64_t clamp_i64(int64_t value, int64_t low, int64_t high) { return min_i64(max_i64(value, low), high); }

// The largest power of two that always divides `size`, up to `limit`, which is one itself.
static inline int dividing_width(Dim size, int limit) {
    const int64_t bits = dim_divisor(size) | limit;
    return (int)(bits & -bits);
}
