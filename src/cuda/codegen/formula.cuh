// What generated formulas call.
#pragma once

#include "ptx/saturate.cuh"

// ---- Index arithmetic, as ir/dim.h defines it ----

template <typename T> DEVICE T floor_div(T a, T b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
template <typename T> DEVICE T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }
// For operands that are never negative, which the GPU divides faster.
DEVICE i32 natural_div(i32 a, i32 b) { return b ? (u32)a / (u32)b : 0; }
DEVICE i64 natural_div(i64 a, i64 b) { return b ? (u64)a / (u64)b : 0; }
DEVICE i32 natural_mod(i32 a, i32 b) { return b ? (u32)a % (u32)b : a; }
DEVICE i64 natural_mod(i64 a, i64 b) { return b ? (u64)a % (u64)b : a; }
template <typename T> DEVICE T smaller(T a, T b) { return a < b ? a : b; }
template <typename T> DEVICE T larger(T a, T b) { return a > b ? a : b; }

// A length comes as its value, or as its address negated. It is set before a run's first kernel starts.
DEVICE i64 read_length(i64 word) { return word < 0 ? __ldg((const u32 *)-word) : (u32)word; }

DEVICE Index clamp_index(i64 index, i64 extent) { return (Index)larger(smaller(index, extent - 1), 0LL); }

// The first fault stays, since later ones may only follow from it.
DEVICE void report_fault(const Args &args, u32 node) {
    if (!*(volatile u32 *)args.fault)
        *args.fault = args.fault_base + node;
}

DEVICE Index check_index(const Args &args, i64 index, i64 extent, bool is_used, u32 node) {
    index += index < 0 ? extent : 0;
    if (is_used && (u64)index >= (u64)extent)
        report_fault(args, node);
    return clamp_index(index, extent);
}

// ---- Neighbouring elements as one access. They are held as words, so that they stay packed in registers. ----

template <int BYTES> struct WordsOf { typedef Vector<u32, BYTES / 4> Type; };
template <> struct WordsOf<2> { typedef Vector<u16, 1> Type; };

template <typename T, int N> struct Packed {
    typedef typename WordsOf<sizeof(T) * N>::Type Storage;
    Storage words;

    DEVICE auto operator[](int lane) const {
        T element;
        if constexpr (sizeof(T) >= 4) {
            memcpy(&element, &words.at[lane * sizeof(T) / 4], sizeof element);
        } else {
            const u32 bits = (u32)words.at[lane * sizeof(T) / 4] >> lane * sizeof(T) % 4 * 8;
            memcpy(&element, &bits, sizeof element);
        }
        return widen(element);
    }
};

// A byte is put under the exponent of 2^23, which takes half the time of a shift, a mask and a conversion.
DEVICE float byte_to_float(u32 word, int byte, u32 offset) {
    return __uint_as_float(__byte_perm(word ^ offset * 0x01010101, 0x4b000000, 0x7440 + byte)) - (0x1p23f + offset);
}
template <typename Lanes> DEVICE float lane_to_float(const Lanes &lanes, int lane) { return lanes[lane]; }
template <int N> DEVICE float lane_to_float(const Packed<u8, N> &bytes, int lane) {
    return byte_to_float(bytes.words.at[lane / 4], lane % 4, 0);
}
template <int N> DEVICE float lane_to_float(const Packed<i8, N> &bytes, int lane) {
    return byte_to_float(bytes.words.at[lane / 4], lane % 4, 128);
}

template <int N, typename T> DEVICE Packed<T, N> load_packed(const T *from, bool is_wanted = true) {
    Packed<T, N> packed = {};
    if (is_wanted)
        packed.words = *(const typename Packed<T, N>::Storage *)from;
    return packed;
}

template <typename T> constexpr bool is_half_sized_float = false;
template <> constexpr bool is_half_sized_float<f16> = true;
template <> constexpr bool is_half_sized_float<bf16> = true;

