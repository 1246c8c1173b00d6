// A loop nest runs a formula at every point of a domain, on all threads, reducing along some axes if asked.
// It chooses which axes become a tile's rows and columns from how the formula reads and writes memory.
#pragma once

#include "cpu/interpreter/tile_program.h"

typedef struct {
    Combine combine;
    DType dtype;      // a compute type
    const Node *node; // is provided with the result, if not NULL
} Fold;

typedef struct LoopNestSpec LoopNestSpec;
struct LoopNestSpec {
    const Group *group;
    Shape domain;
    Axes reduced;
    const Fold *folds; // in order: each may use the results of those before
    int n_folds;
    // What fold number `fold` takes in at this point.
    Value (*term)(const LoopNestSpec *spec, Formula *formula, const Dim *at, int fold);
    // Stores what is stored once for all points that differ only in reduced axes, given the last fold's result.
    // May be NULL.
    void (*store_folded)(const LoopNestSpec *spec, Formula *formula, const Dim *at, Value result);
    // Stores what is stored at every point. May be NULL.
    void (*store)(const LoopNestSpec *spec, Formula *formula, const Dim *at);
    Combine combine;  // how the stores meet what is in memory
    bool may_collide; // several points may store to one place, so one thread takes them all
};

typedef struct LoopNest LoopNest;

// The spec need not outlive this call.
LoopNest *loop_nest_create(Arena *arena, const Device *device, const LoopNestSpec *spec);
Dim loop_nest_workspace(const LoopNest *nest);
void loop_nest_run(const LoopNest *nest, const KernelArgs *call);
