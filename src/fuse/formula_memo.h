// What the files that implement fuse/formula.h share.
#pragma once

#include "fuse/formula.h"

typedef struct {
    bool is_provided;
    Value value;
    FormulaReader read;
    void *argument;
} Override;

typedef struct {
    bool reads_nothing; // it is made of iotas, sizes and literals
    bool is_probed;
    const Dim *pattern;
} IndexForm;

struct FormulaMemo {
    Table *steps;           // from a step's fields to its place
    Table *elements;        // from a node and coordinates to their value
    Override *overrides;    // by node id
    IndexForm *index_forms; // by node id
    uint64_t epoch;         // changes with the overrides, which outdates `elements`
};

// Appends a step, or finds the equal one.
Value formula_add_step(Formula *formula, Step step);
// Whether an integer or bool value is known as an expression.
bool formula_as_index(const Formula *formula, Value value, Dim *index);
