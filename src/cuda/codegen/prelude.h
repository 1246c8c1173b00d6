// The generated header that specialises a kernel's source: types, sizes, and formulas as device functions.
// No text from a model ever goes into it.
#pragma once

#include "fuse/gemm.h"

typedef struct {
    const Group *group;
    Arena *arena;
    Text text; // tactics may add to it
    bool wide_index;
    bool approximates;      // it uses the fast maps of cuda/codegen/formula.cuh
    uint64_t defined_types; // one bit for each DType
} Prelude;

// Starts with cuda/primitives/common.cuh, the group's `Args`, and `Index`, which is int unless the group needs 64 bits.
// It decides whether formulas use the approximate functions, by the rule in docs/kernels-fused.md.
Prelude prelude_create(Arena *arena, const Group *group);

// Defines with_lengths(args), a copy that has the values of the lengths, so that they are read once and before the
// wait.
void prelude_with_lengths(Prelude *prelude);
// #define name value
void prelude_int(Prelude *prelude, const char *name, int64_t value);
// The same for each member of a config, given their names in order with spaces between.
void prelude_ints(Prelude *prelude, const char *names, const int32_t *values);
// An Index that is written `name` wherever `args` is in scope, and is a constant expression if the Dim is constant.
void prelude_dim(Prelude *prelude, const char *name, Dim dim);
// typedef <the type in memory> name. Narrow floats are structs, which widen() and narrow<T>() convert.
void prelude_type(Prelude *prelude, const char *name, DType dtype);
// Defines the device function `name(const Args &args, <parameters>)`. The parameters declare the formula's variables
// and the lvalues of its given and yielded values. Loads and stores of neighbouring elements under one guard become
// vector accesses where they are provably aligned, and all stores come last.
void prelude_formula(Prelude *prelude, const char *name, const char *parameters, const Formula *formula);

// The same for a function finish(args, Narrowed &narrowed, <parameters>), whose calls share one check for overflow:
// each fills its own `narrowed`, and the caller ends with check_overflow().
void prelude_finish(Prelude *prelude, const char *parameters, const Formula *formula);
// As prelude_formula, in two stages: the function loads the constants, which needs no wait for the previous kernel, and
// returns a closure that takes `later_parameters` and does the rest.
void prelude_formula_staged(Prelude *prelude, const char *name, const char *parameters, const char *later_parameters,
                            const Formula *formula);
// The same, but the first stage loads other tensors too, so that their latency passes while the kernel works.
void prelude_formula_loading_first(Prelude *prelude, const char *name, const char *parameters,
                                   const char *later_parameters, const Formula *formula);
// Defines a type and its maps, if the group's own nodes have not done so.
void prelude_need_type(Prelude *prelude, DType dtype);

// The function for a map, other than a cast or a select, on operands of this type.
const char *cuda_map_function(const Prelude *prelude, MapOp map, DType operands);
// A value in dtype's compute type.
const char *cuda_literal(Arena *arena, DType dtype, Scalar value);
// The CUDA name of a type in memory.
const char *cuda_type_name(DType dtype);
// Defines SHAPE_N, SHAPE_K and read_term(args, batch, row, column, depth, x, weight), for a plain loop over one sum.
void prelude_gemm_terms(Prelude *prelude, const Gemm *gemm);
