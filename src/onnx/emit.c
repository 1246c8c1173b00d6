#include "onnx/emit.h"

Node *emit_number(Graph *g, const Node *like, double value) {
    DType dtype = like->dtype;
    return dtype_is_float(dtype) ? build_float(g, dtype, value)
                                 : build_scalar(g, dtype, scalar_from_double(dtype, value));
}

Node *emit_filled(Graph *g, DType dtype, const Shape *shape, double value) {
    return build_broadcast(g, build_scalar(g, dtype, scalar_from_double(dtype, value)), shape);
}

Node *emit_list(Graph *g, DType dtype, const void *items, int count) {
    const void *data = count ? arena_copy(g->model->arena, items, (size_t)count * (size_t)dtype_size(dtype)) : "";
    return build_constant(g, dtype, &SHAPE(dim_of(count)), data);
}

Node *emit_widen(Graph *g, Node *x) { return build_cast(g, x, dtype_compute(x->dtype)); }

Node *emit_is_negative(Graph *g, Node *x) { return emit_less(g, x, emit_number(g, x, 0)); }

Node *emit_is_positive(Graph *g, Node *x) { return emit_less(g, emit_number(g, x, 0), x); }

Node *emit_one_minus(Graph *g, Node *x) { return build_sub(g, emit_number(g, x, 1), x); }

Node *emit_clamp(Graph *g, Node *x, double low, double high) {
    return build_binary_with(g, MAP_MIN, build_binary_with(g, MAP_MAX, x, low), high);
}

Node *emit_where(Graph *g, Node *condition, Node *x, double otherwise) {
    return build_select(g, condition, x, emit_number(g, x, otherwise));
}

Node *emit_modulo(Graph *g, Node *a, Node *b) {
    Node *rest = build_binary(g, MAP_REM, a, b);
    if (dtype_is_unsigned(a->dtype))
        return rest;
    Node *is_zero = build_binary_with(g, MAP_EQUAL, rest, 0), *down = emit_is_negative(g, b);
    Node *is_right = emit_or(g, is_zero, emit_equal(g, emit_is_negative(g, rest), down));
    Node *y = build_select(g, is_right, rest, build_add(g, rest, b));
    if (!dtype_is_float(a->dtype))
        return y;
    return build_select(g, is_zero, build_select(g, down, emit_number(g, a, -0.0), emit_number(g, a, 0)), y);
}

Node *emit_clamp_index(Graph *g, Node *index, Dim size) {
    return build_binary_with(g, MAP_MAX, emit_min(g, index, emit_index(g, dim_plus(size, -1))), 0);
}

Node *emit_in_range(Graph *g, Node *index, Dim size) {
    return emit_and(g, emit_at_most(g, emit_number(g, index, 0), index),
                    emit_less(g, index, build_dim(g, index->dtype, size)));
}

// A narrow type exists only in memory, so its values are looked up in a table of all of them.
Node *emit_from_bits(Graph *g, Node *bits, DType dtype) {
    if (dtype == KILN_BOOL)
        return build_cast(g, bits, dtype);
    if (dtype_compute(dtype) == dtype)
        return build_bitcast(g, bits, dtype);
    int count = 1 << dtype_bits(dtype);
    DType storage = dtype_size(dtype) == 1 ? KILN_UINT8 : KILN_UINT16;
    void *table = arena_alloc(g->model->arena, (size_t)count, (size_t)dtype_size(dtype));
    for (int i = 0; i < count; i++)
        scalar_store(storage, table, i, (Scalar){.i = i});
    Node *codes = build_binary_with(g, MAP_AND, build_cast(g, bits, KILN_INT32), count - 1);
    return build_take(g, build_constant(g, dtype, &SHAPE(dim_of(count)), table), codes, 0, INDEX_TRUSTED);
}

Node *emit_saturate(Graph *g, Node *x, DType dtype) {
    if (!dtype_is_float(x->dtype))
        x = build_cast(g, x, KILN_FLOAT32);
    double low = scalar_to_double(dtype, dtype_lowest(dtype)), high = scalar_to_double(dtype, dtype_highest(dtype));
    return build_cast(g, emit_clamp(g, emit_widen(g, x), low, high), dtype);
}

Node *emit_positions(Graph *g, Dim size, int axis, int rank) {
    return emit_align(g, build_iota(g, &SHAPE(size), 0), axis, rank);
}

Node *emit_scalar(Graph *g, Node *x) { return build_reshape(g, x, &(Shape){0}); }

Node *emit_align(Graph *g, Node *x, int axis, int rank) {
    if (axis < 0 || axis + rank_of(x) > rank)
        graph_fail(g, KILN_BAD_MODEL, "an operand of shape %s does not fit at axis %d of a tensor of rank %d",
                   shape_text(g->model->arena, &x->shape), axis, rank);
    Shape shape = {0};
    for (int i = 0; i < rank; i++)
        shape_append(&shape, i >= axis && i < axis + rank_of(x) ? size_of(x, i - axis) : dim_of(1));
    return build_reshape(g, x, &shape);
}

