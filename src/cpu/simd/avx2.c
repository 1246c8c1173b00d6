// The routines for AVX2 with FMA. Every such processor also has F16C.
#include "cpu/simd/isa.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx2,fma,f16c")

#define ROUTINES routines_avx2
#define ROUTINES_NAME "avx2"
#include "cpu/simd/avx2.h"

#include "cpu/simd/all.h"

END_TARGET
#endif
