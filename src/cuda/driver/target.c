#include "cuda/driver/target.h"

#include "base/error.h"
#include "base/text.h"

#include <math.h>

enum { KIB = 1024 };
enum {
    TURING = GPU_MMA,
    AMPERE = TURING | GPU_WIDE_MMA | GPU_ASYNC_COPY,
    ADA = AMPERE | GPU_FLOAT8,
    BLACKWELL = ADA | GPU_CLUSTERS,
    HOPPER = BLACKWELL | GPU_LARGE_CLUSTERS | GPU_WGMMA,
};

typedef struct {
    int sm;
    unsigned features;
    int multiprocessors, shared_per_block_kib, shared_per_multiprocessor_kib, l2_kib;
    int gigabytes_per_second, megahertz, lanes, mma_bytes_per_cycle;
    const char *compilers;
} KnownGpu;

// Only the H100's clock and its rate for mma.sync are measured. The others are nominal, and guesses from Blackwell on.
static const KnownGpu known_gpus[] = {
    {60, 0, 56, 48, 64, 4096, 732, 1480, 64, 0, "12"},                               // P100
    {61, 0, 20, 48, 96, 2048, 320, 1730, 128, 0, "12"},                              // GTX 1080
    {70, 0, 80, 96, 96, 6144, 900, 1530, 64, 0, "12"},                               // V100
    {72, 0, 8, 96, 96, 512, 137, 1370, 64, 0, "12"},                                 // Jetson Xavier
    {75, TURING, 40, 64, 64, 4096, 320, 1590, 64, 1024, "12 or 13"},                 // T4
    {80, AMPERE, 108, 163, 164, 40960, 1555, 1410, 64, 2048, "12 or 13"},            // A100
    {86, AMPERE, 72, 99, 100, 6144, 600, 1700, 128, 1024, "12 or 13"},               // A10
    {87, AMPERE, 16, 163, 164, 4096, 205, 1300, 128, 2048, "12 or 13"},              // Jetson Orin
    {89, ADA, 58, 99, 100, 49152, 300, 2040, 128, 1024, "12 or 13"},                 // L4
    {90, HOPPER, 132, 227, 228, 51200, 3350, 1700, 128, 2400, "12 or 13"},           // H100
    {100, BLACKWELL, 148, 227, 228, 129024, 8000, 1850, 128, 2400, "12.8 or newer"}, // B200
    {103, BLACKWELL, 148, 227, 228, 129024, 8000, 1850, 128, 2400, "12.9 or newer"}, // B300
    {110, BLACKWELL, 20, 227, 228, 32768, 273, 1570, 128, 2400, "13.0 or newer"},    // Jetson Thor
    {120, BLACKWELL, 170, 99, 100, 98304, 1792, 2400, 128, 1024, "12.8 or newer"},   // RTX 5090
    {121, BLACKWELL, 48, 99, 100, 24576, 273, 2400, 128, 1024, "12.9 or newer"},     // GB10
};

static const KnownGpu *nearest_known(int sm) {
    int i = COUNT(known_gpus) - 1;
    while (i > 0 && known_gpus[i].sm > sm)
        i--;
    return &known_gpus[i];
}

GpuTarget target_nearest(int sm) {
    const KnownGpu *known = nearest_known(sm);
    return (GpuTarget){.sm = sm,
                       .features = known->features,
                       .multiprocessors = known->multiprocessors,
                       .shared_per_block = known->shared_per_block_kib * KIB,
                       .shared_per_multiprocessor = known->shared_per_multiprocessor_kib * KIB,
                       .l2_bytes = (int64_t)known->l2_kib * KIB,
                       .bytes_per_us = known->gigabytes_per_second * 1e3,
                       .cycles_per_us = known->megahertz,
                       .lanes = known->lanes,
                       .mma_bytes_per_cycle = known->mma_bytes_per_cycle};
}

GpuTarget target_typical(int sm) {
    if (nearest_known(sm)->sm == sm)
        return target_nearest(sm);
    Text list = text_create(arena_scratch());
    for (int i = 0; i < COUNT(known_gpus); i++)
        text_format(&list, "%ssm_%d", i ? ", " : "", known_gpus[i].sm);
    fail(KILN_INVALID_ARGUMENT, "sm_%d is not an architecture that Kiln knows; those are %s", sm, list.data);
}

bool target_multiplies(const GpuTarget *target, DType dtype) {
    switch (dtype) {
    case KILN_FLOAT16:
    case KILN_INT8:
    case KILN_UINT8: return target_has(target, GPU_MMA);
    case KILN_BFLOAT16:
    case KILN_FLOAT32: return target_has(target, GPU_WIDE_MMA);
    case KILN_FLOAT8_E4M3FN: return target_has(target, GPU_FLOAT8);
    default: return false;
    }
}

bool target_splits_floats(const GpuTarget *target) {
    const double margin = 1.5; // for the splitting
    return target_multiplies(target, KILN_BFLOAT16) &&
           target->mma_bytes_per_cycle / dtype_size(KILN_BFLOAT16) / SPLIT_PRODUCTS > margin * target->lanes;
}

const char *target_architecture(Arena *arena, const GpuTarget *target) {
    return arena_format(arena, "sm_%d%s", target->sm, target_has(target, GPU_WGMMA) ? "a" : "");
}

const char *target_compilers(int sm) {
    return sm > known_gpus[COUNT(known_gpus) - 1].sm ? "of the newest CUDA" : nearest_known(sm)->compilers;
}

double target_cluster_room(const GpuTarget *target, int cluster) {
    // A cluster lies within one group of multiprocessors. These are an H100's, whose other 8 only take pairs.
    static const int groups[] = {8, 16, 16, 16, 16, 16, 18, 18}, all = 132;
    if (cluster <= 2)
        return target->multiprocessors;
    int room = 0;
    for (int i = 0; i < COUNT(groups); i++)
        room += groups[i] / cluster * cluster;
    return fmax(1, (double)target->multiprocessors * room / all);
}