Node *emit_regroup(Graph *g, Node *x, int from, int to, const Shape *sizes) {
    Shape shape = x->shape;
    shape.rank = from;
    for (int i = 0; i < sizes->rank; i++)
        shape_append(&shape, sizes->dims[i]);
    for (int i = to; i < rank_of(x); i++)
        shape_append(&shape, size_of(x, i));
    return build_reshape(g, x, &shape);
}

Node *emit_pick(Graph *g, Node *x, int axis, Dim position) {
    Dim size = size_of(x, axis);
    graph_require(g, dim_less(position, size), "a position must be below the size of its axis", position, size);
    return build_squeeze(g, build_slice_axis(g, x, axis, position, dim_of(1)), axis_bit(axis));
}

Node *emit_stack(Graph *g, Node *const *pieces, int count, int axis) {
    Shape shape = pieces[0]->shape;
    for (int i = 1; i < count; i++)
        shape = build_common_shape(g, &shape, &pieces[i]->shape);
    Node **raised = NEW_ARRAY(g->model->arena, Node *, count);
    for (int i = 0; i < count; i++)
        raised[i] = build_unsqueeze(g, build_broadcast(g, pieces[i], &shape), axis_bit(axis));
    return build_concat(g, raised, count, axis);
}

Node *emit_swap_last(Graph *g, Node *x) { return build_move_axis(g, x, rank_of(x) - 1, rank_of(x) - 2); }

Node *emit_repeat(Graph *g, Node *x, int axis, Dim times) {
    if (dim_is(times, 1))
        return x;
    Node *positions = emit_positions(g, dim_mul(size_of(x, axis), times), 0, 1);
    return build_take(g, x, build_div(g, positions, emit_index(g, times)), axis, INDEX_TRUSTED);
}

Node *emit_take_along(Graph *g, Node *data, Node *indices, int axis, IndexMode mode) {
    Node *all[MAX_RANK];
    for (int i = 0; i < rank_of(data); i++)
        all[i] = i == axis ? indices : build_iota(g, &indices->shape, i);
    return build_gather(g, data, all, mode);
}

Node *emit_reduce_away(Graph *g, Node *x, Combine combine, Axes axes) {
    return build_squeeze(g, build_reduce(g, x, combine, axes), axes);
}

Node *emit_arg_extreme(Graph *g, Node *x, Combine combine, int axis, bool last) {
    Node *wins = emit_equal(g, x, build_reduce(g, x, combine, axis_bit(axis)));
    if (dtype_is_float(x->dtype))
        wins = emit_or(g, wins, build_unary(g, MAP_IS_NAN, x));
    Node *loser = emit_index(g, last ? dim_of(0) : size_of(x, axis));
    Node *positions = build_select(g, wins, build_iota(g, &x->shape, axis), loser);
    return build_reduce(g, positions, last ? COMBINE_MAX : COMBINE_MIN, axis_bit(axis));
}

// The maximum's own term, 1, is kept out of the sum, so that a probability near 1 keeps its small logarithm.
Node *emit_log_softmax(Graph *g, Node *x, Axes axes) {
    Node *wide = emit_widen(g, x);
    Node *shifted = build_sub(g, wide, build_reduce(g, wide, COMBINE_MAX, axes));
    Node *is_top = build_binary_with(g, MAP_EQUAL, shifted, 0);
    Node *ties = emit_plus(g, build_reduce(g, build_cast(g, is_top, wide->dtype), COMBINE_SUM, axes), -1);
    Node *rest =
        build_reduce(g, emit_where(g, emit_not(g, is_top), build_unary(g, MAP_EXP, shifted), 0), COMBINE_SUM, axes);
    return build_cast(g, build_sub(g, shifted, build_unary(g, MAP_LOG1P, build_add(g, rest, ties))), x->dtype);
}

// With d the distance: ((a + 2) d - (a + 3)) d^2 + 1 up to 1, and a (d - 1) (d - 2)^2 from there to 2.
Node *emit_cubic_weight(Graph *g, Node *distance, double a) {
    Node *slope = emit_plus(g, emit_times(g, distance, a + 2), -(a + 3));
    Node *near = emit_plus(g, build_mul(g, slope, build_mul(g, distance, distance)), 1);
    Node *left = build_binary_with(g, MAP_MIN, emit_plus(g, distance, -2), 0);
    Node *far = build_mul(g, emit_times(g, emit_plus(g, distance, -1), a), build_mul(g, left, left));
    return build_select(g, build_binary_with(g, MAP_LESS_EQUAL, distance, 1), near, far);
}
