// Constant matrices that a model quantises by block. Products and gathers read them packed, and all else expanded.
#pragma once

#include "onnx/call.h"

// The operands of a DequantizeLinear. `scales` and `zeros`, which may be NULL, have one element for each block.
typedef struct {
    Node *codes, *scales, *zeros;
    int axis; // that the blocks lie along
    int64_t block;
} BlockWeights;

// Says that `expanded` has the value of these weights. Those that OP_DEQUANTIZE cannot hold are passed over.
void note_block_weights(const OnnxCall *c, const Node *expanded, BlockWeights weights);
// `x` as a view of an OP_DEQUANTIZE, if it is such weights with their blocks along `axis`, perhaps transposed or cast.
// Else `x` itself.
Node *as_packed(const OnnxCall *c, Node *x, int axis);
