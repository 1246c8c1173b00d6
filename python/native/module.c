// The module itself, and the conversions that its classes share.
#include "views.h"

#include <string.h>

PyObject *error_class;
PyTypeObject *engine_class, *network_class, *options_class, *tensorrt_class;

PyObject *decode_text(const char *text) { return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace"); }

bool succeeded(kiln_status status) {
    if (!status)
        return true;
    if (!PyErr_Occurred()) {
        PyObject *error = PyObject_CallFunction(error_class, "Ni", decode_text(kiln_status_message(status)),
                                                (int)kiln_status_code(status));
        if (error)
            PyErr_SetObject(error_class, error);
        Py_XDECREF(error);
    }
    kiln_status_free(status);
    return false;
}

PyObject *none_or_raise(kiln_status status) { return succeeded(status) ? Py_NewRef(Py_None) : NULL; }

void free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

int parse_address(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

int parse_shape(PyObject *tuple, void *result) {
    Shape *shape = result;
    Py_ssize_t rank = PyTuple_Size(tuple);
    if (rank > KILN_MAX_RANK)
        PyErr_Format(error_class, "a shape has %zd dimensions; the most is %d", rank, KILN_MAX_RANK);
    for (Py_ssize_t axis = 0; axis < rank && !PyErr_Occurred(); axis++)
        shape->sizes[axis] = PyLong_AsLongLong(PyTuple_GetItem(tuple, axis));
    shape->rank = (int)rank;
    return !PyErr_Occurred();
}

PyObject *shape_to_tuple(int rank, const int64_t *sizes) {
    PyObject *tuple = PyTuple_New(rank);
    for (int axis = 0; tuple && axis < rank; axis++) {
        PyObject *size = PyLong_FromLongLong(sizes[axis]);
        if (!size || PyTuple_SetItem(tuple, axis, size) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *text_item(const void *items, int64_t index) {
    const char *text = ((const char *const *)items)[index];
    return decode_text(text ? text : "");
}

PyObject *to_tuple(const void *items, int64_t count, PyObject *(*convert)(const void *, int64_t)) {
    PyObject *tuple = PyTuple_New(count);
    for (int64_t i = 0; tuple && i < count; i++) {
        PyObject *item = convert(items, i);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

void *scratch_allocate(PyObject **scratch, Py_ssize_t count, size_t size) {
    if (PyErr_Occurred() || (!*scratch && !(*scratch = PyList_New(0))))
        return NULL;
    PyObject *block = PyByteArray_FromStringAndSize(NULL, (count + 1) * (Py_ssize_t)size);
    void *data = block && PyList_Append(*scratch, block) == 0 ? PyByteArray_AsString(block) : NULL;
    Py_XDECREF(block);
    return data;
}

void *parse_pointers(PyObject **scratch, PyObject *tuple, int (*parse)(PyObject *, void *)) {
    void **items = (void **)scratch_allocate(scratch, PyTuple_Size(tuple), sizeof *items);
    for (Py_ssize_t i = 0; items && i < PyTuple_Size(tuple) && !PyErr_Occurred(); i++)
        parse(PyTuple_GetItem(tuple, i), (void *)&items[i]);
    return (void *)items;
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return decode_text(kiln_version());
}

static PyMethodDef functions[] = {
    {"version", version, METH_NOARGS},
    {"dlpack_read", dlpack_read, METH_O},
    {"dlpack_wrap", dlpack_wrap, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kilnrt._native", .m_size = -1,
                                 .m_methods = functions};

static PyTypeObject *add_class(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static bool add_classes(PyObject *module) {
    PyObject *errors = PyImport_ImportModule("kilnrt._errors");
    error_class = errors ? PyObject_GetAttrString(errors, "Error") : NULL;
    Py_XDECREF(errors);
    return error_class && (options_class = add_class(module, &options_spec)) &&
           (engine_class = add_class(module, &engine_spec)) && add_class(module, &context_spec) &&
           (network_class = add_class(module, &network_spec)) && add_class(module, &generator_spec) &&
           (tensorrt_class = add_class(module, &tensorrt_spec));
}

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add_classes(module) && views_initialize()))
        Py_CLEAR(module);
    return module;
}
