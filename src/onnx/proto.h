// The parts of an ONNX file that Kiln uses. Tensor data stays in the file until it is needed.
#pragma once

#include "base/table.h"
#include "onnx/import.h"

// docs/operators.md states these limits.
enum {
    ONNX_OLDEST_OPSET = 6,
    ONNX_NEWEST_OPSET = 29,
    ONNX_MAX_NESTING = 32,      // graphs within graphs and calls within calls
    ONNX_MAX_NODES = 1 << 20,   // counting each use of a function
    ONNX_MAX_ENTRIES = 1 << 24, // names, attributes, declarations and list items in the whole file
    ONNX_MAX_NAME = 1 << 16,    // bytes
    ONNX_MAX_SPARSE_BYTES = 1 << 30,
};

typedef VEC(const char *) NameList;
typedef VEC(int64_t) IntList;
typedef VEC(float) FloatList;

typedef struct OnnxTensor {
    const char *name;
    Bytes message;
    bool sparse;
    Bytes raw; // the data of a network's constant, which lies outside the message
    // Set by the first onnx_decode_tensor.
    DType dtype;
    IntList dims;
    const void *data;
    bool is_packed; // the data is still as in the file, with two elements in each byte
} OnnxTensor;

typedef struct {
    int64_t value;    // negative if it is not fixed
    const char *name; // may be NULL
} OnnxDim;

typedef struct {
    bool optional, sequence;
    const char *unsupported; // such as "a map"
    int64_t element;         // 0 if it is not stated
    bool has_shape;
    VEC(OnnxDim) dims;
} OnnxType;

typedef struct {
    const char *name;
    OnnxType type;
    bool is_weight; // an input that has an initializer
} OnnxDeclaration;

typedef struct OnnxGraph OnnxGraph;

// Numbered as in ONNX.
typedef enum {
    ATTRIBUTE_FLOAT = 1,
    ATTRIBUTE_INT = 2,
    ATTRIBUTE_STRING = 3,
    ATTRIBUTE_TENSOR = 4,
    ATTRIBUTE_GRAPH = 5,
    ATTRIBUTE_FLOATS = 6,
    ATTRIBUTE_INTS = 7,
    ATTRIBUTE_STRINGS = 8,
    ATTRIBUTE_SPARSE_TENSOR = 11,
    ATTRIBUTE_TYPE = 13,
} AttributeKind;

typedef struct {
    const char *name;
    const char *reference; // in a function: the caller's attribute that supplies the value
    int64_t kind;
    float f;
    int64_t i;
    Bytes s;
    OnnxTensor *tensor;
    OnnxGraph *graph;
    OnnxType *type;
    FloatList floats;
    IntList ints;
    VEC(Bytes) strings;
} OnnxAttribute;

typedef VEC(OnnxAttribute) AttributeList;

typedef struct {
    const char *name, *op_type, *domain, *overload;
    NameList inputs, outputs; // "" for one that is left out
    AttributeList attributes;
    int opset; // of a network's node that has its own; else 0
} OnnxNode;

struct OnnxGraph {
    VEC(OnnxNode *) nodes; // each after those that it reads; only those that an output needs
    VEC(OnnxTensor *) initializers;
    VEC(OnnxDeclaration) inputs, outputs;
    NameList free_names; // what it reads from the graphs around it
};

typedef struct {
    const char *name, *domain, *overload;
    int64_t opset; // of the default domain; 0 if it is not stated
    AttributeList defaults;
    OnnxGraph body;
} OnnxFunction;

typedef struct {
    int64_t opset;      // of the default domain; 0 if it is not stated
    bool states_opsets; // of any domain
    OnnxGraph *graph;
    VEC(OnnxFunction *) functions;
} OnnxModel;

// The default domain is always "". Names go in `names`, so that they may outlive the rest.
OnnxModel *onnx_parse(Arena *arena, Arena *names, Bytes bytes);
// Sorts the nodes, drops the unused ones, lists the free names and marks the inputs that are weights. The graphs in its
// attributes must be done already.
void onnx_order_graph(Arena *arena, OnnxGraph *graph);

// What decoding needs to reach external data.
typedef struct {
    Arena *arena; // for decoded data
    const OnnxSource *source;
    Table *files;
} TensorReader;

// The type for ONNX's code. Fails for strings, complex numbers and unknown codes, saying that `what` has the type.
DType onnx_dtype(int64_t code, const char *what);
// Opens the file that holds the tensor's data, if that is external.
void onnx_open_external_data(const TensorReader *reader, const OnnxTensor *tensor);
// Sets a dense tensor's type and sizes, and gives its data as the field raw_data would hold it. The result's data is
// NULL for an empty tensor, and for a list of 6-bit numbers.
Bytes onnx_raw_data(const TensorReader *reader, OnnxTensor *tensor);
// Makes the data dense, with at least a byte for each element.
void onnx_decode_tensor(const TensorReader *reader, OnnxTensor *tensor);
