// CUDA's mathematics, bit operations, loads and atomics.
#pragma once

// ---- Mathematics ----

#define DEFINE_UNARY(name)                                           \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
#define DEFINE_BINARY(name)                                                      \
    inline float name##f(float a, float b) { return __builtin_##name##f(a, b); } \
    inline float name(float a, float b) { return __builtin_##name##f(a, b); }    \
    inline double name(double a, double b) { return __builtin_##name(a, b); }
// clang-format off
#define UNARY_FUNCTIONS(X) \
    X(fabs) X(floor) X(ceil) X(trunc) X(round) X(rint) X(nearbyint) X(sqrt) X(cbrt) X(exp) X(exp2) X(expm1) X(log) \
    X(log2) X(log10) X(log1p) X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) X(acosh) \
    X(atanh) X(erf) X(erfc)
#define BINARY_FUNCTIONS(X) X(fmin) X(fmax) X(fmod) X(pow) X(atan2) X(hypot) X(copysign) X(nextafter)
UNARY_FUNCTIONS(DEFINE_UNARY)
BINARY_FUNCTIONS(DEFINE_BINARY)
// clang-format on

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float ldexpf(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
inline double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }
inline float frexpf(float x, int *exponent) { return __builtin_frexpf(x, exponent); }
template <typename T> inline bool isnan(T x) { return x != x; }
template <typename T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <typename T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <typename T> inline bool signbit(T x) { return __builtin_signbit(x); }
template <typename T> inline T abs(T x) { return x < 0 ? -x : x; }
template <typename A, typename B> inline auto min(A a, B b) -> decltype(a + b) { return a < b || b != b ? a : b; }
template <typename A, typename B> inline auto max(A a, B b) -> decltype(a + b) { return a > b || b != b ? a : b; }

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __float2int_rn(float x) { return x != x ? 0 : (int)fmin(fmax(rint((double)x), -0x1p31), 0x1p31 - 1); }
inline int __float2int_rz(float x) { return __float2int_rn(truncf(x)); }

// ---- Bits ----

inline unsigned __float_as_uint(float x) { return emulation::from_bits<unsigned>(x); }
inline int __float_as_int(float x) { return emulation::from_bits<int>(x); }
inline float __uint_as_float(unsigned x) { return emulation::from_bits<float>(x); }
inline float __int_as_float(int x) { return emulation::from_bits<float>(x); }
inline long long __double_as_longlong(double x) { return emulation::from_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return emulation::from_bits<double>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) >> shift % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}

inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int i = 0; i < 32; i++)
        reversed |= (x >> i & 1) << (31 - i);
    return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

// ---- Memory ----

template <typename T> inline T __ldg(const T *address) { return *address; }
template <typename T> inline T __ldcg(const T *address) { return *address; }
template <typename T> inline T __ldcs(const T *address) { return *address; }
template <typename T> inline void __stcg(T *address, T value) { *address = value; }
template <typename T> inline void __stcs(T *address, T value) { *address = value; }
inline size_t __cvta_generic_to_shared(const void *pointer) { return emulator_shared_address(pointer); }
inline void *__cvta_shared_to_generic(size_t address) { return emulator_shared_pointer((unsigned)address, 0); }

inline void __threadfence() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { emulator_yield("something, in a loop that sleeps"); }
[[noreturn]] inline void __trap() { emulator_fail("__trap()"); }

// An atomic that changes nothing may be polling, so it lets the other threads run.
template <typename T> inline T emulate_atomic(T *address, T value) {
    const T old = *address;
    *address = value;
    if (old == value)
        emulator_yield("something, in a loop of atomics");
    else
        emulator_progress();
    return old;
}

#define DEFINE_ATOMIC(name, result)                                                               \
    template <typename T> inline T name(T *address, typename emulation::Exactly<T>::Type value) { \
        return emulate_atomic<T>(address, result);                                                \
    }
DEFINE_ATOMIC(atomicAdd, *address + value)
DEFINE_ATOMIC(atomicSub, *address - value)
DEFINE_ATOMIC(atomicExch, value)
DEFINE_ATOMIC(atomicMin, min(*address, value))
DEFINE_ATOMIC(atomicMax, max(*address, value))
DEFINE_ATOMIC(atomicAnd, (*address & value))
DEFINE_ATOMIC(atomicOr, *address | value)
DEFINE_ATOMIC(atomicXor, *address ^ value)
DEFINE_ATOMIC(atomicInc, *address >= value ? 0 : *address + 1)

template <typename T>
inline T atomicCAS(T *address, typename emulation::Exactly<T>::Type expected,
                   typename emulation::Exactly<T>::Type value) {
    return emulate_atomic<T>(address, *address == expected ? value : *address);
}
