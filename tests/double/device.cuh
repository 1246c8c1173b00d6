// What NVRTC gives a kernel without any #include, for the host's compiler. It is read for every kernel, so it is kept
// small, and uses no standard header.
#pragma once

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local                                       // see module.c
#define __launch_bounds__(...) KERNEL_BEGINS __VA_ARGS__ KERNEL_NAMED // see nvrtc.c
#define __builtin_assume(condition) ((condition) ? (void)0 : emulator_fail("it assumes %s", #condition))

#define threadIdx (emulated->thread)
#define blockIdx (emulated->block)
#define blockDim (emulated->block_size)
#define gridDim (emulated->grid_size)
constexpr int warpSize = EMULATED_WARP;

using size_t = unsigned long;
extern "C" void *memcpy(void *to, const void *from, size_t size) noexcept;
extern "C" void *memset(void *to, int byte, size_t size) noexcept;
extern "C" int printf(const char *format, ...);

namespace emulation {

template <typename T> struct Exactly { using Type = T; };

template <typename To, typename From> inline To from_bits(From from) { return __builtin_bit_cast(To, from); }

// Calls the kernel with the values that `values` points to.
template <auto kernel, typename... Rest> struct Caller {
    template <typename... Taken> static void call(void *const *, const Taken &...taken) { kernel(taken...); }
};
template <auto kernel, typename Next, typename... Rest> struct Caller<kernel, Next, Rest...> {
    template <typename... Taken> static void call(void *const *values, const Taken &...taken) {
        Caller<kernel, Rest...>::call(values + 1, taken..., *(const Next *)*values);
    }
};

struct TypeMismatch {
    const char *file;
    unsigned line, column;
    const void *type;
    unsigned char alignment_log2;
};

// Kernels are compiled with -fsanitize=alignment, which calls this. Each module has its own, so that a sanitizer in
// the process does not take its place.
[[gnu::no_sanitize("alignment")]] void on_mismatch(const TypeMismatch *where,
                                                   void *address) asm("__ubsan_handle_type_mismatch_v1");
void on_mismatch(const TypeMismatch *where, void *address) {
    emulator_misaligned(where->file, where->line, address, 1U << where->alignment_log2);
}

} // namespace emulation

template <auto kernel, typename... Parameters>
constexpr EmulatedKernel describe_kernel(void (*)(Parameters...), int max_threads, int = 0, int = 0) {
    return {emulation::Caller<kernel, Parameters...>::template call<>,
            max_threads,
            sizeof...(Parameters),
            {sizeof(Parameters)...}};
}

// Makes the module's thread-local storage exist for this thread.
extern "C" [[gnu::visibility("default")]] void touch_static_shared() {
    static thread_local volatile char marker;
    marker = 0;
}

// ---- Vector types ----

#define DEFINE_VECTORS(name, T)                                       \
    struct alignas(2 * sizeof(T)) name##2 {                           \
        T x, y;                                                       \
    };                                                                \
    struct alignas(4 * sizeof(T) < 16 ? 4 * sizeof(T) : 16) name##4 { \
        T x, y, z, w;                                                 \
    };                                                                \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }        \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
DEFINE_VECTORS(char, signed char)
DEFINE_VECTORS(uchar, unsigned char)
DEFINE_VECTORS(short, short)
DEFINE_VECTORS(ushort, unsigned short)
DEFINE_VECTORS(int, int)
DEFINE_VECTORS(uint, unsigned)
DEFINE_VECTORS(longlong, long long)
DEFINE_VECTORS(ulonglong, unsigned long long)
DEFINE_VECTORS(float, float)
DEFINE_VECTORS(double, double)

#include "intrinsics.cuh"
#include "warp.cuh"
