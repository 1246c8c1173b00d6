// Hopper's tensor-core products, which a warpgroup (4 warps, from a multiple of 4) issues together: sm_90a only.
#pragma once

#include "primitives/tiles.cuh"

// Before the first product of a batch, and whenever other instructions have touched its registers.
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Ends a batch of products.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits for all but the last PENDING batches. Then pin_registers must come before their sums are read.
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <typename T, int COUNT> DEVICE void pin_registers(T (&values)[COUNT]) {
    UNROLLED_FOR (int i = 0; i < COUNT; i++) {
        if constexpr (is_type<T, float>)
            asm volatile("" : "+f"(values[i])::"memory");
        else
            asm volatile("" : "+r"(values[i])::"memory");
    }
}

// Moves registers between warpgroups. The kernel needs launch bounds with a block count, and each role must be one
// branch of a single if. COUNT is a multiple of 8.
template <int COUNT> DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// DEFINE_WGMMA(name, N), where N expands to a literal multiple of 8 up to 256 (of 16 for integers), defines
//     name<T, TRANSPOSE_B = false>(d, a, b, accumulate)          d = a * transpose(b) + (accumulate ? d : 0)
// a has 64 rows and b has N, each of 32 bytes of T: f16, bf16, Tf32, E4m3, i8, or u8 with a b of i8.
// b is a tile_descriptor, and may be transposed if T has 16 bits. So is a, or else it is u32[4] as mma() takes it.
// Warp w has rows 16w .. 16w+15. d is float or int [N / 2], and d + 4g is mma()'s d for columns 8g .. 8g+7.
#define DEFINE_WGMMA(name, N) WGMMA_EXPAND(name, N)

