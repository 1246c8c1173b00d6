// Packs a product's weights as they will lie in shared memory, so that loading them is a plain copy.
//
// The order is [matrix][panel of columns][slice][column][row_bytes], swizzled, with zeros beyond every edge. The
// columns are ordered for the runs of cuda/gemm/epilogue.cuh.
//
// Float32 that is not TF32 is split into its three terms, as in cuda/primitives/split_float.cuh. Each 8 columns of a
// slice are then [term][column][row_bytes / 2]. A weight that is too large for that has NaN as its first term, and its
// own bits in the other two.
//
// With all columns in one panel, the order suits tiles of any width, so kernels for different sizes share the weights.
// A tile that passes the last column then reads other weights, for sums that are never stored.
#pragma once

#include "cuda/gemm/problem.h"

typedef struct {
    int64_t taps;   // the depth is divided evenly among them, and each starts a new slice
    int64_t slices; // in all; those after the last tap are zeros
    int64_t panel;  // its columns, or ONE_PANEL
    int64_t row_bytes, run;
} WeightOrder;

enum { ONE_PANEL = 0 };

// What a column takes in a slice.
static inline int64_t packed_row_bytes(bool is_split, int64_t row_bytes) {
    return is_split ? row_bytes / 2 * SPLIT_TERMS : row_bytes;
}

// Whether operand B is a constant that nothing else in the group reads.
bool weights_can_be_packed(const GemmProblem *problem);
int weights_port(const GemmProblem *problem);
// Defines PACKED and, if so, B_PORT, PACKED_COLUMNS for ONE_PANEL, and SHARED_WEIGHTS, which is set if the whole batch
// has one matrix.
void weights_define(Prelude *prelude, const GemmProblem *problem, int run);
// Whether the order gives the packing that the proposals call for, if need be with a shorter `run`, which is then set.
bool weights_fit(const Proposals *proposals, const GemmProblem *problem, WeightOrder order, int32_t *run);
// Sets the kernel's packing.
void weights_request(Kernel *kernel, const GemmProblem *problem, WeightOrder order);
void weights_pack(const Kernel *kernel, const GemmProblem *problem, WeightOrder order, const void *dense, void *packed);
