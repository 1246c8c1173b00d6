// The graph: a list of nodes, each after its inputs, all in the model's arena.
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "base/table.h"
#include "ir/op.h"

// The ONNX node that something came from, for messages and reports.
typedef struct {
    const char *name, *op_type;
} Origin;

// Whether a value that the model has in float32 was narrowed to float16, and so what it means if it does not fit.
typedef enum {
    OVERFLOW_UNCHECKED, // it has the model's own type, or a type with float32's range; or it is a view
    OVERFLOW_CHECKED,   // a finite value that becomes infinite fails the run
    OVERFLOW_UPWARD,    // only a positive one does: whatever reads it takes all large negative values alike
    OVERFLOW_GATED      // as OVERFLOW_CHECKED, for a product that is never larger than its first operand
} OverflowCheck;

// The least magnitude that float16 rounds to infinity.
#define FLOAT16_OVERFLOW 65520.0F

typedef struct Node Node;
struct Node {
    Op op;
    DType dtype;
    OverflowCheck overflow_check;
    Node **in; // only OP_RECURRENCE has NULL entries
    int n_in;
    Attrs attrs;
    Node **results; // the OP_RESULT nodes of an operator with several
    int n_results;
    const Origin *origin;
    const char *tensor_name; // the ONNX tensor that has this value, or NULL
    // It depends on constants alone and has a static shape. Large ones are deferred, and are computed one at a
    // time when the weights are loaded.
    bool is_constant;
    // A constant that is computed from a weight that may be replaced. Nothing should turn on a chance of its values,
    // such as being equal to another, or a refit would have to tune those layers again. It is never wrong to.
    bool is_refittable;
    // It is about one row, and products' epilogues compute it once for each. So fusion takes it as free.
    bool is_recomputed;
    // It is the mean or the scale of a norm of 16-bit values, which is stored for another group to apply.
    bool is_statistic;
    int64_t stored_elements; // of a constant: roughly, how many in the model's file it is computed from
    int id;                  // unique in its graph and below graph->next_id: the index for a pass's side arrays
    int n_uses;              // by nodes and graph outputs, as of the last graph_dce
    Node *replacement;       // see graph_rewrite
    Node *prev, *next;
    Shape shape;
};

// A condition on sizes that the model needs, checked as soon as a run knows its symbols.
typedef struct {
    Dim holds;
    const Origin *origin;
    const char *message; // such as "the inner sizes must be equal"
    Dim shown[2];        // the two sizes that the message is about
} Requirement;

// A size that was broadcast against a namesake, and the new symbol that stands for the result.
typedef struct {
    const Symbol *operand, *result;
    bool is_equal;   // the operand is taken never to be stretched
    bool is_product; // it is the size of a product's result, which could not be fused with its reader if it were
} Meeting;

typedef struct Model Model;
typedef VEC(Node *) NodeList;

struct Graph {
    Model *model;
    Node *first, *last;
    NodeList inputs, outputs;
    VEC(Requirement) requirements;
    VEC(Meeting) meetings; // only while the model is_surveyed
    int next_id;
    int size_after_dce;           // next_id after the last graph_dce
    Node *cursor;                 // builders insert before this node, or at the end if it is NULL
    const Origin *origin;         // builders give this to new nodes
    OverflowCheck overflow_check; // and this to those that compute float16
    Table *known;                 // the builders' table of common subexpressions; graph_dce empties it
    Arena *known_arena;
    Table *required;  // the requirements, by their conditions
    Table *broadcast; // for a size that broadcasting made, the sizes that it came from
};

// Computes a node that is_constant into dense memory. The CPU back end supplies it. The progress callback of `log`,
// which may be NULL, can cancel it.
typedef void (*Evaluator)(const Node *node, void *out, int threads, const Log *log);

// An input and an output of the main graph that a context keeps between runs: see kiln/state.h.
typedef struct {
    int input, output;
    const char *output_name;
    Node *before, *after; // their types and shapes as the caller sees them; they are in no graph
    bool is_in_place;
    // The rest is of state in place.
    int axis;         // along which it grows, or -1. There the size of the graph's own input is a capacity.
    Dim added;        // the rows that a run writes
    bool leaves_gaps; // a run need not write all the new rows, so the buffer starts as zeros
} State;

// A stored constant that is not read, since another holds the same values.
typedef struct {
    const Node *copy, *table;
    bool is_transposed;
} Twin;

