// The class Options, and what is done with one: building, loading, refitting and comparing.
#include "native.h"

#include <kiln/refit.h>

typedef struct {
    PyObject ob_base;
    kiln_options *options;
    PyObject *log;
    PyObject *samples; // an iterator over lists of tensors
    TensorList sample; // the last of those
} OptionsObject;

kiln_options *options_handle(PyObject *self) { return ((OptionsObject *)self)->options; }

// ---- Calls from the library. An exception in one that cancels a build stays set, for the caller. ----

void forward_log(void *log, kiln_log_level level, const char *message) {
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

static int check_signals(void *Py_UNUSED(user), const char *Py_UNUSED(phase), int64_t Py_UNUSED(done),
                         int64_t Py_UNUSED(total)) {
    PyGILState_STATE lock = PyGILState_Ensure();
    bool stop = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(lock);
    return stop;
}

static int next_sample(void *user, const kiln_tensor **tensors) {
    OptionsObject *self = user;
    PyGILState_STATE lock = PyGILState_Ensure();
    tensor_list_clear(&self->sample);
    PyObject *sample = PyErr_Occurred() ? NULL : PyIter_Next(self->samples);
    if (sample)
        tensor_list_parse(sample, &self->sample);
    Py_XDECREF(sample);
    *tensors = self->sample.tensors;
    const int count = PyErr_Occurred() ? -1 : self->sample.count;
    PyGILState_Release(lock);
    return count;
}

int forward_bytes(void *write, const void *data, size_t size) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *view = PyMemoryView_FromMemory(size ? (char *)data : "", (Py_ssize_t)size, PyBUF_READ);
    PyObject *result = PyObject_CallFunction(write, "N", view);
    Py_XDECREF(result);
    PyGILState_Release(lock);
    return !result;
}

// ---- Setting ----

static PyObject *set(PyObject *self, PyObject *arguments) {
    const char *name, *value;
    if (!PyArg_ParseTuple(arguments, "ss", &name, &value))
        return NULL;
    return none_or_raise(kiln_options_set(options_handle(self), name, value));
}

static PyObject *set_shape(PyObject *self, PyObject *arguments) {
    int profile;
    const char *input;
    Shape min, opt, max;
    if (!PyArg_ParseTuple(arguments, "isO&O&O&", &profile, &input, parse_shape, &min, parse_shape, &opt, parse_shape,
                          &max))
        return NULL;
    if (min.rank != opt.rank || opt.rank != max.rank)
        return PyErr_Format(error_class, "the min, opt and max shapes of input \"%s\" differ in rank", input);
    return none_or_raise(
        kiln_options_set_shape(options_handle(self), profile, input, opt.rank, min.sizes, opt.sizes, max.sizes));
}

static PyObject *set_type(PyObject *self, PyObject *arguments) {
    const char *tensor;
    kiln_dtype dtype;
    if (!PyArg_ParseTuple(arguments, "sO&", &tensor, parse_dtype, &dtype))
        return NULL;
    return none_or_raise(kiln_options_set_type(options_handle(self), tensor, dtype));
}

