// The meaning of every map on one element. This is both C and CUDA, so the back ends cannot disagree.
//
// The function for a map is map_<its text in MAP_OPS>_<compute type>, such as map_add_f32 or map_and_bool.
// COPY, SELECT and the casts need none.
#pragma once

#ifdef DEVICE // compiled as a kernel, after cuda/primitives/common.cuh has begun
#define SCALAR DEVICE
SCALAR u32 bits_of_float(float x) { return __float_as_uint(x); }
SCALAR float float_of_bits(u32 bits) { return __uint_as_float(bits); }
#else
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define SCALAR static inline
typedef int8_t i8;
typedef uint8_t u8;
typedef int16_t i16;
typedef uint16_t u16;
typedef int32_t i32;
typedef uint32_t u32;
typedef int64_t i64;
typedef uint64_t u64;

SCALAR u32 bits_of_float(float x) {
    u32 bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

SCALAR float float_of_bits(u32 bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}
#endif

typedef float f32;
typedef double f64;

#include "base/scalar_formats.h"

// X(MapOp without its prefix, text, ...) for the maps that each kind of type has. Comparisons are common to all.
// clang-format off
#define LIBM_MAPS(X, ...) \
    X(FLOOR, floor, __VA_ARGS__) X(CEIL, ceil, __VA_ARGS__) X(SQRT, sqrt, __VA_ARGS__) X(EXP, exp, __VA_ARGS__) \
    X(EXPM1, expm1, __VA_ARGS__) X(LOG, log, __VA_ARGS__) X(LOG1P, log1p, __VA_ARGS__) X(SIN, sin, __VA_ARGS__) \
    X(COS, cos, __VA_ARGS__) X(TAN, tan, __VA_ARGS__) X(ASIN, asin, __VA_ARGS__) X(ACOS, acos, __VA_ARGS__) \
    X(ATAN, atan, __VA_ARGS__) X(SINH, sinh, __VA_ARGS__) X(COSH, cosh, __VA_ARGS__) X(TANH, tanh, __VA_ARGS__) \
    X(ASINH, asinh, __VA_ARGS__) X(ACOSH, acosh, __VA_ARGS__) X(ATANH, atanh, __VA_ARGS__) X(ERF, erf, __VA_ARGS__)
#define FLOAT_UNARY_MAPS(X, ...) LIBM_MAPS(X, __VA_ARGS__) \
    X(NEG, neg, __VA_ARGS__) X(ABS, abs, __VA_ARGS__) X(ROUND, round, __VA_ARGS__) X(RSQRT, rsqrt, __VA_ARGS__) \
    X(SIGMOID, sigmoid, __VA_ARGS__) X(GELU, gelu, __VA_ARGS__) X(GELU_TANH, gelu_tanh, __VA_ARGS__)
#define FLOAT_BINARY_MAPS(X, ...) \
    X(ADD, add, __VA_ARGS__) X(SUB, sub, __VA_ARGS__) X(MUL, mul, __VA_ARGS__) X(DIV, div, __VA_ARGS__) \
    X(REM, rem, __VA_ARGS__) X(POW, pow, __VA_ARGS__) X(MIN, min, __VA_ARGS__) X(MAX, max, __VA_ARGS__)
#define INTEGER_UNARY_MAPS(X, ...) X(NEG, neg, __VA_ARGS__) X(ABS, abs, __VA_ARGS__) X(NOT, not, __VA_ARGS__)
#define INTEGER_BINARY_MAPS(X, ...) FLOAT_BINARY_MAPS(X, __VA_ARGS__) \
    X(AND, and, __VA_ARGS__) X(OR, or, __VA_ARGS__) X(XOR, xor, __VA_ARGS__) \
    X(SHIFT_LEFT, shift_left, __VA_ARGS__) X(SHIFT_RIGHT, shift_right, __VA_ARGS__)
#define COMPARISON_MAPS(X, ...) \
    X(EQUAL, equal, __VA_ARGS__) X(LESS, less, __VA_ARGS__) X(LESS_EQUAL, less_equal, __VA_ARGS__)

#define DEFINE_COMPARISONS(T, suffix) \
    SCALAR bool map_equal##suffix(T a, T b) { return a == b; } \
    SCALAR bool map_less##suffix(T a, T b) { return a < b; } \
    SCALAR bool map_less_equal##suffix(T a, T b) { return a <= b; }

#define DEFINE_LIBM_MAP(op, name, T, f) SCALAR T map_##name##_##T(T x) { return name##f(x); }

// `f` is libm's suffix for the type.
#define DEFINE_FLOAT_MAPS(T, f) \
    LIBM_MAPS(DEFINE_LIBM_MAP, T, f) \
    DEFINE_COMPARISONS(T, _##T) \
    SCALAR T map_neg_##T(T x) { return -x; } \
    SCALAR T map_abs_##T(T x) { return fabs##f(x); } \
    SCALAR T map_round_##T(T x) { return rint##f(x); } \
    SCALAR T map_rsqrt_##T(T x) { return 1 / sqrt##f(x); } \
    SCALAR T map_sigmoid_##T(T x) { return 1 / (1 + exp##f(-x)); } \
    SCALAR T map_gelu_##T(T x) { return x / 2 * erfc##f(x * (T)-0.70710678118654752); } \
    SCALAR T map_gelu_tanh_##T(T x) { \
        return x / 2 * (1 + tanh##f((T)0.79788456080286536 * (x + (T)0.044715 * x * x * x))); \
    } \
    SCALAR bool map_is_nan_##T(T x) { return x != x; } \
    SCALAR T map_add_##T(T a, T b) { return a + b; } \
    SCALAR T map_sub_##T(T a, T b) { return a - b; } \
    SCALAR T map_mul_##T(T a, T b) { return a * b; } \
    SCALAR T map_div_##T(T a, T b) { return a / b; } \
    SCALAR T map_rem_##T(T a, T b) { return fmod##f(a, b); } \
    SCALAR T map_pow_##T(T a, T b) { return pow##f(a, b); } \
    SCALAR T map_min_##T(T a, T b) { return a < b || a != a ? a : b; } \
    SCALAR T map_max_##T(T a, T b) { return a > b || a != a ? a : b; }

// U is an unsigned type, no narrower than int, in which T's arithmetic wraps.
#define DEFINE_INTEGER_MAPS(T, U) \
    DEFINE_COMPARISONS(T, _##T) \
    SCALAR bool is_negative_##T(T x) { return x < 1 && x != 0; } \
    SCALAR bool is_minus_one_##T(T x) { return is_negative_##T(x) && x == (T)-1; } \
    SCALAR T map_neg_##T(T x) { return (T)(0 - (U)x); } \
    SCALAR T map_abs_##T(T x) { return is_negative_##T(x) ? map_neg_##T(x) : x; } \
    SCALAR T map_not_##T(T x) { return (T)~x; } \
    SCALAR T map_add_##T(T a, T b) { return (T)((U)a + (U)b); } \
    SCALAR T map_sub_##T(T a, T b) { return (T)((U)a - (U)b); } \
    SCALAR T map_mul_##T(T a, T b) { return (T)((U)a * (U)b); } \
    SCALAR T map_div_##T(T a, T b) { return (T)(b == 0 ? 0 : is_minus_one_##T(b) ? map_neg_##T(a) : a / b); } \
    SCALAR T map_rem_##T(T a, T b) { return (T)(b == 0 || is_minus_one_##T(b) ? 0 : a % b); } \
    SCALAR T map_pow_##T(T a, T b) { \
        U power = !is_negative_##T(b) || a == 1 || is_minus_one_##T(a); \
        for (U base = (U)a, left = (U)b; left; left >>= 1, base *= base) \
            power *= left & 1 ? base : 1; \
        return (T)power; \
    } \
    SCALAR T map_min_##T(T a, T b) { return a < b ? a : b; } \
    SCALAR T map_max_##T(T a, T b) { return a > b ? a : b; } \
    SCALAR T map_and_##T(T a, T b) { return (T)(a & b); } \
    SCALAR T map_or_##T(T a, T b) { return (T)(a | b); } \
    SCALAR T map_xor_##T(T a, T b) { return (T)(a ^ b); } \
    SCALAR T map_shift_left_##T(T a, T b) { return (T)((U)b < 8 * sizeof(T) ? (U)a << b : 0); } \
    SCALAR T map_shift_right_##T(T a, T b) { return (T)((U)b < 8 * sizeof(T) ? a >> b : (T)-is_negative_##T(a)); }
// clang-format on

DEFINE_FLOAT_MAPS(f32, f)

DEFINE_COMPARISONS(bool, _bool)
SCALAR bool map_not_bool(bool x) { return !x; }
SCALAR bool map_and_bool(bool a, bool b) { return a && b; }
SCALAR bool map_or_bool(bool a, bool b) { return a || b; }
SCALAR bool map_xor_bool(bool a, bool b) { return a != b; }
SCALAR bool map_min_bool(bool a, bool b) { return a && b; }
SCALAR bool map_max_bool(bool a, bool b) { return a || b; }
SCALAR bool map_add_bool(bool a, bool b) { return a || b; }
SCALAR bool map_mul_bool(bool a, bool b) { return a && b; }

// `kind` is a GateKind, whose numbers are spelled out because kernels do not see ir/op.h.
#define DEFINE_GATE_ACTIVATE(T, name)                                                    \
    SCALAR T name(int kind, T alpha, T beta, T x) {                                      \
        switch (kind) {                                                                  \
        case 0: return map_sigmoid_##T(x);                                               \
        case 1: return map_tanh_##T(x);                                                  \
        case 2: return map_max_##T(x, 0);                                                \
        case 3: return alpha * x + beta;                                                 \
        case 4: return x < 0 ? alpha * x : x;                                            \
        case 5: return x > alpha ? x : 0;                                                \
        case 6: return alpha * map_tanh_##T(beta * x);                                   \
        case 7: return map_min_##T(map_max_##T(alpha * x + beta, 0), 1);                 \
        case 8: return x < 0 ? alpha * map_expm1_##T(x) : x;                             \
        case 9: return x / (1 + map_abs_##T(x));                                         \
        default: return map_max_##T(x, 0) + map_log1p_##T(map_exp_##T(-map_abs_##T(x))); \
        }                                                                                \
    }

DEFINE_GATE_ACTIVATE(f32, gate_activate)

// A kernel's prelude defines only the types that its group uses, which keeps compiling quick.
#define DEFINE_MAPS_f64 DEFINE_FLOAT_MAPS(f64, ) DEFINE_GATE_ACTIVATE(f64, gate_activate_f64)
#define DEFINE_MAPS_i8 DEFINE_INTEGER_MAPS(i8, u32)
#define DEFINE_MAPS_u8 DEFINE_INTEGER_MAPS(u8, u32)
#define DEFINE_MAPS_i16 DEFINE_INTEGER_MAPS(i16, u32)
#define DEFINE_MAPS_u16 DEFINE_INTEGER_MAPS(u16, u32)
#define DEFINE_MAPS_i32 DEFINE_INTEGER_MAPS(i32, u32)
#define DEFINE_MAPS_u32 DEFINE_INTEGER_MAPS(u32, u32)
#define DEFINE_MAPS_i64 DEFINE_INTEGER_MAPS(i64, u64)
#define DEFINE_MAPS_u64 DEFINE_INTEGER_MAPS(u64, u64)

#ifndef DEVICE
// clang-format off
DEFINE_MAPS_f64 DEFINE_MAPS_i8 DEFINE_MAPS_u8 DEFINE_MAPS_i16 DEFINE_MAPS_u16
DEFINE_MAPS_i32 DEFINE_MAPS_u32 DEFINE_MAPS_i64 DEFINE_MAPS_u64
// clang-format on
#endif
