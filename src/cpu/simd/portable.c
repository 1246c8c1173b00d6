// The routines for any processor: the compiler makes of four lanes what it can.
#define LANES 4
#define REGISTERS 16
#define ROUTINES routines_portable
#define ROUTINES_NAME "portable"
#include "base/scalar.h"
#include "cpu/simd/plain.h"

enum { BYTE_BITS = 8, SHORT_BITS = 16 };

typedef int8_t SignedBytes __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t SignedShorts __attribute__((vector_size(VECTOR_BYTES)));

#define EACH_LANE(Type, function, x) ((Type){function((x)[0]), function((x)[1]), function((x)[2]), function((x)[3])})

static float from_half(uint16_t bits) { return minifloat_decode(bits, FORMAT_FLOAT16); }
static uint16_t to_half(float x) { return (uint16_t)minifloat_encode(x, FORMAT_FLOAT16); }

INLINE Floats splat(float x) { return (Floats){x, x, x, x}; }
INLINE Floats load_bytes(const void *from, int64_t count) { return load_by_copy(from, count); }
INLINE void store_bytes(void *to, Floats x, int64_t count) { memcpy(to, &x, (size_t)count); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats choose(Mask mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }
INLINE Floats at_least(Floats bound, Floats x) { return choose(x < bound, bound, x); }
INLINE Floats at_most(Floats bound, Floats x) { return choose(bound < x, bound, x); }

INLINE unsigned mask_bits(Mask mask) {
    Ints bits = mask & (Ints){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}

INLINE Floats round_even(Floats x) { return EACH_LANE(Floats, rintf, x); }
INLINE Floats round_down(Floats x) { return EACH_LANE(Floats, floorf, x); }
INLINE Floats square_root(Floats x) { return EACH_LANE(Floats, sqrtf, x); }
INLINE Floats widen_halves(Shorts x) { return EACH_LANE(Floats, from_half, x); }
INLINE Shorts narrow_halves(Floats x) { return EACH_LANE(Shorts, to_half, x); }
INLINE Words widen_shorts(Shorts x) { return __builtin_convertvector(x, Words); }
INLINE Ints widen_signed(Floats x) { return EACH_LANE(Ints, (int32_t), (SignedBytes)x); }
INLINE Ints widen_unsigned(Floats x) { return widen_signed(x) & UINT8_MAX; }
INLINE Floats narrow_bytes(Ints x) { return (Floats)EACH_LANE(SignedBytes, (int8_t), x); }

INLINE void store_four_sums(float *to, const Floats *x) {
    for (int i = 0; i < LANES; i++)
        to[i] = (x[i][0] + x[i][1]) + (x[i][2] + x[i][3]);
}

INLINE Ints low_shorts(Ints x) { return (Ints)((Words)x << SHORT_BITS) >> SHORT_BITS; }
INLINE Ints dot_pairs(Ints a, Ints b) { return low_shorts(a) * low_shorts(b) + (a >> SHORT_BITS) * (b >> SHORT_BITS); }

INLINE Ints dot_bytes(Ints codes, Ints bytes) {
    const SignedShorts low = (SignedShorts)((HalfWords)bytes << BYTE_BITS) >> BYTE_BITS;
    return (Ints)(((SignedShorts)codes & UINT8_MAX) * low +
                  ((SignedShorts)codes >> BYTE_BITS) * ((SignedShorts)bytes >> BYTE_BITS));
}

#include "cpu/simd/all.h"
