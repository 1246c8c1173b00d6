// The primitives of simd/vector.h for 64-bit Arm.
#pragma once

#define LANES 4
#define REGISTERS 32
#include "cpu/simd/plain.h"

INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Floats load_bytes(const void *from, int64_t count) { return load_by_copy(from, count); }
INLINE void store_bytes(void *to, Floats x, int64_t count) { memcpy(to, &x, (size_t)count); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats at_least(Floats bound, Floats x) { return vmaxq_f32(bound, x); }
INLINE Floats at_most(Floats bound, Floats x) { return vminq_f32(bound, x); }
INLINE Floats choose(Mask mask, Floats a, Floats b) { return vbslq_f32((uint32x4_t)mask, a, b); }
INLINE unsigned mask_bits(Mask mask) { return vaddvq_u32((uint32x4_t)(mask & (Ints){1, 2, 4, 8})); }
INLINE Floats round_even(Floats x) { return vrndnq_f32(x); }
INLINE Floats round_down(Floats x) { return vrndmq_f32(x); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
INLINE Floats widen_halves(Shorts x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Shorts narrow_halves(Floats x) { return (Shorts)vcvt_f16_f32(x); }
INLINE Words widen_shorts(Shorts x) { return vmovl_u16(x); }
INLINE Ints widen_signed(Floats x) { return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)x)))); }
INLINE Ints widen_unsigned(Floats x) { return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)x)))); }

INLINE Floats narrow_bytes(Ints x) {
    int16x4_t shorts = vmovn_s32(x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    return (Floats)vcombine_s8(bytes, bytes);
}

INLINE void store_four_sums(float *to, const Floats *x) {
    store(to, vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])));
}

INLINE Ints dot_pairs(Ints a, Ints b) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

INLINE Ints dot_bytes(Ints codes, Ints bytes) {
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)bytes));
    return (Ints)vpaddq_s16(low, vmull_high_s8((int8x16_t)codes, (int8x16_t)bytes));
}
