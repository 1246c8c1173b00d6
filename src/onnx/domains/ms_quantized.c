// What ONNX Runtime's 8-bit quantisers write. Products are of the integers themselves. Every other operator is the
// float one, between a dequantisation and a quantisation that fuse with it.
#include "onnx/domains/microsoft.h"
#include "onnx/ops/conversions.h"
#include "onnx/ops/window.h"

// ---- Products ----

Node *dequantized_product(const OnnxCall *c, Node *a, Node *a_scale, Node *a_zero, Node *b, Node *b_scale,
                          Node *b_zero) {
    Graph *g = c->g;
    Node *sums = STANDARD(c, "MatMulInteger", {a, b, a_zero, b_zero}), *scales[] = {a_scale, b_scale};
    for (int i = 0; i < COUNT(scales); i++)
        scales[i] = emit_widen(g, dim_is(shape_elements(&scales[i]->shape), 1) ? emit_scalar(g, scales[i]) : scales[i]);
    return emit_dequantize(g, sums, build_broadcast(g, build_mul(g, scales[0], scales[1]), &sums->shape), NULL);
}

static Node *lower_matmul_to_float(const OnnxCall *c) {
    enum { A, B, A_SCALE, B_SCALE, A_ZERO, B_ZERO, BIAS };
    Node *y = dequantized_product(c, call_input(c, A), call_float(c, A_SCALE), call_optional(c, A_ZERO),
                                  call_input(c, B), call_float(c, B_SCALE), call_optional(c, B_ZERO));
    return build_cast(c->g, add_optional(c, y, BIAS), call_input(c, A_SCALE)->dtype);
}

static Node *lower_dynamic_matmul(const OnnxCall *c) {
    enum { A, B, B_SCALE, B_ZERO, BIAS };
    Node *a[MOST_STANDARD_OUTPUTS];
    STANDARD(c, "DynamicQuantizeLinear", {emit_widen(c->g, call_float(c, A))}, .outputs = a);
    Node *y =
        dequantized_product(c, a[0], a[1], a[2], call_input(c, B), call_float(c, B_SCALE), call_optional(c, B_ZERO));
    return call_narrow(c, add_optional(c, y, BIAS));
}

// With the scale at `index` and the zero point after it, or failing that in `dtype`.
static Node *quantized(const OnnxCall *c, Node *y, int index, DType dtype) {
    Node *zero = call_optional(c, index + 1);
    return emit_quantize(c->g, y, emit_scalar(c->g, call_float(c, index)), zero ? emit_scalar(c->g, zero) : NULL,
                         zero ? zero->dtype : dtype);
}

static Node *lower_quantized_gemm(const OnnxCall *c) {
    enum { A, A_SCALE, A_ZERO, B, B_SCALE, B_ZERO, BIAS, Y_SCALE };
    Graph *g = c->g;
    Node *a = call_ranked(c, A, 2, 2), *b = call_ranked(c, B, 2, 2);
    Node *sums = STANDARD(c, "MatMulInteger",
                          {attr_int(c, "transA", 0) ? emit_swap_last(g, a) : a,
                           attr_int(c, "transB", 0) ? emit_swap_last(g, b) : b, call_optional(c, A_ZERO),
                           call_optional(c, B_ZERO)});
    Node *scale = build_mul(g, emit_times(g, emit_scalar(g, call_float(c, A_SCALE)), attr_float(c, "alpha", 1)),
                            call_float(c, B_SCALE));
    Node *y = emit_dequantize(g, add_optional(c, sums, BIAS), build_broadcast(g, scale, &sums->shape), NULL);
    return call_optional(c, Y_SCALE) ? quantized(c, y, Y_SCALE, a->dtype) : y;
}

static Node *lower_quantized_conv(const OnnxCall *c) {
    enum { BIAS = 8 };
    const bool is_last = attr_int(c, "channels_last", 0);
    StandardCall conv = {
        "QLinearConv", {is_last ? channels_first(c->g, call_image(c, 0)) : call_input(c, 0)}, .inherits = true};
    for (int i = 1; i <= BIAS; i++)
        conv.in[i] = call_optional(c, i);
    Node *y = call_standard(c, &conv);
    return is_last ? channels_last(c->g, y) : y;
}

// Weights [directions, inputs, gates], as LSTM takes them. A parameter is for each direction, or for each gate of each.
static Node *recurrent_weights(const OnnxCall *c, int index, int scale_index) {
    Graph *g = c->g;
    Node *scale = emit_align(g, call_ranked(c, scale_index, 1, 2), 0, 3);
    Node *zero = emit_align(g, call_ranked(c, scale_index + 1, 1, 2), 0, 3);
    return call_narrow(c, emit_dequantize(g, emit_swap_last(g, call_ranked(c, index, 3, 3)), scale, zero));
}

