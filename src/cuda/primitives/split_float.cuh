// Float32 products on the tensor cores, with no loss of accuracy or range: sm_80 and later.
//
// A float32 is exactly the sum of three bfloat16 terms. Of the nine products of two such sums, the three smallest are
// below float32's rounding, and the other six are computed. The tensor cores cut their sums off towards zero, which
// would shrink every layer's result a little. So the product of the leading terms, which is short enough to be nearly
// exact, is summed apart from the rest, and only over a few depths. Ordinary additions take it from there.
//
// Operands are scaled up first, so that the terms of a subnormal one are exact too. An infinity, a NaN, or a value that
// the scaling overflows leaves a sum that is not finite. The kernel must compute those again, in plain float32.
#pragma once

#include "ptx/mma.cuh"

constexpr float SPLIT_SCALE = 0x1p16f, SPLIT_UNSCALE = 0x1p-32f; // as in cuda/gemm/packing.c

// A fragment is mma()'s four words of an operand, or those of each term in turn. It covers FRAGMENT_DEPTH.
template <typename T> constexpr int FRAGMENT_WORDS = is_type<T, SplitFloat> ? 12 : 4;
template <typename T> constexpr int FRAGMENT_DEPTH = is_type<T, SplitFloat> ? 16 : 32 / sizeof(T);
typedef u32 SplitFragment[FRAGMENT_WORDS<SplitFloat>];

DEVICE const u32 (&term_of(const SplitFragment &fragment, int term))[4] {
    return *(const u32(*)[4])(fragment + 4 * term);
}

// Sets one word of each term.
DEVICE void split_pair(SplitFragment &fragment, int word, float low, float high) {
    low *= SPLIT_SCALE;
    high *= SPLIT_SCALE;
    UNROLLED_FOR (int term = 0; term < 3; term++) {
        const u32 pair = fragment[4 * term + word] = narrow_pair<bf16>(low, high);
        low -= __uint_as_float(pair << 16);
        high -= __uint_as_float(pair & 0xffff0000);
    }
}

// From two loads of float32 matrices, 8 depths apart. So a pair holds depths d and d + 8, in both operands.
DEVICE void split_matrices(SplitFragment &fragment, const u32 (&first)[4], const u32 (&second)[4]) {
    UNROLLED_FOR (int i = 0; i < 4; i++)
        split_pair(fragment, i, __uint_as_float(first[i]), __uint_as_float(second[i]));
}

DEVICE void load_split(SplitFragment &fragment, u32 first_address, u32 second_address) {
    u32 first[4], second[4];
    load_matrices(first, first_address);
    load_matrices(second, second_address);
    split_matrices(fragment, first, second);
}

// Calls multiply(term of a, term of b) for the five products after the leading one, the smallest first.
template <typename Multiply> DEVICE void for_lesser_products(Multiply multiply) {
    multiply(2, 0);
    multiply(0, 2);
    multiply(1, 1);
    multiply(1, 0);
    multiply(0, 1);
}

// As mma(), for any operand type, with the first or the second 8 lines of `b`, each of which has two words.
template <typename T, typename Sum>
DEVICE void multiply_fragments(Sum *d, const u32 (&a)[FRAGMENT_WORDS<T>], const u32 (&b)[FRAGMENT_WORDS<T>], int half) {
    const int b0 = 2 * half, b1 = b0 + 1;
    if constexpr (is_type<T, SplitFloat>) {
        float leading[4] = {}, lesser[4] = {};
        for_lesser_products([&](int i, int j) { mma<bf16>(lesser, term_of(a, i), b[4 * j + b0], b[4 * j + b1]); });
        mma<bf16>(leading, term_of(a, 0), b[b0], b[b1]);
        UNROLLED_FOR (int i = 0; i < 4; i++)
            d[i] = fmaf(leading[i] + lesser[i], SPLIT_UNSCALE, d[i]);
    } else {
        mma<T>(d, a, b[b0], b[b1]);
    }
}

template <int COUNT> DEVICE bool are_finite(const float (&values)[COUNT]) {
    float probe = 0;
    UNROLLED_FOR (int i = 0; i < COUNT; i++)
        probe = fmaf(values[i], 0, probe);
    return probe == 0;
}

// Replaces each sum that is not finite with plain(its place). The sums pass through the first place in turn, since
// registers have no index.
template <int COUNT, typename Plain> DEVICE void redo_unless_finite(float (&sums)[COUNT], Plain plain) {
    if (__builtin_expect(are_finite(sums), 1))
        return;
#pragma unroll 1
    for (int place = 0; place < COUNT; place++) {
        const float sum = sums[0] * 0 == 0 ? sums[0] : plain(place);
        UNROLLED_FOR (int i = 0; i < COUNT - 1; i++)
            sums[i] = sums[i + 1];
        sums[COUNT - 1] = sum;
    }
}
