// For kernels that take whole dense tensors, such as sorts and scans: reading, writing and combining their elements.
#pragma once

#include "cuda/tactics.h"

// Defines `void name(const Args &args, Index at, <compute type> &value)`, which reads a dense tensor of the group.
void prelude_reader(Prelude *prelude, const char *name, const Node *node);
// Defines `void name(const Args &args, Index at, <compute type> value)`, which writes a dense output.
void prelude_writer(Prelude *prelude, const char *name, int port);
// Defines `void combine_into(const Args &args, Value &total, Value next)`, for `Value`, the compute type of `dtype`.
void prelude_combiner(Prelude *prelude, Combine combine, DType dtype);
