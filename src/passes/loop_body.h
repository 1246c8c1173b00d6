// A loop's body as the graph around it sees it: which of its values can be computed before the loop starts.
#pragma once

#include "passes/pass.h"

enum { LOOP_CEILING, LOOP_CONDITION, LOOP_FIRST_CARRIED };

typedef enum {
    VARIES_NEVER,     // the same in every iteration
    VARIES_BY_STEP,   // it depends on the iteration's number, but on no earlier iteration
    VARIES_WITH_STATE // or in some way that only running the loop shows
} Variance;

typedef struct {
    Variance variance;
    // In the outer graph: the value if it never varies, or else all the iterations' values on a new first axis. NULL
    // where that cannot be built.
    Node *outside;
} BodyValue;

typedef struct {
    Graph *outer, *body;
    Node *loop;
    Dim iteration;
    bool is_counted; // it runs `count` times
    Dim count;
    BodyValue *values; // by the ids of the body's nodes
    Node **nodes;
    int n_nodes;
} LoopBody;

// Looks at a swept body. Nothing is built yet.
LoopBody loop_body_of(Arena *arena, Graph *outer, Node *node);
// Whether `dim` is known before the loop starts; with `may_use_iteration`, apart from the iteration's number.
bool loop_knows(const LoopBody *loop, Dim dim, bool may_use_iteration);
// `dim` in one iteration.
Dim loop_at(const LoopBody *loop, Dim dim, Dim iteration);
// Builds the values outside, at the outer graph's cursor, with the requirements that they rely on. Returns false,
// having built none, if those would fail a run in which the loop takes no step.
bool loop_build_outside(LoopBody *loop);
// Every iteration's value of a node, on a new first axis; or NULL.
Node *loop_stacked(const LoopBody *loop, const Node *node);
static inline Variance loop_variance(const LoopBody *loop, const Node *node) { return loop->values[node->id].variance; }

// If a counted loop is an LSTM, a GRU or an RNN, builds that outside and fills in the value of each result that is
// used and has none yet.
bool raise_recurrence(const LoopBody *loop, Node **results);
