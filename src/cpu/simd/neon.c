// The routines for 64-bit Arm.
#include "cpu/simd/isa.h"

#if defined(__aarch64__)
#define ROUTINES routines_neon
#define ROUTINES_NAME "neon"
#include "cpu/simd/neon.h"

#include "cpu/simd/all.h"
#endif
