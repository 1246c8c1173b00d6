// The tactics that run several layers without storing the tensors between them.
#pragma once

#include "cuda/map/memory_bound.h"

extern const Tactic cuda_gate_tactic, cuda_halo_tactic, cuda_stack_tactic;

// Whether write(arena, argument) succeeds. A chain's formulas refuse reads that its kernel could not serve.
bool can_write(void (*write)(Arena *arena, const void *argument), const void *argument);
// The output of a part that has just one, as the chain's node.
const Node *part_output(const Group *chain, const Group *part);