// clang-format off
#define WGMMA_EXPAND(name, N) WGMMA_APPLY(WGMMA_FUNCTIONS, name, N, WGMMA_NEXT_##N)
#define WGMMA_APPLY(macro, ...) macro(__VA_ARGS__)
#define WGMMA_FUNCTIONS(name, N, B, ACCUMULATE, A0, A1, A2, A3)                                       \
    template <typename T, bool TRANSPOSE_B = false, typename Sum>                                     \
    DEVICE void name(Sum (&d)[N / 2], u64 a, u64 b, bool accumulate) {                                \
        WGMMA_TYPES(N, "%" #A0 ", %" #B, ACCUMULATE, ", 0", "l"(a))                                   \
    }                                                                                                 \
    template <typename T, bool TRANSPOSE_B = false, typename Sum>                                     \
    DEVICE void name(Sum (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {                    \
        WGMMA_TYPES(N, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B, ACCUMULATE, "",              \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                       \
    }
#define WGMMA_TYPES(N, operands, ACCUMULATE, plain_a, ...)                                                            \
    if constexpr (is_type<T, f16> && !TRANSPOSE_B)                                                                    \
        WGMMA(N, "k16.f32.f16.f16", "+f", WGMMA_FLOAT, operands, ACCUMULATE, ", 1, 1" plain_a ", 0", __VA_ARGS__);    \
    else if constexpr (is_type<T, f16>)                                                                               \
        WGMMA(N, "k16.f32.f16.f16", "+f", WGMMA_FLOAT, operands, ACCUMULATE, ", 1, 1" plain_a ", 1", __VA_ARGS__);    \
    else if constexpr (is_type<T, bf16> && !TRANSPOSE_B)                                                              \
        WGMMA(N, "k16.f32.bf16.bf16", "+f", WGMMA_FLOAT, operands, ACCUMULATE, ", 1, 1" plain_a ", 0", __VA_ARGS__);  \
    else if constexpr (is_type<T, bf16>)                                                                              \
        WGMMA(N, "k16.f32.bf16.bf16", "+f", WGMMA_FLOAT, operands, ACCUMULATE, ", 1, 1" plain_a ", 1", __VA_ARGS__);  \
    else if constexpr (is_type<T, Tf32>)                                                                              \
        WGMMA(N, "k8.f32.tf32.tf32", "+f", WGMMA_FLOAT, operands, ACCUMULATE, ", 1, 1", __VA_ARGS__);                 \
    else if constexpr (is_type<T, E4m3>)                                                                              \
        WGMMA(N, "k32.f32.e4m3.e4m3", "+f", WGMMA_FLOAT, operands, ACCUMULATE, ", 1, 1", __VA_ARGS__);                \
    else if constexpr (is_type<T, i8>)                                                                                \
        WGMMA(N, "k32.s32.s8.s8", "+r", WGMMA_INT, operands, ACCUMULATE, "", __VA_ARGS__);                            \
    else                                                                                                              \
        WGMMA(N, "k32.s32.u8.s8", "+r", WGMMA_INT, operands, ACCUMULATE, "", __VA_ARGS__);
#define WGMMA(N, form, constraint, SUM, operands, ACCUMULATE, options, ...)                           \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #ACCUMULATE ", 0;\n"                              \
                 "wgmma.mma_async.sync.aligned.m64n" #N form " {%0" WGMMA_REST_##N(WGMMA_NAME) "}, "  \
                 operands ", p" options "; }"                                                         \
                 : constraint(d[0]) WGMMA_REST_##N(SUM) : "l"(b), "r"((u32)accumulate), __VA_ARGS__)
#define WGMMA_NAME(i) ", %" #i
#define WGMMA_FLOAT(i) , "+f"(d[i])
#define WGMMA_INT(i) , "+r"(d[i])

// The instruction names every sum. These are the numbers of the sums after the first, and of the operands after those.
#define WGMMA_REST_8(X) X(1) X(2) X(3)
#define WGMMA_REST_16(X) WGMMA_REST_8(X) X(4) X(5) X(6) X(7)
#define WGMMA_REST_24(X) WGMMA_REST_16(X) X(8) X(9) X(10) X(11)
#define WGMMA_REST_32(X) WGMMA_REST_24(X) X(12) X(13) X(14) X(15)
#define WGMMA_REST_40(X) WGMMA_REST_32(X) X(16) X(17) X(18) X(19)
#define WGMMA_REST_48(X) WGMMA_REST_40(X) X(20) X(21) X(22) X(23)
#define WGMMA_REST_56(X) WGMMA_REST_48(X) X(24) X(25) X(26) X(27)
#define WGMMA_REST_64(X) WGMMA_REST_56(X) X(28) X(29) X(30) X(31)
#define WGMMA_REST_72(X) WGMMA_REST_64(X) X(32) X(33) X(34) X(35)
#define WGMMA_REST_80(X) WGMMA_REST_72(X) X(36) X(37) X(38) X(39)
#define WGMMA_REST_88(X) WGMMA_REST_80(X) X(40) X(41) X(42) X(43)
#define WGMMA_REST_96(X) WGMMA_REST_88(X) X(44) X(45) X(46) X(47)
#define WGMMA_REST_104(X) WGMMA_REST_96(X) X(48) X(49) X(50) X(51)
#define WGMMA_REST_112(X) WGMMA_REST_104(X) X(52) X(53) X(54) X(55)
#define WGMMA_REST_120(X) WGMMA_REST_112(X) X(56) X(57) X(58) X(59)
#define WGMMA_REST_128(X) WGMMA_REST_120(X) X(60) X(61) X(62) X(63)
#define WGMMA_REST_136(X) WGMMA_REST_128(X) X(64) X(65) X(66) X(67)
#define WGMMA_REST_144(X) WGMMA_REST_136(X) X(68) X(69) X(70) X(71)
#define WGMMA_REST_152(X) WGMMA_REST_144(X) X(72) X(73) X(74) X(75)
#define WGMMA_REST_160(X) WGMMA_REST_152(X) X(76) X(77) X(78) X(79)
#define WGMMA_REST_168(X) WGMMA_REST_160(X) X(80) X(81) X(82) X(83)
#define WGMMA_REST_176(X) WGMMA_REST_168(X) X(84) X(85) X(86) X(87)
#define WGMMA_REST_184(X) WGMMA_REST_176(X) X(88) X(89) X(90) X(91)
#define WGMMA_REST_192(X) WGMMA_REST_184(X) X(92) X(93) X(94) X(95)
#define WGMMA_REST_200(X) WGMMA_REST_192(X) X(96) X(97) X(98) X(99)
#define WGMMA_REST_208(X) WGMMA_REST_200(X) X(100) X(101) X(102) X(103)
#define WGMMA_REST_216(X) WGMMA_REST_208(X) X(104) X(105) X(106) X(107)
#define WGMMA_REST_224(X) WGMMA_REST_216(X) X(108) X(109) X(110) X(111)
#define WGMMA_REST_232(X) WGMMA_REST_224(X) X(112) X(113) X(114) X(115)
#define WGMMA_REST_240(X) WGMMA_REST_232(X) X(116) X(117) X(118) X(119)
#define WGMMA_REST_248(X) WGMMA_REST_240(X) X(120) X(121) X(122) X(123)
#define WGMMA_REST_256(X) WGMMA_REST_248(X) X(124) X(125) X(126) X(127)
#define WGMMA_NEXT_8 4, 5, 6, 7, 8, 9
#define WGMMA_NEXT_16 8, 9, 10, 11, 12, 13
#define WGMMA_NEXT_24 12, 13, 14, 15, 16, 17
#define WGMMA_NEXT_32 16, 17, 18, 19, 20, 21
#define WGMMA_NEXT_40 20, 21, 22, 23, 24, 25
#define WGMMA_NEXT_48 24, 25, 26, 27, 28, 29
#define WGMMA_NEXT_56 28, 29, 30, 31, 32, 33
#define WGMMA_NEXT_64 32, 33, 34, 35, 36, 37
#define WGMMA_NEXT_72 36, 37, 38, 39, 40, 41
#define WGMMA_NEXT_80 40, 41, 42, 43, 44, 45
#define WGMMA_NEXT_88 44, 45, 46, 47, 48, 49
#define WGMMA_NEXT_96 48, 49, 50, 51, 52, 53
#define WGMMA_NEXT_104 52, 53, 54, 55, 56, 57
#define WGMMA_NEXT_112 56, 57, 58, 59, 60, 61
#define WGMMA_NEXT_120 60, 61, 62, 63, 64, 65
#define WGMMA_NEXT_128 64, 65, 66, 67, 68, 69
#define WGMMA_NEXT_136 68, 69, 70, 71, 72, 73
#define WGMMA_NEXT_144 72, 73, 74, 75, 76, 77
#define WGMMA_NEXT_152 76, 77, 78, 79, 80, 81
#define WGMMA_NEXT_160 80, 81, 82, 83, 84, 85
#define WGMMA_NEXT_168 84, 85, 86, 87, 88, 89
#define WGMMA_NEXT_176 88, 89, 90, 91, 92, 93
#define WGMMA_NEXT_184 92, 93, 94, 95, 96, 97
#define WGMMA_NEXT_192 96, 97, 98, 99, 100, 101
#define WGMMA_NEXT_200 100, 101, 102, 103, 104, 105
#define WGMMA_NEXT_208 104, 105, 106, 107, 108, 109
#define WGMMA_NEXT_216 108, 109, 110, 111, 112, 113
#define WGMMA_NEXT_224 112, 113, 114, 115, 116, 117
#define WGMMA_NEXT_232 116, 117, 118, 119, 120, 121
#define WGMMA_NEXT_240 120, 121, 122, 123, 124, 125
#define WGMMA_NEXT_248 124, 125, 126, 127, 128, 129
#define WGMMA_NEXT_256 128, 129, 130, 131, 132, 133
// clang-format on
