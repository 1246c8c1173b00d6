// The builders of gathers. One whose indices count evenly becomes a slice.
#include "ir/fold.h"

void check_indices(Graph *g, const Node *indices) {
    if (!dtype_is_integer(indices->dtype))
        graph_fail(g, KILN_BAD_MODEL, "indices must be integers, but are %s", dtype_name(indices->dtype));
}

int gather_passed_axis(Node *index) {
    const Node *line = unbroadcast(index), *iota = line->op == OP_RESHAPE ? line->in[0] : line;
    for (int axis = 0; iota->op == OP_IOTA && axis < line->shape.rank; axis++)
        if (dim_same(line->shape.dims[axis], iota->shape.dims[0]))
            return axis;
    return -1;
}

static Dim from_front(Dim index, Dim size) { return dim_add(index, dim_mul(dim_less(index, dim_of(0)), size)); }

static const char index_rule[] = "an index must be in the range of its axis's size";

// A gather that passes some axes through in order, and takes one known position along each of the others.
static Node *gather_as_slice(Graph *g, Node *data, Node *const *indices, const Shape *shape) {
    Dim start[MAX_RANK] = {0};
    Shape taken = data->shape, varying = *shape;
    for (int axis = 0; axis < shape->rank; axis++)
        varying.dims[axis] = dim_of(1);
    for (int axis = 0, previous = -1; axis < taken.rank; axis++) {
        const Node *index = unbroadcast(indices[axis]);
        int passed = gather_passed_axis(indices[axis]);
        if (passed > previous && dim_same(shape->dims[passed], taken.dims[axis]) &&
            dim_same(index->shape.dims[passed], taken.dims[axis])) {
            varying.dims[previous = passed] = taken.dims[axis];
            continue;
        }
        const Dim *known = dim_is(shape_elements(&index->shape), 1) ? known_values(g, index) : NULL;
        if (!known || known->constant > INT32_MAX || known->constant < INT32_MIN)
            return NULL;
        start[axis] = from_front(*known, taken.dims[axis]);
        if (dim_upper_bound(start[axis]) < 0 || dim_is(dim_less(start[axis], taken.dims[axis]), 0))
            return NULL;
        taken.dims[axis] = dim_of(1);
    }
    for (int axis = 0; axis < taken.rank; axis++)
        if (dim_is(taken.dims[axis], 1))
            graph_require(
                g, dim_mul(dim_less_equal(dim_of(0), start[axis]), dim_less(start[axis], data->shape.dims[axis])),
                index_rule, start[axis], data->shape.dims[axis]);
    return build_broadcast(g, build_reshape(g, build_slice(g, data, start, NULL, &taken), &varying), shape);
}

Node *build_gather(Graph *g, Node *data, Node *const *indices, IndexMode mode) {
    int rank = data->shape.rank;
    if (rank == 0)
        return data;
    Shape shape = {0};
    for (int axis = 0; axis < rank; axis++) {
        check_indices(g, indices[axis]);
        shape = build_common_shape(g, &shape, &indices[axis]->shape);
    }
    Node *in[1 + MAX_RANK] = {data};
    for (int axis = 0; axis < rank; axis++)
        in[1 + axis] = build_broadcast(g, indices[axis], &shape);
    Node *slice = mode == INDEX_CHECKED && !shape_is_empty(&shape) ? gather_as_slice(g, data, in + 1, &shape) : NULL;
    return slice ? slice
                 : fold_or_insert(g, OP_GATHER, data->dtype, &shape, in, 1 + rank, (Attrs){.indexed.mode = mode});
}

