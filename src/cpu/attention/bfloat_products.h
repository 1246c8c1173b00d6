// The two products of flash attention in bfloat16, by StagedRoutines. As on a GPU, the softmax's weights are rounded to
// that type before they meet the values.
#pragma once

#include "cpu/attention/attention.h"
#include "cpu/simd/staged.h"

// A block of queries, a block of keys and values, and a strip of weights, each in the form that the kernel takes.
typedef struct {
    const Routines *routines;
    const StagedRoutines *staged;
    int64_t depth, width;
    Rows queries, weights;
    StagedWeights keys, values;
} BfloatProducts;

// The most of each that they hold. The queries are whole tiles, and the keys whole panels and steps.
typedef struct {
    int64_t queries, keys;
} BlockLimits;

// NULL unless the operands are bfloat16, and the processor multiplies those.
const StagedRoutines *bfloat_products_for(const Routines *routines, const Node *attention);
// In bytes, and whole cache lines.
Dim bfloat_products_size(const StagedRoutines *staged, const Node *attention, BlockLimits limits);
BfloatProducts bfloat_products_at(char *memory, const Routines *routines, const StagedRoutines *staged,
                                  const AttentionRun *attention, BlockLimits limits);

// The queries are float32.
void bfloat_products_set_queries(const BfloatProducts *products, Rows queries, int64_t count);
void bfloat_products_set_keys(BfloatProducts *products, StridedBlock keys, StridedBlock values, int64_t count);

// Both take up to one tile of queries, and the first `keys` of the block. They write whole tiles and panels.
void bfloat_products_score(const BfloatProducts *products, Rows scores, int64_t first, int64_t count, int64_t keys);
void bfloat_products_add_values(const BfloatProducts *products, Rows sums, Rows weights, int64_t count, int64_t keys);
