// What is known of each kind of GPU without having one.
#pragma once

#include "cuda/driver/launch.h"

enum { SM_PASCAL = 60, SM_TURING = 75, SM_AMPERE = 80, SM_HOPPER = 90 };

// A typical GPU of this compute capability. Fails with KILN_INVALID_ARGUMENT, listing the known ones, for any other.
GpuTarget target_typical(int sm);
// Sets the members that follow from `sm`.
void target_set_features(GpuTarget *target);
// Whether `dtype` is a 16-bit float that its tensor cores multiply.
bool target_has_half_mma(const GpuTarget *target, DType dtype);
// Such as "sm_90a".
const char *target_architecture(Arena *arena, const GpuTarget *target);
// The NVRTC versions that can compile for `sm`, such as "12.8 or newer".
const char *target_compilers(int sm);
