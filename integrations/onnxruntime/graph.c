#include "graph.h"

#include <string.h>

#define DEFINE_LIST(List, name, Owner, owner, count_items, get_items)           \
    List name(const Owner *owner) {                                             \
        List list;                                                              \
        check(ort.count_items(owner, &list.count));                             \
        list.items = arena_alloc(arena_of_catch(), list.count, sizeof(void *)); \
        if (list.count)                                                         \
            check(ort.get_items(owner, list.items, list.count));                \
        return list;                                                            \
    }

#define DEFINE_NODE_TEXT(name, get_text)    \
    const char *name(const OrtNode *node) { \
        const char *text;                   \
        check(ort.get_text(node, &text));   \
        return text;                        \
    }

DEFINE_LIST(Nodes, graph_nodes, OrtGraph, graph, Graph_GetNumNodes, Graph_GetNodes)
DEFINE_LIST(Values, graph_inputs, OrtGraph, graph, Graph_GetNumInputs, Graph_GetInputs)
DEFINE_LIST(Values, graph_outputs, OrtGraph, graph, Graph_GetNumOutputs, Graph_GetOutputs)
DEFINE_LIST(Values, graph_initializers, OrtGraph, graph, Graph_GetNumInitializers, Graph_GetInitializers)
DEFINE_LIST(Values, node_inputs, OrtNode, node, Node_GetNumInputs, Node_GetInputs)
DEFINE_LIST(Values, node_captures, OrtNode, node, Node_GetNumImplicitInputs, Node_GetImplicitInputs)
DEFINE_LIST(Values, node_outputs, OrtNode, node, Node_GetNumOutputs, Node_GetOutputs)
DEFINE_LIST(Attributes, node_attributes, OrtNode, node, Node_GetNumAttributes, Node_GetAttributes)
DEFINE_NODE_TEXT(node_name, Node_GetName)
DEFINE_NODE_TEXT(node_op_type, Node_GetOperatorType)
DEFINE_NODE_TEXT(node_domain, Node_GetDomain)

bool node_has_bodies(const OrtNode *node) {
    size_t count;
    check(ort.Node_GetNumSubgraphs(node, &count));
    return count;
}

int graph_opset(const OrtGraph *graph) {
    size_t count;
    check(ort.Graph_GetNumOperatorSets(graph, &count));
    const char **domains = SCRATCH(const char *, count);
    int64_t *versions = SCRATCH(int64_t, count);
    check(ort.Graph_GetOperatorSets(graph, domains, versions, count));
    for (size_t i = 0; i < count; i++)
        if (!*domains[i])
            return (int)versions[i];
    fail(KILN_BAD_MODEL, "the model states no version of ONNX's operators");
}

// ---- Values ----

static kiln_dtype dtype_of(ONNXTensorElementDataType type) {
    switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2: return KILN_UINT2;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2: return KILN_INT2;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0: return KILN_FLOAT8_E8M0;
    default: return (int)type <= KILN_FLOAT4_E2M1 && kiln_dtype_size((kiln_dtype)type) ? (kiln_dtype)type : 0;
    }
}

const char *value_name(const OrtValueInfo *value) {
    const char *name = "";
    if (value)
        check(ort.GetValueInfoName(value, &name));
    return name;
}

ValueType value_type(const OrtValueInfo *value) {
    ValueType type = {.rank = -1};
    const OrtTypeInfo *info;
    check(ort.GetValueInfoTypeInfo(value, &info));
    if (info)
        check(ort.GetOnnxTypeFromTypeInfo(info, &type.kind));
    if (type.kind != ONNX_TYPE_TENSOR)
        return type;
    const OrtTensorTypeAndShapeInfo *tensor;
    ONNXTensorElementDataType element;
    check(ort.CastTypeInfoToTensorInfo(info, &tensor));
    check(ort.GetTensorElementType(tensor, &element));
    type.dtype = dtype_of(element);
    if (!ort.TensorTypeAndShape_HasShape(tensor))
        return type;
    size_t rank;
    check(ort.GetDimensionsCount(tensor, &rank));
    type.rank = (int)rank;
    type.shape = SCRATCH(int64_t, rank);
    type.size_names = SCRATCH(const char *, rank);
    check(ort.GetDimensions(tensor, type.shape, rank));
    check(ort.GetSymbolicDimensions(tensor, type.size_names, rank));
    for (size_t axis = 0; axis < rank; axis++) {
        if (type.shape[axis] < 0)
            type.shape[axis] = -1;
        if (type.size_names[axis] && !*type.size_names[axis])
            type.size_names[axis] = NULL;
    }
    return type;
}

