// Byte products for AVX-512 with VNNI.
#include "cpu/simd/isa.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")

#include "cpu/simd/avx512.h"
#include "cpu/simd/microkernel.h"

// Not the intrinsic, around which GCC copies every sum from register to register.
INLINE Floats add_quads(Floats left, Floats right, Floats sum) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
}

PANEL_ROUTINE(multiply_quads, add_quads)

const QuadRoutines quads_avx512 = {multiply_quads, .left_is_signed = false};

END_TARGET
#endif
