#include "onnx/operators.h"
#include "onnx/ops/block_weights.h"
#include "onnx/ops/conversions.h"

// A vector on the left is a row, and on the right a column.
static Node *as_matrix(const OnnxCall *c, int index, bool is_left) {
    Node *x = call_ranked(c, index, 1, MAX_RANK);
    return rank_of(x) == 1 ? build_unsqueeze(c->g, x, axis_bit(!is_left)) : x;
}

static Node *drop_vector_axes(const OnnxCall *c, Node *y, int left, int right) {
    Axes rows = rank_of(call_input(c, left)) == 1 ? axis_bit(rank_of(y) - 2) : 0;
    Axes columns = rank_of(call_input(c, right)) == 1 ? axis_bit(rank_of(y) - 1) : 0;
    return build_squeeze(c->g, y, rows | columns);
}

// A product of constants is folded, which needs its weights expanded.
static Node *product(const OnnxCall *c, Node *a, Node *b) {
    return drop_vector_axes(c, build_matmul(c->g, a, a->is_constant ? b : as_packed(c, b, 0)), 0, 1);
}

static Node *lower_matmul(const OnnxCall *c) { return product(c, as_matrix(c, 0, true), as_matrix(c, 1, false)); }

static Node *scaled(Graph *g, Node *x, float factor) {
    if (factor == 1 || dtype_is_float(x->dtype))
        return emit_times(g, x, factor);
    return build_cast(g, emit_times(g, build_cast(g, x, KILN_FLOAT64), factor), x->dtype);
}

static Node *lower_gemm(const OnnxCall *c) {
    Graph *g = c->g;
    Node *a = as_matrix(c, 0, true), *b = call_ranked(c, 1, 2, 2);
    if (attr_int(c, "transA", 0) && rank_of(call_input(c, 0)) > 1)
        a = emit_swap_last(g, a);
    if (attr_int(c, "transB", 0))
        b = emit_swap_last(g, b);
    Node *y = scaled(g, product(c, a, b), attr_float(c, "alpha", 1));
    float beta = attr_float(c, "beta", 1);
    if (call_optional(c, 2) && beta != 0)
        y = build_add(g, y, build_broadcast(g, scaled(g, call_input(c, 2), beta), &y->shape));
    return y;
}

// A scale or zero point, for the whole operand or for each of its rows (on the left) or columns (on the right).
static Node *operand_parameter(const OnnxCall *c, int index, bool is_left, DType dtype) {
    Node *p = collapse_zeros(c->g, call_optional(c, index));
    if (!p || dim_is(shape_elements(&p->shape), 1))
        return p ? build_cast(c->g, emit_scalar(c->g, p), dtype) : call_scalar(c, index, dtype, 0);
    return build_cast(c->g, is_left && rank_of(p) == 1 ? build_unsqueeze(c->g, p, axis_bit(1)) : p, dtype);
}

// (a - za)(b - zb) = ab - (sum(a) - K za) zb - za sum(b), so that the product itself is of 8-bit operands.
static Node *integer_product(Graph *g, Node *a, Node *a_zero, Node *b, Node *b_zero) {
    Node *y = build_matmul(g, a, b);
    if (y->dtype != KILN_INT32)
        graph_fail(g, KILN_BAD_MODEL, "the operands must be 8-bit integers, but are %s", dtype_name(a->dtype));
    if (!constant_is(b_zero, 0)) {
        Node *centered = build_sub(g, build_cast(g, a, KILN_INT32), a_zero);
        y = build_sub(g, y, build_mul(g, build_reduce(g, centered, COMBINE_SUM, axis_bit(rank_of(a) - 1)), b_zero));
    }
    if (!constant_is(a_zero, 0)) {
        Node *sums = build_reduce(g, build_cast(g, b, KILN_INT32), COMBINE_SUM, axis_bit(rank_of(b) - 2));
        y = build_sub(g, y, build_mul(g, sums, a_zero));
    }
    return y;
}

static Node *lower_matmul_integer(const OnnxCall *c) {
    Node *y = integer_product(c->g, as_matrix(c, 0, true), operand_parameter(c, 2, true, KILN_INT32),
                              as_matrix(c, 1, false), operand_parameter(c, 3, false, KILN_INT32));
    return drop_vector_axes(c, y, 0, 1);
}

static Node *lower_quantized_matmul(const OnnxCall *c) {
    enum { A, A_SCALE, A_ZERO, B, B_SCALE, B_ZERO, Y_SCALE, Y_ZERO };
    call_float(c, A_SCALE);
    call_float(c, B_SCALE);
    call_float(c, Y_SCALE);
    Graph *g = c->g;
    Node *a = as_matrix(c, A, true), *b = as_matrix(c, B, false), *sums;
    DType wide = dtype_is_float(a->dtype) || dtype_is_float(b->dtype) ? KILN_FLOAT32 : KILN_INT32;
    Node *a_zero = operand_parameter(c, A_ZERO, true, wide), *b_zero = operand_parameter(c, B_ZERO, false, wide);
    if (wide == KILN_INT32)
        sums = integer_product(g, a, a_zero, b, b_zero);
    else
        sums =
            build_matmul(g, build_sub(g, build_cast(g, a, wide), a_zero), build_sub(g, build_cast(g, b, wide), b_zero));
    Node *scale = build_mul(g, operand_parameter(c, A_SCALE, true, KILN_FLOAT32),
                            operand_parameter(c, B_SCALE, false, KILN_FLOAT32));
    Node *y = emit_quantize(g, emit_dequantize(g, sums, scale, NULL), operand_parameter(c, Y_SCALE, true, KILN_FLOAT32),
                            operand_parameter(c, Y_ZERO, true, KILN_FLOAT32), call_input(c, Y_ZERO)->dtype);
    return drop_vector_axes(c, y, A, B);
}

static const OnnxRule rules[] = {
    {"Gemm", 1, {3, 3}, lower_gemm},
    {"Gemm", 11, {2, 3}, lower_gemm},
    {"MatMul", 1, {2, 2}, lower_matmul},
    {"MatMulInteger", 10, {2, 4}, lower_matmul_integer},
    {"QLinearMatMul", 10, {8, 8}, lower_quantized_matmul},
};

const OnnxFamily onnx_matmuls = {"Matrix products", rules, COUNT(rules)};
