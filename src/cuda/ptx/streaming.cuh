// For kernels that read their operands once: loads that spare the caches, and arithmetic on pairs of float16.
#pragma once

typedef Vector<u32, 4> Bytes16;

// It is issued where it stands, so it can be started before pdl_wait(). Its lines leave the caches first, which keeps
// code and activations there. Zeros if not `is_wanted`.
DEVICE Bytes16 load_once(const void *from, bool is_wanted = true) {
    Bytes16 words = {};
#if __CUDA_ARCH__ >= 800
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"
                 "@p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %6; }"
                 : "+r"(words.at[0]), "+r"(words.at[1]), "+r"(words.at[2]), "+r"(words.at[3])
                 : "l"(from), "r"((u32)is_wanted), "l"(policy));
#else
    if (is_wanted)
        words = *(const Bytes16 *)from;
#endif
    return words;
}

// (word & mask) | bits, which the compiler does not make one instruction of where both are constants.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
