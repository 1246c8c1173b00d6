// A program is a formula turned into a short list of vector loops, which a machine runs one tile at a time.
//
// A tile is some rows and columns of one plane. Each value is computed only along the directions that it varies in,
// and index arithmetic is computed like any other value, except where an address is linear in the row or the column.
#pragma once

#include "backend/tactic.h"
#include "cpu/simd/routines.h"
#include "fuse/formula.h"

typedef enum { UNIFORM = 0, BY_ROW = 1, BY_COLUMN = 2, BY_ELEMENT = BY_ROW | BY_COLUMN } Variation;

// The place of an instruction in its program, standing for what it yields.
typedef int Register;
enum { NO_REGISTER = -1 };

typedef enum {
    DO_LITERAL,  // `literal` holds the element's bytes
    DO_SYMBOL,   // number `literal`
    DO_POSITION, // the column or row, as its variation says, or else the plane
    DO_GIVEN,
    DO_ROUTINE,
    DO_STRETCH, // the Stretch of a guard that is the same in every row
    DO_SHUFFLE, // the ColumnShuffle of a load, from its column stride, scatter and guard
    DO_LOAD,
    DO_BIND,
    DO_STORE,
    DO_CHECK, // reports an overflow of the node `literal`
    DO_YIELD,
} Action;

// The arguments of a load or store, any of which may be NO_SLOT. Its element is at
// row * ROW_STRIDE + column * COLUMN_STRIDE + OFFSET + SCATTER, where both guards hold.
enum {
    ARG_ROW_STRIDE,    // uniform
    ARG_COLUMN_STRIDE, // uniform
    ARG_OFFSET,        // the same in every column
    ARG_SCATTER,
    ARG_ROW_GUARD, // the same in every column
    ARG_GUARD,
    ARG_STRETCH, // of that guard
    ARG_SHUFFLE,
    ARG_VALUE, // what is stored; or the float32 values that a load gives where a guard fails, instead of 0
    MAX_ARGS
};
enum { ARG_INDEX, ARG_EXTENT, ARG_CHECKED };         // of DO_BIND; a fault is reported where the last holds
enum { ARG_NARROWED, ARG_IS_STORED, ARG_IS_UPWARD }; // of DO_CHECK

// A guard is false outside these columns. Nearly always it holds in all of them.
typedef struct {
    int64_t first, end;
    bool has_holes;
} Stretch;

typedef struct {
    // These decide the value, so equal instructions are shared.
    BlockRoutine routine; // for DO_STORE: NULL, or what combines the value into memory
    int64_t literal;      // for DO_LOAD and DO_STORE: the port; for DO_BIND: the node to blame, or -1 if it is trusted
    Action action;
    DType dtype;
    Variation variation;
    int n_args;
    Register args[MAX_ARGS];
    int size; // of an element

    bool per_plane; // it is computed once, before the tiles of a plane
    bool per_band;  // it is computed again only for a tile with other columns than the last
    Register into;  // the DO_STORE whose memory takes the result directly, or NO_SLOT
    size_t storage; // otherwise, where the result goes in the interpreter's memory
} Instruction;

static inline bool register_is_integer(const Instruction *code, Register slot, int64_t value) {
    return slot != NO_REGISTER && code[slot].action == DO_LITERAL && code[slot].literal == value;
}

typedef struct {
    const Routines *routines;
    const Instruction *code;
    const Register *givens; // in the formula's order
    VEC(Register) plane_order, band_order, tile_order;
    size_t memory_size; // what a machine needs; a multiple of 64
} TileProgram;

typedef struct {
    Dim plane, row, column; // the formula's variables; each may be the constant 0
    Variation given;        // of every STEP_GIVEN
    int64_t capacity;       // no tile has more elements
    Combine combine;        // how a store meets what is in memory
} Tiling;

// The program keeps nothing of the formula.
TileProgram *tile_program_compile(Arena *arena, const Routines *routines, const Formula *formula, const Tiling *tiling);
// Its last step: sets the orders and the memory size, and each instruction's `into` and `storage`.
void tile_program_schedule(TileProgram *program, Arena *arena, Instruction *code, int count, int64_t capacity);

typedef struct {
    int64_t row, column, rows, columns;
} Tile;

typedef struct {
    const TileProgram *program;
    const KernelArgs *call;
    StridedBlock *blocks; // by slot, at the start of its memory
    int64_t plane;
    Tile tile;
    int next;
} Interpreter;

// `memory` is aligned to 16 bytes, or better to 64.
void interpreter_start(Interpreter *interpreter, const TileProgram *program, const KernelArgs *call, void *memory,
                       int64_t plane);
// Sets STEP_GIVEN number `number`, at any time before it is needed. The block is the tile's, and is only read.
static inline void interpreter_give(Interpreter *interpreter, int number, StridedBlock block) {
    interpreter->blocks[interpreter->program->givens[number]] = block;
}
// Runs on a tile, which is not empty, as far as the first STEP_YIELD, and returns its value; NULL at the end.
const StridedBlock *interpreter_run(Interpreter *interpreter, Tile tile);
// Goes on to the next STEP_YIELD.
const StridedBlock *interpreter_resume(Interpreter *interpreter);
