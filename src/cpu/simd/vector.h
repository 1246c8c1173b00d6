// Vector types, and what needs no particular instruction set. Define LANES and REGISTERS first.
//
// Each instruction set's file adds the type Mask and these, and then includes simd/all.h:
//   splat(x)                     load_bytes(from, count), zero-filled     store_bytes(to, x, count)
//   multiply_add(a, b, c)        at_least(bound, x) and at_most(bound, x), which keep a NaN in x
//   less, less_equal, equal      choose(mask, a, b)     mask_bits(mask)
//   round_even, round_down       square_root            scale_by_power(x, n), for whole n in -126 .. 128
//   widen_halves, narrow_halves  widen_signed, widen_unsigned and narrow_bytes, on the vector's first bytes
//   widen_shorts, unsigned       store_four_sums(to, vectors), each across its lanes
//   dot_pairs(a, b), of the two int16 in each lane
//   dot_bytes(codes, bytes), an int16 for each two neighbours; codes are below 16, and bytes are signed
#pragma once

#include "cpu/simd/isa.h"

#define INLINE static inline __attribute__((always_inline))
// Loops over registers have to be unrolled, or their arrays stay in memory.
#define UNROLLED_FOR PRAGMA(GCC unroll 32) for

enum { VECTOR_BYTES = LANES * 4, FLOAT_FRACTION_BITS = 23, FLOAT_BIAS = 127, BFLOAT_SHIFT = 16 };

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t Longs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t LongWords __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t HalfWords __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Shorts __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Floats ints_to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints floats_to_ints(Floats x) { return __builtin_convertvector(x, Ints); }

// Has x computed here, in a register. GCC otherwise regroups a long chain of integer sums, and spills its terms.
INLINE Floats pinned(Floats x) {
#if defined(__x86_64__)
    __asm__ volatile("" : "+v"(x));
#elif defined(__aarch64__)
    __asm__ volatile("" : "+w"(x));
#endif
    return x;
}
