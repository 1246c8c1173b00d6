// What every kernel starts from. NVRTC has no standard headers, and none are used.
//
// Inline PTX stands only in the files under ptx/, as small named functions. The test double of the driver has its
// own version of each of those files, so the rest of a kernel runs unchanged on a CPU.
#pragma once

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

#include "ptx/basic.cuh"

#include "base/scalar.h"

struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

// From the type in memory to the type that it computes in, and back.
template <typename T> DEVICE T widen(T x) { return x; }
DEVICE float widen(f16 x) { return half_to_float(x.bits); }
DEVICE float widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
template <typename T, typename From> DEVICE T narrow(From x) { return (T)x; }
template <> DEVICE f16 narrow<f16, float>(float x) { return {float_to_half(x)}; }
template <> DEVICE bf16 narrow<bf16, float>(float x) { return {float_to_bfloat(x)}; }

// Two 16-bit floats in a word, the first in the low half.
template <typename T> DEVICE u32 narrow_pair(float low, float high);
template <> DEVICE u32 narrow_pair<f16>(float low, float high) { return floats_to_halves(low, high); }
template <> DEVICE u32 narrow_pair<bf16>(float low, float high) { return floats_to_bfloats(low, high); }

// N elements that are loaded or stored at once.
template <typename T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };

template <typename T> DEVICE T divide_up(T a, T b) { return (a + b - 1) / b; }
