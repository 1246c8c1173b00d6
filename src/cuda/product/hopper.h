// The settings of kernels/product/hopper.cu, shared by the tactic and its cost model.
#pragma once

#include "cuda/product/epilogue.h"
#include "cuda/product/source.h"

typedef struct {
    int32_t rows, columns; // of a tile
    int32_t split, teams, blocks_per_sm;
    int32_t warpgroups, row_bytes, slices_per_step, stages;
    int32_t resident, late_trigger;
    int32_t run, early_fetches; // an EpilogueShape
} HopperConfig;

typedef struct {
    Problem problem;
    Source left;
    Source other; // the addend's left operand; or the right operand, unless that is `packed`
    bool packed;
} HopperProblem;

// What follows from a config.
typedef struct {
    Dim steps; // of one block in one tile
    int threads, registers;
    int producer_registers; // 0 if all threads keep the same number
    int sums_at, barriers_at, shared_bytes;
} HopperLayout;

// Whether the kernel can run the group.
bool hopper_problem_of(const Group *group, const GpuTarget *target, HopperProblem *problem);
// Those of the product, then those of the addend.
Dim hopper_slices(const HopperProblem *problem, int row_bytes);
HopperLayout hopper_layout(const HopperProblem *problem, const HopperConfig *config);
// Adds every config that is worth a thought.
void hopper_list_configs(const HopperProblem *problem, const GpuTarget *target, Candidates *candidates);
