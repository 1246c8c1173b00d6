// What the files of ONNX Runtime's domain share.
#pragma once

#include "onnx/operators.h"
#include "onnx/standard.h"

#define MICROSOFT "com.microsoft"
#define WINDOW_ATTRIBUTES "auto_pad dilations group kernel_shape pads strides"

// The float32 product of two 8-bit tensors. Zero points may be NULL; they and the scales are as in QLinearMatMul.
Node *dequantized_product(const OnnxCall *c, Node *a, Node *a_scale, Node *a_zero, Node *b, Node *b_scale,
                          Node *b_zero);
// The standard Attention's `scale`, from the node's, for which 0 means the usual one.
OnnxAttribute attention_scale(const OnnxCall *c);
