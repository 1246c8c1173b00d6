// The arithmetic by which tactics choose the sizes of vectors, tiles and blocks.
#pragma once

#include "fuse/group.h"

enum { WARP = 32, WARPGROUP = 128, VECTOR_BYTES = 16 };
// Below this many elements a group is not worth tuning.
enum { SMALL_GROUP = 4096 };

// How many elements of the group's narrowest large tensor fill a vector.
static inline int group_vector_width(const Group *group) {
    enum { LARGE_SHARE = 8 };
    int64_t largest = 0;
    int narrowest = sizeof(int64_t);
    for (int i = 0; i < group->n_ports; i++)
        largest = max_i64(largest, dim_typical(shape_elements(&group->ports[i].node->shape)));
    for (int i = 0; i < group->n_ports; i++)
        if (dim_typical(shape_elements(&group->ports[i].node->shape)) >= largest / LARGE_SHARE)
            narrowest = (int)min_i64(narrowest, dtype_size(group->ports[i].node->dtype));
    return VECTOR_BYTES / narrowest;
}

// The smallest that is at least `value`.
static inline int64_t power_of_two_above(int64_t value) {
    int64_t power = 1;
    while (power < value && power <= INT64_MAX / 2)
        power *= 2;
    return power;
}

// The largest power of two that always divides `size`, up to `limit`, which is one itself.
static inline int dividing_width(Dim size, int limit) {
    const int64_t bits = dim_divisor(size) | limit;
    return (int)(bits & -bits);
}
