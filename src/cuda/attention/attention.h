// What the attention tactics share.
#pragma once

#include "cuda/attention/bias.h"
#include "cuda/tactics.h"

typedef enum { QUERY, KEY, VALUE, BIAS } AttentionOperand;

typedef struct {
    const Group *group, *part; // the second is the first, unless that is a chain which ends in it
    const Node *node;
    Dim batch, heads, key_heads, queries, keys, depth, value_depth;
    bool has_bias;
    bool bias_is_by_head; // it is the same for all the queries of a head
    bool bias_is_by_key;  // and for all the heads that share keys
    BiasPlan bias;        // empty, unless the tactic sets it
    bool is_split;        // true float32 on the tensor cores
} Attention;

Attention gpu_attention_of(const Group *group);
// The same for a tactic that splits true float32.
Attention gpu_attention_splitting(const Group *group);

// For a tactic that then gives the plan to bias_request_packings().
void attention_plan_bias(Arena *arena, Attention *attention, bool stages_tables);

// The sizes and attributes, and `finish(args, batch, head, query, column / width, results)`, which runs the epilogue
// on `width` neighbouring results.
Prelude attention_prelude(Arena *arena, const Attention *attention, int width);
// Defines read_query, read_key, read_value or read_bias(args, batch, head, row, column, value); or all of them.
void attention_define_reader(Prelude *prelude, const Attention *attention, AttentionOperand operand);
void attention_define_readers(Prelude *prelude, const Attention *attention);
// All that multiplies the products of queries and keys.
static inline float attention_whole_scale(const Node *node) {
    return node->attrs.attention.query_scale * node->attrs.attention.scale;
}
// The mean number of tiles of keys that a tile of queries sees, at the typical sizes.
double attention_tiles_seen(const Attention *attention, int tile_queries, int tile_keys);

// ---- What a causal kernel has skipped: see cuda/attention/hidden_keys.cuh ----

// The bytes that it takes at the start of the workspace.
Dim hidden_keys_workspace(const Attention *attention);
// How many keys the first query has after its last, on which it depends whether the second kernel is launched.
Dim hidden_keys_count(const Node *node);

typedef struct {
    GpuFunction *function; // NULL if the attention is neither causal nor split
    bool is_always_due;
} Revisit;

Revisit hidden_keys_function(const Attention *attention, GpuModule *module);
void hidden_keys_launch(const Kernel *kernel, const KernelArgs *call, Revisit revisit);

// ---- For the tensor cores ----

// The largest head sizes that one block takes, and that attention.flash_wgmma does with two.
enum { WIDEST_BLOCK_HEAD = 256, WIDEST_CLUSTER_HEAD = 512 };

typedef struct {
    DType dtype;
    int depth, value_depth;
    int alignment; // of every row of the three, in bytes: 4, 8 or 16
    StridedView views[BIAS];
} CoreOperands;

// Tensor cores round the softmax's weights. Where they cannot save any time, that error is not worth having.
bool attention_is_tiny(const Node *node);
bool attention_suits_tensor_cores(const GpuTarget *gpu, const Node *node);
// Of every row of an operand, in bytes, up to `most`.
int attention_row_alignment(const Group *group, const StridedView *view, int64_t depth, int most);
// Defines <name>_ROW(batch, head, row), the address of a row.
void attention_define_rows(Prelude *prelude, const char *name, const StridedView *view);
// Whether q, k and v are strided views of one type that the tensor cores may multiply, with constant head sizes up
// to `widest`.
bool attention_core_operands(const GpuTarget *gpu, const Attention *attention, int widest, CoreOperands *operands);
// What cuda/attention/softmax.cuh needs, where keys come in tiles of `tile_keys`, and a warp takes `warp_keys` at once.
Prelude attention_core_prelude(Arena *arena, const Attention *attention, const CoreOperands *operands, int tile_keys,
                               int warp_keys);
// For cuda/attention/row_tiles.cuh: the number of blocks, and what it needs beside that prelude.
Dim attention_row_tiles(const Attention *attention, int tile_rows);
void attention_define_row_tiles(Prelude *prelude, const CoreOperands *operands, int threads, int tile_rows);
