// The sizes of a tensor. Elements are always in row-major order.
#pragma once

#include "ir/dim.h"

// Above the public limit, since lowering an operator may add axes.
enum { MAX_RANK = 20 };

typedef struct {
    int rank;
    Dim dims[MAX_RANK];
} Shape;

// A set of axes: bit n stands for axis n.
typedef uint32_t Axes;

#define SHAPE(...) ((Shape){COUNT(((Dim[]){__VA_ARGS__})), {__VA_ARGS__}})

// Fails with KILN_UNSUPPORTED beyond MAX_RANK.
void shape_append(Shape *shape, Dim dim);
Dim shape_elements(const Shape *shape);
// The product of the sizes of axes from .. to-1.
Dim shape_product(const Shape *shape, int from, int to);
// As dim_same: false does not mean that the sizes differ.
bool shape_same(const Shape *a, const Shape *b);
bool shape_is_static(const Shape *shape);
// Whether a size is the constant 0. A dynamic shape may still turn out empty in a run.
bool shape_is_empty(const Shape *shape);
// In elements, one for each axis.
void shape_dense_strides(const Shape *shape, Dim *strides);
// Between coordinates and the position in row-major order, over the first `rank` of `dims`.
Dim index_flatten(int rank, const Dim *dims, const Dim *coordinates);
void index_split(int rank, const Dim *dims, Dim flat, Dim *coordinates);
// Such as "[batch, 3, 224, 224]".
const char *shape_text(Arena *arena, const Shape *shape);