template <typename T, typename From, int N> DEVICE Packed<T, N> pack(const From (&values)[N]) {
    Packed<T, N> packed = {};
    UNROLLED_FOR (int lane = 0; lane < N; lane += is_half_sized_float<T> ? 2 : 1) {
        if constexpr (is_half_sized_float<T>) {
            packed.words.at[lane / 2] = narrow_pair<T>(values[lane], values[lane + 1]);
        } else if constexpr (sizeof(T) >= 4) {
            memcpy(&packed.words.at[lane * sizeof(T) / 4], &values[lane], sizeof(T));
        } else {
            const T element = narrow<T>(values[lane]);
            u32 bits = 0;
            memcpy(&bits, &element, sizeof element);
            packed.words.at[lane * sizeof(T) / 4] |= bits << lane * sizeof(T) % 4 * 8;
        }
    }
    return packed;
}

template <typename T, int N> DEVICE void store_packed(T *to, Packed<T, N> packed) {
    *(typename Packed<T, N>::Storage *)to = packed.words;
}

template <typename T, typename From, int N> DEVICE void store_packed(T *to, const From (&values)[N]) {
    store_packed(to, pack<T>(values));
}

// ---- Overflow ----

// The floats that a formula has narrowed for one node. With UPWARD, only positive ones can be an overflow.
template <u32 NODE, bool UPWARD, int COUNT> struct NarrowedValues {
    struct Element {
        float value;
        bool is_stored;
    } elements[COUNT];

    // With one more in the exponent, infinities and NaNs wrap around to the bottom.
    static DEVICE auto finite_rank(u32 bits) {
        if constexpr (UPWARD)
            return (i32)(bits + (1 << 23));
        else
            return 2 * bits + (2 << 23);
    }

    // The first look is only a maximum, and on integers Hopper takes two values an instruction.
    template <int CALLS, typename Narrowed> static DEVICE void check(const Args &args, const Narrowed *calls) {
        const auto element = [&](int i) {
            return static_cast<const NarrowedValues &>(calls[i / COUNT]).elements[i % COUNT];
        };
        const i32 limit = __float_as_int(args.overflow_limit);
        constexpr int CHAINS = CALLS * COUNT >= 32 ? 4 : CALLS * COUNT >= 16 ? 2 : 1; // one would wait for itself
        i32 tops[CHAINS] = {};
        UNROLLED_FOR (int i = 0; i < CALLS * COUNT; i++) {
            const float x = element(i).value;
            i32 &top = tops[i / 2 % CHAINS];
            top = UPWARD ? max(top, __float_as_int(x)) : __float_as_int(fmaxf(__int_as_float(top), fabsf(x)));
        }
        UNROLLED_FOR (int i = 1; i < CHAINS; i++)
            tops[0] = max(tops[0], tops[i]);
        if (__builtin_expect(tops[0] < limit, 1))
            return;
        auto highest = finite_rank(0);
        UNROLLED_FOR (int i = 0; i < CALLS * COUNT; i++)
            highest = max(highest, finite_rank(element(i).is_stored ? __float_as_uint(element(i).value) : 0));
        if (highest > finite_rank(limit - 1))
            report_fault(args, NODE);
    }
};

template <typename... Nodes> struct NarrowedNodes : Nodes... {};

// For what some calls of a formula have narrowed. The compiler cannot interleave instructions across its branch, so as
// many calls as can should share it.
template <int CALLS, typename... Nodes>
DEVICE void check_overflow(const Args &args, const NarrowedNodes<Nodes...> *calls) {
    (Nodes::template check<CALLS>(args, calls), ...);
}

template <u32 NODE, bool UPWARD, int COUNT> DEVICE auto *elements_of(NarrowedValues<NODE, UPWARD, COUNT> &narrowed) {
    return narrowed.elements;
}

// Rounds to a type of one byte, and clamps to its range.
template <typename T, int N> DEVICE void store_saturated(T *to, const float (&values)[N]) {
    typename WordsOf<N>::Type words = {};
    UNROLLED_FOR (int lane = N - 2; lane >= 0; lane -= 2) {
        words.at[lane / 4] = push_saturated_pair<T>(words.at[lane / 4], values[lane], values[lane + 1]);
    }
    *(typename WordsOf<N>::Type *)to = words;
}

template <typename To, typename From> DEVICE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// ---- Types of a byte or less. The prelude defines those that its group uses. ----