static Node *lower_dynamic_lstm(const OnnxCall *c) {
    enum { X, W, R, BIAS, W_SCALE = 8, R_SCALE = 10 };
    StandardCall lstm = {"LSTM",
                         {call_float(c, X), recurrent_weights(c, W, W_SCALE), recurrent_weights(c, R, R_SCALE)},
                         .inherits = true,
                         .gives_outputs = true};
    for (int i = BIAS; i < W_SCALE; i++)
        lstm.in[i] = call_optional(c, i);
    return call_standard(c, &lstm);
}

// ---- The others ----

// The input at `index`, whose scale and zero point follow it.
static Node *dequantized(const OnnxCall *c, int index) {
    Node *zero = call_optional(c, index + 2);
    return emit_dequantize(c->g, call_input(c, index), emit_scalar(c->g, call_float(c, index + 1)),
                           zero ? emit_scalar(c->g, zero) : NULL);
}

static Node *lower_binary(const OnnxCall *c) {
    enum { A = 0, B = 3, Y_SCALE = 6 };
    Node *y = build_binary(c->g, c->rule->variant, dequantized(c, A), dequantized(c, B));
    return quantized(c, y, Y_SCALE, call_input(c, A)->dtype);
}

// The standard operator whose name follows "QLinear".
static Node *lower_unary(const OnnxCall *c) {
    enum { Y_SCALE = 3 };
    Graph *g = c->g;
    const bool is_last = attr_int(c, "channels_last", 0);
    const int64_t opset = attr_int(c, "opset", c->rule->variant);
    if (opset < 0)
        call_fail(c, "attribute \"opset\" is negative");
    if (is_last)
        call_image(c, 0);
    Node *x = dequantized(c, 0);
    // A softmax's axis is the last by default, also in the opsets where the standard one's is not.
    Node *y = STANDARD(c, c->rule->name + strlen("QLinear"), {is_last ? channels_first(g, x) : x},
                       {int_attribute("axis", attr_int(c, "axis", -1))}, .inherits = true,
                       .opset = (int)min_i64(opset, ONNX_NEWEST_OPSET));
    return quantized(c, is_last ? channels_last(g, y) : y, Y_SCALE, call_input(c, 0)->dtype);
}

static Node *lower_concat(const OnnxCall *c) {
    enum { Y_SCALE, FIRST = 2, EACH = 3 };
    if ((c->n_in - FIRST) % EACH)
        call_fail(c, "each tensor must come with a scale and a zero point");
    NodeList pieces = {0};
    for (int i = FIRST; i < c->n_in; i += EACH)
        VEC_PUSH(c->im->arena, &pieces, quantized(c, dequantized(c, i), Y_SCALE, call_input(c, i)->dtype));
    const int axis = call_axis(c, attr_needed(c, "axis", ATTRIBUTE_INT)->i, rank_of(pieces.items[0]));
    return build_concat(c->g, pieces.items, pieces.count, axis);
}

static Node *lower_where(const OnnxCall *c) {
    enum { CONDITION, X, Y = 4, Z_SCALE = 7 };
    Node *z = build_select(c->g, call_input(c, CONDITION), dequantized(c, X), dequantized(c, Y));
    return quantized(c, z, Z_SCALE, call_input(c, X)->dtype);
}

enum { AXES_AS_ATTRIBUTE = 13 }; // an opset in which ReduceMean has them so

static const OnnxRule rules[] = {
    {"DynamicQuantizeLSTM",
     1,
     {12, 12},
     lower_dynamic_lstm,
     .attributes = "activation_alpha activation_beta activations clip direction hidden_size input_forget",
     .note = "Only the weights are quantised, so the result is closer to the float model's than ONNX Runtime's is."},
    {"DynamicQuantizeMatMul", 1, {3, 5}, lower_dynamic_matmul},
    {"MatMulIntegerToFloat", 1, {4, 7}, lower_matmul_to_float},
    {"QGemm", 1, {6, 9}, lower_quantized_gemm, .attributes = "alpha transA transB"},
    {"QLinearAdd", 1, {7, 8}, lower_binary, MAP_ADD},
    {"QLinearAveragePool",
     1,
     {4, 5},
     lower_unary,
     .attributes = "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"},
    {"QLinearConcat", 1, {5, ANY_NUMBER}, lower_concat, .attributes = "axis"},
    {"QLinearConv", 1, {8, 9}, lower_quantized_conv, .attributes = WINDOW_ATTRIBUTES " channels_last"},
    {"QLinearGlobalAveragePool", 1, {5, 5}, lower_unary, .attributes = "channels_last"},
    {"QLinearLeakyRelu", 1, {4, 5}, lower_unary, .attributes = "alpha"},
    {"QLinearMul", 1, {7, 8}, lower_binary, MAP_MUL},
    {"QLinearReduceMean", 1, {4, 5}, lower_unary, AXES_AS_ATTRIBUTE, .attributes = "axes keepdims"},
    {"QLinearSigmoid", 1, {4, 5}, lower_unary},
    {"QLinearSoftmax", 1, {4, 5}, lower_unary, .attributes = "axis opset"},
    {"QLinearWhere", 1, {9, 9}, lower_where},
};

const OnnxFamily onnx_ms_quantized = {"ONNX Runtime's 8-bit operators", rules, COUNT(rules), MICROSOFT};
