#include "ir/shape.h"

#include "base/error.h"

void shape_append(Shape *shape, Dim dim) {
    if (shape->rank == MAX_RANK)
        fail(KILN_UNSUPPORTED, "a tensor has too many axes; the limit is %d", KILN_MAX_RANK);
    shape->dims[shape->rank++] = dim;
}

Dim shape_product(const Shape *shape, int from, int to) {
    for (int axis = from; axis < to; axis++)
        if (dim_is(shape->dims[axis], 0))
            return dim_of(0);
    Dim product = dim_of(1);
    for (int axis = from; axis < to; axis++)
        product = dim_mul(product, shape->dims[axis]);
    return product;
}

Dim shape_elements(const Shape *shape) { return shape_product(shape, 0, shape->rank); }

bool shape_same(const Shape *a, const Shape *b) {
    if (a->rank != b->rank)
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (!dim_same(a->dims[axis], b->dims[axis]))
            return false;
    return true;
}

bool shape_is_static(const Shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (!dim_is_constant(shape->dims[axis]))
            return false;
    return true;
}

bool shape_is_empty(const Shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (dim_is(shape->dims[axis], 0))
            return true;
    return false;
}

void shape_dense_strides(const Shape *shape, Dim *strides) {
    for (int axis = shape->rank - 1; axis >= 0; axis--)
        strides[axis] = axis == shape->rank - 1 ? dim_of(1) : dim_mul(strides[axis + 1], shape->dims[axis + 1]);
}

Dim index_flatten(int rank, const Dim *dims, const Dim *coordinates) {
    Dim flat = dim_of(0);
    for (int axis = 0; axis < rank; axis++)
        flat = dim_add(dim_mul(flat, dims[axis]), coordinates[axis]);
    return dim_recombine(flat);
}

void index_split(int rank, const Dim *dims, Dim flat, Dim *coordinates) {
    int outermost = 0; // needs no remainder
    for (; outermost < rank && dim_is(dims[outermost], 1); outermost++)
        coordinates[outermost] = dim_of(0);
    for (int axis = rank - 1; axis > outermost; axis--) {
        coordinates[axis] = dim_mod(flat, dims[axis]);
        flat = dim_div(flat, dims[axis]);
    }
    if (outermost < rank)
        coordinates[outermost] = flat;
}

const char *shape_text(Arena *arena, const Shape *shape) {
    Text text = text_create(arena);
    text_format(&text, "[");
    for (int axis = 0; axis < shape->rank; axis++) {
        text_format(&text, "%s", axis ? ", " : "");
        dim_print(&text, shape->dims[axis]);
    }
    text_format(&text, "]");
    return text.data;
}
