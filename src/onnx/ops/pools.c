#include "onnx/operators.h"
#include "onnx/ops/window.h"

static Node *pool(Graph *g, Node *x, const Sliding *s, Combine combine) {
    return build_pool(g, channels_last(g, x), &s->window, combine, s->positions);
}

// The position in x, flattened, of the first tap of each window that holds the window's maximum `y`.
static Node *max_positions(const OnnxCall *c, Node *x, const Sliding *s, Node *y) {
    Graph *g = c->g;
    int spatial = s->window.rank, rank = 2 + 2 * spatial;
    Node *indices[MAX_RANK] = {emit_positions(g, size_of(x, 0), 0, rank), emit_positions(g, size_of(x, 1), 1, rank)};
    Node *inside = build_int(g, KILN_BOOL, 1), *position = build_int(g, KILN_INT64, 0);
    for (int i = 0; i < spatial; i++) {
        Node *taps = sliding_taps(g, s, i);
        inside = emit_and(g, inside, emit_in_range(g, taps, size_of(x, 2 + i)));
        indices[2 + i] = emit_clamp_index(g, taps, size_of(x, 2 + i));
        position = build_add(g, build_mul(g, position, emit_index(g, size_of(x, 2 + i))), taps);
    }
    Node *values = build_gather(g, x, indices, INDEX_TRUSTED);
    Node *wins = emit_equal(g, values, emit_align(g, y, 0, rank));
    if (dtype_is_float(x->dtype))
        wins = emit_or(g, wins, build_unary(g, MAP_IS_NAN, values));
    Dim plane = shape_product(&x->shape, 2, rank_of(x));
    position = build_select(g, emit_and(g, inside, wins), position, emit_index(g, plane));
    position = emit_reduce_away(g, position, COMBINE_MIN, axis_range(2 + spatial, rank));
    if (attr_int(c, "storage_order", 0)) {
        Node *rest = position;
        position = build_int(g, KILN_INT64, 0);
        for (int axis = rank_of(x) - 1; axis >= 2; axis--) {
            Node *size = emit_index(g, size_of(x, axis));
            position = build_add(g, build_mul(g, position, size), build_binary(g, MAP_REM, rest, size));
            rest = build_div(g, rest, size);
        }
    }
    Node *planes = emit_regroup(g, emit_positions(g, shape_product(&x->shape, 0, 2), 0, 1), 0, 1,
                                &SHAPE(size_of(x, 0), size_of(x, 1)));
    return build_add(g, position, build_mul(g, emit_align(g, planes, 0, rank_of(x)), emit_index(g, plane)));
}

static Node *lower_max_pool(const OnnxCall *c) {
    Node *x = call_image(c, 0);
    Sliding s = sliding_over(c, x, NULL);
    Node *y = channels_first(c->g, pool(c->g, x, &s, COMBINE_MAX));
    if (call_wants(c, 1))
        call_give(c, 1, max_positions(c, x, &s, y));
    return y;
}

// How many taps of each window along one axis lie in `low` .. `high`-1.
static Node *taps_inside(Graph *g, const Sliding *s, int axis, Dim low, Dim high) {
    const Window *window = &s->window;
    Node *starts =
        emit_times(g, emit_positions(g, s->positions[axis], 1 + axis, window->rank + 2), (double)window->stride[axis]);
    Node *limits[2];
    for (int i = 0; i < 2; i++) {
        Dim edge = dim_plus(dim_add(i ? high : low, window->before[axis]), window->dilation[axis] - 1);
        Node *taps =
            build_binary_with(g, MAP_DIV, build_sub(g, emit_index(g, edge), starts), (double)window->dilation[axis]);
        limits[i] = emit_clamp(g, taps, 0, (double)window->size[axis]);
    }
    return build_sub(g, limits[1], limits[0]);
}

