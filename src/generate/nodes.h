// Short ways to add ONNX nodes to a network. They fail where the public calls return a status.
#pragma once

#include "base/arena.h"
#include "base/error.h"

#include <kiln/network.h>

// What Kiln adds to a model is named so.
#define OWN(name) "generate/" name

typedef struct {
    const char *name;
    int64_t value;
} IntAttribute;

// Each list ends at its first empty item.
typedef struct {
    kiln_value *inputs[5];
    IntAttribute attributes[3];
} Operands;

// The first output of a node of opset 18, such as OP(graph, "Concat", {a, b}, {{"axis", 0}}).
#define OP(graph, type, ...) add_op(graph, type, &(Operands){__VA_ARGS__})
kiln_value *add_op(kiln_graph *graph, const char *type, const Operands *operands);

// An int64 vector.
#define INTS(graph, ...) \
    add_constant(graph, KILN_INT64, 1, (int64_t[]){COUNT(((int64_t[]){__VA_ARGS__}))}, (int64_t[]){__VA_ARGS__})
kiln_value *add_constant(kiln_graph *graph, kiln_dtype dtype, int rank, const int64_t *shape, const void *data);
// Scalars.
kiln_value *add_int(kiln_graph *graph, int64_t value);
kiln_value *add_float(kiln_graph *graph, float value);

kiln_value *add_cast(kiln_graph *graph, kiln_value *x, kiln_dtype dtype);
kiln_value *add_reshape(kiln_graph *graph, kiln_value *x, kiln_value *shape);
// One of the sizes of x, as a vector of one element.
kiln_value *add_size(kiln_graph *graph, kiln_value *x, int axis);
// From `start` to below `end`, which have one element each.
kiln_value *add_range(kiln_graph *graph, kiln_value *start, kiln_value *end);
// x under a name of its own, as an output needs.
kiln_value *add_named(kiln_graph *graph, kiln_value *x, const char *name);

// Valid for as long as the network.
const kiln_tensor_info *info_of(kiln_value *value);
