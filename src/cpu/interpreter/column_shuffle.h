// A gather that takes the same columns from every row, as in a channel shuffle, a strided slice or a resize. If each
// vector of results comes from a few places, then loads and permutes do it several times faster than scalar moves.
#pragma once

#include "cpu/simd/routines.h"

typedef struct {
    bool is_regular; // otherwise there are no picks
    int64_t count;
    ColumnPick picks[];
} ColumnShuffle;

// The longest even step between columns, in elements, that can be regular.
int column_shuffle_longest_step(int lanes);
size_t column_shuffle_size(int lanes, int64_t most_columns);
// Column c comes from element c * step + scatter[c] if guard[c] is not 0. Either array may be NULL.
void column_shuffle_plan(ColumnShuffle *shuffle, int lanes, int64_t columns, int64_t step, const int64_t *scatter,
                         const int64_t *guard);
