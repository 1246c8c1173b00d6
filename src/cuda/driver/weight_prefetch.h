// Which weights each call of a run should bring into the L2 cache for a later one.
//
// A small layer takes about as long as fetching its weights from memory, and it cannot start that early unless it fits
// on the GPU beside the layer before it.
#pragma once

#include "backend/device.h"

// One range for each call, as gpu_upcoming_weights gives it.
Bytes *plan_weight_prefetches(Arena *arena, const Device *device, const LaunchList *list);
