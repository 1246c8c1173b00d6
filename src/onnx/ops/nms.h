// Boxes and their suppression, for the operators of every domain.
#pragma once

#include "onnx/call.h"

enum { BOX_WIDTH = 4 };

// The two halves of boxes [..., 4]: two corners, or a center and a size.
typedef struct {
    Node *first, *second;
} BoxHalves;

BoxHalves split_box(const OnnxCall *c, Node *boxes);
Node *join_box(Graph *g, BoxHalves box);
BoxHalves corners_of(Graph *g, BoxHalves centered);
BoxHalves low_and_high(Graph *g, BoxHalves corners);
// Rows of `table` [B, N, W], for row numbers [B, ...]; the result is [B, ..., W].
Node *take_rows(Graph *g, Node *table, Node *numbers);
// Which of `eligible` [B, C, N] are kept, with boxes that broadcast to [B, C, N, 4].
Node *emit_nms(const OnnxCall *c, BoxHalves corners, Node *eligible, Node *threshold, Node *limit);
