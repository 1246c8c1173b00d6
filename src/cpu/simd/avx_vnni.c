// Byte products for AVX2 with AVX-VNNI.
#include "cpu/simd/isa.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/simd/avx2.h"
#include "cpu/simd/weight_tiles.h"

// The prefix chooses the encoding that needs no AVX-512.
INLINE Floats add_quads(Floats left, Floats right, Floats sum) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
    return sum;
}

INLINE Floats add_code_quads(Floats bytes, Floats codes, Floats sum) { return add_quads(codes, bytes, sum); }

PANEL_ROUTINE(multiply_quads, add_quads)
WEIGHT_ROUTINE(multiply_by_nibbles, byte_tile, 4, (ByteDots){add_code_quads})
WEIGHT_ROUTINE(multiply_by_octets, byte_tile, 8, (ByteDots){add_code_quads})

const QuadRoutines quads_avx2 = {multiply_quads, .left_is_signed = false, {multiply_by_nibbles, multiply_by_octets}};

END_TARGET
#endif
