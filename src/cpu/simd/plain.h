// The primitives of simd/vector.h that instruction sets without mask registers share.
#pragma once

#include "cpu/simd/vector.h"

typedef Ints Mask;

INLINE Mask less(Floats a, Floats b) { return a < b; }
INLINE Mask less_equal(Floats a, Floats b) { return a <= b; }
INLINE Mask equal(Floats a, Floats b) { return a == b; }

// In two steps, since 2^128 is not a float.
INLINE Floats scale_by_power(Floats x, Floats n) {
    Ints whole = floats_to_ints(n);
    Ints half = whole >> 1;
    return x * (Floats)((Words)(half + FLOAT_BIAS) << FLOAT_FRACTION_BITS) *
           (Floats)((Words)(whole - half + FLOAT_BIAS) << FLOAT_FRACTION_BITS);
}

INLINE Floats load_by_copy(const void *from, int64_t count) {
    Floats x = {0};
    memcpy(&x, from, (size_t)count);
    return x;
}
