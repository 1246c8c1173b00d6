// Quantising and dequantising, always spelled in one form so that passes can recognise it.
#pragma once

#include "onnx/emit.h"

// cast(min(max(round(x / scale) + float(zero), lowest), highest)). A float type is not rounded before the cast.
// `zero` may be NULL, and both broadcast against x.
Node *emit_quantize(Graph *g, Node *x, Node *scale, Node *zero, DType dtype);
// Symmetric weights come with a zero for each channel. This gives one zero for those, and anything else as it is.
Node *collapse_zeros(Graph *g, Node *parameter);
// (float(q) - float(zero)) * scale, in float32.
Node *emit_dequantize(Graph *g, Node *q, Node *scale, Node *zero);
