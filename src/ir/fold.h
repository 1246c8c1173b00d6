// What the builders share: making a node, or whatever simpler thing has its value.
#pragma once

#include "ir/build.h"

// Inserts a node that the caller has checked, unless its value is known or an equal node exists.
Node *fold_or_insert(Graph *g, Op op, DType dtype, const Shape *shape, Node *const *in, int n_in, Attrs attrs);
// An equal node if there is one, or else a new one like `wanted`, which is not itself in the graph.
Node *share_or_insert(Graph *g, const Node *wanted);
// The elements of a small integer or bool node, worked out from those of its inputs; NULL if that cannot be done.
const Dim *fold_symbolically(Graph *g, const Node *node);
// Whether an integer or bool type holds the value. Where that can be left to each run, it adds a requirement.
bool fits_without_wrapping(Graph *g, DType dtype, Dim value);
// Of two sizes that each run must find equal, the one to go on with.
Dim agree_on_size(Graph *g, Dim a, Dim b, const char *message);
// Whether a broadcast is known, before any run, either to repeat each axis or to leave it alone.
bool is_settled_broadcast(const Node *node);
// Fails unless they are integers.
void check_indices(Graph *g, const Node *indices);