#define DEFINE_BYTE_TYPE(T, Compute, decoded, encoded) \
    struct T {                                         \
        u8 bits;                                       \
    };                                                 \
    DEVICE Compute widen(T stored) {                   \
        const u32 bits = stored.bits;                  \
        return decoded;                                \
    }                                                  \
    template <> DEVICE T narrow<T, Compute>(Compute x) { return {(u8)(encoded)}; }
#define DEFINE_MINIFLOAT(T, ...) \
    DEFINE_BYTE_TYPE(T, f32, minifloat_decode(bits, __VA_ARGS__), minifloat_encode(x, __VA_ARGS__))

// For a map with loops or long rare paths. A copy for each element of an epilogue would take minutes to compile.
template <auto MAP, typename... T> __noinline__ __device__ auto out_of_line(T... operands) { return MAP(operands...); }

// ---- Maps for results that are stored in 16 bits or fewer: their error is below that rounding. ----

DEVICE float fast_exp(float x) { return approximate_exp2(x * 1.4426950409f); }
DEVICE float fast_tanh(float x) { return approximate_tanh(x); }
DEVICE float fast_sigmoid(float x) { return approximate_reciprocal(1 + fast_exp(-x)); }
DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }

// The reciprocal flushes what is subnormal, so a divisor near either end of the range is scaled first.
DEVICE float fast_div(float a, float b) {
    const float scale = fabsf(b) > 0x1p126f ? 0.25f : fabsf(b) < 0x1p-126f ? 0x1p24f : 1;
    return a * scale * approximate_reciprocal(b * scale);
}

// For each exponent, the turns that a mantissa's last bit stands for, less the whole ones, in units of 2^-64.
// Templates cost nothing in the kernels that do not use them.
template <typename T> struct TurnsPerUnit {
    static constexpr int EXPONENTS = 256;
    u64 at[EXPONENTS] = {};
    constexpr TurnsPerUnit() {
        const u64 inverse_of_two_pi[] = {0x28be60db9391054a, 0x7f09d5f47d4d3770, 0x36d8a5664f10e410};
        constexpr int FIRST = 127 + 23 - 63; // whose last bit is worth 2^-63
        for (int bit = 0; FIRST + bit < EXPONENTS; bit++)
            at[FIRST + bit] = at[FIRST + bit - 1] << 1 | inverse_of_two_pi[bit / 64] >> (63 - bit % 64) & 1;
    }
};
template <typename T> __device__ const TurnsPerUnit<T> turns_per_unit;

// Of |x| and some quarter turns. Payne and Hanek's reduction is exact for any x, and needs no branch.
template <typename T> DEVICE float sine_of_magnitude(T x, u32 quarters) {
    const u32 bits = __float_as_uint(x), mantissa = bits & 0x7fffff | 0x800000;
    const i32 turns = (u32)(mantissa * turns_per_unit<T>.at[bits >> 23 & 0xff] >> 32) + (quarters << 30);
    return approximate_sine(fmaf((float)turns, 6.2831853072f * 0x1p-32f, x * 0));
}

template <typename T> DEVICE float fast_cos(T x) { return sine_of_magnitude(x, 1); }
template <typename T> DEVICE float fast_sin(T x) {
    const float sine = sine_of_magnitude(x, __float_as_uint(x) >> 31 << 1);
    return fabsf(x) < 0x1p-6f ? x : sine;
}

// These gate x, so their error is small beside x itself.
DEVICE float fast_swish(float x) {
    const float half = 0.5f * x;
    return half + half * approximate_tanh(half);
}

DEVICE float fast_gelu_tanh(float x) {
    const float half = 0.5f * x;
    return half + half * approximate_tanh(x * (0.7978845608f + 0.0356774081f * x * x));
}

// The same form with one more term, fitted to the exact function: within 3e-5 of it everywhere.
DEVICE float fast_gelu(float x) {
    const float half = 0.5f * x, square = fminf(x * x, 50.0f);
    return half + half * approximate_tanh(x * (0.797507884f + square * (0.037005646f - 0.000351516789f * square)));
}
