#include "onnx/loop.h"
#include "onnx/operators.h"

// One column of Gaussian elimination with partial pivoting, on matrices [count, n, n] and determinants [count, 1, 1].
static void eliminate_column(Iteration *pass, const void *argument) {
    enum { ROWS = 1, COLUMNS = 2, RANK = 3 };
    (void)argument;
    Graph *g = pass->c->g;
    Node *a = pass->carried[0].tensor, *here = emit_index(g, pass->number);
    Node *rows = emit_positions(g, size_of(a, ROWS), ROWS, RANK);
    Node *sizes = build_unary(g, MAP_ABS, build_slice_axis(g, a, COLUMNS, pass->number, dim_of(1)));
    Node *best = emit_arg_extreme(g, emit_where(g, emit_at_most(g, here, rows), sizes, -1), COMBINE_MAX, ROWS, false);
    Node *swapped =
        build_select(g, emit_equal(g, rows, here), best, build_select(g, emit_equal(g, rows, best), here, rows));
    a = emit_take_along(g, a, build_broadcast(g, swapped, &a->shape), ROWS, INDEX_TRUSTED);
    Node *row = build_slice_axis(g, a, ROWS, pass->number, dim_of(1));
    Node *pivot = build_slice_axis(g, row, COLUMNS, pass->number, dim_of(1));
    Node *divisor = emit_where(g, emit_not(g, build_binary_with(g, MAP_EQUAL, pivot, 0)), pivot, 1);
    Node *factors = build_div(g, build_slice_axis(g, a, COLUMNS, pass->number, dim_of(1)), divisor);
    pass->carried[0].tensor = build_sub(g, a, build_mul(g, factors, row));
    Node *signed_pivot = build_select(g, emit_equal(g, best, here), pivot, build_unary(g, MAP_NEG, pivot));
    pass->carried[1].tensor = build_mul(g, pass->carried[1].tensor, signed_pivot);
}

static Node *lower_det(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 2, MAX_RANK);
    Shape batch = x->shape;
    batch.rank -= 2;
    Dim count = shape_elements(&batch), n = size_of(x, -1);
    call_require_equal(c, size_of(x, -2), n, "the numbers of rows and columns must be equal");
    Node *a = build_reshape(g, emit_widen(g, call_float(c, 0)), &SHAPE(count, n, n));
    OnnxValue initial[] = {{a}, {emit_filled(g, a->dtype, &SHAPE(count, dim_of(1), dim_of(1)), 1)}};
    const OnnxValue *results = emit_loop(c, &(Loop){emit_index(g, n), NULL, initial, COUNT(initial), eliminate_column});
    return build_reshape(g, call_narrow(c, results[1].tensor), &batch);
}

// Each row meets other weights, so there is nothing for a matmul to reuse: it is a reduction over a gather.
static Node *lower_grouped_matmul(const OnnxCall *c) {
    enum { RANK = 4 };
    Graph *g = c->g;
    Node *x = emit_widen(g, call_ranked(c, 0, 2, 2)), *weights = call_ranked(c, 1, 3, 3),
         *groups = call_ranked(c, 2, 2, 2);
    if (!attr_int(c, "transB", 0))
        weights = emit_swap_last(g, weights);
    call_require_equal(c, size_of(x, 1), size_of(weights, 2), "the inner sizes must be equal");
    Node *terms = build_mul(g, build_unsqueeze(g, x, axis_bit(1) | axis_bit(2)),
                            build_take(g, weights, groups, 0, INDEX_CHECKED));
    Node *y = emit_reduce_away(g, terms, COMBINE_SUM, axis_bit(RANK - 1));
    if (call_optional(c, 3))
        y = build_add(g, y, build_take(g, call_ranked(c, 3, 2, 2), groups, 0, INDEX_CHECKED));
    return call_narrow(c, y);
}

// Joins each element's sum with the one that ends just before its own terms begin.
static void double_log_sums(Iteration *pass, const void *argument) {
    Graph *g = pass->c->g;
    int axis = *(const int *)argument;
    Node *own = pass->carried[0].tensor;
    Node *sources = build_sub(g, emit_positions(g, size_of(own, axis), 0, 1), iteration_distance(pass));
    Node *earlier = build_take(g, own, build_binary_with(g, MAP_MAX, sources, 0), axis, INDEX_TRUSTED);
    // Equal infinities have no difference.
    Node *gap = build_sub(g, emit_min(g, own, earlier), emit_max(g, own, earlier));
    gap = emit_where(g, emit_not(g, emit_equal(g, own, earlier)), gap, 0);
    Node *sum = build_add(g, emit_max(g, own, earlier), build_unary(g, MAP_LOG1P, build_unary(g, MAP_EXP, gap)));
    pass->carried[0].tensor =
        build_select(g, emit_align(g, emit_is_negative(g, sources), axis, rank_of(own)), own, sum);
}

static Node *lower_log_cum_sum_exp(const OnnxCall *c) {
    OnnxValue x = {emit_widen(c->g, call_float(c, 0))};
    int axis = attr_axis(c, 0, rank_of(x.tensor));
    Loop loop = {emit_doublings(c->g, size_of(x.tensor, axis)), NULL, &x, 1, double_log_sums, &axis};
    return call_narrow(c, emit_loop(c, &loop)->tensor);
}

static const OnnxRule rules[] = {
    {"Det", 11, {1, 1}, lower_det},
    {"GroupedMatMul", 29, {3, 4}, lower_grouped_matmul},
    {"LogCumSumExp", 29, {1, 1}, lower_log_cum_sum_exp},
};

const OnnxFamily onnx_algebra = {"Other algebra", rules, COUNT(rules)};
