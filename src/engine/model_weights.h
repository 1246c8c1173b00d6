// The named tensors that a model stores, as its exporter wrote them, though a saved engine may hold them narrower.
#pragma once

#include "engine/model_edit.h"

// What defines the names of one graph.
typedef struct {
    Table *tensors;   // OnnxTensor: the initializers, and the values of Constant nodes
    Table *producers; // OnnxNode: all other nodes, by each of their outputs
    Table *narrowed;  // the weights that nodes compute from a stored part
} GraphIndex;

typedef struct ModelWeight {
    kiln_tensor tensor;           // its data is NULL if it is narrowed, and its size is always the exporter's
    const void *place;            // as a TensorEditor is told it, for the tensor or for its stored part
    struct ModelWeight *namesake; // the next of this name, in another body
} ModelWeight;

typedef struct {
    TensorReader reader;
    const OnnxModel *onnx;
    VEC(ModelWeight *) all; // those that the outputs need
    Table *by_name;         // the first of each name
    Table *by_place;
    Table *initializers; // their names, used or not
} ModelWeights;

typedef VEC(kiln_tensor_info) WeightInfos;

GraphIndex graph_index_create(Arena *arena, const OnnxGraph *graph);
// The tensor of that name, or its stored part; or NULL.
OnnxTensor *graph_index_tensor(const GraphIndex *index, const char *name);

// The source must have been imported.
ModelWeights model_weights_find(Arena *arena, const EngineSource *source);
// Each name that a refit may give other values, once.
WeightInfos model_weights_list(Arena *arena, const EngineSource *source);

// Sizes, axes and indices are part of the graph.
static inline bool weight_is_fixed(const ModelWeight *weight) { return weight->tensor.dtype == KILN_INT64; }
// Such as "float32[64, 3, 7, 7]".
const char *tensor_type_text(Arena *arena, const kiln_tensor *tensor);
bool tensor_types_equal(const kiln_tensor *a, const kiln_tensor *b);
