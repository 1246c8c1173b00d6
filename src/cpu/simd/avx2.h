// The primitives of simd/vector.h for AVX2 with FMA and F16C.
#pragma once

#define LANES 8
#define REGISTERS 16
#include "cpu/simd/plain.h"

INLINE Floats splat(float x) { return _mm256_set1_ps(x); }

INLINE __m256i first_lanes(int64_t bytes) { return (__m256i)((Ints){0, 4, 8, 12, 16, 20, 24, 28} < (int32_t)bytes); }

INLINE Floats load_bytes(const void *from, int64_t count) {
    return count % 4 ? load_by_copy(from, count) : (Floats)_mm256_maskload_ps(from, first_lanes(count));
}

// In pieces, since a masked store is many times slower on AMD's processors.
INLINE void store_bytes(void *to, Floats x, int64_t count) {
    if (count % 4 || count == VECTOR_BYTES) {
        memcpy(to, &x, (size_t)count);
        return;
    }
    __m128 rest = _mm256_castps256_ps128(x);
    if (count & sizeof rest) {
        _mm_storeu_ps(to, rest);
        rest = _mm256_extractf128_ps(x, 1);
    }
    if (count & sizeof(double)) {
        memcpy((char *)to + (count & sizeof rest), &rest, sizeof(double));
        rest = _mm_movehl_ps(rest, rest);
    }
    if (count & sizeof(float))
        memcpy((char *)to + count - sizeof(float), &rest, sizeof(float));
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats at_least(Floats bound, Floats x) { return _mm256_max_ps(bound, x); }
INLINE Floats at_most(Floats bound, Floats x) { return _mm256_min_ps(bound, x); }
INLINE Floats choose(Mask mask, Floats a, Floats b) { return _mm256_blendv_ps(b, a, (Floats)mask); }
INLINE unsigned mask_bits(Mask mask) { return (unsigned)_mm256_movemask_ps((Floats)mask); }
INLINE Floats round_even(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE Floats round_down(Floats x) { return _mm256_floor_ps(x); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Floats widen_halves(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Shorts narrow_halves(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words widen_shorts(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Ints widen_signed(Floats x) { return (Ints)_mm256_cvtepi8_epi32(_mm256_castsi256_si128((__m256i)x)); }
INLINE Ints widen_unsigned(Floats x) { return (Ints)_mm256_cvtepu8_epi32(_mm256_castsi256_si128((__m256i)x)); }

INLINE Floats narrow_bytes(Ints x) {
    __m256i low = (__m256i)(x & UINT8_MAX);
    __m128i shorts = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    return (Floats)_mm256_castsi128_si256(_mm_packus_epi16(shorts, shorts));
}

INLINE void store_four_sums(float *to, const Floats *x) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

INLINE Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Ints dot_bytes(Ints codes, Ints bytes) { return (Ints)_mm256_maddubs_epi16((__m256i)codes, (__m256i)bytes); }
