// The class Network. Its graphs, nodes and values are addresses, which kilnrt._network wraps.
#include "native.h"

#include <kiln/network.h>

typedef struct {
    PyObject ob_base;
    kiln_network *network;
    bool is_busy; // in a call that has let go of the GIL
} NetworkObject;

static bool is_idle(PyObject *self) {
    if (((NetworkObject *)self)->is_busy)
        PyErr_SetString(error_class, "the network is being built or written, and serves one call at a time");
    return !((NetworkObject *)self)->is_busy;
}

#define PARSE(...) (is_idle(self) && PyArg_ParseTuple(arguments, __VA_ARGS__))

// ---- From Python. A failure leaves an exception set, and the callers test for that once. ----

static int parse_text(PyObject *text, void *result) { return PyArg_Parse(text, "z", result); }

typedef struct {
    kiln_tensor tensor;
    Shape shape;
} ParsedTensor;

// From (name, type, shape, address, size).
static int parse_tensor(PyObject *tuple, void *result) {
    ParsedTensor *parsed = result;
    kiln_tensor *tensor = &parsed->tensor;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(tuple, "zO&O&O&n", &tensor->name, parse_dtype, &tensor->dtype, parse_shape, &parsed->shape,
                          parse_address, &tensor->data, &size))
        return false;
    tensor->rank = parsed->shape.rank;
    tensor->shape = parsed->shape.sizes;
    tensor->size = (size_t)size;
    return true;
}

// From (name, kind, count, data). Numbers and characters come as bytes.
static void parse_attribute(PyObject **scratch, PyObject *tuple, kiln_attribute *attribute) {
    int kind;
    long long count;
    PyObject *data;
    if (!PyArg_ParseTuple(tuple, "siLO", &attribute->name, &kind, &count, &data))
        return;
    attribute->kind = (kiln_attribute_kind)kind;
    attribute->count = count;
    if (kind == KILN_ATTRIBUTE_TENSOR) {
        ParsedTensor *tensor = scratch_allocate(scratch, 1, sizeof *tensor);
        attribute->data = tensor && parse_tensor(data, tensor) ? &tensor->tensor : NULL;
    } else if (kind == KILN_ATTRIBUTE_GRAPH) {
        attribute->data = PyLong_AsVoidPtr(data);
    } else if (kind == KILN_ATTRIBUTE_STRINGS) {
        attribute->data = parse_pointers(scratch, data, parse_text);
    } else {
        attribute->data = PyBytes_AsString(data);
    }
}

typedef struct {
    kiln_dtype dtype;
    Shape shape;
    const char *names[KILN_MAX_RANK];
} ParsedType;

// From (type or None, sizes or None, the sizes' names).
static int parse_type(PyObject *tuple, void *result) {
    ParsedType *type = result;
    PyObject *dtype, *sizes, *names;
    *type = (ParsedType){.shape.rank = -1};
    if (!PyArg_ParseTuple(tuple, "OOO", &dtype, &sizes, &names) ||
        (dtype != Py_None && !parse_dtype(dtype, &type->dtype)) ||
        (sizes != Py_None && !parse_shape(sizes, &type->shape)))
        return false;
    for (int axis = 0; axis < type->shape.rank && !PyErr_Occurred(); axis++)
        parse_text(PyTuple_GetItem(names, axis), (void *)&type->names[axis]);
    return !PyErr_Occurred();
}

// ---- To Python ----

static PyObject *address_or_raise(kiln_status status, const void *address) {
    return succeeded(status) ? PyLong_FromVoidPtr((void *)address) : NULL;
}

static PyObject *address_item(const void *items, int64_t index) {
    return PyLong_FromVoidPtr(((void *const *)items)[index]);
}

static PyObject *copy_bytes(const void *data, size_t size) { return PyBytes_FromStringAndSize(data, (Py_ssize_t)size); }

static PyObject *tensor_to_tuple(const kiln_tensor *tensor) {
    return Py_BuildValue("sNN", kiln_dtype_name(tensor->dtype), shape_to_tuple(tensor->rank, tensor->shape),
                         copy_bytes(tensor->data, tensor->size));
}

