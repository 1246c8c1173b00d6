// What the generated parts of a product's kernel need.
#pragma once

#include "tiles.cuh"

// COUNT neighbouring elements as they came from memory. They stay in whole words until they are used, since any
// instruction that took them apart would wait for the load.
template <typename T, int COUNT> struct Raw {
    static constexpr int WORDS = sizeof(T) * COUNT / 4, AT_ONCE = WORDS < 4 ? WORDS : 4;
    Vector<u32, AT_ONCE> parts[WORDS / AT_ONCE];

    DEVICE void load(const void *port, Index index) {
        UNROLL for (int i = 0; i < WORDS / AT_ONCE; i++) parts[i] =
            ((const Vector<u32, AT_ONCE> *)((const T *)port + index))[i];
    }

    DEVICE auto operator[](int i) const {
        const int word = i * sizeof(T) / 4;
        const u32 bits = parts[word / AT_ONCE].at[word % AT_ONCE] >> i * sizeof(T) % 4 * 8;
        if constexpr (is_type<T, float>)
            return __uint_as_float(bits);
        else if constexpr (is_type<T, f16> || is_type<T, bf16>)
            return widen(T{(u16)bits});
        else
            return (T)bits;
    }
};
