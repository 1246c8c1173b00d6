// The class Engine.
#include "native.h"

#include <kiln/refit.h>
#include <kiln/state.h>

static kiln_engine *handle(PyObject *self) { return ((EngineObject *)self)->engine; }

static void engine_dealloc(PyObject *self) {
    UNLOCKED(kiln_engine_destroy(handle(self)));
    Py_XDECREF(((EngineObject *)self)->log);
    free_object(self);
}

static PyObject *list_tensors(PyObject *self, const kiln_tensor_info *(*get)(const kiln_engine *, int)) {
    PyObject *list = PyList_New(0);
    const kiln_tensor_info *info;
    for (int i = 0; list && (info = get(handle(self), i)); i++) {
        PyObject *row = Py_BuildValue("NsN", decode_text(info->name), kiln_dtype_name(info->dtype),
                                      shape_to_tuple(info->rank, info->shape));
        if (!row || PyList_Append(list, row) < 0)
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    return list;
}

static PyObject *inputs(PyObject *self, PyObject *Py_UNUSED(nothing)) { return list_tensors(self, kiln_engine_input); }

static PyObject *outputs(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return list_tensors(self, kiln_engine_output);
}

static PyObject *state(PyObject *self, PyObject *Py_UNUSED(nothing)) { return list_tensors(self, kiln_engine_state); }

static PyObject *weights(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return list_tensors(self, kiln_engine_weight);
}

static PyObject *device(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return decode_text(kiln_engine_device(handle(self)));
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    const char *json;
    return succeeded(kiln_engine_describe(handle(self), &json)) ? decode_text(json) : NULL;
}

static PyObject *profile_count(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(kiln_engine_profile_count(handle(self)));
}

static PyObject *profile(PyObject *self, PyObject *arguments) {
    int index, rank;
    const char *input;
    int64_t min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
    if (!PyArg_ParseTuple(arguments, "isi", &index, &input, &rank) ||
        !succeeded(kiln_engine_profile(handle(self), index, input, min, opt, max)))
        return NULL;
    return Py_BuildValue("NNN", shape_to_tuple(rank, min), shape_to_tuple(rank, opt), shape_to_tuple(rank, max));
}

static PyObject *save(PyObject *self, PyObject *path) {
    PyObject *encoded;
    if (!PyUnicode_FSConverter(path, &encoded))
        return NULL;
    const char *text = PyBytes_AsString(encoded);
    kiln_status status;
    UNLOCKED(status = kiln_engine_save(handle(self), text));
    Py_DECREF(encoded);
    return none_or_raise(status);
}

static PyObject *serialize(PyObject *self, PyObject *write) {
    kiln_status status;
    UNLOCKED(status = kiln_engine_serialize(handle(self), forward_bytes, write));
    return none_or_raise(status);
}

static PyObject *calibration_cache(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    const char *text;
    return succeeded(kiln_engine_calibration_cache(handle(self), &text)) ? PyBytes_FromString(text) : NULL;
}

static PyObject *allocate(PyObject *self, PyObject *arguments) {
    Py_ssize_t size;
    void *data;
    if (!PyArg_ParseTuple(arguments, "n", &size) || !succeeded(kiln_device_allocate(handle(self), (size_t)size, &data)))
        return NULL;
    return PyLong_FromVoidPtr(data);
}

static PyObject *extent(PyObject *self, PyObject *arguments) {
    void *data;
    size_t size;
    if (!PyArg_ParseTuple(arguments, "O&", parse_address, &data) ||
        !succeeded(kiln_device_extent(handle(self), data, &size)))
        return NULL;
    return PyLong_FromSize_t(size);
}

static PyObject *memory_size(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(kiln_engine_memory_size(handle(self)));
}

static PyObject *free_memory(PyObject *self, PyObject *arguments) {
    void *data;
    if (!PyArg_ParseTuple(arguments, "O&", parse_address, &data))
        return NULL;
    UNLOCKED(kiln_device_free(handle(self), data));
    Py_RETURN_NONE;
}

static PyObject *copy(PyObject *self, PyObject *arguments) {
    void *to, *from;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&O&n", parse_address, &to, parse_address, &from, &size))
        return NULL;
    kiln_status status;
    UNLOCKED(status = kiln_device_copy(handle(self), to, from, (size_t)size));
    return none_or_raise(status);
}

static PyMethodDef methods[] = {
    {"inputs", inputs, METH_NOARGS},
    {"outputs", outputs, METH_NOARGS},
    {"state", state, METH_NOARGS},
    {"weights", weights, METH_NOARGS},
    {"device", device, METH_NOARGS},
    {"describe", describe, METH_NOARGS},
    {"profile_count", profile_count, METH_NOARGS},
    {"profile", profile, METH_VARARGS},
    {"save", save, METH_O},
    {"serialize", serialize, METH_O},
    {"calibration_cache", calibration_cache, METH_NOARGS},
    {"allocate", allocate, METH_VARARGS},
    {"extent", extent, METH_VARARGS},
    {"memory_size", memory_size, METH_NOARGS},
    {"free", free_memory, METH_VARARGS},
    {"copy", copy, METH_VARARGS},
    {NULL},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, engine_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec engine_spec = {"kilnrt._native.Engine", sizeof(EngineObject), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
