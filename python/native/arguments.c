// Arguments that more than one class takes: types, lists of tensors, and models.
#include "native.h"

#include <string.h>

int parse_dtype(PyObject *text, void *result) {
    const char *name = PyUnicode_AsUTF8AndSize(text, NULL);
    for (kiln_dtype dtype = 0; name && dtype <= UINT8_MAX; dtype++)
        if (kiln_dtype_name(dtype) && strcmp(kiln_dtype_name(dtype), name) == 0) {
            *(kiln_dtype *)result = dtype;
            return true;
        }
    if (name)
        PyErr_Format(error_class, "%s is not a type that Kiln takes", name);
    return false;
}

bool tensor_list_parse(PyObject *items, TensorList *list) {
    const Py_ssize_t count = PyList_Size(items);
    *list = (TensorList){0};
    if (count < 0)
        return false;
    *list = (TensorList){(int)count, PyMem_Calloc((size_t)count, sizeof(kiln_tensor)),
                         PyMem_Calloc((size_t)count, sizeof(Shape)), Py_NewRef(items)};
    if (!list->tensors || !list->shapes)
        PyErr_NoMemory();
    for (int i = 0; i < list->count && !PyErr_Occurred(); i++) {
        kiln_tensor *tensor = &list->tensors[i];
        Py_ssize_t size = 0;
        PyObject *owner;
        PyArg_ParseTuple(PyList_GetItem(items, i), "sO&O&O&nO", &tensor->name, parse_dtype, &tensor->dtype, parse_shape,
                         &list->shapes[i], parse_address, &tensor->data, &size, &owner);
        tensor->rank = list->shapes[i].rank;
        tensor->shape = list->shapes[i].sizes;
        tensor->size = (size_t)size;
    }
    return !PyErr_Occurred();
}

void tensor_list_clear(TensorList *list) {
    Py_XDECREF(list->items);
    PyMem_Free(list->tensors);
    PyMem_Free(list->shapes);
    *list = (TensorList){0};
}

bool source_parse(PyObject *given, Source *source) {
    const bool is_path = PyUnicode_Check(given);
    PyObject *bytes = is_path ? NULL : Py_NewRef(given);
    if (is_path && !PyUnicode_FSConverter(given, &bytes))
        return false;
    const bool has_view = PyObject_GetBuffer(bytes, &source->view, PyBUF_SIMPLE) == 0;
    Py_DECREF(bytes);
    source->path = has_view && is_path ? source->view.buf : NULL;
    return has_view;
}