static PyObject *attribute_data(const kiln_attribute *attribute) {
    const size_t count = (size_t)attribute->count;
    switch (attribute->kind) {
    case KILN_ATTRIBUTE_FLOAT: return copy_bytes(attribute->data, sizeof(float));
    case KILN_ATTRIBUTE_INT: return copy_bytes(attribute->data, sizeof(int64_t));
    case KILN_ATTRIBUTE_FLOATS: return copy_bytes(attribute->data, count * sizeof(float));
    case KILN_ATTRIBUTE_INTS: return copy_bytes(attribute->data, count * sizeof(int64_t));
    case KILN_ATTRIBUTE_STRING: return copy_bytes(attribute->data, count);
    case KILN_ATTRIBUTE_STRINGS: return to_tuple(attribute->data, attribute->count, text_item);
    case KILN_ATTRIBUTE_TENSOR: return tensor_to_tuple(attribute->data);
    default: return PyLong_FromVoidPtr((void *)attribute->data);
    }
}

static PyObject *attribute_item(const void *items, int64_t index) {
    const kiln_attribute *attribute = (const kiln_attribute *)items + index;
    return Py_BuildValue("NiN", decode_text(attribute->name), (int)attribute->kind, attribute_data(attribute));
}

// ---- The network ----

static kiln_network *handle(PyObject *self) { return ((NetworkObject *)self)->network; }

kiln_status network_build(PyObject *self, const kiln_options *options, kiln_engine **engine) {
    kiln_status status = NULL;
    if (is_idle(self)) {
        ((NetworkObject *)self)->is_busy = true;
        UNLOCKED(status = kiln_network_build(handle(self), options, engine));
        ((NetworkObject *)self)->is_busy = false;
    }
    return status;
}

static PyObject *serialize(PyObject *self, PyObject *write) {
    if (!is_idle(self))
        return NULL;
    ((NetworkObject *)self)->is_busy = true;
    kiln_status status = kiln_network_serialize(handle(self), forward_bytes, write);
    ((NetworkObject *)self)->is_busy = false;
    return none_or_raise(status);
}

static PyObject *opset(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(kiln_network_opset(handle(self)));
}

static PyObject *main_graph(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromVoidPtr(kiln_network_graph(handle(self)));
}

// ---- Graphs ----

static PyObject *add_body(PyObject *self, PyObject *arguments) {
    kiln_graph *outer, *body;
    if (!PARSE("O&", parse_address, &outer))
        return NULL;
    kiln_status status = kiln_graph_create(outer, &body);
    return address_or_raise(status, body);
}

static PyObject *add_input(PyObject *self, PyObject *arguments) {
    kiln_graph *graph;
    const char *name;
    ParsedType type;
    kiln_value *value;
    if (!PARSE("O&sO&", parse_address, &graph, &name, parse_type, &type))
        return NULL;
    kiln_status status =
        kiln_graph_add_input(graph, name, type.dtype, type.shape.rank, type.shape.sizes, type.names, &value);
    return address_or_raise(status, value);
}

static PyObject *add_constant(PyObject *self, PyObject *arguments) {
    kiln_graph *graph;
    ParsedTensor parsed;
    kiln_value *value;
    if (!PARSE("O&O&", parse_address, &graph, parse_tensor, &parsed))
        return NULL;
    kiln_status status = kiln_graph_add_constant(graph, &parsed.tensor, KILN_BORROW, &value);
    return address_or_raise(status, value);
}

