// The settings of cuda/gemm/wgmma.cu, and what the tactics of the Hopper kernels share.
#pragma once

#include "cuda/gemm/epilogue.h"
#include "cuda/gemm/tma_operand.h"

enum {
    WORKING_REGISTERS = 32,     // what a thread needs beside its sums and fetches
    WGMMA_OTHER_REGISTERS = 26, // what ptxas wants beside an instruction's sums
    BARRIER_BYTES = 512,
    MAX_STAGES = 20,
    MOST_BLOCKS_PER_SM = 4,
    WIDEST_ROW = 128,
    MOST_BLOCKS_PER_TILE = 4, // with stream-K
};

// A block of a producer and some warpgroups that multiply.
typedef struct {
    int count;
    int registers;          // of a thread that multiplies
    int producer_registers; // 0 if all threads keep the same number
} WgmmaThreads;

// The producer gives up its registers if the others are `greedy`.
WgmmaThreads wgmma_threads(int warpgroups, int blocks_per_sm, bool greedy);
// The same for one block on a multiprocessor, with a whole warpgroup of producers that need this many registers.
WgmmaThreads wgmma_threads_beside(int warpgroups, int producer_registers);
void wgmma_define_threads(Prelude *prelude, WgmmaThreads threads, int blocks_per_sm);
int wgmma_shared_room(const GpuTarget *target, int blocks_per_sm);
// A kernel that starts early takes whatever room the one before leaves first, so a small grid would crowd on some
// multiprocessors while others stay idle. This asks for enough shared memory that each gets only its share.
GpuGrid wgmma_spread(const Kernel *kernel, GpuGrid grid);
// For one byte of depth in one row, in a tile of this many columns: to read the operands from shared memory, and
// the longer of that and the tensor cores' work.
double wgmma_shared_cycles(double columns);
double wgmma_cycles(double columns);
// As problem_tiles, but it fails if the product is beyond TMA's coordinates.
int64_t wgmma_tiles(const Gemm *gemm, const KernelArgs *call, int tile_m, int tile_n);

// The values of stream_k, beside 0.
enum { STREAMS_ALL_STEPS = 1, STREAMS_WITHOUT_PADDING };

typedef struct {
    int32_t tile_m, tile_n;
    int32_t split_k, pingpong_groups, blocks_per_sm, resident;
    int32_t warpgroups, row_bytes, slices_per_step, stages;
    int32_t multicast, late_trigger, stream_k;
    EpilogueShape epilogue;
} WgmmaConfig;

typedef struct {
    GemmProblem problem;
    TmaOperand a;
    TmaOperand other; // the addend's operand A; or operand B, unless that is `packed`
    bool packed;
    EpilogueCost epilogue; // left to those that need it, since it takes a while
} WgmmaProblem;

// What follows from a config.
typedef struct {
    Dim steps; // of one block in one tile
    WgmmaThreads threads;
    int sums_at, staged_at, staged_bytes, barriers_at, shared_bytes;
} WgmmaLayout;

// Whether the kernel can run the group.
bool wgmma_problem_of(const Group *group, const GpuTarget *target, WgmmaProblem *problem);
// Those of the product, then those of the addend.
Dim wgmma_slices(const WgmmaProblem *problem, int row_bytes);
WgmmaLayout wgmma_layout(const WgmmaProblem *problem, const WgmmaConfig *config);
// The bytes for the partial sums of stream-K.
int64_t wgmma_workspace(const WgmmaConfig *config, const GpuTarget *target);
// Sets the problem's `epilogue`, and adds every config that is worth a thought.
void wgmma_list_configs(WgmmaProblem *problem, const GpuTarget *target, Proposals *proposals);
