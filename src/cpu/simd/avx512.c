// The routines for AVX-512.
#include "cpu/simd/isa.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")

#define ROUTINES routines_avx512
#define ROUTINES_NAME "avx512"
#include "cpu/simd/avx512.h"

#include "cpu/simd/all.h"

END_TARGET
#endif
