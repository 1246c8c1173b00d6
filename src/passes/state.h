// The passes for a model with state.
#pragma once

#include "passes/passes.h"

// Right after import: makes each update that can be made in place a scatter that is. The precisions in `options` say
// how wide a cache is.
void state_update_in_place(Model *model, const PassOptions *options);
// After the other passes: marks the sizes that change as state grows, and that kernels can read from the device.
void state_mark_lengths(Model *model);
