// The tactics for work that memory, not arithmetic, limits.
#pragma once

#include "cuda/launch.h"
#include "cuda/prelude.h"
#include "cuda/proposals.h"
#include "cuda/tiling.h"

extern const Tactic cuda_map_tactic, cuda_reduce_tactic, cuda_depthwise_tactic;

// Below this many elements a group is not worth tuning.
enum { SMALL_GROUP = 4096 };

// How many elements of the group's narrowest large tensor fill a 16-byte access.
int group_vector_width(const Group *group);
// The time to move the group's tensors once.
double group_memory_us(const Device *device, const Group *group);
