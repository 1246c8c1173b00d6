// Building and loading, and the class Engine.
#include "native.h"

#include <string.h>

static kiln_engine *handle(PyObject *self) { return ((EngineObject *)self)->engine; }

static void forward_log(void *log, kiln_log_level level, const char *message) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallFunction(log, "iN", (int)level, decode_text(message)));
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
        PyErr_SetInterrupt(); // for the next progress report to act on
    else if (PyErr_Occurred())
        PyErr_WriteUnraisable(log);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(lock);
}

// Lets Python's signal handlers run. An exception from one cancels the build, and stays set for the caller.
static int check_signals(void *Py_UNUSED(user), const char *Py_UNUSED(phase), int64_t Py_UNUSED(done),
                         int64_t Py_UNUSED(total)) {
    PyGILState_STATE lock = PyGILState_Ensure();
    bool stop = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(lock);
    return stop;
}

static bool apply_settings(kiln_options *options, PyObject *settings) {
    for (Py_ssize_t i = 0; i < PyList_Size(settings); i++) {
        const char *name, *value;
        if (!PyArg_ParseTuple(PyList_GetItem(settings, i), "ss", &name, &value) ||
            !succeeded(kiln_options_set(options, name, value)))
            return false;
    }
    return true;
}

static bool apply_shapes(kiln_options *options, PyObject *shapes) {
    for (Py_ssize_t i = 0; i < PyList_Size(shapes); i++) {
        int profile;
        const char *input;
        Shape min, opt, max;
        if (!PyArg_ParseTuple(PyList_GetItem(shapes, i), "isO&O&O&", &profile, &input, parse_shape, &min, parse_shape,
                              &opt, parse_shape, &max))
            return false;
        if (min.rank != opt.rank || opt.rank != max.rank) {
            PyErr_Format(error_class, "the min, opt and max shapes of input \"%s\" differ in rank", input);
            return false;
        }
        if (!succeeded(kiln_options_set_shape(options, profile, input, opt.rank, min.sizes, opt.sizes, max.sizes)))
            return false;
    }
    return true;
}

static bool apply_types(kiln_options *options, PyObject *types) {
    for (Py_ssize_t i = 0; i < PyList_Size(types); i++) {
        const char *tensor, *name;
        if (!PyArg_ParseTuple(PyList_GetItem(types, i), "ss", &tensor, &name))
            return false;
        int dtype = UINT8_MAX;
        while (dtype > 0 && !(kiln_dtype_name(dtype) && strcmp(kiln_dtype_name(dtype), name) == 0))
            dtype--;
        if (!dtype)
            PyErr_Format(error_class, "\"%s\" cannot be given the type %s", tensor, name);
        if (!dtype || !succeeded(kiln_options_set_type(options, tensor, dtype)))
            return false;
    }
    return true;
}

static bool open_source(PyObject *source, bool load, const kiln_options *options, kiln_engine **engine) {
    kiln_status status;
    if (PyUnicode_Check(source)) {
        PyObject *encoded;
        if (!PyUnicode_FSConverter(source, &encoded))
            return false;
        const char *path = PyBytes_AsString(encoded);
        UNLOCKED(status = (load ? kiln_engine_load : kiln_engine_build)(path, options, engine));
        Py_DECREF(encoded);
    } else {
        Py_buffer view;
        if (PyObject_GetBuffer(source, &view, PyBUF_SIMPLE) < 0)
            return false;
        UNLOCKED(status = (load ? kiln_engine_load_from_memory
                                : kiln_engine_build_from_memory)(view.buf, (size_t)view.len, options, engine));
        PyBuffer_Release(&view);
    }
    return succeeded(status) && !PyErr_Occurred();
}

PyObject *open_engine(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *settings, *shapes, *types, *log;
    int load, log_level;
    if (!PyArg_ParseTuple(arguments, "OpO!O!O!iO", &source, &load, &PyList_Type, &settings, &PyList_Type, &shapes,
                          &PyList_Type, &types, &log_level, &log))
        return NULL;
    EngineObject *self = (EngineObject *)PyType_GenericAlloc(engine_class, 0);
    if (!self)
        return NULL;
    self->log = Py_NewRef(log);
    kiln_options *options = NULL;
    bool opened = succeeded(kiln_options_create(&options));
    if (opened) {
        kiln_options_set_log(options, (kiln_log_level)log_level, forward_log, log);
        kiln_options_set_progress(options, check_signals, NULL);
        opened = apply_settings(options, settings) && apply_shapes(options, shapes) && apply_types(options, types) &&
                 open_source(source, load, options, &self->engine);
    }
    kiln_options_destroy(options);
    if (!opened)
        Py_CLEAR(self);
    return (PyObject *)self;
}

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

static int forward_bytes(void *write, const void *data, size_t size) {
    PyObject *view = PyMemoryView_FromMemory(size ? (char *)data : "", (Py_ssize_t)size, PyBUF_READ);
    PyObject *result = PyObject_CallFunction(write, "N", view);
    Py_XDECREF(result);
    return !result;
}

static PyObject *serialize(PyObject *self, PyObject *write) {
    return none_or_raise(kiln_engine_serialize(handle(self), forward_bytes, write));
}

static PyObject *allocate(PyObject *self, PyObject *arguments) {
    Py_ssize_t size;
    void *data;
    if (!PyArg_ParseTuple(arguments, "n", &size) || !succeeded(kiln_device_allocate(handle(self), (size_t)size, &data)))
        return NULL;
    return PyLong_FromVoidPtr(data);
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
    {"device", device, METH_NOARGS},
    {"describe", describe, METH_NOARGS},
    {"profile_count", profile_count, METH_NOARGS},
    {"profile", profile, METH_VARARGS},
    {"save", save, METH_O},
    {"serialize", serialize, METH_O},
    {"allocate", allocate, METH_VARARGS},
    {"free", free_memory, METH_VARARGS},
    {"copy", copy, METH_VARARGS},
    {NULL},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, engine_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec engine_spec = {"kilnrt._native.Engine", sizeof(EngineObject), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
