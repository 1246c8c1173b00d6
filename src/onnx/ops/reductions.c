#include "onnx/operators.h"

typedef enum { SUM, PRODUCT, MIN, MAX, MEAN, L1, L2, SUM_SQUARE, LOG_SUM, LOG_SUM_EXP } Reduction;

static Node *as_float(Graph *g, Node *x) {
    return dtype_is_float(x->dtype) ? emit_widen(g, x) : build_cast(g, x, KILN_FLOAT64);
}

// The sum of narrow integers may wrap where their mean does not.
static Node *as_summable(Graph *g, Node *x) {
    return dtype_is_integer(x->dtype) && dtype_bits(x->dtype) < 64 ? build_cast(g, x, KILN_INT64) : x;
}

// Zero in place of an infinite shift, which would turn everything into NaN.
static Node *finite_or_zero(Graph *g, Node *x) {
    return emit_where(g, build_binary_with(g, MAP_LESS, build_unary(g, MAP_ABS, x), INFINITY), x, 0);
}

static Node *log_sum_exp(Graph *g, Node *x, Axes axes) {
    Node *shift = finite_or_zero(g, build_reduce(g, x, COMBINE_MAX, axes));
    Node *sum = build_reduce(g, build_unary(g, MAP_EXP, build_sub(g, x, shift)), COMBINE_SUM, axes);
    return build_add(g, build_unary(g, MAP_LOG, sum), shift);
}

static Node *sum_square(Graph *g, Node *x, Axes axes) { return build_reduce(g, build_mul(g, x, x), COMBINE_SUM, axes); }

static Node *reduce(Graph *g, Reduction reduction, Node *x, Axes axes) {
    switch (reduction) {
    case SUM: return build_reduce(g, x, COMBINE_SUM, axes);
    case PRODUCT: return build_reduce(g, x, COMBINE_PRODUCT, axes);
    case MIN: return build_reduce(g, x, COMBINE_MIN, axes);
    case MAX: return build_reduce(g, x, COMBINE_MAX, axes);
    case MEAN: return build_mean(g, as_summable(g, x), axes);
    case L1: return build_reduce(g, build_unary(g, MAP_ABS, x), COMBINE_SUM, axes);
    case L2: return build_unary(g, MAP_SQRT, sum_square(g, as_float(g, x), axes));
    case SUM_SQUARE: return sum_square(g, emit_widen(g, x), axes);
    case LOG_SUM: return build_unary(g, MAP_LOG, build_reduce(g, as_float(g, x), COMBINE_SUM, axes));
    default: return log_sum_exp(g, as_float(g, x), axes);
    }
}

// An axis that may or may not be reduced becomes two, of which the second is reduced and one has size 1.
static Node *lower_reduce(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    int rank = rank_of(x);
    DimList listed = call_values(c, 1, "axes", INT64_MIN);
    bool reduces_all = listed.count == 0 && !attr_int(c, "noop_with_empty_axes", 0), all_known = true;
    Dim marks[MAX_RANK];
    call_mark_axes(c, listed, rank, marks);
    Shape split = {0}, kept = x->shape;
    Axes axes = 0;
    for (int axis = 0; axis < rank; axis++) {
        Dim mark = marks[axis] = reduces_all ? dim_of(1) : marks[axis];
        kept.dims[axis] = choose_size(mark, dim_of(1), size_of(x, axis));
        if (!dim_is(mark, 1))
            shape_append(&split, kept.dims[axis]);
        if (!dim_is(mark, 0)) {
            axes |= axis_bit(split.rank);
            shape_append(&split, choose_size(mark, size_of(x, axis), dim_of(1)));
        }
        all_known = all_known && dim_is_constant(mark);
    }
    if (!attr_int(c, "keepdims", 1))
        kept = shape_without_marked(c, &kept, marks,
                                    all_known ? __builtin_popcount(axes) : (int)min_i64(listed.count, rank));
    Node *y = reduce(c->g, c->rule->variant, build_reshape(c->g, x, &split), axes);
    return build_reshape(c->g, call_narrow(c, y), &kept);
}

