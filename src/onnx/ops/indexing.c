#include "onnx/operators.h"
#include "onnx/ops/block_weights.h"

static Node *lower_gather(const OnnxCall *c) {
    Node *data = call_input(c, 0), *indices = call_input(c, 1);
    const int axis = attr_axis(c, 0, rank_of(data));
    return build_take(c->g, indices->is_constant ? data : as_packed(c, data, !axis), indices, axis, INDEX_CHECKED);
}

static Node *lower_gather_elements(const OnnxCall *c) {
    Node *data = call_input(c, 0);
    int rank = rank_of(data);
    return emit_take_along(c->g, data, call_ranked(c, 1, rank, rank), attr_axis(c, 0, rank), INDEX_CHECKED);
}

// The index along each axis of `data` for tuples in the last axis of `tuples`. Returns the shape that they address.
static Shape tuple_indices(const OnnxCall *c, const Node *data, Node *tuples, int64_t batch_axes, Node **indices) {
    Graph *g = c->g;
    int lead = rank_of(tuples) - 1, rank = rank_of(data);
    int64_t width = call_static(c, size_of(tuples, -1), "the length of an index tuple");
    if (batch_axes < 0 || batch_axes > lead || width > rank - batch_axes)
        call_fail(c, "tuples of %lld indices after %lld batch axes do not fit data of rank %d", (long long)width,
                  (long long)batch_axes, rank);
    int first_whole = (int)(batch_axes + width);
    Shape shape = tuples->shape;
    shape.rank = lead;
    for (int axis = first_whole; axis < rank; axis++)
        shape_append(&shape, size_of(data, axis));
    for (int axis = 0; axis < rank; axis++) {
        if (axis < batch_axes)
            indices[axis] = build_iota(g, &shape, axis);
        else if (axis < first_whole)
            indices[axis] = emit_align(g, emit_pick(g, tuples, lead, dim_of(axis - batch_axes)), 0, shape.rank);
        else
            indices[axis] = build_iota(g, &shape, lead + axis - first_whole);
    }
    return shape;
}

static Node *lower_gather_nd(const OnnxCall *c) {
    Node *data = call_ranked(c, 0, 1, MAX_RANK), *indices[MAX_RANK];
    tuple_indices(c, data, call_ranked(c, 1, 1, MAX_RANK), attr_int(c, "batch_dims", 0), indices);
    return build_gather(c->g, data, indices, INDEX_CHECKED);
}

static Node *scatter_mean(Graph *g, Node *data, Node *updates, Node *const *indices) {
    DType wide = dtype_is_float(data->dtype) ? KILN_FLOAT64 : dtype_is_unsigned(data->dtype) ? KILN_UINT64 : KILN_INT64;
    Node *counts = build_scatter(g, emit_filled(g, wide, &data->shape, 1), emit_filled(g, wide, &updates->shape, 1),
                                 indices, COMBINE_SUM, INDEX_CHECKED);
    Node *sums =
        build_scatter(g, build_cast(g, data, wide), build_cast(g, updates, wide), indices, COMBINE_SUM, INDEX_CHECKED);
    if (!dtype_is_float(wide)) // rounds down
        sums = build_sub(g, sums, emit_modulo(g, sums, counts));
    return build_cast(g, build_div(g, sums, counts), data->dtype);
}

static Node *scatter_with_reduction(const OnnxCall *c, const Shape *addressed, Node *const *indices) {
    static const Combine combines[] = {COMBINE_REPLACE, COMBINE_SUM, COMBINE_PRODUCT, COMBINE_MAX, COMBINE_MIN};
    Node *data = call_input(c, 0);
    Node *updates = build_conform(c->g, call_ranked(c, 2, addressed->rank, addressed->rank), addressed,
                                  "the sizes of the updates and of what the indices address must be equal");
    int reduction = attr_choice(c, "reduction", CHOICES("none", "add", "mul", "max", "min", "mean"));
    if (reduction == COUNT(combines))
        return scatter_mean(c->g, data, updates, indices);
    return build_scatter(c->g, data, updates, indices, combines[reduction], INDEX_CHECKED);
}

static Node *lower_scatter_elements(const OnnxCall *c) {
    int rank = rank_of(call_input(c, 0)), axis = attr_axis(c, 0, rank);
    Node *given = call_ranked(c, 1, rank, rank), *indices[MAX_RANK];
    for (int i = 0; i < rank; i++)
        indices[i] = i == axis ? given : build_iota(c->g, &given->shape, i);
    return scatter_with_reduction(c, &given->shape, indices);
}

