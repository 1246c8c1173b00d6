// The primitives of simd/vector.h for AVX-512 F, BW, DQ and VL.
#pragma once

#define LANES 16
#define REGISTERS 32
#include "cpu/simd/vector.h"

typedef __mmask16 Mask;

INLINE Floats splat(float x) { return _mm512_set1_ps(x); }

INLINE Floats load_bytes(const void *from, int64_t count) {
    return (Floats)_mm512_maskz_loadu_epi8(count < VECTOR_BYTES ? (UINT64_C(1) << count) - 1 : UINT64_MAX, from);
}

INLINE void store_bytes(void *to, Floats x, int64_t count) {
    _mm512_mask_storeu_epi8(to, count < VECTOR_BYTES ? (UINT64_C(1) << count) - 1 : UINT64_MAX, (__m512i)x);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats at_least(Floats bound, Floats x) { return _mm512_max_ps(bound, x); }
INLINE Floats at_most(Floats bound, Floats x) { return _mm512_min_ps(bound, x); }
INLINE Mask less(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE Mask less_equal(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
INLINE Mask equal(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE Floats choose(Mask mask, Floats a, Floats b) { return _mm512_mask_blend_ps(mask, b, a); }
INLINE unsigned mask_bits(Mask mask) { return mask; }
INLINE Floats round_even(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE Floats round_down(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Floats scale_by_power(Floats x, Floats n) { return _mm512_scalef_ps(x, n); }
INLINE Floats widen_halves(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Shorts narrow_halves(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Words widen_shorts(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Ints widen_signed(Floats x) { return (Ints)_mm512_cvtepi8_epi32(_mm512_castsi512_si128((__m512i)x)); }
INLINE Ints widen_unsigned(Floats x) { return (Ints)_mm512_cvtepu8_epi32(_mm512_castsi512_si128((__m512i)x)); }
INLINE Floats narrow_bytes(Ints x) { return (Floats)_mm512_castsi128_si512(_mm512_cvtepi32_epi8((__m512i)x)); }

INLINE __m256 add_halves(Floats x) { return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1); }

INLINE void store_four_sums(float *to, const Floats *x) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(add_halves(x[0]), add_halves(x[1])),
                                         _mm256_hadd_ps(add_halves(x[2]), add_halves(x[3])));
    _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

INLINE Ints dot_pairs(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Ints dot_bytes(Ints codes, Ints bytes) { return (Ints)_mm512_maddubs_epi16((__m512i)codes, (__m512i)bytes); }