static Node *lower_arg_extreme(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    int axis = attr_axis(c, 0, rank_of(x));
    graph_require(c->g, dim_less(dim_of(0), size_of(x, axis)),
                  "an empty axis has no extreme, so the size of the axis must be above zero", size_of(x, axis),
                  dim_of(0));
    Node *y = emit_arg_extreme(c->g, x, c->rule->variant, axis, attr_int(c, "select_last_index", 0));
    return attr_int(c, "keepdims", 1) ? y : build_squeeze(c->g, y, axis_bit(axis));
}

static Node *lower_scan(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 1, MAX_RANK);
    Combine combine = c->rule->variant;
    Dim given = call_dynamic_axis(c, call_value(c, 1, INT64_MIN, dim_of(0)), rank_of(x));
    Shape shape = dim_is_constant(given) ? x->shape : shape_around(&x->shape, given);
    int axis = dim_is_constant(given) ? (int)given.constant : 1, last = shape.rank - 1;
    bool reverse = attr_int(c, "reverse", 0);
    Node *y = build_move_axis(g, build_reshape(g, x, &shape), axis, last);
    if (reverse)
        y = build_reverse(g, y, last);
    if (attr_int(c, "exclusive", 0)) {
        y = build_pad_axis(g, y, last, dim_of(1), dim_of(0), emit_number(g, x, combine == COMBINE_PRODUCT));
        y = build_slice_axis(g, y, last, dim_of(0), shape.dims[axis]);
    }
    y = build_scan(g, y, combine);
    if (reverse)
        y = build_reverse(g, y, last);
    return build_reshape(g, build_move_axis(g, y, last, axis), &x->shape);
}

static Node *lower_top_k(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    int last = rank_of(x) - 1, axis = attr_axis(c, -1, rank_of(x));
    Dim count = c->opset < 10 ? dim_of(attr_needed(c, "k", ATTRIBUTE_INT)->i) : call_value(c, 1, 0, dim_of(0));
    const Node *sort = build_sort(c->g, build_move_axis(c->g, x, axis, last), count, attr_int(c, "largest", 1));
    call_give(c, 1, build_move_axis(c->g, sort->results[1], last, axis));
    return build_move_axis(c->g, sort->results[0], last, axis);
}

// The axes moved from an attribute to an input in the opset `moved`.
#define REDUCE(name, moved, reduction) \
    {name, 1, {1, 1}, lower_reduce, reduction}, { name, moved, {1, 2}, lower_reduce, reduction }

static const OnnxRule rules[] = {
    {"ArgMax", 1, {1, 1}, lower_arg_extreme, COMBINE_MAX},
    {"ArgMin", 1, {1, 1}, lower_arg_extreme, COMBINE_MIN},
    {"CumProd", 26, {2, 2}, lower_scan, COMBINE_PRODUCT},
    {"CumSum", 11, {2, 2}, lower_scan, COMBINE_SUM},
    REDUCE("ReduceL1", 18, L1),
    REDUCE("ReduceL2", 18, L2),
    REDUCE("ReduceLogSum", 18, LOG_SUM),
    REDUCE("ReduceLogSumExp", 18, LOG_SUM_EXP),
    REDUCE("ReduceMax", 18, MAX),
    REDUCE("ReduceMean", 18, MEAN),
    REDUCE("ReduceMin", 18, MIN),
    REDUCE("ReduceProd", 18, PRODUCT),
    REDUCE("ReduceSum", 13, SUM),
    REDUCE("ReduceSumSquare", 18, SUM_SQUARE),
    {"TopK", 1, {1, 1}, lower_top_k},
    {"TopK", 10, {2, 2}, lower_top_k, .note = "Always sorted; of equal values, the lower index comes first."},
};

const OnnxFamily onnx_reductions = {"Reductions and sorting", rules, COUNT(rules)};
