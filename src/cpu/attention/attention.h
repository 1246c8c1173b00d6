// What the attention tactics share.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/tactics.h"

typedef enum { QUERIES, KEYS, VALUES, BIAS, ATTENTION_OPERANDS } AttentionOperand;

typedef struct {
    StridedView views[ATTENTION_OPERANDS];
    const Epilogue *epilogue; // its plane is batch * heads + head
} AttentionPlan;

// A matrix for each batch and head. Steps are in bytes.
typedef struct {
    Block first;
    ptrdiff_t batch_step, head_step;
    int64_t heads_sharing;
    DType dtype;
} Matrices;

// One call's sizes and operands.
typedef struct {
    const Node *node;
    const Call *call;
    const Epilogue *epilogue;
    int64_t planes, heads, queries, keys, depth, width;
    int64_t causal_offset;
    bool has_bias;
    Matrices operands[ATTENTION_OPERANDS];
} Attention;

const AttentionPlan *attention_plan(Kernel *kernel);
Attention attention_of(const AttentionPlan *plan, const Group *group, const Call *call);
// The multiplications for the typical shape.
double attention_work(const Node *node);

static inline Block attention_matrix(const Attention *attention, AttentionOperand operand, int64_t plane) {
    const Matrices *matrices = &attention->operands[operand];
    Block block = matrices->first;
    block.data += plane / attention->heads * matrices->batch_step +
                  plane % attention->heads / matrices->heads_sharing * matrices->head_step;
    return block;
}

// How many keys a query sees.
static inline int64_t attention_visible(const Attention *attention, int64_t query) {
    if (!attention->node->attrs.attention.causal)
        return attention->keys;
    return max_i64(0, min_i64(attention->keys, query + attention->causal_offset + 1));
}
