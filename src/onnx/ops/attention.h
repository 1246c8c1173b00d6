// The heads of attention, for the operators of every domain.
#pragma once

#include "onnx/call.h"

// The axes of a query, key or value.
enum { BATCH, HEADS, LENGTH, WIDTH, RANK };

// From [batch, length, heads * width], and back.
Node *split_heads(const OnnxCall *c, Node *x, Dim heads);
Node *join_heads(Graph *g, Node *y);
// Those of ONNX's Attention. `causal_offset` is NULL unless it is causal.
Attrs attention_attrs(float scale, float cap, const Dim *causal_offset);
