// The settings of cuda/gemm/wgmma.cu, and what the tactics of the Hopper kernels share.
#pragma once

#include "cuda/gemm/epilogue.h"
#include "cuda/gemm/tma_operand.h"

enum {
    WORKING_REGISTERS = 32, // what a thread needs beside its sums and fetches
    BARRIER_BYTES = 512,
    MAX_STAGES = 20,
    WIDEST_ROW = 128,
};

// A block of a producer and some warpgroups that multiply.
typedef struct {
    int count;
    int registers;          // of a thread that multiplies
    int producer_registers; // 0 if all threads keep the same number
} WgmmaThreads;

// The producer gives up its registers if the others are `greedy`.
WgmmaThreads wgmma_threads(int warpgroups, int blocks_per_sm, bool greedy);
void wgmma_define_threads(Prelude *prelude, WgmmaThreads threads, int blocks_per_sm);
int wgmma_shared_room(const GpuTarget *target, int blocks_per_sm);
// For one byte of depth in one row, in a tile of this many columns.
double wgmma_cycles(double columns);
// As problem_tiles, but it fails if the product is beyond TMA's coordinates.
int64_t wgmma_tiles(const Gemm *gemm, const KernelArgs *call, int tile_m, int tile_n);

typedef struct {
    int32_t tile_m, tile_n;
    int32_t split_k, pingpong_groups, blocks_per_sm, resident;
    int32_t warpgroups, row_bytes, slices_per_step, stages;
    int32_t multicast, late_trigger;
    int32_t run, early_fetches; // an EpilogueShape
} WgmmaConfig;

typedef struct {
    GemmProblem problem;
    TmaOperand a;
    TmaOperand other; // the addend's operand A; or operand B, unless that is `packed`
    bool packed;
} WgmmaProblem;

// What follows from a config.
typedef struct {
    Dim steps; // of one block in one tile
    WgmmaThreads threads;
    int sums_at, barriers_at, shared_bytes;
} WgmmaLayout;

// Whether the kernel can run the group.
bool wgmma_problem_of(const Group *group, const GpuTarget *target, WgmmaProblem *problem);
// Those of the product, then those of the addend.
Dim wgmma_slices(const WgmmaProblem *problem, int row_bytes);
WgmmaLayout wgmma_layout(const WgmmaProblem *problem, const WgmmaConfig *config);
// Adds every config that is worth a thought.
void wgmma_list_configs(const WgmmaProblem *problem, const GpuTarget *target, Proposals *proposals);
