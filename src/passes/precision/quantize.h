// Products of 8-bit operands, from calibrated ranges or from a model's own quantise and dequantise nodes.
#pragma once

#include "passes/pass.h"

// A tensor whose real value is (values - zero) * scale. The two are float32, and broadcast against it.
typedef struct {
    Node *values, *scale, *zero;
} Quantized;

// The value of `product`, with these in the place of its operands. x has one scale and zero, and w one for each filter.
Node *build_quantized_gemm(Graph *g, const Node *gemm, Quantized x, Quantized w);
// The same product of these operands as they are, in their accumulator's type.
Node *build_raw_gemm(Graph *g, const Node *gemm, Node *x, Node *w);
// For each row of that product, the sum of the elements of x that it reads.
Node *build_operand_sums(Graph *g, const Node *gemm, Node *x, const Node *w);
// Whether `product` has weights and a form that 8-bit kernels take.
bool gemm_can_be_quantized(const Node *gemm);

// In a graph as it was imported: the named tensors whose ranges quantising needs.
NodeList find_calibration_points(Arena *arena, Graph *g);
// In a graph as it was imported: fills in context->ranges, and returns how many products have one.
int attach_ranges(Arena *arena, PassContext *context);
// After attach_ranges: that of a product's first operand, or NULL.
const NamedRange *range_of_product(const PassContext *context, const Node *gemm);
// By node id: whether a product is to be quantised from its range.
bool *choose_quantized(Arena *arena, const Graph *g, const PassContext *context);
// The value of a chosen product, computed from 8-bit operands.
Node *build_calibrated_gemm(Graph *g, const PassContext *context, const Node *gemm);
