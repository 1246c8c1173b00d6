// Tensor-core products within one warp, and the copies that feed them: sm_75 and later.
// Shared memory is named by 32-bit addresses, and only the dynamic part of it may be.
#pragma once

#include "primitives/tiles.cuh"

DEVICE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A barrier among `threads` threads, in whole warps. `id` is 1 to 15.
DEVICE void sync_group(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// ---- 8 x 8 matrices of 16-bit values ----

// Loads COUNT (1, 2 or 4) matrices. Lane 8 * m + r gives the address of the 16 bytes of row r of matrix m.
// to[m] gets row lane / 4, columns 2 * (lane % 4) and the next, of matrix m or of its transpose.
template <bool TRANSPOSE = false, int COUNT> DEVICE void load_matrices(u32 (&to)[COUNT], u32 address) {
#define LOAD_MATRICES(suffix)                                                                     \
    if constexpr (COUNT == 1)                                                                     \
        asm volatile("ldmatrix.sync.aligned.m8n8.x1" suffix ".shared.b16 {%0}, [%1];"             \
                     : "=r"(to[0])                                                                \
                     : "r"(address)                                                               \
                     : "memory");                                                                 \
    else if constexpr (COUNT == 2)                                                                \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" suffix ".shared.b16 {%0, %1}, [%2];"         \
                     : "=r"(to[0]), "=r"(to[1])                                                   \
                     : "r"(address)                                                               \
                     : "memory");                                                                 \
    else                                                                                          \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
                     : "r"(address)                                                               \
                     : "memory")
    if constexpr (TRANSPOSE) {
        LOAD_MATRICES(".trans");
    } else {
        LOAD_MATRICES("");
    }
#undef LOAD_MATRICES
}

// ---- Products ----
//
// d += a * transpose(b), where a has 16 rows and b has 8, each of 32 bytes. With r = lane / 4 and q = lane % 4:
//     a[0], a[1]   bytes 4q .. 4q+3 of rows r and r + 8;   a[2], a[3]   the same, 16 bytes on
//     b0           bytes 4q .. 4q+3 of row r;              b1           the same, 16 bytes on
//     d[0], d[1]   row r, columns 2q and 2q + 1;           d[2], d[3]   the same in row r + 8

// T is f16, from sm_80 on bf16 or Tf32, and from sm_89 on E4m3, for which NVRTC must be 12.4 or newer.
template <typename T> DEVICE void mma(float *d, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(form)                                                                                   \
    asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
    if constexpr (is_type<T, f16>)
        MMA("m16n8k16.row.col.f32.f16.f16.f32");
    else if constexpr (is_type<T, bf16>)
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    else if constexpr (is_type<T, E4m3>)
        MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
    else
        MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#else
    static_assert(is_type<T, f16>, "needs sm_80");
    UNROLLED_FOR (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
#undef MMA
}

// T, the type of a, is i8 or u8. b is always i8.
template <typename T> DEVICE void mma(int *d, const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
#define MMA(type)                                                         \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 "          \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else
#define MMA(type)                                                                              \
    UNROLLED_FOR (int i = 0; i < 4; i++)                                                       \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])                                           \
        : "r"(a[i]), "r"(i / 2 ? b1 : b0))
#endif
    if constexpr (is_type<T, i8>) {
        MMA("s8");
    } else {
        MMA("u8");
    }
#undef MMA
}

// The nearest Tf32. The tensor cores themselves would cut the low bits off.
DEVICE u32 round_to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
    return bits;
}

// Starts to bring the memory around an address into the L2 cache.
DEVICE void prefetch_line(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// ---- Copies from global to shared memory, which go on in the background from sm_80 on ----

// Copies BYTES (4, 8 or 16), to which both places are aligned. If not `valid`, it reads nothing and writes zeros.
template <int BYTES = 16> DEVICE void copy_async(u32 to, const void *from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    const u32 size = valid ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(size), "n"(BYTES)
                     : "memory");
#else
    typedef Vector<u32, BYTES / 4> Words;
    *(Words *)__cvta_shared_to_generic(to) = valid ? *(const Words *)from : Words{};
#endif
}

// Ends this thread's current group of copies.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's last PENDING groups. Other threads see the data after a barrier.
template <int PENDING> DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
