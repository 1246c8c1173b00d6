// What constants must be like for a rewrite to change no more than rounding.
#pragma once

#include "ir/graph.h"

// The largest constant that may be added earlier or later than the model says. A larger one rounds away digits that
// matter, and may be there to do just that: (x + 1.5 * 2^23) - 1.5 * 2^23 is x rounded to a whole number.
enum { MAX_MOVABLE_ADDEND = 256 };

// The range of factors that may be regrouped: no product of a few of them overflows or underflows.
#define MIN_MOVABLE_FACTOR 0x1p-40
#define MAX_MOVABLE_FACTOR 0x1p40

// Whether `node` is a float constant whose elements are all zero, or of a magnitude from `least` to `most`. NaN is
// neither. It keeps no copy of the data.
bool constant_within(const Graph *g, const Node *node, double least, double most);

static inline bool is_movable_addend(const Graph *g, const Node *node) {
    return constant_within(g, node, 0, MAX_MOVABLE_ADDEND);
}