static Node *lower_scatter_nd(const OnnxCall *c) {
    Node *indices[MAX_RANK];
    Shape shape = tuple_indices(c, call_ranked(c, 0, 1, MAX_RANK), call_ranked(c, 1, 1, MAX_RANK), 0, indices);
    return scatter_with_reduction(c, &shape, indices);
}

static Node *lower_tensor_scatter(const OnnxCall *c) {
    Graph *g = c->g;
    Node *cache = call_ranked(c, 0, 2, MAX_RANK), *indices[MAX_RANK];
    int rank = rank_of(cache), axis = attr_axis(c, -2, rank);
    Node *update = call_ranked(c, 1, rank, rank);
    for (int i = 0; i < rank; i++)
        indices[i] = build_iota(g, &update->shape, i);
    if (call_optional(c, 2))
        indices[axis] = build_add(g, indices[axis], emit_align(g, call_indices(c, 2), 0, rank));
    if (attr_choice(c, "mode", CHOICES("linear", "circular")))
        indices[axis] = emit_modulo(g, indices[axis], emit_index(g, size_of(cache, axis)));
    return build_scatter(g, cache, update, indices, COMBINE_REPLACE, INDEX_CHECKED);
}

static Node *lower_one_hot(const OnnxCall *c) {
    Graph *g = c->g;
    Node *indices = build_cast(g, call_input(c, 0), KILN_INT64), *values = call_ranked(c, 2, 1, 1);
    int rank = rank_of(indices) + 1, axis = attr_axis(c, -1, rank);
    Dim depth = call_shape(c, call_values_of(c, emit_scalar(g, call_input(c, 1)), 0)).dims[0];
    indices = build_select(g, emit_is_negative(g, indices), build_add(g, indices, emit_index(g, depth)), indices);
    Node *is_hot = emit_equal(g, build_unsqueeze(g, indices, axis_bit(axis)), emit_positions(g, depth, axis, rank));
    return build_select(g, is_hot, emit_pick(g, values, 0, dim_of(1)), emit_pick(g, values, 0, dim_of(0)));
}

static Node *lower_non_zero(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0);
    Node *positions = build_compact(g, build_flatten(g, build_cast(g, x, KILN_BOOL))), *rows[MAX_RANK];
    if (rank_of(x) == 0)
        return emit_filled(g, KILN_INT64, &SHAPE(dim_of(0), size_of(positions, 0)), 0);
    for (int axis = 0; axis < rank_of(x); axis++) {
        rows[axis] = build_div(g, positions, emit_index(g, shape_product(&x->shape, axis + 1, rank_of(x))));
        if (axis > 0)
            rows[axis] = build_binary(g, MAP_REM, rows[axis], emit_index(g, size_of(x, axis)));
    }
    return emit_stack(g, rows, rank_of(x), 0);
}

static Node *lower_compress(const OnnxCall *c) {
    Graph *g = c->g;
    bool has_axis = attr_find(c, "axis", ATTRIBUTE_INT);
    Node *x = has_axis ? call_input(c, 0) : build_flatten(g, call_input(c, 0));
    Node *mask = build_cast(g, call_ranked(c, 1, 1, 1), KILN_BOOL);
    int axis = attr_axis(c, 0, rank_of(x));
    mask = build_slice_axis(g, mask, 0, dim_of(0), dim_min(size_of(mask, 0), size_of(x, axis)));
    return build_take(g, x, build_compact(g, mask), axis, INDEX_TRUSTED);
}

static const OnnxRule rules[] = {
    {"Compress", 9, {2, 2}, lower_compress},
    {"Gather", 1, {2, 2}, lower_gather},
    {"GatherElements", 11, {2, 2}, lower_gather_elements},
    {"GatherND", 11, {2, 2}, lower_gather_nd},
    {"NonZero", 9, {1, 1}, lower_non_zero},
    {"OneHot", 9, {3, 3}, lower_one_hot},
    {"Scatter", 9, {3, 3}, lower_scatter_elements},
    {"ScatterElements", 11, {3, 3}, lower_scatter_elements},
    {"ScatterND", 11, {3, 3}, lower_scatter_nd},
    {"TensorScatter", 24, {2, 3}, lower_tensor_scatter},
};

const OnnxFamily onnx_indexing = {"Indexing", rules, COUNT(rules)};