bool value_is_constant(const OrtValueInfo *value) {
    bool is_constant;
    check(ort.ValueInfo_IsConstantInitializer(value, &is_constant));
    return is_constant;
}

kiln_tensor value_initializer(const OrtValueInfo *value) {
    const OrtValue *data;
    check(ort.ValueInfo_GetInitializerValue(value, &data));
    kiln_tensor tensor = tensor_read(data);
    tensor.name = value_name(value);
    return tensor;
}

kiln_tensor tensor_read(const OrtValue *value) {
    kiln_tensor tensor = {0};
    ONNXTensorElementDataType element;
    size_t rank;
    check(ort.GetTensorElementTypeAndShapeDataReference(value, &element, &tensor.shape, &rank));
    tensor.dtype = dtype_of(element);
    tensor.rank = (int)rank;
    check(ort.GetTensorSizeInBytes(value, &tensor.size));
    check(ort.GetTensorData(value, &tensor.data));
    // The host goes on when an allocator has nothing to give.
    if (tensor.size && !tensor.data)
        fail(KILN_OUT_OF_MEMORY, "out of GPU memory for a tensor of %zu bytes", tensor.size);
    return tensor;
}

// ---- Attributes ----

static void release_value(void *value) { ort.ReleaseValue(value); }

static const kiln_tensor *read_tensor_attribute(const OrtOpAttr *attribute) {
    OrtValue *value;
    check(ort.OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
    defer(release_value, value);
    kiln_tensor *tensor = SCRATCH(kiln_tensor, 1);
    *tensor = tensor_read(value);
    return tensor;
}

// The host gives them one after another, each with its terminator.
static const char **split_strings(const char *text, size_t size, int64_t *count) {
    const char **strings = SCRATCH(const char *, size);
    *count = 0;
    for (const char *string = text; string < text + size; string += strlen(string) + 1)
        strings[(*count)++] = string;
    return strings;
}

kiln_attribute attribute_read(const OrtOpAttr *attribute) {
    const char *name;
    OrtOpAttrType type;
    check(ort.OpAttr_GetName(attribute, &name));
    check(ort.OpAttr_GetType(attribute, &type));
    if (type == ORT_OP_ATTR_GRAPH)
        return (kiln_attribute){name, KILN_ATTRIBUTE_GRAPH};
    if (type == ORT_OP_ATTR_TENSOR)
        return (kiln_attribute){name, KILN_ATTRIBUTE_TENSOR, 1, read_tensor_attribute(attribute)};

    // Without room the call fails, and gives the size.
    size_t size = 0;
    ort.ReleaseStatus(ort.ReadOpAttr(attribute, type, NULL, 0, &size));
    char *data = SCRATCH(char, size + 1);
    check(ort.ReadOpAttr(attribute, type, data, size, &size));
    int64_t count = (int64_t)size;
    switch (type) {
    case ORT_OP_ATTR_INT: return (kiln_attribute){name, KILN_ATTRIBUTE_INT, 1, data};
    case ORT_OP_ATTR_FLOAT: return (kiln_attribute){name, KILN_ATTRIBUTE_FLOAT, 1, data};
    case ORT_OP_ATTR_INTS: return (kiln_attribute){name, KILN_ATTRIBUTE_INTS, count / (int)sizeof(int64_t), data};
    case ORT_OP_ATTR_FLOATS: return (kiln_attribute){name, KILN_ATTRIBUTE_FLOATS, count / (int)sizeof(float), data};
    case ORT_OP_ATTR_STRING: return (kiln_attribute){name, KILN_ATTRIBUTE_STRING, count, data};
    case ORT_OP_ATTR_STRINGS: {
        const char **strings = split_strings(data, size, &count);
        return (kiln_attribute){name, KILN_ATTRIBUTE_STRINGS, count, strings};
    }
    default: fail(KILN_UNSUPPORTED, "attribute \"%s\" is of a kind that Kiln does not take", name);
    }
}
