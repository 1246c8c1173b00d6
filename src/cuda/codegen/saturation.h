// Requantising is rounding, clamping and a cast to 8 bits, which the GPU does for two values in one instruction.
#pragma once

#include "cuda/codegen/prelude.h"

// If each of these stores of neighbouring elements is such a cast, prints a statement that makes them all, and returns
// true.
bool print_saturated_store(Prelude *prelude, const Formula *formula, const Value *stores, int count,
                           const char *address, const char *guard);
