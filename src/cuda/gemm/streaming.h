// The settings of cuda/gemm/streaming.cu, and the groups that it runs.
#pragma once

#include "cuda/gemm/problem.h"

#include <limits.h>

enum { MAX_MATRICES = 2, STEP_BYTES = 128, OCTET = 8, SLAB_COLUMNS = 16 };
enum {
    RESIDENT_BLOCKS = 2
}; // that must fit on a multiprocessor, so that the next kernel's can start beside this one's

// The ports of one matrix of weights; -1 for those that it lacks.
typedef struct {
    const Node *product;
    int rows, scales, zeros;
    int64_t offset; // of the rows, in bytes
} StreamedMatrix;

// One product or two, perhaps with the group that computes their operand A.
typedef struct {
    const Group *group;
    const Group *last; // the part with the outputs, which may be the group itself
    Gemm gemm;         // of that part
    StreamedMatrix matrices[MAX_MATRICES];
    int n_matrices;
    BlockFormat format; // plain weights have 16 bits
    int64_t row_bytes;
    const Node *norm; // the first reduction that operand A is computed from, or NULL
} StreamingProblem;

typedef struct {
    int32_t rows, split_k, n_warps, k_warps;
    int32_t blocks, depth;
} StreamingConfig;

// What follows from a config.
typedef struct {
    int threads, row_threads;
    int steps;             // of a warp in one slab
    int slabs_each, round; // of a cluster
    int blocks, staged;    // the second is the depth of a block's activations
    int pitch, shared_bytes;
} StreamingLayout;

// Whether the kernel can run the group.
bool streaming_problem_of(const Group *group, const GpuTarget *target, StreamingProblem *problem);
StreamingLayout streaming_layout(const StreamingProblem *problem, const StreamingConfig *config);
// For tiles of this many rows, which is a power of two.
void streaming_list_configs(const StreamingProblem *problem, const GpuTarget *target, int rows, Proposals *proposals);
void streaming_find_chains(Device *device, const Schedule *schedule, Chains *chains);
// Fails if a chain's formulas read what the kernel does not hold.
Prelude streaming_prelude(Arena *arena, const GpuTarget *target, const StreamingProblem *problem,
                          const StreamingConfig *config);
