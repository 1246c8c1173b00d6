// Generates a product's epilogue: finish(args, batch, row, piece, const Accumulator *sums), for WIDTH neighbouring
// columns.
#pragma once

#include "cuda/gemm/problem.h"

// WIDTH is the largest power of two up to `limit` that divides the number of columns.
void epilogue_define_plain(Prelude *prelude, const GemmProblem *problem, int limit);

// What the epilogue takes for each element.
typedef struct {
    double instructions;
    int narrowest_output;            // bytes
    int column_bytes, element_bytes; // fetched once for all rows, and for each row
} EpilogueCost;

EpilogueCost epilogue_cost(const GemmProblem *problem);

// The settings of cuda/gemm/epilogue.cuh.
typedef struct {
    int run, early_fetches;
} EpilogueShape;

// For a warp with this many columns, and this many registers beside its sums. Runs are longer than 2 only where the
// weights are `packed` in the order for it. early_fetches is 0 if the registers are too few.
EpilogueShape epilogue_shape(const EpilogueCost *cost, int warp_n, int spare_registers, bool packed);
// Defines the struct `name`, which cuda/gemm/epilogue.cuh takes.
void epilogue_define(Prelude *prelude, const char *name, const GemmProblem *problem, EpilogueShape shape, int tile_m,
                     int tile_n);
