#include "onnx/operators.h"
#include "onnx/ratio.h"

static Node *lower_unary(const OnnxCall *c) { return build_unary(c->g, c->rule->variant, call_input(c, 0)); }

// Before opset 7, the second operand could be aligned with any axis of the first.
static Node *second_operand(const OnnxCall *c) {
    Node *a = call_input(c, 0), *b = call_input(c, 1);
    if (!attr_int(c, "broadcast", 0) || !attr_find(c, "axis", ATTRIBUTE_INT) || dim_is(shape_elements(&b->shape), 1))
        return b;
    return emit_align(c->g, b, attr_axis(c, 0, rank_of(a)), rank_of(a));
}

static Node *lower_binary(const OnnxCall *c) {
    return build_binary(c->g, c->rule->variant, call_input(c, 0), second_operand(c));
}

// A comparison of sizes that went through floats is still known on the host.
static Node *lower_comparison(const OnnxCall *c) { return fold_to_dims(c->g, lower_binary(c)); }

static Node *lower_greater(const OnnxCall *c) {
    return fold_to_dims(c->g, build_binary(c->g, c->rule->variant, second_operand(c), call_input(c, 0)));
}

// Exporters spell Expand's target as Where(Equal(shape, -1), 1, shape), which folds once a size cannot be negative.
static Node *lower_equal(const OnnxCall *c) {
    Node *a = call_input(c, 0), *b = second_operand(c);
    bool compares_sizes = a->op == OP_DIMS && a->dtype == KILN_INT64 && b->dtype == KILN_INT64;
    const Dim *others = compares_sizes && shape_same(&a->shape, &b->shape) ? known_values(c->g, b) : NULL;
    if (!others)
        return lower_comparison(c);
    int64_t count = shape_elements(&a->shape).constant;
    Dim *equal = NEW_ARRAY(c->im->arena, Dim, count);
    for (int64_t i = 0; i < count; i++) {
        Dim own = a->attrs.values[i];
        bool signs_differ = dim_is(call_is_negative(c, own), 0) && dim_upper_bound(others[i]) < 0;
        equal[i] = signs_differ ? dim_of(0) : dim_equals(own, others[i]);
    }
    return build_dims(c->g, KILN_BOOL, &a->shape, equal);
}

static Node *lower_variadic(const OnnxCall *c) {
    Node *y = call_input(c, 0);
    for (int i = 1; i < c->n_in; i++)
        y = build_binary(c->g, c->rule->variant, y, call_input(c, i));
    return y;
}

static Node *lower_mean(const OnnxCall *c) { return build_binary_with(c->g, MAP_DIV, lower_variadic(c), c->n_in); }

static Node *lower_pow(const OnnxCall *c) {
    Node *x = call_input(c, 0), *exponent = second_operand(c);
    DType common = dtype_is_float(exponent->dtype) && !dtype_is_float(x->dtype) ? KILN_FLOAT64 : x->dtype;
    exponent = build_cast(c->g, exponent, dtype_compute(common));
    return call_narrow(c, build_binary(c->g, MAP_POW, build_cast(c->g, x, common), exponent));
}

static Node *lower_mod(const OnnxCall *c) {
    Node *a = call_input(c, 0), *b = call_input(c, 1);
    if (attr_int(c, "fmod", 0))
        return build_binary(c->g, MAP_REM, a, b);
    return call_narrow(c, emit_modulo(c->g, a, b));
}

static Node *lower_shift(const OnnxCall *c) {
    attr_needed(c, "direction", ATTRIBUTE_STRING);
    MapOp map = attr_choice(c, "direction", CHOICES("LEFT", "RIGHT")) ? MAP_SHIFT_RIGHT : MAP_SHIFT_LEFT;
    return build_binary(c->g, map, call_input(c, 0), call_input(c, 1));
}

static Node *lower_reciprocal(const OnnxCall *c) {
    Node *x = call_float(c, 0);
    return build_div(c->g, emit_number(c->g, x, 1), x);
}

static Node *lower_erf(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    return call_narrow(c, build_unary(c->g, MAP_ERF, dtype_is_float(x->dtype) ? x : build_cast(c->g, x, KILN_FLOAT32)));
}

static Node *lower_sign(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0), *y = x;
    if (!dtype_is_unsigned(x->dtype))
        y = build_select(g, emit_is_negative(g, x), emit_number(g, x, -1), y);
    return build_select(g, emit_is_positive(g, x), emit_number(g, x, 1), y);
}

static Node *lower_is_inf(const OnnxCall *c) {
    Node *x = call_float(c, 0), *y = emit_filled(c->g, KILN_BOOL, &x->shape, 0);
    if (attr_int(c, "detect_positive", 1))
        y = emit_or(c->g, y, build_binary_with(c->g, MAP_EQUAL, x, INFINITY));
    if (attr_int(c, "detect_negative", 1))
        y = emit_or(c->g, y, build_binary_with(c->g, MAP_EQUAL, x, -INFINITY));
    return y;
}