static PyObject *add_node(PyObject *self, PyObject *arguments) {
    kiln_graph *graph;
    kiln_node_spec spec = {0};
    PyObject *inputs, *outputs, *attributes;
    if (!PARSE("O&ssizO!O!O!", parse_address, &graph, &spec.op_type, &spec.domain, &spec.opset, &spec.name,
               &PyTuple_Type, &inputs, &PyTuple_Type, &outputs, &PyTuple_Type, &attributes))
        return NULL;
    PyObject *scratch = NULL;
    spec.input_count = (int)PyTuple_Size(inputs);
    spec.inputs = (kiln_value **)parse_pointers(&scratch, inputs, parse_address);
    spec.output_count = (int)PyTuple_Size(outputs);
    spec.output_names = (const char **)parse_pointers(&scratch, outputs, parse_text);
    spec.attribute_count = (int)PyTuple_Size(attributes);
    kiln_attribute *parsed = scratch_allocate(&scratch, spec.attribute_count, sizeof *parsed);
    for (int i = 0; parsed && i < spec.attribute_count && !PyErr_Occurred(); i++)
        parse_attribute(&scratch, PyTuple_GetItem(attributes, i), &parsed[i]);
    spec.attributes = parsed;
    kiln_node *node = NULL;
    kiln_status status = PyErr_Occurred() ? NULL : kiln_graph_add_node(graph, &spec, &node);
    Py_XDECREF(scratch);
    return PyErr_Occurred() ? NULL : address_or_raise(status, node);
}

static PyObject *set_outputs(PyObject *self, PyObject *arguments) {
    kiln_graph *graph;
    PyObject *outputs;
    if (!PARSE("O&O!", parse_address, &graph, &PyTuple_Type, &outputs))
        return NULL;
    PyObject *scratch = NULL;
    kiln_value **values = (kiln_value **)parse_pointers(&scratch, outputs, parse_address);
    PyObject *result =
        PyErr_Occurred() ? NULL : none_or_raise(kiln_graph_set_outputs(graph, (int)PyTuple_Size(outputs), values));
    Py_XDECREF(scratch);
    return result;
}

// A method that takes an address and an index, and gives an address, or 0.
#define INDEXED_METHOD(name, call)                                                                          \
    static PyObject *name(PyObject *self, PyObject *arguments) {                                            \
        void *owner;                                                                                        \
        int index;                                                                                          \
        return PARSE("O&i", parse_address, &owner, &index) ? PyLong_FromVoidPtr(call(owner, index)) : NULL; \
    }

INDEXED_METHOD(graph_input, kiln_graph_input)
INDEXED_METHOD(graph_output, kiln_graph_output)
INDEXED_METHOD(graph_node, kiln_graph_node)
INDEXED_METHOD(node_output, kiln_node_output)

// ---- Nodes ----

static PyObject *describe_node(PyObject *self, PyObject *arguments) {
    kiln_node *node;
    const kiln_node_spec *spec;
    if (!PARSE("O&", parse_address, &node) || !succeeded(kiln_node_describe(node, &spec)))
        return NULL;
    return Py_BuildValue("NNNNiN", decode_text(spec->op_type), text_item(&spec->domain, 0), text_item(&spec->name, 0),
                         to_tuple(spec->inputs, spec->input_count, address_item), spec->output_count,
                         to_tuple(spec->attributes, spec->attribute_count, attribute_item));
}

static PyObject *check_node(PyObject *self, PyObject *arguments) {
    kiln_node *node;
    return PARSE("O&", parse_address, &node) ? none_or_raise(kiln_node_check(node)) : NULL;
}

static PyObject *set_node_name(PyObject *self, PyObject *arguments) {
    kiln_node *node;
    const char *name;
    return PARSE("O&s", parse_address, &node, &name) ? none_or_raise(kiln_node_set_name(node, name)) : NULL;
}

static PyObject *set_node_input(PyObject *self, PyObject *arguments) {
    kiln_node *node;
    kiln_value *value;
    int index;
    if (!PARSE("O&iO&", parse_address, &node, &index, parse_address, &value))
        return NULL;
    return none_or_raise(kiln_node_set_input(node, index, value));
}

// ---- Values ----

static PyObject *value_info(PyObject *self, PyObject *arguments) {
    kiln_value *value;
    const kiln_tensor_info *info;
    if (!PARSE("O&", parse_address, &value) || !succeeded(kiln_value_info(value, &info)))
        return NULL;
    return Py_BuildValue("sNN", kiln_dtype_name(info->dtype), shape_to_tuple(info->rank, info->shape),
                         to_tuple(info->sizes, info->rank, text_item));
}

