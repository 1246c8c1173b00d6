// A model that appends some number of rows to its state is compiled a second time, for exactly one row: a *step*, such
// as one token of a language model. That needs other kernels than a prompt does. The two share their weights.
#pragma once

#include "engine/engine_source.h"

// The shapes of the model's step, or none if it has no step, or is one.
Profile step_profile(Arena *arena, const Model *model);
