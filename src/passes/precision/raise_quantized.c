// Raises a product of two dequantised tensors to a product of the 8-bit tensors themselves.
#include "ir/magnitude.h"
#include "passes/precision/quantize.h"
#include "passes/shuffle.h"

enum {
    SIGN_OFFSET = 128,
    MAX_INT32_DEPTH = INT32_MAX / (UINT8_MAX * SIGN_OFFSET), // a sum of more products of bytes may wrap
};

// The scale or zero point of a shuffled tensor, at its smallest. It must vary along the first axis at most.
static Node *read_parameter(Graph *g, Node *parameter, const Shuffle *shuffle, const Node *operand) {
    parameter = build_cast(g, parameter, KILN_FLOAT32);
    Node *own = unbroadcast(parameter);
    if (!dim_is(shape_elements(&own->shape), 1)) {
        own = unbroadcast(build_shuffle(g, parameter, shuffle, &operand->shape));
        if (!own->is_constant || !dim_is(shape_product(&own->shape, 1, own->shape.rank), 1))
            return NULL;
        const float *values = constant_data(g, own);
        for (int64_t i = 1; i < own->shape.dims[0].constant; i++)
            if (values[i] != values[0])
                return own;
        return build_float(g, KILN_FLOAT32, values[0]);
    }
    return build_reshape(g, own, &(Shape){0});
}

// The scales are multiplied with each other and applied last. One that a run computes comes from the data's own range.
static bool can_regroup(const Graph *g, const Quantized *read) {
    return (!read->scale->is_constant || constant_within(g, read->scale, MIN_MOVABLE_FACTOR, MAX_MOVABLE_FACTOR)) &&
           (!read->zero->is_constant || is_movable_addend(g, read->zero));
}

static bool read_dequantized(Graph *g, Node *operand, Quantized *read) {
    Shuffle shuffle;
    Node *node = shuffle_source(operand, &shuffle);
    if (node_is_map(node, MAP_CAST) && node->in[0]->dtype == KILN_FLOAT32)
        node = node->in[0];
    if (node->dtype != KILN_FLOAT32)
        return false;
    *read = (Quantized){NULL, build_float(g, KILN_FLOAT32, 1), build_float(g, KILN_FLOAT32, 0)};
    if (node_is_map(node, MAP_MUL)) {
        read->scale = read_parameter(g, node->in[1], &shuffle, operand);
        node = node->in[0];
    }
    if (node_is_map(node, MAP_SUB)) {
        read->zero = read_parameter(g, node->in[1], &shuffle, operand);
        node = node->in[0];
    }
    if (!node_is_map(node, MAP_CAST) || !read->scale || !read->zero || !can_regroup(g, read))
        return false;
    DType dtype = node->in[0]->dtype;
    read->values = build_shuffle(g, node->in[0], &shuffle, &operand->shape);
    return dtype == KILN_INT8 || dtype == KILN_UINT8 || dtype == KILN_FLOAT8_E4M3FN;
}

// The same real values, with uint8 for int8 or the other way round.
static Quantized with_other_sign(Graph *g, Quantized operand) {
    bool is_unsigned = operand.values->dtype == KILN_UINT8;
    Shuffle shuffle;
    Node *source = shuffle_source(operand.values, &shuffle);
    Node *flipped = build_binary_with(g, MAP_XOR, source, is_unsigned ? SIGN_OFFSET : -SIGN_OFFSET);
    flipped = build_cast(g, flipped, is_unsigned ? KILN_INT8 : KILN_UINT8);
    return (Quantized){build_shuffle(g, flipped, &shuffle, &operand.values->shape), operand.scale,
                       build_binary_with(g, MAP_ADD, operand.zero, is_unsigned ? -SIGN_OFFSET : SIGN_OFFSET)};
}

// Padding holds the zero point, which must then be one of the operand's own values.
static bool is_own_value(const Node *zero, DType dtype) {
    double value;
    if (!uniform_float(zero, &value))
        return node_is_map(zero, MAP_CAST) && zero->in[0]->dtype == dtype;
    if (dtype_is_float(dtype))
        return value == 0;
    return value >= (double)dtype_lowest(dtype).i && value <= (double)dtype_highest(dtype).i && value == (int)value;
}

// Tensor cores take signed weights: x w = x (w - 128) + 128 sum(x).
static Node *with_signed_weights(Graph *g, const Node *gemm) {
    Node *zero = build_float(g, KILN_FLOAT32, 0);
    Node *weights = with_other_sign(g, (Quantized){gemm->in[1], NULL, zero}).values;
    Node *correction = build_binary_with(g, MAP_MUL, build_operand_sums(g, gemm, gemm->in[0], weights), SIGN_OFFSET);
    return build_add(g, build_raw_gemm(g, gemm, gemm->in[0], weights), correction);
}

static Node *raise_quantized(Graph *g, Node *node, void *argument) {
    const PassContext *context = argument;
    if (gemm_can_be_quantized(node) && node->in[1]->dtype == KILN_UINT8 && node->dtype == KILN_INT32)
        return with_signed_weights(g, node);
    Quantized x, w;
    if (!gemm_can_be_quantized(node) || dtype_size(node->in[0]->dtype) == 1 || !read_dequantized(g, node->in[0], &x) ||
        !read_dequantized(g, node->in[1], &w) || x.scale->shape.rank || x.zero->shape.rank ||
        !is_own_value(x.zero, x.values->dtype))
        return node;
    bool is_float = dtype_is_float(x.values->dtype);
    if (!is_float && shape_product(&w.values->shape, 1, w.values->shape.rank).constant > MAX_INT32_DEPTH)
        return node;
    if (is_float != dtype_is_float(w.values->dtype) ||
        context->options.lacking >> (is_float ? PRECISION_FP8 : PRECISION_INT8) & 1)
        return node;
    // A zero point of 0 spares a convolution its padded copy.
    if (node->op == OP_CONV && !is_float &&
        constant_is(x.zero, x.values->dtype == KILN_UINT8 ? SIGN_OFFSET : -SIGN_OFFSET))
        x = with_other_sign(g, x);
    return build_quantized_gemm(g, node, x, w.values->dtype == KILN_UINT8 ? with_other_sign(g, w) : w);
}

void pass_raise_quantized(Graph *g, const PassContext *context) { graph_rewrite(g, raise_quantized, (void *)context); }
