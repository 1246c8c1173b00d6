// Builds an OP_LOOP: for Loop and Scan, and for operators that are best described step by step.
#pragma once

#include "onnx/call.h"

// One pass through a loop's body.
typedef struct {
    const OnnxCall *c;  // the loop's node, but with the body's scope and graph
    Dim number;         // from 0
    OnnxValue *carried; // the body replaces these with the next pass's values
    Node *condition;    // the body may set this to end the loop early
    NodeList scanned;   // the body adds what it wants stacked
} Iteration;

typedef struct {
    Node *ceiling;   // int64, rank 0
    Node *condition; // for entering the loop; may be NULL
    const OnnxValue *initial;
    int n_carried;
    // Called again while the carried values turn out to change shape. It reads outer nodes through iteration_read.
    void (*body)(Iteration *iteration, const void *argument);
    const void *argument;
} Loop;

// Returns the carried values at the end, then the stacked ones.
OnnxValue *emit_loop(const OnnxCall *c, const Loop *loop);

static inline Node *iteration_read(const Iteration *iteration, Node *outer) {
    return scope_capture(iteration->c->scope, outer);
}
// An outer tensor at this iteration's position of an axis, without that axis.
Node *iteration_pick(const Iteration *iteration, Node *outer, int axis);
void iteration_scan(Iteration *iteration, Node *value);

// How often a distance of 1 must double to reach `size`.
Node *emit_doublings(Graph *g, Dim size);
// 2 to the power of the iteration's number.
Node *iteration_distance(const Iteration *iteration);

// Whether `value` uses a symbol that is number `first` in the model or later.
bool uses_symbols_from(Dim value, int first);
// A size that `definer` sets when it runs.
Dim late_size(Graph *g, Node *definer, int64_t typical);
// A sequence's item shape, with the sizes that use such symbols marked as varying.
ItemShape item_shape_outside(const Sequence *packed, int first);