static Node *lower_average_pool(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = emit_widen(g, call_image(c, 0)), *count = build_int(g, KILN_INT64, 1);
    Sliding s = sliding_over(c, x, NULL);
    bool counts_pads = attr_int(c, "count_include_pad", 0);
    for (int i = 0; i < s.window.rank; i++) {
        Dim low = counts_pads ? dim_times(s.window.before[i], -1) : dim_of(0);
        Dim high = counts_pads ? dim_add(size_of(x, 2 + i), s.after[i]) : size_of(x, 2 + i);
        bool is_full =
            !attr_int(c, "ceil_mode", 0) && (counts_pads || (dim_is(s.window.before[i], 0) && dim_is(s.after[i], 0)));
        count = is_full ? emit_times(g, count, (double)s.window.size[i])
                        : build_mul(g, count, taps_inside(g, &s, i, low, high));
    }
    Node *y = build_div(g, pool(g, x, &s, COMBINE_SUM), build_cast(g, count, x->dtype));
    return channels_first(g, call_narrow(c, y));
}

static Node *powers(const OnnxCall *c, Node *x) {
    Node *magnitudes = build_unary(c->g, MAP_ABS, emit_widen(c->g, x));
    return build_binary_with(c->g, MAP_POW, magnitudes, (double)attr_int(c, "p", 2));
}

static Node *root(const OnnxCall *c, Node *sums) {
    return call_narrow(c, build_binary_with(c->g, MAP_POW, sums, 1.0 / (double)attr_int(c, "p", 2)));
}

static Node *lower_lp_pool(const OnnxCall *c) {
    Node *x = call_image(c, 0);
    Sliding s = sliding_over(c, x, NULL);
    return channels_first(c->g, root(c, pool(c->g, powers(c, x), &s, COMBINE_SUM)));
}

static Axes spatial_axes(const OnnxCall *c) { return axis_range(2, rank_of(call_ranked(c, 0, 2, MAX_RANK))); }

static Node *lower_global_average(const OnnxCall *c) { return build_mean(c->g, call_float(c, 0), spatial_axes(c)); }

static Node *lower_global_max(const OnnxCall *c) {
    return build_reduce(c->g, call_input(c, 0), COMBINE_MAX, spatial_axes(c));
}

static Node *lower_global_lp(const OnnxCall *c) {
    return root(c, build_reduce(c->g, powers(c, call_float(c, 0)), COMBINE_SUM, spatial_axes(c)));
}

static Node *lower_max_unpool(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_image(c, 0), *positions = build_flatten(g, call_indices(c, 1));
    Sliding s = sliding_read(c, rank_of(x) - 2, NULL);
    Shape shape = x->shape;
    for (int i = 0; i < s.window.rank; i++) {
        Dim full = dim_plus(dim_times(dim_plus(size_of(x, 2 + i), -1), s.window.stride[i]), s.window.size[i]);
        shape.dims[2 + i] = dim_sub(full, dim_add(s.window.before[i], s.after[i]));
    }
    shape = call_shape(c, call_optional(c, 2) ? call_values(c, 2, NULL, 0) : (DimList){shape.dims, shape.rank});
    Node *zeros = emit_filled(g, x->dtype, &SHAPE(shape_elements(&shape)), 0);
    return build_reshape(g, build_scatter(g, zeros, build_flatten(g, x), &positions, COMBINE_REPLACE, INDEX_CHECKED),
                         &shape);
}

static const OnnxRule rules[] = {
    {"AveragePool", 1, {1, 1}, lower_average_pool}, {"GlobalAveragePool", 1, {1, 1}, lower_global_average},
    {"GlobalLpPool", 2, {1, 1}, lower_global_lp},   {"GlobalMaxPool", 1, {1, 1}, lower_global_max},
    {"LpPool", 2, {1, 1}, lower_lp_pool},           {"MaxPool", 1, {1, 1}, lower_max_pool},
    {"MaxUnpool", 9, {2, 3}, lower_max_unpool},
};

const OnnxFamily onnx_pools = {"Pools", rules, COUNT(rules)};
