// The twin of cuda/ptx/mma.cuh.
#pragma once

#include "deferred.cuh"
#include "primitives/tiles.cuh"

DEVICE u32 shared_address(const void *pointer) { return emulator_shared_address(pointer); }

DEVICE void sync_group(u32 id, u32 threads) { emulator_barrier_sync(id, threads, 0); }

struct MatrixLane {
    u32 address, *words;
};

inline u16 *matrix_row(MatrixLane *const *lanes, int matrix, int row) {
    require_aligned("a matrix row's address", lanes[8 * matrix + row]->address, 16);
    return (u16 *)emulator_shared_pointer(lanes[8 * matrix + row]->address, 16);
}

template <bool TRANSPOSE, int COUNT> inline void combine_matrix_loads(MatrixLane *const *lanes) {
    for (int matrix = 0; matrix < COUNT; matrix++) {
        const u16 *rows[8];
        for (int row = 0; row < 8; row++)
            rows[row] = matrix_row(lanes, matrix, row);
        for (int lane = 0; lane < EMULATED_WARP; lane++) {
            const int r = lane / 4, c = lane % 4 * 2;
            lanes[lane]->words[matrix] =
                TRANSPOSE ? rows[c][r] | (u32)rows[c + 1][r] << 16 : rows[r][c] | (u32)rows[r][c + 1] << 16;
        }
    }
}

template <bool TRANSPOSE = false, int COUNT> DEVICE void load_matrices(u32 (&to)[COUNT], u32 address) {
    MatrixLane lane = {address, to};
    warp_collective<MatrixLane, combine_matrix_loads<TRANSPOSE, COUNT>>(lane);
}

// What the tensor cores make of an operand.
inline float operand_value(f16 x) { return half_to_float(x.bits); }
inline float operand_value(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
inline float operand_value(Tf32 x) { return __uint_as_float(x.bits & 0xffffe000); }
inline int operand_value(i8 x) { return x; }
inline int operand_value(u8 x) { return x; }
inline float operand_value(E4m3 x) {
    const u32 magnitude = x.bits & 0x7f;
    const float value = magnitude == 0x7f ? __uint_as_float(0x7fc00000)
                        : magnitude < 8   ? (float)magnitude * 0x1p-9f
                                          : __uint_as_float((magnitude << 20) + (120U << 23));
    return x.bits >> 7 ? -value : value;
}

template <typename T> struct RightOperand { typedef T Type; };
template <> struct RightOperand<u8> { typedef i8 Type; };

// One row of an instruction's operand.
template <typename T> struct OperandRow {
    static constexpr int LENGTH = 32 / sizeof(T);
    decltype(operand_value(T{})) at[LENGTH];

    void set(int byte, const void *from, int bytes) {
        for (unsigned i = 0; i < bytes / sizeof(T); i++) {
            T element;
            __builtin_memcpy(&element, (const T *)from + i, sizeof element);
            at[byte / sizeof(T) + i] = operand_value(element);
        }
    }
};

template <typename T> inline void set_from_fragment(OperandRow<T> *rows, int lane, const u32 *a) {
    for (int i = 0; i < 4; i++)
        rows[lane / 4 + i % 2 * 8].set(i / 2 * 16 + lane % 4 * 4, &a[i], 4);
}

// Adds one lane's share of the product of 16 rows by 8.
template <typename Sum, typename A, typename B> inline void add_product(Sum *d, int lane, const A *a, const B *b) {
    for (int i = 0; i < 4; i++) {
        Sum sum = 0;
        for (int k = 0; k < A::LENGTH; k++)
            sum += a[lane / 4 + i / 2 * 8].at[k] * b[lane % 4 * 2 + i % 2].at[k];
        d[i] += sum;
    }
}

template <typename Sum> struct MmaLane {
    Sum *d;
    const u32 *a;
    u32 b[2];
};

template <typename T, typename Sum> inline void combine_mma(MmaLane<Sum> *const *lanes) {
    OperandRow<T> a[16];
    OperandRow<typename RightOperand<T>::Type> b[8];
    for (int lane = 0; lane < EMULATED_WARP; lane++) {
        set_from_fragment(a, lane, lanes[lane]->a);
        for (int half = 0; half < 2; half++)
            b[lane / 4].set(half * 16 + lane % 4 * 4, &lanes[lane]->b[half], 4);
    }
    for (int lane = 0; lane < EMULATED_WARP; lane++)
        add_product(lanes[lane]->d, lane, a, b);
}

template <typename T, typename Sum> DEVICE void mma(Sum *d, const u32 (&a)[4], u32 b0, u32 b1) {
    MmaLane<Sum> lane = {d, a, {b0, b1}};
    warp_collective<MmaLane<Sum>, combine_mma<T, Sum>>(lane);
}

DEVICE u32 round_to_tf32(u32 bits) { return (bits & 0x7f800000) == 0x7f800000 ? bits : (bits + 0x1000) & 0xffffe000; }

DEVICE void prefetch_line(const void *address) { (void)*(const volatile char *)address; }

struct AsyncCopy {
    u32 to, size;
    char bytes[16];
    void run() const { __builtin_memcpy(emulator_shared_pointer(to, size), bytes, size); }
};

template <int BYTES = 16> DEVICE void copy_async(u32 to, const void *from, bool valid = true) {
    AsyncCopy copy = {to, BYTES, {}};
    require_aligned("a copy's destination", to, BYTES);
    if (valid) {
        require_aligned("a copy's source", (u64)from, BYTES);
        __builtin_memcpy(copy.bytes, from, BYTES);
    }
    __builtin_memset(emulator_shared_pointer(to, BYTES), 0xff, BYTES); // the old data may go at once
    deferred<AsyncCopy>(DEFERRED_COPIES).add(copy);
}
DEVICE void commit_copies() { deferred<AsyncCopy>(DEFERRED_COPIES).commit(); }
template <int PENDING> DEVICE void wait_for_copies() { deferred<AsyncCopy>(DEFERRED_COPIES).finish_all_but(PENDING); }
