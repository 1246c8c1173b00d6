// Chains of products that one kernel can run: layers in a line, each feeding the next one row by row.
// A layer is a product, or two that are added, as at the end of a residual block: those are one over both depths.
#pragma once

#include "cuda/gemm/problem.h"

enum { MAX_LAYERS = 3, MAX_HELD_COLUMNS = 256 };

// Gives the layers of a GROUP_CHAIN, and returns how many there are, or 0 if it is not such a chain.
int chain_layers(const Group *chain, GemmProblem layers[MAX_LAYERS]);
// Whether the group is one layer: a product, perhaps with an addend or with trailers.
bool layer_of(const Group *group, GemmProblem *layer);
// The node of the group that uses `node`, if that is its one use and it is no output; else NULL.
const Node *only_user(const Group *group, const Node *node);

// Those of one layer and, as Tactic.find_chains, those of several.
void find_sums_of_gemms(const Schedule *schedule, Chains *chains);
void find_back_to_back_gemms(Device *device, const Schedule *schedule, Chains *chains);
