// Packs a product's weights as they will lie in shared memory, so that loading them is a plain copy.
//
// The order is [matrix][tile of columns][slice][column][row_bytes], swizzled, with zeros beyond every edge. Within a
// tile the columns are ordered for the runs of cuda/gemm/epilogue.cuh.
#pragma once

#include "cuda/gemm/problem.h"

typedef struct {
    int64_t taps;   // the depth is divided evenly among them, and each starts a new slice
    int64_t slices; // in all; those after the last tap are zeros
    int64_t tile_n, row_bytes, run;
} WeightOrder;

// Whether operand B is a constant that nothing else in the group reads.
bool weights_can_be_packed(const GemmProblem *problem);
int weights_port(const GemmProblem *problem);
// Defines PACKED and, if so, B_PORT and SHARED_WEIGHTS, which is set if the whole batch has one matrix.
void weights_define(Prelude *prelude, const GemmProblem *problem);
// Sets the kernel's packing.
void weights_request(Kernel *kernel, const GemmProblem *problem, WeightOrder order);
void weights_pack(const GemmProblem *problem, WeightOrder order, const void *dense, void *packed);
