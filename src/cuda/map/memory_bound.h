// The tactics for work that memory, not arithmetic, limits.
#pragma once

#include "cuda/codegen/prelude.h"
#include "cuda/driver/launch.h"
#include "cuda/tuning/proposals.h"
#include "cuda/tuning/tiling.h"

extern const Tactic cuda_map_tactic, cuda_reduce_tactic, cuda_depthwise_tactic;

// Below this many elements a group is not worth tuning.
enum { SMALL_GROUP = 4096 };

// How many elements of the group's narrowest large tensor fill a 16-byte access.
int group_vector_width(const Group *group);
// The time to move the group's tensors once.
double group_memory_us(const Device *device, const Group *group);
