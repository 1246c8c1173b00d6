// Byte products for Arm's dot-product extension.
#include "cpu/simd/isa.h"

#if defined(__aarch64__)
#include "cpu/simd/neon.h"

#include "cpu/simd/weight_tiles.h"

// Compilers differ in how the intrinsic is enabled, but their assemblers agree.
INLINE Floats add_quads(Floats left, Floats right, Floats sum) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(left), "w"(right));
    return sum;
}

PANEL_ROUTINE(multiply_quads, add_quads)
WEIGHT_ROUTINE(multiply_by_nibbles, byte_tile, 4, (ByteDots){add_quads})
WEIGHT_ROUTINE(multiply_by_octets, byte_tile, 8, (ByteDots){add_quads, .flip = -INT8_MIN})

const QuadRoutines quads_neon = {multiply_quads, .left_is_signed = true, {multiply_by_nibbles, multiply_by_octets}};
#endif
