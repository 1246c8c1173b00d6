// Byte products for AVX-512 with VNNI.
#include "cpu/simd/isa.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")

#include "cpu/simd/avx512.h"
#include "cpu/simd/weight_tiles.h"

// Not the intrinsic, around which GCC copies every sum from register to register.
INLINE Floats add_quads(Floats left, Floats right, Floats sum) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
}

INLINE Floats add_code_quads(Floats bytes, Floats codes, Floats sum) { return add_quads(codes, bytes, sum); }

PANEL_ROUTINE(multiply_quads, add_quads)
WEIGHT_ROUTINE(multiply_by_nibbles, byte_tile, 4, (ByteDots){add_code_quads})
WEIGHT_ROUTINE(multiply_by_octets, byte_tile, 8, (ByteDots){add_code_quads})

const QuadRoutines quads_avx512 = {multiply_quads, .left_is_signed = false, {multiply_by_nibbles, multiply_by_octets}};

END_TARGET
#endif
