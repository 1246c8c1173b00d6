#include "onnx/ops/conversions.h"
#include "onnx/operators.h"
#include "onnx/ops/block_weights.h"
#include "onnx/ratio.h"

enum { FLOAT32_FRACTION_BITS = 23 };

static bool is_float8(DType dtype) { return dtype >= KILN_FLOAT8_E4M3FN && dtype <= KILN_FLOAT8_E5M2FNUZ; }

// float8e8m0 is a bare exponent, so the rounding is done on a float32's bits.
static Node *cast_to_exponent(const OnnxCall *c, Node *x) {
    static const uint32_t unit = 1U << FLOAT32_FRACTION_BITS, increments[] = {unit - 1, 0, unit / 2};
    Graph *g = c->g;
    double lowest = ldexp(1, -127), highest = ldexp(1, 127);
    x = build_unary(g, MAP_ABS, build_cast(g, x, KILN_FLOAT32));
    Node *inside = emit_clamp(g, x, lowest, highest);
    Node *bits = emit_plus(g, build_bitcast(g, inside, KILN_UINT32),
                           increments[attr_choice(c, "round_mode", CHOICES("up", "down", "nearest"))]);
    Node *power = build_bitcast(g, build_binary_with(g, MAP_AND, bits, UINT32_MAX - (unit - 1)), KILN_FLOAT32);
    // The lowest power is subnormal in a float32, which has no exponent bits for it.
    power = build_select(g, build_binary_with(g, MAP_EQUAL, inside, lowest), inside,
                         build_binary_with(g, MAP_MAX, power, lowest));
    Node *valid = emit_equal(g, attr_int(c, "saturate", 1) ? inside : x, inside);
    return build_cast(g, emit_where(g, valid, power, NAN), KILN_FLOAT8_E8M0);
}

static Node *cast_to(const OnnxCall *c, DType dtype) {
    Node *x = call_input(c, 0);
    if (x->dtype == dtype)
        return x;
    if (dtype == KILN_FLOAT8_E8M0)
        return cast_to_exponent(c, x);
    if (is_float8(dtype) && attr_int(c, "saturate", 1))
        return emit_saturate(c->g, x, dtype);
    // A value beyond the range of a 4- or 2-bit integer keeps its low bits.
    if (dtype_is_float(x->dtype) && dtype_is_integer(dtype) && dtype_compute(dtype) != dtype)
        x = build_cast(c->g, x, KILN_INT32);
    Node *y = build_cast(c->g, x, dtype);
    return dtype_is_float(x->dtype) && dtype_is_integer(dtype) ? fold_to_dims(c->g, y) : y;
}

static Node *lower_cast(const OnnxCall *c) { return cast_to(c, attr_dtype(c, "to", 0)); }

static Node *lower_cast_like(const OnnxCall *c) { return cast_to(c, call_input(c, 1)->dtype); }

// The codes of a narrow float rise with its magnitude, so a binary search finds them.
static Node *narrow_float_bits(Graph *g, Node *x) {
    int sign_bit = dtype_bits(x->dtype) - (x->dtype != KILN_FLOAT8_E8M0);
    Node *wide = emit_widen(g, x), *magnitude = build_unary(g, MAP_ABS, wide);
    Node *codes = emit_filled(g, KILN_INT32, &x->shape, 0);
    for (int bit = sign_bit - 1; bit >= 0; bit--) {
        Node *higher = emit_plus(g, codes, 1 << bit);
        codes = build_select(g, emit_at_most(g, emit_from_bits(g, higher, x->dtype), magnitude), higher, codes);
    }
    Node *is_negative = emit_is_negative(g, build_bitcast(g, wide, KILN_INT32));
    codes = build_select(g, is_negative, emit_plus(g, codes, 1 << sign_bit), codes);
    uint16_t nan_code = 0;
    scalar_store(x->dtype, &nan_code, 0, (Scalar){.f = NAN});
    return emit_where(g, emit_not(g, build_unary(g, MAP_IS_NAN, x)), codes, nan_code);
}

static Node *lower_bitcast(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0);
    DType dtype = attr_dtype(c, "to", 0);
    bool has_bool = dtype == KILN_BOOL || x->dtype == KILN_BOOL;
    if (has_bool ? dtype_size(dtype) != dtype_size(x->dtype) : dtype_bits(dtype) != dtype_bits(x->dtype))
        call_fail(c, "%s and %s differ in size", dtype_name(x->dtype), dtype_name(dtype));
    if (dtype == x->dtype)
        return x;
    if (x->dtype == KILN_BOOL || dtype_compute(x->dtype) != x->dtype) {
        Node *bits = dtype_is_float(x->dtype) ? narrow_float_bits(g, x) : x;
        x = build_cast(g, bits, dtype_size(dtype) == 1 ? KILN_UINT8 : KILN_UINT16);
    }
    return emit_from_bits(g, x, dtype);
}

static Node *offset_by(Graph *g, MapOp map, Node *x, Node *zero) {
    return zero && !constant_is(zero, 0) ? build_binary(g, map, x, build_cast(g, zero, x->dtype)) : x;
}

static Node *round_quotient(Graph *g, Node *quotient, Node *zero, DType dtype) {
    if (!dtype_is_float(dtype))
        quotient = build_unary(g, MAP_ROUND, quotient);
    return offset_by(g, MAP_ADD, quotient, zero);
}

