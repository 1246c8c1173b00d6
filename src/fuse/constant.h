// Groups for constants, made without a schedule.
#pragma once

#include "fuse/group.h"

// A GROUP_MAP that computes `node`, which is_constant, from OP_CONSTANT ports, or NULL if that takes an anchor.
// It lives in `arena` and leaves the graph alone: the quick way to evaluate weights and small constants.
Group *group_of_constant(Arena *arena, const Node *node);
