#include "cpu/simd/routines.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

// All that this processor runs, best first, and then NULL.
static const Routines *routines_supported(int index) {
    const Routines *supported[4];
    int count = 0;
#if defined(__x86_64__)
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        supported[count++] = &routines_avx512;
    if (has_avx2)
        supported[count++] = &routines_avx2;
#elif defined(__aarch64__)
    supported[count++] = &routines_neon;
#endif
    supported[count++] = &routines_portable;
    return index < count ? supported[index] : NULL;
}

const Routines *routines_best(void) {
    const char *wanted = getenv("KILN_CPU_ISA");
    if (!wanted || !*wanted)
        return routines_supported(0);
    for (int i = 0; routines_supported(i); i++)
        if (strcmp(routines_supported(i)->name, wanted) == 0)
            return routines_supported(i);
    fail(KILN_UNSUPPORTED, "KILN_CPU_ISA is \"%s\", which this processor does not run; its best is \"%s\"", wanted,
         routines_supported(0)->name);
}

const QuadRoutines *routines_for_quads(const Routines *routines) {
#if defined(__x86_64__)
    if (routines == &routines_avx512 && __builtin_cpu_supports("avx512vnni"))
        return &quads_avx512;
#elif defined(__aarch64__)
    if (routines == &routines_neon && getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        return &quads_neon;
#endif
    (void)routines;
    return NULL;
}
