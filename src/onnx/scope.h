// Lowers the nodes of one ONNX graph or function body, and keeps what its names stand for.
#pragma once

#include "onnx/open_sizes.h"
#include "onnx/value.h"

typedef struct OnnxCall OnnxCall;

// The state of one import.
typedef struct {
    Model *model;
    Arena *arena; // ends with the import
    TensorReader tensors;
    const OnnxGraph *main;
    OpenSizes *open_sizes;
    Table *rules;         // operator name -> its rows
    Table *functions;     // by the domain, the name and the overload
    Table *sizes;         // the Dims that Shape has returned, each with its graph: see call_note_size
    Table *block_weights; // by their expanded form: see ops/block_weights.h
    const Origin *origin; // of the innermost node that is being lowered
    int64_t lowered;      // nodes so far
    int forks;            // the Ifs around this point that hold the remainder of their graph
    int squeeze_forks;    // tried so far
    uint64_t streams;     // random operators so far
} Import;

// The bodies of one If or Loop, and the outer tensors that they read, which become their last inputs.
typedef struct {
    Graph *bodies[2];
    int n_bodies;
    const BranchTies *ties[2]; // for each body; may be NULL
    NodeList captures;
    Table *places; // outer node -> its input in each body
} Closure;

typedef struct Scope {
    Import *im;
    Graph *g;
    struct Scope *outer;    // the scope whose names are visible here; NULL for the model's graph and for a function
    Closure *closure;       // set where `g` is another graph than the outer scope's
    Table *names;           // name -> Binding
    const OnnxCall *caller; // the call of the function that this scope is in, or NULL
    const OnnxFunction *function;
    Symbol *iteration; // set in the body of a loop
    int opset, depth;
} Scope;

// The nodes of a graph that come after the one being lowered.
typedef struct Remainder {
    const OnnxGraph *graph;
    int next;
    struct Remainder *outer; // if the graph is the known branch of an If: what follows that If
    OnnxValue *outputs;      // the outermost graph's, if the node has lowered all the remainders itself
} Remainder;

// Forgets all that belongs to an earlier main graph.
void import_start_graph(Import *im);
Scope *scope_create(Import *im, Graph *g, int64_t opset);
// A scope that sees the names of `outer`. It builds a new body of `closure`, or in the outer graph if that is NULL.
Scope *scope_nest(Scope *outer, Closure *closure, Graph *body);
// The scope whose node this one is part of: the outer one, or that of a function's caller. NULL for the model's graph.
const Scope *scope_parent(const Scope *scope);
void scope_define(Scope *scope, const char *name, OnnxValue value);
// Lowers the nodes of a graph whose inputs have been defined, and returns its outputs.
OnnxValue *scope_lower(Scope *scope, const OnnxGraph *graph);

// The same for the branch that an If is known to take. `outer` is what follows the If.
OnnxValue *scope_lower_branch(Scope *scope, const OnnxGraph *graph, Remainder *outer);
// Lowers a copy of a remainder and of those around it, given the outputs of the node before it.
OnnxValue *scope_resume(Scope *scope, const Remainder *remainder, OnnxValue *outputs);

// Makes something that belongs to the outer scope's graph usable in this scope's.
Node *scope_capture(Scope *scope, Node *outer);
OnnxValue scope_capture_value(Scope *scope, OnnxValue outer);

// Decodes the tensor, if this is its first use.
Node *import_constant(Import *im, Graph *g, OnnxTensor *tensor, bool is_initializer);
