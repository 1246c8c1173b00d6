// Byte products for Arm's dot-product extension.
#include "cpu/simd/isa.h"

#if defined(__aarch64__)
#include "cpu/simd/microkernel.h"
#include "cpu/simd/neon.h"

// Compilers differ in how the intrinsic is enabled, but their assemblers agree.
INLINE Floats add_quads(Floats left, Floats right, Floats sum) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(left), "w"(right));
    return sum;
}

PANEL_ROUTINE(multiply_quads, add_quads)

const QuadRoutines quads_neon = {multiply_quads, .left_is_signed = true};
#endif
