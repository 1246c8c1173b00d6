// Proves from a graph that the rows of a batch cannot affect each other.
#pragma once

#include "ir/graph.h"

// NULL if row i of every output is one and the same function of row i of the inputs, whatever the other rows, their
// number and i. That holds for inputs that are not empty and have equal first sizes. Otherwise, what stands in the way
// of the proof, as text in `arena`. The model is only read.
const char *batch_obstacle(Arena *arena, const Model *model);
