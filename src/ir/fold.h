// What the builders share: making a node, or whatever simpler thing has its value.
#pragma once

#include "ir/build.h"

// Inserts a node that the caller has checked, unless its value is known or an equal node exists.
Node *fold_or_insert(Graph *g, Op op, DType dtype, const Shape *shape, Node *const *in, int n_in, Attrs attrs);
// The elements of a small integer or bool node, worked out from those of its inputs; NULL if that cannot be done.
const Dim *fold_symbolically(Graph *g, const Node *node);
// Makes the symbols for the elements of `node`, and the OP_MEASURE that sets them.
const Dim *measure_values(Graph *g, Node *node, int64_t min, int64_t max, int64_t typical);
// Of two sizes that each run must find equal, the one to go on with.
Dim agree_on_size(Graph *g, Dim a, Dim b, const char *message);

static inline bool shape_is_empty(const Shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (dim_is(shape->dims[axis], 0))
            return true;
    return false;
}
