// The chains of conv.halo: a convolution with the map before it, with the statistics of a norm after it, or with both.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/reduce/moments.h"

// The columns that a thread must hold side by side, for statistics.
enum { MOMENTS_RUN = 8 };

// Whether the group is such a chain. With a map, the problem has `raw`. With statistics, it `holds` their operand, and
// norm->group is not NULL.
bool halo_chain_of(const Group *chain, GemmProblem *problem, Norm *norm);
// Defines map_channels(args, image, vector), which returns what maps that vector of MAP_BATCH pixels.
void halo_define_map(Prelude *prelude, const GemmProblem *problem);

// As Tactic.find_chains, for the chains that `takes` accepts.
void find_halo_chains(Device *device, const Schedule *schedule, bool (*takes)(const Group *, const GpuTarget *),
                      Chains *chains);