static PyObject *set_samples(PyObject *object, PyObject *samples) {
    OptionsObject *self = (OptionsObject *)object;
    Py_CLEAR(self->samples);
    self->samples = PyObject_GetIter(samples);
    kiln_options_set_samples(self->options, self->samples ? next_sample : NULL, self);
    return self->samples ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_calibration_cache(PyObject *self, PyObject *arguments) {
    const char *text;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#", &text, &size))
        return NULL;
    return none_or_raise(kiln_options_set_calibration_cache(options_handle(self), text, (size_t)size));
}

// ---- Using ----

static bool open_source(PyObject *given, bool load, const kiln_options *options, kiln_engine **engine) {
    if (PyObject_TypeCheck(given, network_class))
        return succeeded(network_build(given, options, engine)) && !PyErr_Occurred();
    Source source;
    if (!source_parse(given, &source))
        return false;
    kiln_status status;
    if (source.path)
        UNLOCKED(status = (load ? kiln_engine_load : kiln_engine_build)(source.path, options, engine));
    else
        UNLOCKED(status = (load ? kiln_engine_load_from_memory : kiln_engine_build_from_memory)(
                     source.view.buf, (size_t)source.view.len, options, engine));
    PyBuffer_Release(&source.view);
    return succeeded(status) && !PyErr_Occurred();
}

static EngineObject *new_engine(PyObject *options) {
    EngineObject *result = (EngineObject *)PyType_GenericAlloc(engine_class, 0);
    if (result)
        result->log = Py_NewRef(((OptionsObject *)options)->log);
    return result;
}

static PyObject *open_engine(PyObject *self, PyObject *arguments) {
    PyObject *source;
    int load;
    if (!PyArg_ParseTuple(arguments, "Op", &source, &load))
        return NULL;
    EngineObject *result = new_engine(self);
    if (result && !open_source(source, load, options_handle(self), &result->engine))
        Py_CLEAR(result);
    return (PyObject *)result;
}

static bool refit_with(const kiln_engine *engine, PyObject *given, const kiln_options *options, kiln_engine **result) {
    kiln_status status = NULL;
    Source source;
    if (PyList_Check(given)) {
        TensorList list = {0};
        if (tensor_list_parse(given, &list))
            UNLOCKED(status = kiln_engine_refit(engine, list.tensors, list.count, options, result));
        tensor_list_clear(&list);
    } else if (source_parse(given, &source)) {
        UNLOCKED(status = source.path ? kiln_engine_refit_from_model(engine, source.path, options, result)
                                      : kiln_engine_refit_from_memory(engine, source.view.buf, (size_t)source.view.len,
                                                                      NULL, options, result));
        PyBuffer_Release(&source.view);
    }
    return succeeded(status) && !PyErr_Occurred();
}

static PyObject *refit(PyObject *self, PyObject *arguments) {
    PyObject *engine, *weights;
    if (!PyArg_ParseTuple(arguments, "O!O", engine_class, &engine, &weights))
        return NULL;
    EngineObject *result = new_engine(self);
    if (result && !refit_with(((EngineObject *)engine)->engine, weights, options_handle(self), &result->engine))
        Py_CLEAR(result);
    return (PyObject *)result;
}

static PyObject *compare(PyObject *self, PyObject *arguments) {
    PyObject *encoded, *write;
    double tolerance;
    if (!PyArg_ParseTuple(arguments, "O&dO", PyUnicode_FSConverter, &encoded, &tolerance, &write))
        return NULL;
    const char *path = PyBytes_AsString(encoded);
    kiln_status status;
    UNLOCKED(status = kiln_compare(path, options_handle(self), tolerance, forward_bytes, write));
    Py_DECREF(encoded);
    return none_or_raise(status);
}

// ---- Lifetime ----

static void options_dealloc(PyObject *object) {
    OptionsObject *self = (OptionsObject *)object;
    kiln_options_destroy(self->options);
    tensor_list_clear(&self->sample);
    Py_XDECREF(self->samples);
    Py_DECREF(self->log);
    free_object(object);
}

static PyObject *options_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int log_level;
    PyObject *log;
    if (!PyArg_ParseTuple(arguments, "iO", &log_level, &log))
        return NULL;
    OptionsObject *self = (OptionsObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->log = Py_NewRef(log);
    if (!succeeded(kiln_options_create(&self->options))) {
        Py_DECREF(self);
        return NULL;
    }
    kiln_options_set_log(self->options, (kiln_log_level)log_level, forward_log, log);
    kiln_options_set_progress(self->options, check_signals, NULL);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"set", set, METH_VARARGS},
    {"set_shape", set_shape, METH_VARARGS},
    {"set_type", set_type, METH_VARARGS},
    {"set_samples", set_samples, METH_O},
    {"set_calibration_cache", set_calibration_cache, METH_VARARGS},
    {"open", open_engine, METH_VARARGS},
    {"refit", refit, METH_VARARGS},
    {"compare", compare, METH_VARARGS},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, options_new}, {Py_tp_dealloc, options_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec options_spec = {"kilnrt._native.Options", sizeof(OptionsObject), 0, Py_TPFLAGS_DEFAULT, slots};
