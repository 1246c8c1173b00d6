// The sliding windows of convolutions and pools, from their attributes.
#pragma once

#include "onnx/call.h"

typedef enum { PADS_EXPLICIT, PADS_VALID, PADS_SAME_UPPER, PADS_SAME_LOWER } AutoPad;

typedef struct {
    Window window;
    Dim after[MAX_WINDOW_RANK];     // the padding at the end of each axis
    Dim positions[MAX_WINDOW_RANK]; // the result's spatial sizes
    AutoPad auto_pad;
} Sliding;

// Reads the strides, dilations and explicit pads. The sizes come from `size`, or from kernel_shape if that is NULL.
Sliding sliding_read(const OnnxCall *c, int rank, const Dim *size);
// As sliding_read, and settles automatic padding and the positions for an input [N, C, spatial...].
Sliding sliding_over(const OnnxCall *c, const Node *x, const Dim *size);
// How far the window reaches along an axis.
Dim window_span(const Window *window, int axis);
// The input position along `axis` of each tap: int64 [positions..., taps...], with size 1 along the other axes.
Node *sliding_taps(Graph *g, const Sliding *sliding, int axis);

static inline Node *channels_last(Graph *g, Node *x) { return build_move_axis(g, x, 1, rank_of(x) - 1); }
static inline Node *channels_first(Graph *g, Node *x) { return build_move_axis(g, x, rank_of(x) - 1, 1); }
// An input [N, C, spatial...] with a number of spatial axes that a window can have.
static inline Node *call_image(const OnnxCall *c, int index) { return call_ranked(c, index, 3, MAX_WINDOW_RANK + 2); }
// An attribute with `count` items from `least` up, or with none, which stands for all being `fallback`.
void attr_per_axis(const OnnxCall *c, const char *name, int count, int64_t least, int64_t fallback, int64_t *values);
