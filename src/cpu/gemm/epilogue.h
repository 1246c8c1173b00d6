// What follows a product. A bias, a residual and a clamp are done in the kernel's registers, and if nothing else
// follows, the kernel stores the result itself. Whatever is left is a program, run while the tile is in the cache.
#pragma once

#include "cpu/interpreter/tile_program.h"

// How a kernel sees its anchor's results.
typedef struct {
    Dim planes, rows, columns;
    DType dtype; // of the sums
    // Sets the coordinates in the anchor. Where there is no such element, it also sets the formula's guard.
    void (*place)(const void *argument, Formula *formula, Dim plane, Dim row, Dim column, Dim *at);
    const void *argument;
    bool takes_finish; // the kernel applies a Finish
    const Node *node;  // whose results they are; NULL for the anchor
} Results;

typedef struct Epilogue Epilogue;

const Epilogue *epilogue_create(Kernel *kernel, const Results *results);
// What each Finisher needs; a multiple of 64 bytes.
size_t epilogue_memory(const Epilogue *epilogue);

// An epilogue at work on one plane.
typedef struct {
    const Epilogue *epilogue;
    Finish finish; // at the plane's first element
    Interpreter interpreter;
} Finisher;

void finisher_start(Finisher *finisher, const Epilogue *epilogue, const KernelArgs *call, void *memory, int64_t plane);

// What the kernel does with the sums from this element on. They go to `sums` unless they can go to the output.
static inline Finish finisher_at(const Finisher *finisher, int64_t row, int64_t column, Rows sums) {
    Finish finish = finisher->finish;
    finish_move(&finish, row, column);
    if (!finish.out.data)
        finish.out = sums;
    return finish;
}

// Does the rest, once the kernel has finished a tile of any size.
void finisher_complete(Finisher *finisher, Tile tile, Rows sums);