Node *emit_quantize(Graph *g, Node *x, Node *scale, Node *zero, DType dtype) {
    Node *quotient = build_div(g, build_cast(g, x, KILN_FLOAT32), build_cast(g, scale, KILN_FLOAT32));
    return emit_saturate(g, round_quotient(g, quotient, zero, dtype), dtype);
}

Node *emit_dequantize(Graph *g, Node *q, Node *scale, Node *zero) {
    return build_mul(g, offset_by(g, MAP_SUB, build_cast(g, q, KILN_FLOAT32), zero),
                     build_cast(g, scale, KILN_FLOAT32));
}

Node *collapse_zeros(Graph *g, Node *parameter) {
    if (!parameter || parameter->op != OP_CONSTANT || !dtype_is_integer(parameter->dtype))
        return parameter;
    for (int64_t i = 0, count = shape_elements(&parameter->shape).constant; i < count; i++)
        if (scalar_load(parameter->dtype, parameter->attrs.data, i).i)
            return parameter;
    return build_int(g, parameter->dtype, 0);
}

// A scale or zero point, for the whole tensor, for each position of an axis or for each block, shaped to fit x.
static Node *parameter(const OnnxCall *c, int index) {
    Graph *g = c->g;
    Node *x = call_input(c, 0), *p = index == 1 ? call_input(c, index) : call_optional(c, index);
    if (!p || dim_is(shape_elements(&p->shape), 1))
        return p ? emit_scalar(g, p) : NULL;
    int axis = attr_axis(c, 1, rank_of(x));
    if (attr_int(c, "block_size", 0) == 0)
        return emit_align(g, call_ranked(c, index, 1, 1), axis, rank_of(x));
    Dim block = dim_of(attr_positive(c, "block_size"));
    p = call_ranked(c, index, rank_of(x), rank_of(x));
    call_require_equal(c, size_of(p, axis), dim_div_up(size_of(x, axis), block),
                       "the number of scales and of blocks must be equal");
    Node *blocks = build_div(g, emit_positions(g, size_of(x, axis), 0, 1), emit_index(g, block));
    return build_take(g, p, blocks, axis, INDEX_TRUSTED);
}

static Node *lower_quantize(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0), *scale = parameter(c, 1), *zero = parameter(c, 2);
    DType dtype = zero ? zero->dtype : attr_dtype(c, "output_dtype", KILN_UINT8);
    bool is_half = scale->dtype == KILN_FLOAT16 || scale->dtype == KILN_BFLOAT16;
    DType precision = attr_dtype(c, "precision", is_half && x->dtype == scale->dtype ? x->dtype : KILN_FLOAT32);
    bool saturates = !is_float8(dtype) || attr_int(c, "saturate", 1);
    if (precision == KILN_FLOAT32 && saturates)
        return emit_quantize(g, x, scale, zero, dtype);
    Node *quotient = build_div(g, emit_widen(g, build_cast(g, x, precision)), build_cast(g, scale, precision));
    Node *y = round_quotient(g, emit_widen(g, build_cast(g, quotient, precision)), zero, dtype);
    return saturates ? emit_saturate(g, y, dtype) : build_cast(g, y, dtype);
}

static Node *lower_dequantize(const OnnxCall *c) {
    Node *scale = parameter(c, 1);
    DType dtype = attr_dtype(c, "output_dtype", scale->dtype == KILN_FLOAT8_E8M0 ? KILN_FLOAT32 : scale->dtype);
    Node *codes = call_input(c, 0);
    Node *y = build_cast(c->g, emit_dequantize(c->g, codes, scale, parameter(c, 2)), dtype);
    if (attr_int(c, "block_size", 0) > 0 && rank_of(scale))
        note_block_weights(c, y,
                           (BlockWeights){codes, call_input(c, 1), call_optional(c, 2), attr_axis(c, 1, rank_of(codes)),
                                          attr_int(c, "block_size", 0)});
    return y;
}

static Node *lower_dynamic_quantize(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_float(c, 0);
    Axes all = axis_range(0, rank_of(x));
    Node *low = build_binary_with(g, MAP_MIN, emit_reduce_away(g, x, COMBINE_MIN, all), 0);
    Node *high = build_binary_with(g, MAP_MAX, emit_reduce_away(g, x, COMBINE_MAX, all), 0);
    Node *span = build_sub(g, high, low);
    Node *scale = emit_where(g, emit_is_positive(g, span), build_binary_with(g, MAP_DIV, span, UINT8_MAX), 1);
    Node *zero = emit_quantize(g, build_unary(g, MAP_NEG, low), scale, NULL, KILN_UINT8);
    call_give(c, 1, scale);
    call_give(c, 2, zero);
    return emit_quantize(g, x, scale, zero, KILN_UINT8);
}

static const OnnxRule rules[] = {
    {"BitCast", 26, {1, 1}, lower_bitcast, .note = "A float narrower than 32 bits does not keep a NaN's payload."},
    {"Cast", 6, {1, 1}, lower_cast, .note = "Not to or from strings."},
    {"CastLike", 15, {2, 2}, lower_cast_like, .note = "Not to or from strings."},
    {"DequantizeLinear", 10, {2, 3}, lower_dequantize},
    {"DynamicQuantizeLinear", 11, {1, 1}, lower_dynamic_quantize},
    {"QuantizeLinear", 10, {2, 3}, lower_quantize},
};

const OnnxFamily onnx_conversions = {"Conversions", rules, COUNT(rules)};
