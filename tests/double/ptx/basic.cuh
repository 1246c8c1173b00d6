// The twin of cuda/ptx/basic.cuh.
#pragma once

#define GRID_CONSTANT const

DEVICE char *dynamic_shared() { return emulated->dynamic_shared; }
DEVICE void pdl_wait() { emulator_pdl_wait(); }
DEVICE void pdl_trigger() {}
DEVICE void pdl_share_inputs() { emulator_pdl_wait(); }
DEVICE void pdl_share_state() { emulator_pdl_wait(); }

DEVICE float half_to_float(u16 bits) {
    const u32 sign = (u32)(bits >> 15) << 31, shifted = (u32)(bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00)
        return __uint_as_float(sign | 0x7f800000 | shifted);
    if ((bits & 0x7c00) == 0)
        return __uint_as_float(sign | __float_as_uint((float)(bits & 0x3ff) * 0x1p-24f));
    return __uint_as_float(sign | (shifted + (112U << 23)));
}

DEVICE u16 float_to_half(float x) {
    if (x != x)
        return 0x7fff;
    const u32 sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(x) & 0x7fffffff;
    const float magnitude = __uint_as_float(bits);
    if (magnitude >= 65520)
        return sign | 0x7c00;
    if (magnitude < 0x1p-14f)
        return sign | (u32)rintf(magnitude * 0x1p24f);
    return sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

DEVICE u16 float_to_bfloat(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 floats_to_halves(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }
DEVICE u32 floats_to_bfloats(float low, float high) { return float_to_bfloat(low) | (u32)float_to_bfloat(high) << 16; }

DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

DEVICE float approximate_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
DEVICE float approximate_reciprocal(float x) { return fabsf(x) > 0x1p126f ? copysignf(0, x) : 1 / x; }
DEVICE float approximate_sine(float x) { return sinf(x); }
DEVICE float approximate_tanh(float x) { return tanhf(x); }