static Node *lower_where(const OnnxCall *c) {
    return build_select(c->g, call_input(c, 0), call_input(c, 1), call_input(c, 2));
}

static Node *lower_clip(const OnnxCall *c) {
    static const struct {
        const char *name;
        MapOp map;
    } limits[] = {{"min", MAP_MAX}, {"max", MAP_MIN}};
    Node *y = call_input(c, 0);
    for (int i = 0; i < COUNT(limits); i++) {
        const OnnxAttribute *attribute = attr_find(c, limits[i].name, ATTRIBUTE_FLOAT);
        if (attribute)
            y = build_binary_with(c->g, limits[i].map, y, attribute->f);
        else if (call_optional(c, 1 + i))
            y = build_binary(c->g, limits[i].map, y, emit_scalar(c->g, call_input(c, 1 + i)));
    }
    return y;
}

#define UNARY(name, since, map) \
    { name, since, {1, 1}, lower_unary, map }
#define BINARY(name, since, map) \
    { name, since, {2, 2}, lower_binary, map }

static const OnnxRule rules[] = {
    UNARY("Abs", 1, MAP_ABS),
    UNARY("Acos", 7, MAP_ACOS),
    UNARY("Acosh", 9, MAP_ACOSH),
    BINARY("Add", 1, MAP_ADD),
    BINARY("And", 1, MAP_AND),
    UNARY("Asin", 7, MAP_ASIN),
    UNARY("Asinh", 9, MAP_ASINH),
    UNARY("Atan", 7, MAP_ATAN),
    UNARY("Atanh", 9, MAP_ATANH),
    {"BitShift", 11, {2, 2}, lower_shift},
    BINARY("BitwiseAnd", 18, MAP_AND),
    UNARY("BitwiseNot", 18, MAP_NOT),
    BINARY("BitwiseOr", 18, MAP_OR),
    BINARY("BitwiseXor", 18, MAP_XOR),
    UNARY("Ceil", 1, MAP_CEIL),
    {"Clip", 1, {1, 1}, lower_clip},
    {"Clip", 11, {1, 3}, lower_clip},
    UNARY("Cos", 7, MAP_COS),
    UNARY("Cosh", 9, MAP_COSH),
    {"Div", 1, {2, 2}, lower_binary, MAP_DIV, "An integer divided by zero gives 0."},
    {"Equal", 1, {2, 2}, lower_equal, MAP_EQUAL},
    {"Erf", 9, {1, 1}, lower_erf},
    UNARY("Exp", 1, MAP_EXP),
    UNARY("Expm1", 29, MAP_EXPM1),
    UNARY("Floor", 1, MAP_FLOOR),
    {"Greater", 1, {2, 2}, lower_greater, MAP_LESS},
    {"GreaterOrEqual", 12, {2, 2}, lower_greater, MAP_LESS_EQUAL},
    {"IsInf", 10, {1, 1}, lower_is_inf},
    UNARY("IsNaN", 9, MAP_IS_NAN),
    {"Less", 1, {2, 2}, lower_comparison, MAP_LESS},
    {"LessOrEqual", 12, {2, 2}, lower_comparison, MAP_LESS_EQUAL},
    UNARY("Log", 1, MAP_LOG),
    UNARY("Log1p", 29, MAP_LOG1P),
    {"Max", 1, {1, ANY_NUMBER}, lower_variadic, MAP_MAX},
    {"Mean", 1, {1, ANY_NUMBER}, lower_mean, MAP_ADD},
    {"Min", 1, {1, ANY_NUMBER}, lower_variadic, MAP_MIN},
    {"Mod", 10, {2, 2}, lower_mod},
    BINARY("Mul", 1, MAP_MUL),
    UNARY("Neg", 1, MAP_NEG),
    UNARY("Not", 1, MAP_NOT),
    BINARY("Or", 1, MAP_OR),
    {"Pow", 1, {2, 2}, lower_pow},
    {"Reciprocal", 1, {1, 1}, lower_reciprocal},
    UNARY("Round", 11, MAP_ROUND),
    {"Sign", 9, {1, 1}, lower_sign},
    UNARY("Sin", 7, MAP_SIN),
    UNARY("Sinh", 9, MAP_SINH),
    UNARY("Sqrt", 1, MAP_SQRT),
    BINARY("Sub", 1, MAP_SUB),
    {"Sum", 1, {1, ANY_NUMBER}, lower_variadic, MAP_ADD},
    UNARY("Tan", 7, MAP_TAN),
    {"Where", 9, {3, 3}, lower_where},
    BINARY("Xor", 1, MAP_XOR),
};

const OnnxFamily onnx_arithmetic = {"Arithmetic and logic", rules, COUNT(rules)};