// What a graph shares with the bodies nested in it.
struct Model {
    Arena *arena;
    const Log *log;
    DimPool *dims;
    VEC(Symbol *) symbols;
    Graph *main;
    const char **input_names, **output_names;
    VEC(const char **)
    output_axes;         // for each of its own outputs, the model's name for each axis. A list or a name may be NULL.
    Symbol *run_counter; // for random operators: the number of runs that the context has made; NULL if unused
    VEC(State) states;
    VEC(Twin) twins;
    Table *refittable_data; // the addresses of stored constants that are refittable; NULL if the engine is not
    Evaluator evaluate;
    int threads;
    // While set, graph_dce keeps the named reshapes and transposes of what it keeps, so that those can be probed.
    bool keeps_names;
    bool is_surveyed;     // it is built only to learn how its sizes relate, and will not be run
    bool may_approximate; // a precision below float32 was asked for
    bool is_step;         // see compile/step.h
    bool shares_weights;  // with another compilation that needs other kernels
};

// With an empty main graph. `threads` is for `evaluate`.
Model *model_create(Arena *arena, const Log *log, Evaluator evaluate, int threads);
// Copies the name.
Symbol *model_add_symbol(Model *model, const char *name, int64_t min, int64_t max, int64_t typical);
// The state whose input or output this is, or NULL. Tensors are numbered with the inputs first, then the outputs.
const State *model_state_at(const Model *model, int tensor);
// Gives such a tensor's type and shape, as the caller sees them.
const Node *model_boundary(const Model *model, int tensor);
// Makes the constants that are built on this data refittable, if the engine is.
void model_mark_refittable(Model *model, const void *data);
bool model_is_refittable(const Model *model, const void *data);
// For the body of an OP_IF or OP_LOOP.
Graph *graph_create(Model *model);

#define FOR_EACH_NODE(node, graph) for (Node *node = (graph)->first; node; node = node->next)

// Fails, naming the current origin: node "attn/qk" (MatMul): inner sizes 64 and 80 differ.
_Noreturn void graph_fail(const Graph *graph, kiln_code code, const char *format, ...) PRINTF_LIKE(3, 4);
// Fails now if `holds` is the constant 0, and otherwise leaves the check to each run. `message` is not copied.
void graph_require(Graph *graph, Dim holds, const char *message, Dim shown_a, Dim shown_b);

// Inserts a node as it is given, without checking, folding or sharing it. Prefer the builders in ir/build.h.
Node *graph_insert(Graph *graph, Op op, DType dtype, const Shape *shape, Node *const *in, int n_in, Attrs attrs);

// An earlier node that is known to have the value of `node`, or NULL. `node` need not be in the graph.
Node *graph_find_equal(const Graph *graph, const Node *node);
// Makes `value` the answer of graph_find_equal for nodes like `node`.
void graph_remember(Graph *graph, const Node *node, Node *value);

// Visits the nodes in order, with their inputs already redirected, and the cursor and origin set so that builders
// insert before the node. If `rule` returns another node, later uses go to that one; NULL keeps the node. Nested bodies
// are not entered. Equal nodes are merged on the way. Runs graph_dce before if the graph has grown, and after.
void graph_rewrite(Graph *graph, Node *(*rule)(Graph *graph, Node *node, void *argument), void *argument);
// Removes what no output needs, through values or symbols; numbers the rest from 0, and counts their uses.
void graph_dce(Graph *graph);
// graph_dce, unless no node was inserted since the last. Whoever changes operands in place must call that instead.
void graph_dce_if_grown(Graph *graph);

// The bodies of an OP_IF or OP_LOOP. Returns how many.
int node_bodies(const Node *node, Graph *bodies[2]);
// Calls `visit` for each Dim in the node's shape and attributes; not for those inside its bodies.
void node_visit_dims(const Node *node, void (*visit)(void *argument, Dim dim), void *argument);
// That of a convolution or a pool; else NULL.
const Window *node_window(const Node *node);
// Puts what `change` returns in the place of each Dim in the node's shape and attributes.
void node_change_dims(Arena *arena, Node *node, Dim (*change)(void *argument, Dim dim), void *argument);
// The operator, type, shape and attributes, but neither the inputs nor a constant's data. The same in every process.
void key_put_operation(Key *key, const Node *node);
// With a constant's data, all of which it reads.
void key_put_node(Key *key, const Node *node);
// Equal for nodes that do the same to the same inputs. Inputs, and constants that are large or refittable, are known by
// their addresses, so it never reads the weights, and holds only in this process.
void key_put_computation(Key *key, const Node *node);
static inline bool node_is_map(const Node *node, MapOp map) { return node->op == OP_MAP && node->attrs.map == map; }
static inline bool node_is_packed_product(const Node *node) {
    return node->op == OP_MATMUL && node->in[1]->op == OP_DEQUANTIZE;
}

// Fails with KILN_INTERNAL if a rule in ir/op.h is broken. Debug builds call it between passes.
void graph_verify(const Graph *graph);
// For people: its number, operator, operands, attributes and type.
void node_print(Text *text, const Node *node);
