// Conversions between float32 and the narrow number formats. This is both C and CUDA; include base/scalar.h.
#pragma once

typedef enum {
    SPECIALS_IEEE,         // the top exponent is for infinities and NaN
    SPECIALS_TOP_NAN,      // the pattern of all ones is NaN, and there is no infinity
    SPECIALS_NAN_FOR_ZERO, // what would be -0 is NaN, and there is no infinity
    SPECIALS_NONE,         // every pattern is a number, so overflow saturates
} Specials;

// The arguments that describe a format: exponent bits, mantissa bits, exponent bias and special values.
#define FORMAT_FLOAT16 5, 10, 15, SPECIALS_IEEE
#define FORMAT_FLOAT8_E4M3FN 4, 3, 7, SPECIALS_TOP_NAN
#define FORMAT_FLOAT8_E4M3FNUZ 4, 3, 8, SPECIALS_NAN_FOR_ZERO
#define FORMAT_FLOAT8_E5M2 5, 2, 15, SPECIALS_IEEE
#define FORMAT_FLOAT8_E5M2FNUZ 5, 2, 16, SPECIALS_NAN_FOR_ZERO
#define FORMAT_FLOAT6_E2M3 2, 3, 1, SPECIALS_NONE
#define FORMAT_FLOAT6_E3M2 3, 2, 3, SPECIALS_NONE
#define FORMAT_FLOAT4_E2M1 2, 1, 1, SPECIALS_NONE

#define FLOAT32_INFINITY_BITS 0x7f800000U
#define FLOAT32_NAN_BITS 0x7fc00000U

SCALAR float power_of_two(int exponent) { return float_of_bits((u32)(exponent + 127) << 23); }

SCALAR float minifloat_decode(u32 bits, int exponent_bits, int mantissa_bits, int bias, Specials specials) {
    const u32 sign_bit = 1U << (exponent_bits + mantissa_bits), magnitude = bits & (sign_bit - 1);
    const u32 exponent = magnitude >> mantissa_bits, mantissa = magnitude & ((1U << mantissa_bits) - 1);
    const u32 sign = bits & sign_bit ? 0x80000000U : 0;
    if (specials == SPECIALS_IEEE && exponent == (1U << exponent_bits) - 1)
        return float_of_bits(sign | (mantissa ? FLOAT32_NAN_BITS : FLOAT32_INFINITY_BITS));
    if ((specials == SPECIALS_TOP_NAN && magnitude == sign_bit - 1) ||
        (specials == SPECIALS_NAN_FOR_ZERO && sign && !magnitude))
        return float_of_bits(sign | FLOAT32_NAN_BITS);
    if (!exponent)
        return float_of_bits(sign | bits_of_float((float)mantissa * power_of_two(1 - bias - mantissa_bits)));
    return float_of_bits(sign | (exponent + 127 - (u32)bias) << 23 | mantissa << (23 - mantissa_bits));
}

// Rounds to nearest even. What is too large becomes infinity, else NaN, else the largest value.
SCALAR u32 minifloat_encode(float x, int exponent_bits, int mantissa_bits, int bias, Specials specials) {
    const u32 sign_bit = 1U << (exponent_bits + mantissa_bits), top = sign_bit - 1;
    const u32 magnitude = bits_of_float(x) & 0x7fffffffU, sign = bits_of_float(x) >> 31 ? sign_bit : 0;
    const u32 infinity = top >> mantissa_bits << mantissa_bits;
    const int dropped = 23 - mantissa_bits;
    u32 code;
    if (float_of_bits(magnitude) < power_of_two(1 - bias))
        code = (u32)rintf(float_of_bits(magnitude) * power_of_two(bias - 1 + mantissa_bits));
    else
        code = ((magnitude + (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped) -
               ((u32)(127 - bias) << mantissa_bits);

    const bool is_nan = magnitude > FLOAT32_INFINITY_BITS;
    if (specials == SPECIALS_IEEE)
        return sign | (is_nan ? infinity | 1U << (mantissa_bits - 1) : code < infinity ? code : infinity);
    if (specials == SPECIALS_NAN_FOR_ZERO)
        return code > top ? sign_bit : code ? sign | code : 0;
    if (specials == SPECIALS_NONE && is_nan)
        return sign ^ sign_bit;
    return sign | (code < top ? code : top);
}

SCALAR float bfloat_decode(u32 bits) { return float_of_bits(bits << 16); }

SCALAR u32 bfloat_encode(float x) {
    const u32 bits = bits_of_float(x);
    return (x != x ? FLOAT32_NAN_BITS : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// E8M0 is a bare exponent: 2^(bits - 127), with 255 for NaN.
SCALAR float e8m0_decode(u32 bits) {
    return float_of_bits(bits == 0xff ? FLOAT32_NAN_BITS : bits ? bits << 23 : 1U << 22);
}

// Rounds to the nearest power of two, halves upward. The sign is ignored.
SCALAR u32 e8m0_encode(float x) {
    const u32 magnitude = bits_of_float(x) & 0x7fffffffU;
    if (magnitude >= FLOAT32_INFINITY_BITS)
        return 0xff;
    return magnitude < 3U << 21 ? 0 : (magnitude + (1U << 22)) >> 23;
}

// The value of the low `bits` bits of a narrow signed integer.
SCALAR i8 sign_extend(u32 x, int bits) { return (i8)((i32)(x << (32 - bits)) >> (32 - bits)); }

// Floats become integers by truncating to 64 bits, saturating, and then wrapping. NaN becomes 0.
SCALAR i64 truncate_to_i64(double x) {
    return x != x ? 0 : x >= 0x1p63 ? 0x7fffffffffffffffLL : x <= -0x1p63 ? -0x7fffffffffffffffLL - 1 : (i64)x;
}

SCALAR u64 truncate_to_u64(double x) { return x >= 0x1p64 ? ~(u64)0 : x >= 0x1p63 ? (u64)x : (u64)truncate_to_i64(x); }
