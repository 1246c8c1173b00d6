#include "onnx/operators.h"

static const float selu_alpha = 1.67326319F, selu_gamma = 1.05070102F;
static const double hard_swish_slope = 1.0 / 6;

static Node *lower_map(const OnnxCall *c) { return build_unary(c->g, c->rule->variant, call_input(c, 0)); }

static Node *lower_relu(const OnnxCall *c) { return build_binary_with(c->g, MAP_MAX, call_input(c, 0), 0); }

static Node *when_negative(Graph *g, Node *x, Node *instead) {
    return build_select(g, emit_is_negative(g, x), instead, x);
}

static Node *lower_leaky_relu(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    return when_negative(c->g, x, emit_times(c->g, x, attr_float(c, "alpha", 0.01F)));
}

static Node *lower_prelu(const OnnxCall *c) {
    Node *x = call_input(c, 0), *slope = call_input(c, 1);
    if (c->opset < 7 && rank_of(slope) == 1 && rank_of(x) > 1) // a slope for each channel
        slope = emit_align(c->g, slope, 1, rank_of(x));
    return when_negative(c->g, x, build_mul(c->g, x, slope));
}

static Node *exponential_unit(Graph *g, Node *x, Node *exponent, float alpha) {
    return when_negative(g, x, emit_times(g, build_unary(g, MAP_EXPM1, exponent), alpha));
}

static Node *lower_elu(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    return exponential_unit(c->g, x, x, attr_float(c, "alpha", 1));
}

static Node *lower_celu(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    float alpha = attr_float(c, "alpha", 1);
    return exponential_unit(c->g, x, build_binary_with(c->g, MAP_DIV, x, alpha), alpha);
}

static Node *lower_selu(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    return emit_times(c->g, exponential_unit(c->g, x, x, attr_float(c, "alpha", selu_alpha)),
                      attr_float(c, "gamma", selu_gamma));
}

static Node *lower_thresholded_relu(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    return emit_where(c->g, emit_less(c->g, emit_number(c->g, x, attr_float(c, "alpha", 1)), x), x, 0);
}

static Node *hard_sigmoid(Graph *g, Node *x, double alpha, double beta) {
    return emit_clamp(g, emit_plus(g, emit_times(g, x, alpha), beta), 0, 1);
}

static Node *lower_hard_sigmoid(const OnnxCall *c) {
    return hard_sigmoid(c->g, call_float(c, 0), attr_float(c, "alpha", 0.2F), attr_float(c, "beta", 0.5F));
}

static Node *lower_hard_swish(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    return build_mul(c->g, x, hard_sigmoid(c->g, x, hard_swish_slope, 0.5));
}

// max(x, 0) + log(1 + exp(-|x|)), which cannot overflow.
static Node *lower_softplus(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_float(c, 0);
    Node *small = build_unary(g, MAP_EXP, build_unary(g, MAP_NEG, build_unary(g, MAP_ABS, x)));
    return build_add(g, build_binary_with(g, MAP_MAX, x, 0), build_unary(g, MAP_LOG1P, small));
}

static Node *lower_mish(const OnnxCall *c) {
    return build_mul(c->g, call_float(c, 0), build_unary(c->g, MAP_TANH, lower_softplus(c)));
}

static Node *lower_softsign(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    return build_div(c->g, x, emit_plus(c->g, build_unary(c->g, MAP_ABS, x), 1));
}

static Node *gated(const OnnxCall *c, Node *y) { return c->n_in > 1 ? build_mul(c->g, y, call_input(c, 1)) : y; }

static Node *lower_swish(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    Node *gate = build_unary(c->g, MAP_SIGMOID, emit_times(c->g, x, attr_float(c, "alpha", 1)));
    return gated(c, build_mul(c->g, x, gate));
}

static Node *lower_gelu(const OnnxCall *c) {
    MapOp map = attr_choice(c, "approximate", CHOICES("none", "tanh")) ? MAP_GELU_TANH : MAP_GELU;
    return gated(c, build_unary(c->g, map, call_float(c, 0)));
}

static Node *lower_shrink(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0);
    if (!dtype_is_float(x->dtype))
        x = build_cast(g, x, KILN_FLOAT64);
    float bias = attr_float(c, "bias", 0), limit = attr_float(c, "lambd", 0.5F);
    Node *above = emit_where(g, emit_less(g, emit_number(g, x, limit), x), emit_plus(g, x, -bias), 0);
    return call_narrow(c, build_select(g, build_binary_with(g, MAP_LESS, x, -limit), emit_plus(g, x, bias), above));
}

// Before opset 13, these three work on all the axes from `axis` on.
static Axes softmax_axes(const OnnxCall *c) {
    int rank = rank_of(call_float(c, 0));
    return c->opset < 13 ? axis_range(attr_axis(c, rank > 1 ? 1 : 0, rank), rank) : axis_bit(attr_axis(c, -1, rank));
}

static Node *lower_softmax(const OnnxCall *c) { return build_softmax(c->g, call_float(c, 0), softmax_axes(c)); }

static Node *lower_log_softmax(const OnnxCall *c) { return emit_log_softmax(c->g, call_float(c, 0), softmax_axes(c)); }

static Node *lower_hardmax(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_float(c, 0);
    Axes axes = softmax_axes(c);
    int axis = __builtin_ctz(axes), end = axis + __builtin_popcount(axes);
    Node *rows = emit_regroup(g, x, axis, end, &SHAPE(shape_product(&x->shape, axis, end)));
    Node *wins = emit_equal(g, build_iota(g, &rows->shape, axis), emit_arg_extreme(g, rows, COMBINE_MAX, axis, false));
    return build_reshape(g, call_narrow(c, wins), &x->shape);
}

static const OnnxRule rules[] = {
    {"Celu", 12, {1, 1}, lower_celu},
    {"Elu", 1, {1, 1}, lower_elu},
    {"GeGLU", 29, {2, 2}, lower_gelu},
    {"Gelu", 20, {1, 1}, lower_gelu},
    {"HardSigmoid", 1, {1, 1}, lower_hard_sigmoid},
    {"HardSwish", 14, {1, 1}, lower_hard_swish},
    {"Hardmax", 1, {1, 1}, lower_hardmax},
    {"LeakyRelu", 1, {1, 1}, lower_leaky_relu},
    {"LogSoftmax", 1, {1, 1}, lower_log_softmax},
    {"Mish", 18, {1, 1}, lower_mish},
    {"PRelu", 1, {2, 2}, lower_prelu},
    {"Relu", 1, {1, 1}, lower_relu},
    {"Selu", 1, {1, 1}, lower_selu},
    {"Shrink", 9, {1, 1}, lower_shrink},
    {"Sigmoid", 1, {1, 1}, lower_map, MAP_SIGMOID},
    {"Softmax", 1, {1, 1}, lower_softmax},
    {"Softplus", 1, {1, 1}, lower_softplus},
    {"Softsign", 1, {1, 1}, lower_softsign},
    {"SwiGLU", 28, {2, 2}, lower_swish},
    {"Swish", 24, {1, 1}, lower_swish},
    {"Tanh", 1, {1, 1}, lower_map, MAP_TANH},
    {"ThresholdedRelu", 1, {1, 1}, lower_thresholded_relu},
};

const OnnxFamily onnx_activations = {"Activations", rules, COUNT(rules)};
