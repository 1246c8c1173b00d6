// One lane's 16 bytes of a row of weights, from memory to fragments for the tensor cores.
//
// From the prelude: Operand, the type that they are multiplied in; BITS, which is 16 for plain weights; ROW_BYTES; and
// for each matrix of packed ones the Scale and Zero of every BLOCK, or ZERO_POINT where there are no HAS_ZEROS.
#pragma once

#include "ptx/streaming.cuh"

constexpr int VECTOR_DEPTH = 128 / BITS; // weights in 16 bytes
constexpr int OCTETS = VECTOR_DEPTH / 8, VECTORS = ROW_BYTES / 16;
constexpr bool UNPACKS_IN_HALVES = BITS < 16 && is_type<Operand, f16> && is_type<Zero, u8>;

struct Matrix {
    const char *rows;
    const Scale *scales;
    const Zero *zeros;
};

struct WeightVector {
    Bytes16 codes;
    Scale scale;
    Zero zero;

    static DEVICE i64 block_of(i64 row, int vector) { return row * BLOCKS + (u32)vector / (BLOCK / VECTOR_DEPTH); }

    // Into the L2 cache.
    static DEVICE void prefetch(const Matrix &matrix, i64 row, int vector) {
        prefetch_line(matrix.rows + row * ROW_BYTES + vector * 16);
        if (BITS < 16)
            prefetch_line(matrix.scales + block_of(row, vector));
        if (HAS_ZEROS)
            prefetch_line(matrix.zeros + block_of(row, vector));
    }

    // Vectors past the end of the row are zeros.
    DEVICE void load(const Matrix &matrix, i64 row, int vector, bool exists) {
        codes = load_once(matrix.rows + row * ROW_BYTES + vector * 16, exists);
        if constexpr (BITS < 16) {
            const i64 block = block_of(row, vector);
            scale = exists ? matrix.scales[block] : Scale{};
            if constexpr (HAS_ZEROS)
                zero = exists ? matrix.zeros[block] : Zero{};
        }
    }

    // Eight weights as four pairs. Those of 4 bits come in the order 0, 4, 1, 5, 2, 6, 3, 7.
    template <typename S = Scale> DEVICE void unpack(int octet, u32 (&pairs)[4]) const {
        if constexpr (BITS == 16) {
            UNROLLED_FOR (int i = 0; i < 4; i++)
                pairs[i] = codes.at[i];
        } else if constexpr (UNPACKS_IN_HALVES && is_type<S, f16>) {
            unpack_unscaled(octet, pairs);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                pairs[i] = multiply_halves(pairs[i], bit_cast<u16>((S)scale) * 0x10001u);
        } else {
            const float offset = HAS_ZEROS ? widen(zero) : ZERO_POINT, step = widen(scale);
            const auto weight = [&](int i) {
                const int bit = (octet * 8 + i) * BITS;
                return ((float)(codes.at[bit / 32] >> bit % 32 & (1 << BITS) - 1) - offset) * step;
            };
            UNROLLED_FOR (int i = 0; i < 4; i++)
                pairs[i] = narrow_pair<Operand>(weight(BITS == 4 ? i : 2 * i), weight(BITS == 4 ? i + 4 : 2 * i + 1));
        }
    }

    // A code in the low bits of the float16 1024 adds itself to that, and one in the next four bits 16 times itself.
    // So subtracting the zero point is exact.
    DEVICE void unpack_unscaled(int octet, u32 (&pairs)[4]) const {
        constexpr u32 BOTH = 0x10001, BASE = 0x6400 * BOTH, ONE = 0x3c00 * BOTH, SIXTEENTH = 0x2c00 * BOTH;
        const u32 point = HAS_ZEROS ? (u32)widen(zero) : ZERO_POINT;
        const u32 minus_low = (0xe400 + point) * BOTH, minus_high = (0xd400 + 16 * point) * BOTH;
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            if constexpr (BITS == 8)
                pairs[i] = multiply_add_halves(__byte_perm(codes.at[2 * octet + i / 2], BASE, i % 2 ? 0x5352 : 0x5150),
                                               ONE, minus_low);
            else
                pairs[i] =
                    multiply_add_halves(mask_and_set(codes.at[octet] >> i / 2 * 8, (i % 2 ? 0xf0 : 0x0f) * BOTH, BASE),
                                        i % 2 ? SIXTEENTH : ONE, i % 2 ? minus_high : minus_low);
        }
    }
};
