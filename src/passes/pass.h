// The single passes, and what they share. Each works on one graph, and leaves the bodies in it alone.
#pragma once

#include "ir/build.h"
#include "passes/pass_context.h"

void pass_simplify(Graph *g, const PassContext *context);
void pass_raise_gelu(Graph *g, const PassContext *context);
void pass_raise_attention(Graph *g, const PassContext *context);
void pass_loops(Graph *g, const PassContext *context);
void pass_layout(Graph *g, const PassContext *context);
void pass_narrow_slices(Graph *g, const PassContext *context);
void pass_concats(Graph *g, const PassContext *context);
void pass_raise_quantized(Graph *g, const PassContext *context);
void pass_fold_affine(Graph *g, const PassContext *context);
void pass_order_filters(Graph *g, const PassContext *context);
void pass_merge_branches(Graph *g, const PassContext *context);
void pass_tie_embeddings(Graph *g, const PassContext *context);
void pass_pack_weights(Graph *g, const PassContext *context);
void pass_merge_gemms(Graph *g, const PassContext *context);
void pass_quantize(Graph *g, const PassContext *context);
void pass_precision(Graph *g, const PassContext *context);
void pass_fold_norms(Graph *g, const PassContext *context);

static inline int last_axis(const Node *node) { return node->shape.rank - 1; }
static inline Dim last_size(const Node *node) { return node->shape.dims[last_axis(node)]; }

// Whether every element is the same known float.
bool uniform_float(const Node *node, double *value);
// If `node` is some x times, or over, a uniform float: x, with `factor` set to what it is multiplied by. Else NULL.
Node *scaled_operand(const Node *node, double *factor);
// Whether `node` is a constant that varies along its last axis at most.
bool is_channel_constant(Node *node);
// The values of such a constant along that axis.
Node *build_channel_values(Graph *g, Node *node);
// Moves the constants to the front of the graph, so that a rewrite can use any of them anywhere.
void move_constants_first(Graph *g);
// By node id: whether it is among the graph's outputs.
bool *find_outputs(Arena *arena, const Graph *g);
