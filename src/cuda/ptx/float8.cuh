// Conversions of E4M3 floats, in hardware from sm_89 on.
#pragma once

DEVICE float e4m3_to_float(u32 bits) {
#if __CUDA_ARCH__ >= 890
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)bits));
    return half_to_float((u16)halves);
#else
    return minifloat_decode(bits, FORMAT_FLOAT8_E4M3FN);
#endif
}

DEVICE u32 float_to_e4m3(float x) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return fabsf(x) > 464 ? pair | 0x7f : pair; // the instruction saturates what should round to NaN
#else
    return minifloat_encode(x, FORMAT_FLOAT8_E4M3FN);
#endif
}
