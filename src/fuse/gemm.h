// A matmul or a convolution seen as a batch of GEMMs, each of A [M, K] by B [N, K].
//
// A convolution is an implicit GEMM: the batch is its groups, a row of A is the window of one output pixel, a column of
// the result is an output channel within the group, and K runs over the taps and, fastest, the group's input channels.
#pragma once

#include "fuse/formula.h"

typedef struct {
    const Node *node; // the OP_MATMUL or OP_CONV
    Dim batch, m, n, k;
    DType accumulator;
} Gemm;

// Operand B of a GROUP_MATMUL, where that is an OP_DEQUANTIZE.
typedef struct {
    BlockFormat format;
    int codes, scales, zeros; // dense constant ports; `zeros` is -1 for none
} PackedWeights;

Gemm gemm_of(const Node *node);
// False for any other group.
bool gemm_packed_weights(const Group *group, PackedWeights *weights);
// Whether each row of the result takes just that row of A.
bool gemm_is_pointwise(const Node *gemm);
// An element of each operand; 0 in a convolution's padding.
Value gemm_a(Formula *formula, const Gemm *gemm, Dim batch, Dim row, Dim depth);
Value gemm_b(Formula *formula, const Gemm *gemm, Dim batch, Dim column, Dim depth);
// The coordinates, in the node's own shape, of one element of the result.
void gemm_coordinates(const Gemm *gemm, Dim batch, Dim row, Dim column, Dim *coordinates);
// Runs the epilogue of a GROUP_MATMUL or GROUP_CONV on one sum, and stores every output.
void gemm_finish(Formula *formula, const Gemm *gemm, Dim batch, Dim row, Dim column, Value sum);
