// Runs the requests that Triton hands over at once: as few batches as their shapes allow.
#pragma once

#include "instance.h"

// If this fails, it has not touched the requests. Otherwise each has been answered and released.
void batch_execute(Instance *instance, TritonRequest **requests, int count);
