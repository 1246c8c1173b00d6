// The twin of cuda/ptx/saturate.cuh.
#pragma once

#include "primitives/tiles.cuh"

template <typename T> inline u32 saturated_bits(float x) {
    if constexpr (is_type<T, i8>)
        return x != x ? 0 : (u8)(int)fminf(fmaxf(rintf(x), -128), 127);
    else if constexpr (is_type<T, u8>)
        return x != x ? 0 : (u8)fminf(fmaxf(rintf(x), 0), 255);
    else
        return narrow<T>(min_or_nan(max_or_nan(x, -448), 448)).bits;
}

template <typename T> DEVICE u32 push_saturated_pair(u32 word, float low, float high) {
    return word << 16 | saturated_bits<T>(high) << 8 | saturated_bits<T>(low);
}
