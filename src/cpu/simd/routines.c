// Which instruction sets the processor runs. Each is a table of vector routines, with the extensions that go with it.
#include "cpu/simd/routines.h"

#include "base/error.h"
#include "cpu/simd/staged.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

enum { MOST_SETS = 6 };

// The best is last.
static Routines sets[MOST_SETS];
static int n_sets;

static Routines *add_set(const Routines *base) {
    sets[n_sets] = *base;
    return &sets[n_sets++];
}

#if defined(__x86_64__)
// Not every compiler's __builtin_cpu_supports knows these.
enum {
    FEATURES_LEAF = 7,
    AMX_BF16_TILE_AND_INT8 = 1 << 22 | 1 << 24 | 1 << 25,
    AVX_VNNI = 1 << 4,
    AVX512_BF16 = 1 << 5
};

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Features;

static Features features_of(unsigned subleaf) {
    Features features = {0};
    __get_cpuid_count(FEATURES_LEAF, subleaf, &features.eax, &features.ebx, &features.ecx, &features.edx);
    return features;
}

static bool system_saves_tiles(void) {
    enum { TILE_STATE = 3 << 17 };
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & TILE_STATE) == TILE_STATE;
}

static void add_vector_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return;
    add_set(&routines_avx2)->staged_bytes = &staged_avx2_bytes;
    const Features features = features_of(0);
    const unsigned further = features.eax >= 1 ? features_of(1).eax : 0;
    if (further & AVX_VNNI) {
        Routines *vnni = add_set(&routines_avx2);
        vnni->name = "avx-vnni";
        vnni->quads = &quads_avx2;
    }
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return;
    Routines *avx512 = add_set(&routines_avx512);
    avx512->quads = __builtin_cpu_supports("avx512vnni") ? &quads_avx512 : NULL;
    // On Intel's processors this dot product is no faster than the same work in float32.
    if (further & AVX512_BF16 && __builtin_cpu_is("amd")) {
        Routines *bf16 = add_set(avx512);
        bf16->name = "avx512-bf16";
        bf16->staged_bfloats = &staged_avx512_bfloats;
    }
    if ((features.edx & AMX_BF16_TILE_AND_INT8) == AMX_BF16_TILE_AND_INT8 && system_saves_tiles()) {
        Routines *amx = add_set(avx512);
        amx->name = "amx";
        amx->staged_bytes = &staged_amx_bytes;
        amx->staged_bfloats = &staged_amx_bfloats;
    }
}
#elif defined(__aarch64__)
static void add_vector_sets(void) {
    add_set(&routines_neon)->quads = getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &quads_neon : NULL;
}
#else
static void add_vector_sets(void) {}
#endif

static void find_sets(void) {
    add_set(&routines_portable);
    add_vector_sets();
}

const Routines *routines_best(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_sets);
    const Routines *best = &sets[n_sets - 1];
    const char *wanted = getenv("KILN_CPU_ISA");
    if (!wanted || !*wanted)
        return best;
    for (int i = 0; i < n_sets; i++)
        if (strcmp(sets[i].name, wanted) == 0)
            return &sets[i];
    fail(KILN_UNSUPPORTED, "KILN_CPU_ISA is \"%s\", which this processor does not run; its best is \"%s\"", wanted,
         best->name);
}

const StagedRoutines *staged_routines_for(const Routines *routines, DType left, DType right) {
    const bool are_bytes = (left == KILN_INT8 || left == KILN_UINT8) && right == KILN_INT8;
    const bool are_bfloats = left == KILN_BFLOAT16 && right == KILN_BFLOAT16;
    const StagedRoutines *staged = are_bytes ? routines->staged_bytes : are_bfloats ? routines->staged_bfloats : NULL;
    return staged && (!staged->is_permitted || staged->is_permitted()) ? staged : NULL;
}