static PyObject *value_name(PyObject *self, PyObject *arguments) {
    kiln_value *value;
    return PARSE("O&", parse_address, &value) ? decode_text(kiln_value_name(value)) : NULL;
}

static PyObject *value_producer(PyObject *self, PyObject *arguments) {
    kiln_value *value;
    return PARSE("O&", parse_address, &value) ? PyLong_FromVoidPtr(kiln_value_producer(value)) : NULL;
}

static PyObject *value_constant(PyObject *self, PyObject *arguments) {
    kiln_value *value;
    const kiln_tensor *tensor;
    if (!PARSE("O&", parse_address, &value) || !succeeded(kiln_value_constant(value, &tensor)))
        return NULL;
    return tensor ? tensor_to_tuple(tensor) : Py_NewRef(Py_None);
}

static PyObject *set_value_name(PyObject *self, PyObject *arguments) {
    kiln_value *value;
    const char *name;
    return PARSE("O&s", parse_address, &value, &name) ? none_or_raise(kiln_value_set_name(value, name)) : NULL;
}

static PyObject *set_value_type(PyObject *self, PyObject *arguments) {
    kiln_value *value;
    ParsedType type;
    if (!PARSE("O&O&", parse_address, &value, parse_type, &type))
        return NULL;
    return none_or_raise(kiln_value_set_type(value, type.dtype, type.shape.rank, type.shape.sizes, type.names));
}

// ---- Lifetime ----

// `source` is an opset, a path, or a model's bytes.
static kiln_status open_network(PyObject *source, const kiln_options *options, kiln_network **network) {
    kiln_status status = NULL;
    int version;
    Source model;
    if (PyLong_Check(source)) {
        status = PyArg_Parse(source, "i", &version) ? kiln_network_create(version, options, network) : NULL;
    } else if (source_parse(source, &model)) {
        UNLOCKED(status = model.path ? kiln_network_load(model.path, options, network)
                                     : kiln_network_load_from_memory(model.view.buf, (size_t)model.view.len, NULL,
                                                                     options, network));
        PyBuffer_Release(&model.view);
    }
    return status;
}

static PyObject *network_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *source, *options;
    if (!PyArg_ParseTuple(arguments, "OO", &source, &options))
        return NULL;
    NetworkObject *self = (NetworkObject *)PyType_GenericAlloc(type, 0);
    if (self && (!succeeded(open_network(source, options_handle(options), &self->network)) || PyErr_Occurred()))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void network_dealloc(PyObject *self) {
    kiln_network_destroy(handle(self));
    free_object(self);
}

static PyMethodDef methods[] = {
    {"serialize", serialize, METH_O},
    {"opset", opset, METH_NOARGS},
    {"main_graph", main_graph, METH_NOARGS},
    {"add_body", add_body, METH_VARARGS},
    {"add_input", add_input, METH_VARARGS},
    {"add_constant", add_constant, METH_VARARGS},
    {"add_node", add_node, METH_VARARGS},
    {"set_outputs", set_outputs, METH_VARARGS},
    {"graph_input", graph_input, METH_VARARGS},
    {"graph_output", graph_output, METH_VARARGS},
    {"graph_node", graph_node, METH_VARARGS},
    {"node_output", node_output, METH_VARARGS},
    {"describe_node", describe_node, METH_VARARGS},
    {"check_node", check_node, METH_VARARGS},
    {"set_node_name", set_node_name, METH_VARARGS},
    {"set_node_input", set_node_input, METH_VARARGS},
    {"value_info", value_info, METH_VARARGS},
    {"value_name", value_name, METH_VARARGS},
    {"value_producer", value_producer, METH_VARARGS},
    {"value_constant", value_constant, METH_VARARGS},
    {"set_value_name", set_value_name, METH_VARARGS},
    {"set_value_type", set_value_type, METH_VARARGS},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, network_new}, {Py_tp_dealloc, network_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec network_spec = {"kilnrt._native.Network", sizeof(NetworkObject), 0, Py_TPFLAGS_DEFAULT, slots};
