// The vector routines. They have one source, simd/all.h, which is compiled once for each instruction set.
// They know nothing of graphs, and ask no alignment of any pointer.
#pragma once

#include "base/common.h"

enum { CACHE_LINE = 64 };

// Element (row, column) is at data + row * row_step + column * column_step, in bytes. A step of 0 repeats it.
typedef struct {
    char *data;
    ptrdiff_t row_step, column_step;
} Block;

// Computes blocks[0] from the blocks after it, a row at a time. It may be one of them.
// For a vector routine, column steps are the element's size, or 0 in an operand.
typedef void (*BlockRoutine)(const Block *blocks, int64_t rows, int64_t columns);

// X(NAME, name): on float32 unless they say otherwise. Conditions are bytes that are 0 or 1.
#define BLOCK_ROUTINES(X)                                                                              \
    X(NEG, neg)                                                                                        \
    X(ABS, abs)                                                                                        \
    X(FLOOR, floor)                                                                                    \
    X(ROUND, round)                                                                                    \
    X(SQRT, sqrt)                                                                                      \
    X(RSQRT, rsqrt)                                                                                    \
    X(EXP, exp)                                                                                        \
    X(LOG, log)                                                                                        \
    X(TANH, tanh)                                                                                      \
    X(ERF, erf)                                                                                        \
    X(SIGMOID, sigmoid)                                                                                \
    X(SILU, silu)                                                                                      \
    X(GELU, gelu)                                                                                      \
    X(GELU_TANH, gelu_tanh)                                                                            \
    X(ADD, add)                                                                                        \
    X(SUB, sub)                                                                                        \
    X(MUL, mul)                                                                                        \
    X(DIV, div)                                                                                        \
    X(MIN, min)                                                                                        \
    X(MAX, max)                                                                                        \
    X(EQUAL, equal)                                                                                    \
    X(LESS, less)                                                                                      \
    X(LESS_EQUAL, less_equal)                                                                          \
    X(SELECT, select)                                                                                  \
    X(FROM_FLOAT16, from_float16)                                                                      \
    X(TO_FLOAT16, to_float16)                                                                          \
    X(FROM_BFLOAT16, from_bfloat16)                                                                    \
    X(TO_BFLOAT16, to_bfloat16)                                                                        \
    X(FROM_INT8, from_int8)                                                                            \
    X(FROM_UINT8, from_uint8)                                                                          \
    X(TO_BYTE, to_byte)                                                                                \
    X(FROM_INT32, from_int32)                                                                          \
    X(ADD_INT32, add_int32)                                                                            \
    X(SUB_INT32, sub_int32)                                                                            \
    X(MUL_INT32, mul_int32)                                                                            \
    /* On int64, with the meanings of a Dim's atoms. */                                                \
    X(INDEX_MULTIPLY_ADD, index_multiply_add)                                                          \
    X(INDEX_DIV, index_div)                                                                            \
    X(INDEX_MIN, index_min)                                                                            \
    X(INDEX_MAX, index_max)                                                                            \
    X(INDEX_NEGATIVE, index_negative)                                                                  \
    X(INDEX_ZERO, index_zero)                                                                          \
    /* Combine all of blocks[1]'s columns into blocks[0]'s one. */                                     \
    X(SUM_ACROSS, sum_across)                                                                          \
    X(MIN_ACROSS, min_across)                                                                          \
    X(MAX_ACROSS, max_across)                                                                          \
    /* Combine all of blocks[1]'s rows into blocks[0]'s one. */                                        \
    X(SUM_DOWN, sum_down)                                                                              \
    X(MIN_DOWN, min_down)                                                                              \
    X(MAX_DOWN, max_down)                                                                              \
    X(COPY, copy)                                                                                      \
    /* Copies from a block whose row step is the element's size, and whose column step is anything. */ \
    X(TRANSPOSE, transpose)

#define ROUTINE_ENUMERATOR(NAME, name) ROUTINE_##NAME,
typedef enum { ROUTINE_NONE, BLOCK_ROUTINES(ROUTINE_ENUMERATOR) ROUTINE_COUNT } RoutineName;

typedef struct {
    const char *name;
    int lanes; // floats in a vector
    BlockRoutine block[ROUTINE_COUNT];
    // How many values at the start lie within low .. high.
    int64_t (*count_within)(const float *values, int64_t count, float low, float high);
} Routines;

// The best that this processor runs, unless the environment variable KILN_CPU_ISA names another that it runs.
const Routines *routines_best(void);
// All that it runs, best first, and then NULL.
const Routines *routines_supported(int index);

extern const Routines routines_portable, routines_neon, routines_avx2, routines_avx512;
