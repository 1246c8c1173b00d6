// A model that is built or changed through kiln/network.h. Nodes refer to values directly, so that names may change;
// export.c turns that back into ONNX's form, both for inference and for writing.
#pragma once

#include "base/protobuf.h"
#include "engine/engine_source.h"
#include "onnx/scope.h"

#include <kiln/network.h>

typedef VEC(kiln_value *) ValueList;

struct kiln_value {
    kiln_graph *graph;
    const char *name;
    const char *key; // a name that is unique in the network, and never changes
    kiln_node *producer;
    OnnxTensor *constant;
    OnnxType type; // of an input; or as a loaded model declares an output
    // These two hold if `generation` is the network's.
    OnnxValue lowered;
    const kiln_tensor_info *info; // NULL until it is asked for
    int generation;
};

struct kiln_node {
    kiln_graph *graph;
    OnnxNode onnx;             // without its inputs, outputs and graphs
    kiln_graph **bodies;       // for each attribute; NULL unless it is a graph
    ValueList inputs, outputs; // NULL for one that is left out
    int generation;            // the network's, once it is lowered or has failed
    kiln_status fault;         // why it, or a node before it, could not be lowered
    int64_t visit;             // the last inference that entered it
};

struct kiln_graph {
    kiln_network *network;
    kiln_graph *outer;
    int depth;
    bool is_attached; // to a node, after which it cannot change
    ValueList inputs, outputs, constants;
    VEC(kiln_node *) nodes;
};

// The files that a network was loaded from, which its engines share with it.
typedef struct {
    atomic_int references;
    EngineSource *source;
} NetworkFiles;

struct kiln_network {
    Arena *arena;
    NetworkFiles *files;
    OnnxSource source;
    OnnxModel onnx; // its opset and functions
    kiln_graph *main;
    Table *values; // by key
    int n_values;
    VEC(Setting) metadata; // beyond the loaded model's
    bool is_changed;       // since it was loaded
    bool is_rewired;       // so the types that the loaded model declares for its outputs may be wrong
    Evaluator evaluate;
    Import operators; // only its tables of operators, and its reader of tensors
    // Inference lowers nodes into a graph that is never run. A change to what it has seen starts a new generation.
    Arena *inference;
    Scope *scope;
    Table *sizes; // by name: the Dim of a dynamic size
    int generation;
    int64_t visits;
};

static inline bool value_is_input(const kiln_value *value) { return !value->producer && !value->constant; }

// ---- edit.c ----

// It belongs to `arena`. `plugins` may be NULL.
kiln_network *network_create(Arena *arena, int opset, const EngineSource *plugins, Evaluator evaluate);
// Keeps the network's files for as long as the arena lives.
void network_share_files(const kiln_network *network, Arena *arena);
void network_set_metadata(kiln_network *network, const char *key, const char *value);
kiln_graph *network_add_graph(kiln_network *network, kiln_graph *outer);
// It is in none of the graph's lists yet. `name` may be NULL.
kiln_value *network_add_value(kiln_graph *graph, const char *name);
// A copy of a caller's name.
const char *network_name(const kiln_network *network, const char *name);
void network_check_spec(kiln_network *network, const kiln_node_spec *spec);

kiln_value *graph_add_input(kiln_graph *graph, const char *name, const kiln_tensor_info *type);
kiln_value *graph_add_constant(kiln_graph *graph, const kiln_tensor *tensor, kiln_ownership ownership);
kiln_node *graph_add_node(kiln_graph *graph, const kiln_node_spec *spec);
void graph_set_outputs(kiln_graph *graph, int count, kiln_value *const *outputs);
void node_set_input(kiln_node *node, int index, kiln_value *value);
void value_replace(kiln_value *value, kiln_value *with);
void value_set_type(kiln_value *input, const kiln_tensor_info *type);

// ---- attributes.c: between the public structures and ONNX's ----

OnnxTensor *tensor_from_public(Arena *arena, const kiln_tensor *tensor, kiln_ownership ownership);
const kiln_tensor *tensor_to_public(kiln_network *network, OnnxTensor *tensor, const char *name);
// A graph is left out.
OnnxAttribute attribute_from_public(Arena *arena, const kiln_attribute *attribute);
const kiln_node_spec *node_to_public(kiln_node *node);

// ---- load.c ----

// Fills an empty network from the model in its files.
void network_load(kiln_network *network);

// ---- infer.c ----

void network_forget_types(kiln_network *network);
void node_infer(kiln_node *node);
const kiln_tensor_info *value_infer(kiln_value *value);

// ---- export.c ----

// With its values' keys for names.
OnnxNode *node_export(Arena *arena, const kiln_node *node);
// All that the outputs need, in order and under its final names. The functions are those that it adds to the model's.
OnnxModel network_export(Arena *arena, kiln_network *network);

// ---- write.c ----

// The ONNX model, which refers to the network's constants.
Message network_write(Arena *arena, kiln_network *network);
// The value of an entry in a model's metadata; its data is NULL if there is none.
Bytes model_metadata(Bytes model, const char *key);
