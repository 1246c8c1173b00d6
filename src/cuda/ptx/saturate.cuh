// Rounds two floats to the nearest value that an 8-bit type has, and shifts them into the low half of `word`.
#pragma once

#include "primitives/tiles.cuh"

// T is i8 or u8, for which NaN gives 0, or else the type of E4M3 floats.
template <typename T> DEVICE u32 push_saturated_pair(u32 word, float low, float high) {
    if constexpr (is_type<T, i8> || is_type<T, u8>) {
        const int a = __float2int_rn(low), b = __float2int_rn(high);
#if __CUDA_ARCH__ >= 720
        if constexpr (is_type<T, i8>)
            asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(a), "r"(b));
        else
            asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(a), "r"(b));
        return word;
#else
        constexpr int LOWEST = is_type<T, i8> ? -128 : 0, HIGHEST = LOWEST + 255;
        return word << 16 | (u8)min(max(b, LOWEST), HIGHEST) << 8 | (u8)min(max(a, LOWEST), HIGHEST);
#endif
    } else {
#if __CUDA_ARCH__ >= 890
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
        return word << 16 | pair;
#else
        const auto bits = [](float x) -> u32 { return narrow<T>(min_or_nan(max_or_nan(x, -448), 448)).bits; };
        return word << 16 | bits(high) << 8 | bits(low);
#endif
    }
}
