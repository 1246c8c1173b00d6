// Follows shape arithmetic through floats, and through tensors of which only some elements are known.
#pragma once

#include "ir/build.h"

// One element of a small tensor as an expression over sizes. False if it depends on data or on float rounding, or may
// not be a whole number.
bool known_integer(Graph *g, const Node *node, int64_t index, Dim *value);
// `node` again as OP_DIMS if all its elements are known whole numbers, and otherwise `node`.
Node *fold_to_dims(Graph *g, Node *node);
