#include "cuda/driver/target.h"

#include "base/error.h"

enum { KIB = 1024 };

typedef struct {
    int sm, multiprocessors;
    int shared_per_block_kib, shared_per_multiprocessor_kib, l2_kib;
    int gigabytes_per_second;
    const char *compilers;
} KnownGpu;

static const KnownGpu known_gpus[] = {
    {60, 56, 48, 64, 4096, 732, "12"},                   // P100
    {61, 20, 48, 96, 2048, 320, "12"},                   // GTX 1080
    {70, 80, 96, 96, 6144, 900, "12"},                   // V100
    {72, 8, 96, 96, 512, 137, "12"},                     // Jetson Xavier
    {75, 40, 64, 64, 4096, 320, "12 or 13"},             // T4
    {80, 108, 163, 164, 40960, 1555, "12 or 13"},        // A100
    {86, 72, 99, 100, 6144, 600, "12 or 13"},            // A10
    {87, 16, 163, 164, 4096, 205, "12 or 13"},           // Jetson Orin
    {89, 58, 99, 100, 49152, 300, "12 or 13"},           // L4
    {90, 132, 227, 228, 51200, 3350, "12 or 13"},        // H100
    {100, 148, 227, 228, 129024, 8000, "12.8 or newer"}, // B200
    {103, 148, 227, 228, 129024, 8000, "12.9 or newer"}, // B300
    {110, 20, 227, 228, 32768, 273, "13.0 or newer"},    // Jetson Thor
    {120, 170, 99, 100, 98304, 1792, "12.8 or newer"},   // RTX 5090
    {121, 48, 99, 100, 24576, 273, "12.9 or newer"},     // GB10
};

static const KnownGpu *find_known(int sm) {
    for (int i = 0; i < COUNT(known_gpus); i++)
        if (known_gpus[i].sm == sm)
            return &known_gpus[i];
    return NULL;
}

GpuTarget target_typical(int sm) {
    const KnownGpu *known = find_known(sm);
    if (!known) {
        Text list = text_create(arena_scratch());
        for (int i = 0; i < COUNT(known_gpus); i++)
            text_format(&list, "%ssm_%d", i ? ", " : "", known_gpus[i].sm);
        fail(KILN_INVALID_ARGUMENT, "sm_%d is not an architecture that Kiln knows; those are %s", sm, list.data);
    }
    GpuTarget target = {.sm = sm,
                        .multiprocessors = known->multiprocessors,
                        .shared_per_block = known->shared_per_block_kib * KIB,
                        .shared_per_multiprocessor = known->shared_per_multiprocessor_kib * KIB,
                        .l2_bytes = (int64_t)known->l2_kib * KIB,
                        .bytes_per_us = known->gigabytes_per_second * 1e3};
    target_set_features(&target);
    return target;
}

void target_set_features(GpuTarget *target) {
    target->has_wgmma = target->sm == SM_HOPPER;
    target->has_clusters = target->sm >= SM_HOPPER;
}

bool target_has_half_mma(const GpuTarget *target, DType dtype) {
    return (dtype == KILN_FLOAT16 && target->sm >= SM_TURING) || (dtype == KILN_BFLOAT16 && target->sm >= SM_AMPERE);
}

const char *target_architecture(Arena *arena, const GpuTarget *target) {
    return arena_format(arena, "sm_%d%s", target->sm, target->has_wgmma ? "a" : "");
}

const char *target_compilers(int sm) {
    const KnownGpu *known = find_known(sm);
    if (known)
        return known->compilers;
    return sm < SM_TURING ? "12" : "of the newest CUDA";
}