// Whether the indices, in row-major order, are first, first + step, ... with negative ones counted from `size`.
static bool indices_are_affine(Graph *g, const Node *indices, Dim size, Dim *first, int64_t *step) {
    enum { MAX_INSPECTED_INDICES = 4096 };
    *first = dim_of(0);
    *step = 1;
    if ((indices->op == OP_RESHAPE ? indices->in[0] : indices)->op == OP_IOTA)
        return true;
    Dim count = shape_elements(&indices->shape);
    if (!dim_is_constant(count) || count.constant < 1 || count.constant > MAX_INSPECTED_INDICES)
        return false;
    const Dim *values = known_values(g, indices);
    if (!values)
        return false;
    for (int64_t i = 0; i < count.constant; i++) {
        if (values[i].constant > INT32_MAX || values[i].constant < INT32_MIN)
            return false;
        Dim index = from_front(values[i], size);
        if (i == 0)
            *first = index;
        Dim distance = dim_sub(index, *first);
        if (i == 1)
            *step = distance.constant;
        if (!dim_is(distance, i * *step))
            return false;
    }
    return *step != 0;
}

static Node *take_as_slice(Graph *g, Node *data, const Node *indices, int axis) {
    Dim start[MAX_RANK] = {0}, size = data->shape.dims[axis];
    int64_t step[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++)
        step[i] = 1;
    if (!indices_are_affine(g, indices, size, &start[axis], &step[axis]))
        return NULL;
    Shape shape = data->shape;
    shape.dims[axis] = shape_elements(&indices->shape);
    Dim last = dim_add(start[axis], dim_times(dim_plus(shape.dims[axis], -1), step[axis]));
    Dim low = step[axis] > 0 ? start[axis] : last, high = step[axis] > 0 ? last : start[axis];
    Dim in_range = dim_mul(dim_less_equal(dim_of(0), low), dim_less(high, size));
    if (dim_is(in_range, 0))
        return NULL;
    graph_require(g, in_range, index_rule, high, size);
    return build_slice(g, data, start, step, &shape);
}

// Constant indices without the axes along which they repeat, such as the batch of an exported position table.
static Node *without_repeats(Graph *g, Node *indices) {
    enum { MAX_INSPECTED_INDICES = 1 << 20 };
    if (is_settled_broadcast(indices))
        indices = indices->in[0];
    int64_t count = shape_elements(&indices->shape).constant;
    if (!indices->is_constant || count < 2 || count > MAX_INSPECTED_INDICES || indices->shape.rank < 2)
        return indices;
    const char *data = constant_data(g, indices);
    Shape shape = indices->shape;
    size_t bytes = (size_t)count * (size_t)dtype_size(indices->dtype);
    for (int axis = 0; axis < shape.rank; axis++) {
        size_t row = bytes / (size_t)shape.dims[axis].constant;
        if (memcmp(data, data + row, bytes - row) != 0)
            break;
        shape.dims[axis] = dim_of(1);
        bytes = row;
    }
    return shape_same(&shape, &indices->shape) ? indices : build_constant(g, indices->dtype, &shape, data);
}

Node *build_take(Graph *g, Node *data, Node *indices, int axis, IndexMode mode) {
    check_indices(g, indices);
    Shape shape = {0}, placed = {0};
    for (int i = 0; i < data->shape.rank; i++)
        for (int j = 0; j < (i == axis ? indices->shape.rank : 1); j++) {
            shape_append(&shape, i == axis ? indices->shape.dims[j] : data->shape.dims[i]);
            shape_append(&placed, i == axis ? indices->shape.dims[j] : dim_of(1));
        }
    Node *distinct = shape_is_empty(&indices->shape) ? indices : without_repeats(g, indices);
    if (distinct != indices)
        return build_broadcast(g, build_take(g, data, distinct, axis, mode), &shape);
    Node *slice = take_as_slice(g, data, indices, axis);
    if (slice)
        return build_reshape(g, slice, &shape);
    Node *all[MAX_RANK] = {0};
    for (int i = 0; i < data->shape.rank; i++)
        all[i] = i == axis ? build_reshape(g, indices, &placed)
                           : build_iota(g, &shape, i < axis ? i : i - 1 + indices->shape.rank);
    return build_gather(g, data, all, mode);
}
