// Reading the host's graphs and tensors. What these calls allocate lasts until the innermost CATCH ends.
#pragma once

#include "host.h"

#include <kiln/network.h>

typedef struct {
    const OrtNode **items;
    size_t count;
} Nodes;

// An item is NULL where a node leaves out an input or an output.
typedef struct {
    const OrtValueInfo **items;
    size_t count;
} Values;

typedef struct {
    const OrtOpAttr **items;
    size_t count;
} Attributes;

// Each after those that it reads.
Nodes graph_nodes(const OrtGraph *graph);
Values graph_inputs(const OrtGraph *graph);
Values graph_outputs(const OrtGraph *graph);
Values graph_initializers(const OrtGraph *graph);
// The version of ONNX's own operators.
int graph_opset(const OrtGraph *graph);

const char *node_name(const OrtNode *node);
const char *node_op_type(const OrtNode *node);
const char *node_domain(const OrtNode *node);
Values node_inputs(const OrtNode *node);
// What its bodies read from outside.
Values node_captures(const OrtNode *node);
Values node_outputs(const OrtNode *node);
bool node_has_bodies(const OrtNode *node);
Attributes node_attributes(const OrtNode *node);

// For a graph, it gives only the name and the kind.
kiln_attribute attribute_read(const OrtOpAttr *attribute);

typedef struct {
    ONNXType kind;    // 0 if it is not known. The other members are those of a tensor.
    kiln_dtype dtype; // 0 if Kiln has no such type
    int rank;         // -1 if it is not known
    int64_t *shape;
    const char **size_names;
} ValueType;

// "" for NULL.
const char *value_name(const OrtValueInfo *value);
ValueType value_type(const OrtValueInfo *value);
// An initializer that no run can replace.
bool value_is_constant(const OrtValueInfo *value);
kiln_tensor value_initializer(const OrtValueInfo *value);

// Its name is NULL.
kiln_tensor tensor_read(const OrtValue *value);
