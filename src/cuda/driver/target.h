// The features and rates of each kind of GPU. Tactics ask for these, and never compare architectures' numbers.
#pragma once

#include "base/arena.h"
#include "base/dtype.h"

enum { OLDEST_SM = 60 };
enum { PORTABLE_CLUSTER = 8 }; // blocks, which every GPU with clusters takes
// A float32 on the tensor cores: see cuda/primitives/split_float.cuh. To split one takes about 7 instructions.
enum { SPLIT_TERMS = 3, SPLIT_PRODUCTS = 6, SPLIT_DEPTH = 16, SPLIT_INSTRUCTIONS = 7 };

typedef enum {
    GPU_MMA = 1,             // mma.sync and ldmatrix, for float16 and 8-bit integers
    GPU_WIDE_MMA = 2,        // the same for bfloat16 and TF32
    GPU_ASYNC_COPY = 4,      // cp.async
    GPU_CLUSTERS = 8,        // and TMA, and programmatic dependent launch
    GPU_LARGE_CLUSTERS = 16, // of 16 blocks
    GPU_WGMMA = 32,
    GPU_FLOAT8 = 64, // tensor cores for E4M3
} GpuFeature;

typedef struct {
    int sm; // such as 90
    unsigned features;
    int multiprocessors;
    int shared_per_block, shared_per_multiprocessor; // bytes, with the opt-in
    int64_t l2_bytes;
    double bytes_per_us; // of device memory
    double cycles_per_us;
    double lanes;               // a multiprocessor's multiply-adds of float32 in a cycle
    double mma_bytes_per_cycle; // the same with mma.sync, times an operand's size
} GpuTarget;

// A typical GPU of this compute capability. Fails with KILN_INVALID_ARGUMENT, listing the known ones, for any other.
GpuTarget target_typical(int sm);
// The same, but an unknown one gets the figures of the known one before it.
GpuTarget target_nearest(int sm);
static inline bool target_has(const GpuTarget *target, GpuFeature feature) { return target->features & feature; }
// How many multiprocessors clusters of this many blocks can fill, with a block on each.
double target_cluster_room(const GpuTarget *target, int cluster);
// Whether Kiln has tensor-core kernels for operands of this type. Float32 stands for TF32.
bool target_multiplies(const GpuTarget *target, DType dtype);
// Whether its tensor cores multiply float32, as six products of bfloat16, faster than its plain lanes do.
bool target_splits_floats(const GpuTarget *target);
// Such as "sm_90a".
const char *target_architecture(Arena *arena, const GpuTarget *target);
// The NVRTC versions that can compile for `sm`, such as "12.8 or newer".
const char *target_compilers(int sm);
