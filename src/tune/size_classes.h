// Where no profile says which sizes will come, one tactic cannot suit them all. So a layer is tuned again for a smaller
// and a larger shape, among the kernels that can read the weights as they are already packed.
#pragma once

#include "tune/tuner.h"

// Sets the siblings of the groups' choices, which must be ready.
void tune_size_classes(Tuner *tuner, const Groups *groups, Schedule *const *schedules, int n_schedules);
