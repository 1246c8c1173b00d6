// Notes the stores that may overflow float16, for the check in cuda/codegen/formula.cuh.
#pragma once

#include "fuse/formula.h"

// A formula's stores of one node.
typedef struct {
    int count, n_printed;
    bool needs_low; // a negative value may be an overflow too
} NodeStores;

typedef struct {
    const Formula *formula;
    NodeStores *nodes; // by id
    bool any;
    const char *type; // of the variable `narrowed`, which keeps the floats until the check
} NarrowedStores;

NarrowedStores narrowed_stores(Arena *arena, const Formula *formula);
// If the store may overflow, prints a statement that keeps its value in `narrowed`.
void print_narrowed(Text *text, NarrowedStores *narrowed, const Step *store, const char *guard);
