// What the GEMM tactics share: a group's GEMM with its sizes, and its operands' pieces.
#pragma once

#include "cuda/tactics.h"
#include "fuse/gemm.h"

typedef enum { SIDE_A, SIDE_B } Side;

// The tensor cores share out each row of a result among this many threads.
enum { THREADS_IN_ROW = 4 };

typedef struct {
    const Group *group;
    Gemm gemm;
    // In a chain:
    const Node *addend; // another product, whose sums join this one's; or NULL
    const Node *held;   // a result that the kernel goes on with, such as the next layer's operand A; or NULL
    const Node *raw;    // a dense input that the kernel loads in place of operand A, and maps to that; or NULL
    bool has_trailers;  // see cuda/gemm/trailers.h
    int span;           // the columns that they need together, from a multiple of that on; or 0
    bool joins_halves;  // half of a span comes from each half of the columns

    DType dtype;   // of operand A
    int element;   // its size in bytes
    bool is_split; // true float32, which tensor cores take in terms
    // For the typical shape:
    double batch, m, n, k;
    double a_bytes, b_bytes, epilogue_bytes; // the last counts the outputs and the epilogue's operands
} GemmProblem;

// Whether the group is a matmul or a convolution.
bool problem_of(const Group *group, GemmProblem *problem);
GemmProblem problem_create(const Group *group, const Node *node, const Node *addend);
// The addend as a product of its own.
GemmProblem problem_addend(const GemmProblem *problem);
// The operand type as mma and wgmma name it, or NULL if this GPU's tensor cores do not take the product's types.
const char *gemm_tensor_type(const Node *node, const GpuTarget *target);
// The least time in which its tensors pass through memory.
double problem_memory_us(const GemmProblem *problem, const GpuTarget *target);
// Whether the next kernel should start only near this one's end. Behind a short one it needs the time to load weights,
// but behind a long one its waiting blocks would only be placed badly.
bool triggers_late(double estimate_us);
// The number of tiles in a call.
int64_t problem_tiles(const Gemm *gemm, const KernelArgs *call, int tile_m, int tile_n);
// For cuda/gemm/stream_k.cuh: a warp's place in the workspace, and a kernel's token.
int partial_sums_bytes(int sums_per_thread);
uint64_t partial_sums_token(void);
// With Accumulator, IS_SPLIT, BATCH, SHAPE_M, SHAPE_N, SHAPE_K and TILE_N.
Prelude problem_prelude(Arena *arena, const GemmProblem *problem, int tile_n);

// Adds a formula to the struct that is being defined.
void define_member(Prelude *prelude, const char *name, const char *parameters, const Formula *formula);

// ---- Pieces: runs of an operand's elements that one thread moves at once ----

typedef struct {
    Side side;
    bool across; // the run is along the operand's rows or columns, not along the depth
    int count;
} Piece;

// The longest power of two, up to `limit`, whose runs are aligned vectors in memory: along the axis whose stride is 1,
// or with `along_depth` always along the depth.
Piece piece_of(const GemmProblem *problem, Side side, int limit, bool along_depth);
// Defines struct OperandA or OperandB, with PIECE, ACROSS and read(args, batch, line, depth, Accumulator *to).
void piece_define_reader(Prelude *prelude, const GemmProblem *problem, Piece piece);
// Defines a struct with PIECE, ACROSS, PORT, depth(args), its DEPTH_DIVISOR, and locate(args, batch, line, depth,
// Index &index, bool &is_data), which is false in padding.
void piece_define_locator(Prelude *prelude, const char *name, const GemmProblem *problem, Piece piece);
// Defines read_a or read_b(args, batch, line, depth, Accumulator &value), for single elements.
void piece_define_element(Prelude *prelude, const GemmProblem *problem, Side side);
// Whether these steps load an aligned vector, in order and under one guard.
bool loads_are_vector(const Formula *formula, const Value *loads, int count);

// A Penalty, for configs that start with the tile's M and N, and go on with what matters most.
double gemm_likeness(const Config *config, const Config *kept, int n_kept);
