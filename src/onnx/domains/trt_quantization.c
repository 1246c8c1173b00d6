// The quantising pairs that NVIDIA's exporters wrote before ONNX had FP8, INT4 and blocks.
#include "onnx/operators.h"
#include "onnx/standard.h"

// A vector of scales lies along the first axis by default. With the data's rank, the scales' shape shows the blocks.
static StandardCall as_standard(const OnnxCall *c, const char *op_type) {
    Node *x = call_input(c, 0), *scale = call_float(c, 1);
    int64_t axis = attr_int(c, "axis", 0), block = attr_int(c, "block_size", 0);
    for (int i = 0; rank_of(scale) == rank_of(x) && rank_of(x) > 1 && i < rank_of(x); i++) {
        if (dim_same(size_of(x, i), size_of(scale, i)) || dim_is(shape_elements(&scale->shape), 1))
            continue;
        axis = i;
        if (!block)
            block = call_static(
                c, call_divide(c, size_of(x, i), size_of(scale, i), "the size must be a multiple of the blocks"),
                "the size of a block");
    }
    return (StandardCall){
        op_type, {x, scale, call_optional(c, 2)}, {int_attribute("axis", axis), int_attribute("block_size", block)}};
}

static Node *lower_quantize(const OnnxCall *c) {
    StandardCall quantize = as_standard(c, "QuantizeLinear");
    const DType dtype = attr_dtype(c, "output_dtype", (DType)c->rule->variant);
    if (quantize.in[2] && c->rule->variant != KILN_INT8)
        quantize.in[2] = build_cast(c->g, quantize.in[2], dtype);
    quantize.attributes[2] = int_attribute("output_dtype", dtype);
    return call_standard(c, &quantize);
}

static Node *lower_dequantize(const OnnxCall *c) {
    const DType dtype = call_input(c, 0)->dtype;
    if (c->rule->variant && dtype != (DType)c->rule->variant && !(c->rule->variant == KILN_INT4 && dtype == KILN_INT8))
        call_fail(c, "input 0 has type %s, but must be %s", dtype_name(dtype), dtype_name((DType)c->rule->variant));
    StandardCall dequantize = as_standard(c, "DequantizeLinear");
    dequantize.attributes[2] = int_attribute("output_dtype", attr_int(c, "output_dtype", 0));
    return call_standard(c, &dequantize);
}

// The last says which type the exporter traced with, which the scale has too.
#define PAIR_ATTRIBUTES "axis block_size output_dtype trt_high_precision_dtype"

static const OnnxRule rules[] = {
    {"DequantizeLinear", 1, {2, 3}, lower_dequantize, .attributes = PAIR_ATTRIBUTES},
    {"QuantizeLinear", 1, {2, 3}, lower_quantize, KILN_INT8, .attributes = PAIR_ATTRIBUTES},
    {"TRT_FP8DequantizeLinear", 1, {2, 3}, lower_dequantize, KILN_FLOAT8_E4M3FN, .attributes = PAIR_ATTRIBUTES},
    {"TRT_FP8QuantizeLinear", 1, {2, 3}, lower_quantize, KILN_FLOAT8_E4M3FN, .attributes = PAIR_ATTRIBUTES},
    {"TRT_INT4DequantizeLinear", 1, {2, 3}, lower_dequantize, KILN_INT4, .attributes = PAIR_ATTRIBUTES},
    {"TRT_INT4QuantizeLinear", 1, {2, 3}, lower_quantize, KILN_INT4, .attributes = PAIR_ATTRIBUTES},
};

const OnnxFamily onnx_trt_quantization = {"TensorRT's quantisation", rules, COUNT(rules), "trt"};
