// The class TensorRTObject: a handle of kiln/tensorrt.h, on which kilnrt.tensorrt builds its classes.
#include "native.h"

#include <kiln/tensorrt.h>
#include <string.h>

typedef struct TensorRTObject {
    PyObject ob_base;
    kiln_trt_object *object;
    PyObject *kept;              // what must outlive it: its log, or the object that it came from
    struct TensorRTObject *root; // a tensor's or a layer's network, which owns it; else itself
    unsigned long busy_thread;   // of a root, while a call on it has let go of the GIL
} TensorRTObject;

static kiln_trt_object *handle(PyObject *self) { return ((TensorRTObject *)self)->object; }

static bool is_idle(PyObject *self) {
    const unsigned long thread = ((TensorRTObject *)self)->root->busy_thread;
    if (!thread || thread == PyThread_get_thread_ident())
        return true;
    PyErr_SetString(error_class, "another thread is using this object; give each thread a context of its own");
    return false;
}

#define PARSE(...) (is_idle(self) && PyArg_ParseTuple(arguments, __VA_ARGS__))

// Runs a long call without the GIL, and keeps other threads off the object meanwhile.
#define EXCLUSIVELY(self, statement)                            \
    do {                                                        \
        TensorRTObject *root_ = ((TensorRTObject *)self)->root; \
        const unsigned long before_ = root_->busy_thread;       \
        root_->busy_thread = PyThread_get_thread_ident();       \
        UNLOCKED(statement);                                    \
        root_->busy_thread = before_;                           \
    } while (0)

// `root` is NULL for an object that the wrapper owns.
static PyObject *wrap(kiln_status status, kiln_trt_object *object, PyObject *kept, TensorRTObject *root) {
    TensorRTObject *self =
        succeeded(status) && !PyErr_Occurred() ? (void *)PyType_GenericAlloc(tensorrt_class, 0) : NULL;
    if (self)
        *self = (TensorRTObject){self->ob_base, object, Py_NewRef(kept), root ? root : self};
    else if (object && !root)
        kiln_trt_release(object);
    return (PyObject *)self;
}

static PyObject *wrap_part(PyObject *self, kiln_status status, const void *object) {
    TensorRTObject *root = ((TensorRTObject *)self)->root;
    return wrap(status, (kiln_trt_object *)object, (PyObject *)root, root);
}

static PyObject *finish(kiln_status status) {
    return succeeded(status) && !PyErr_Occurred() ? Py_NewRef(Py_None) : NULL;
}

static int parse_object(PyObject *object, void *result) {
    if (!PyObject_TypeCheck(object, tensorrt_class))
        PyErr_SetString(PyExc_TypeError, "an object of kilnrt.tensorrt is needed");
    else
        *(kiln_trt_object **)result = handle(object);
    return !PyErr_Occurred();
}

// ---- Properties ----

static PyObject *floats_to_list(const float *floats, int64_t count) {
    PyObject *list = PyList_New(count);
    for (int64_t i = 0; list && i < count; i++) {
        PyObject *item = PyFloat_FromDouble(floats[i]);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *get(PyObject *self, PyObject *arguments) {
    const char *name, *key = NULL;
    int index = 0;
    kiln_trt_value value;
    if (!PARSE("s|zi", &name, &key, &index) || !succeeded(kiln_trt_get(handle(self), name, key, index, &value)))
        return NULL;
    switch (value.kind) {
    case KILN_TRT_INT: return PyLong_FromLongLong(value.integer);
    case KILN_TRT_FLOAT: return PyFloat_FromDouble(value.real);
    case KILN_TRT_DIMS: return shape_to_tuple((int)value.count, value.dims);
    case KILN_TRT_FLOATS: return floats_to_list(value.data, value.count);
    case KILN_TRT_TEXT: return decode_text(value.data);
    case KILN_TRT_WEIGHTS:
        return Py_BuildValue("LNL", (long long)value.integer, PyLong_FromVoidPtr((void *)value.data),
                             (long long)value.count);
    case KILN_TRT_OBJECT: return value.data ? wrap_part(self, NULL, value.data) : Py_NewRef(Py_None);
    default: return Py_NewRef(Py_None);
    }
}

// The Python type gives the kind. Floats come as their bytes.
static int parse_value(PyObject *given, void *result) {
    kiln_trt_value *value = result;
    *value = (kiln_trt_value){KILN_TRT_NONE};
    if (PyFloat_Check(given)) {
        *value = (kiln_trt_value){KILN_TRT_FLOAT, .real = PyFloat_AsDouble(given)};
    } else if (PyTuple_Check(given)) {
        Shape shape;
        if (!parse_shape(given, &shape))
            return false;
        *value = (kiln_trt_value){KILN_TRT_DIMS, .count = shape.rank};
        memcpy(value->dims, shape.sizes, (size_t)shape.rank * sizeof *shape.sizes);
    } else if (PyBytes_Check(given)) {
        *value = (kiln_trt_value){KILN_TRT_FLOATS, .count = PyBytes_Size(given) / (Py_ssize_t)sizeof(float),
                                  .data = PyBytes_AsString(given)};
    } else if (PyUnicode_Check(given)) {
        value->kind = KILN_TRT_TEXT;
        PyArg_Parse(given, "s", &value->data);
    } else if (PyObject_TypeCheck(given, tensorrt_class)) {
        *value = (kiln_trt_value){KILN_TRT_OBJECT, .data = handle(given)};
    } else if (given != Py_None) {
        *value = (kiln_trt_value){KILN_TRT_INT, .integer = PyLong_AsLongLong(given)};
    }
    return !PyErr_Occurred();
}

static PyObject *set(PyObject *self, PyObject *arguments) {
    const char *name, *key = NULL;
    int index = 0;
    kiln_trt_value value;
    if (!PARSE("sO&|zi", &name, parse_value, &value, &key, &index))
        return NULL;
    return none_or_raise(kiln_trt_set(handle(self), name, key, index, &value));
}

static PyObject *set_weights(PyObject *self, PyObject *arguments) {
    const char *name, *key = NULL;
    int dtype, index = 0;
    void *data;
    long long count;
    if (!PARSE("siO&L|zi", &name, &dtype, parse_address, &data, &count, &key, &index))
        return NULL;
    const kiln_trt_value value = {KILN_TRT_WEIGHTS, .integer = dtype, .count = count, .data = data};
    return none_or_raise(kiln_trt_set(handle(self), name, key, index, &value));
}

static PyObject *address(PyObject *self, PyObject *Py_UNUSED(nothing)) { return PyLong_FromVoidPtr(handle(self)); }

// ---- Calls from the library. An exception stays set, for the caller, and no further call is made. ----

// Returns what the method returned, or NULL. The GIL must be held.
static PyObject *call_method(void *object, const char *method, PyObject *arguments) {
    PyObject *function = arguments && !PyErr_Occurred() ? PyObject_GetAttrString(object, method) : NULL;
    PyObject *result = function ? PyObject_CallObject(function, arguments) : NULL;
    Py_XDECREF(function);
    Py_XDECREF(arguments);
    return result;
}

// For a method whose result means nothing.
#define NOTIFY(object, method, ...)                                          \
    do {                                                                     \
        PyGILState_STATE lock_ = PyGILState_Ensure();                        \
        Py_XDECREF(call_method(object, method, Py_BuildValue(__VA_ARGS__))); \
        PyGILState_Release(lock_);                                           \
    } while (0)

static int get_batch(void *user, int count, const char **names, void **addresses) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *batch = call_method(user, "get_batch", Py_BuildValue("(N)", to_tuple(names, count, text_item)));
    for (int i = 0; batch && batch != Py_None && i < count && !PyErr_Occurred(); i++)
        parse_address(PyTuple_GetItem(batch, i), (void *)&addresses[i]);
    const int result = PyErr_Occurred() ? -1 : batch != Py_None;
    Py_XDECREF(batch);
    PyGILState_Release(lock);
    return result;
}

// The calibrator keeps the bytes alive.
static const void *read_cache(void *user, size_t *size) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *cache = call_method(user, "read_cache", PyTuple_New(0));
    const char *data = cache && cache != Py_None ? PyBytes_AsString(cache) : NULL;
    *size = data ? (size_t)PyBytes_Size(cache) : 0;
    Py_XDECREF(cache);
    PyGILState_Release(lock);
    return data;
}

static void write_cache(void *user, const void *data, size_t size) {
    NOTIFY(user, "write_cache", "(y#)", data, (Py_ssize_t)size);
}

static void phase_start(void *user, const char *phase, int steps) {
    NOTIFY(user, "phase_start", "sOi", phase, Py_None, steps);
}

static int step_complete(void *user, const char *phase, int step) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *verdict = call_method(user, "step_complete", Py_BuildValue("si", phase, step));
    const bool goes_on = verdict && PyObject_IsTrue(verdict) == 1 && PyErr_CheckSignals() == 0;
    Py_XDECREF(verdict);
    PyGILState_Release(lock);
    return goes_on;
}

static void phase_finish(void *user, const char *phase) { NOTIFY(user, "phase_finish", "(s)", phase); }

static void *reallocate(void *user, const char *tensor, void *memory, uint64_t size, uint64_t alignment, void *stream) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *result =
        call_method(user, "reallocate_output_async",
                    Py_BuildValue("NNKKN", decode_text(tensor), PyLong_FromVoidPtr(memory), (unsigned long long)size,
                                  (unsigned long long)alignment, PyLong_FromVoidPtr(stream)));
    void *data = result ? PyLong_AsVoidPtr(result) : NULL;
    Py_XDECREF(result);
    PyGILState_Release(lock);
    return data;
}

static void notify_shape(void *user, const char *tensor, int rank, const int64_t *shape) {
    NOTIFY(user, "notify_shape", "NN", decode_text(tensor), shape_to_tuple(rank, shape));
}

static void report_time(void *user, const char *layer, float milliseconds) {
    NOTIFY(user, "report_layer_time", "Nf", decode_text(layer), milliseconds);
}

// ---- Networks ----

static PyObject *add_input(PyObject *self, PyObject *arguments) {
    const char *name;
    int dtype;
    Shape shape;
    kiln_trt_object *tensor = NULL;
    if (!PARSE("siO&", &name, &dtype, parse_shape, &shape))
        return NULL;
    kiln_status status = kiln_trt_add_input(handle(self), name, dtype, shape.rank, shape.sizes, &tensor);
    return wrap_part(self, status, tensor);
}

static PyObject *add_layer(PyObject *self, PyObject *arguments) {
    int type;
    PyObject *inputs, *scratch = NULL;
    kiln_trt_object *layer = NULL;
    if (!PARSE("iO!", &type, &PyTuple_Type, &inputs))
        return NULL;
    kiln_trt_object **tensors = (kiln_trt_object **)parse_pointers(&scratch, inputs, parse_object);
    kiln_status status =
        PyErr_Occurred() ? NULL : kiln_trt_add_layer(handle(self), type, (int)PyTuple_Size(inputs), tensors, &layer);
    Py_XDECREF(scratch);
    return wrap_part(self, status, layer);
}

static PyObject *read_model(PyObject *self, PyObject *arguments,
                            kiln_status (*read)(kiln_trt_object *, const void *, size_t, const char *)) {
    Py_buffer model;
    const char *path;
    Py_ssize_t path_size;
    kiln_status status;
    if (!PARSE("z#z*", &path, &path_size, &model))
        return NULL;
    EXCLUSIVELY(self, status = read(handle(self), model.buf, (size_t)model.len, path));
    PyBuffer_Release(&model);
    return finish(status);
}

static PyObject *parse(PyObject *self, PyObject *arguments) { return read_model(self, arguments, kiln_trt_parse); }

static PyObject *build(PyObject *self, PyObject *arguments) {
    PyObject *config, *source;
    kiln_trt_calibrator calibrator = {.get_batch = get_batch, .read_cache = read_cache, .write_cache = write_cache};
    kiln_trt_monitor monitor = {NULL, phase_start, step_complete, phase_finish};
    if (!PARSE("O!O|Oidi", tensorrt_class, &config, &monitor.user, &source, &calibrator.algorithm, &calibrator.quantile,
               &calibrator.batch_size))
        return NULL;
    calibrator.user = PyTuple_Size(arguments) > 2 ? source : NULL;
    kiln_trt_object *engine = NULL;
    kiln_status status;
    EXCLUSIVELY(self, status = kiln_trt_build(handle(self), handle(config), calibrator.user ? &calibrator : NULL,
                                              &monitor, &engine));
    // The engine logs as its network does.
    return wrap(status, engine, ((TensorRTObject *)self)->kept, NULL);
}

// ---- Engines and contexts ----

static PyObject *serialize(PyObject *self, PyObject *write) {
    kiln_status status;
    UNLOCKED(status = kiln_trt_serialize(handle(self), forward_bytes, write));
    return finish(status);
}

static PyObject *create_from(PyObject *self, kiln_status (*create)(kiln_trt_object *, kiln_trt_object **)) {
    kiln_trt_object *object = NULL;
    kiln_status status;
    UNLOCKED(status = create(handle(self), &object));
    return wrap(status, object, self, NULL);
}

static PyObject *create_context(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return create_from(self, kiln_trt_create_context);
}

static PyObject *create_inspector(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return create_from(self, kiln_trt_create_inspector);
}

// The caller keeps the allocator alive.
static PyObject *set_allocator(PyObject *self, PyObject *arguments) {
    const char *output;
    kiln_trt_allocator allocator = {NULL, reallocate, notify_shape};
    if (!PARSE("sO", &output, &allocator.user))
        return NULL;
    return none_or_raise(kiln_trt_set_allocator(handle(self), output, allocator.user == Py_None ? NULL : &allocator));
}

static PyObject *execute(PyObject *self, PyObject *arguments) {
    PyObject *bindings, *scratch = NULL;
    int batch_size, wait;
    void *stream;
    if (!PARSE("OiO&p", &bindings, &batch_size, parse_address, &stream, &wait))
        return NULL;
    kiln_status status = NULL;
    if (bindings != Py_None) {
        void **addresses = (void **)parse_pointers(&scratch, bindings, parse_address);
        status = PyErr_Occurred() ? NULL : kiln_trt_set_bindings(handle(self), (int)PyTuple_Size(bindings), addresses);
        Py_XDECREF(scratch);
    }
    if (!status && !PyErr_Occurred())
        EXCLUSIVELY(self, status = kiln_trt_execute(handle(self), batch_size, stream, wait));
    return finish(status);
}

static PyObject *profile(PyObject *self, PyObject *profiler) {
    kiln_status status = NULL;
    if (is_idle(self))
        EXCLUSIVELY(self, status = kiln_trt_profile(handle(self), report_time, profiler));
    return finish(status);
}

// ---- Refitting ----

static PyObject *create_refitter(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return create_from(self, kiln_trt_create_refitter);
}

static PyObject *take_model(PyObject *self, PyObject *arguments) {
    return read_model(self, arguments, kiln_trt_take_model);
}

static PyObject *refit(PyObject *self, PyObject *arguments) {
    void *stream;
    kiln_status status;
    if (!PARSE("O&", parse_address, &stream))
        return NULL;
    EXCLUSIVELY(self, status = kiln_trt_refit(handle(self), stream));
    return finish(status);
}

// ---- Static methods ----

static PyObject *create_network(PyObject *Py_UNUSED(nothing), PyObject *arguments) {
    kiln_trt_logger logger = {.log = forward_log};
    unsigned flags;
    kiln_trt_object *network = NULL;
    if (!PyArg_ParseTuple(arguments, "(iO)I", &logger.level, &logger.user, &flags))
        return NULL;
    kiln_status status = kiln_trt_create_network(&logger, flags, &network);
    return wrap(status, network, logger.user, NULL);
}

static PyObject *deserialize(PyObject *Py_UNUSED(nothing), PyObject *arguments) {
    kiln_trt_logger logger = {.log = forward_log};
    Py_buffer data;
    int threads;
    kiln_trt_object *engine = NULL;
    kiln_status status;
    if (!PyArg_ParseTuple(arguments, "(iO)iy*", &logger.level, &logger.user, &threads, &data))
        return NULL;
    UNLOCKED(status = kiln_trt_deserialize(&logger, data.buf, (size_t)data.len, threads, &engine));
    PyBuffer_Release(&data);
    return wrap(status, engine, logger.user, NULL);
}

static PyObject *create_alone(kiln_status (*create)(kiln_trt_object **)) {
    kiln_trt_object *object = NULL;
    kiln_status status = create(&object);
    return wrap(status, object, Py_None, NULL);
}

static PyObject *create_config(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    return create_alone(kiln_trt_create_config);
}

static PyObject *create_profile(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    return create_alone(kiln_trt_create_profile);
}

static PyObject *supports_operator(PyObject *Py_UNUSED(self), PyObject *name) {
    const char *op_type;
    return PyArg_Parse(name, "s", &op_type) ? PyBool_FromLong(kiln_trt_supports_operator(op_type)) : NULL;
}

static void tensorrt_dealloc(PyObject *object) {
    TensorRTObject *self = (TensorRTObject *)object;
    if (self->root == self)
        UNLOCKED(kiln_trt_release(self->object));
    Py_DECREF(self->kept);
    free_object(object);
}

static PyMethodDef methods[] = {
    {"get", get, METH_VARARGS},
    {"set", set, METH_VARARGS},
    {"set_weights", set_weights, METH_VARARGS},
    {"address", address, METH_NOARGS},
    {"add_input", add_input, METH_VARARGS},
    {"add_layer", add_layer, METH_VARARGS},
    {"parse", parse, METH_VARARGS},
    {"build", build, METH_VARARGS},
    {"serialize", serialize, METH_O},
    {"create_context", create_context, METH_NOARGS},
    {"create_inspector", create_inspector, METH_NOARGS},
    {"set_allocator", set_allocator, METH_VARARGS},
    {"execute", execute, METH_VARARGS},
    {"profile", profile, METH_O},
    {"create_refitter", create_refitter, METH_NOARGS},
    {"take_model", take_model, METH_VARARGS},
    {"refit", refit, METH_VARARGS},
    {"create_network", create_network, METH_VARARGS | METH_STATIC},
    {"deserialize", deserialize, METH_VARARGS | METH_STATIC},
    {"create_config", create_config, METH_NOARGS | METH_STATIC},
    {"create_profile", create_profile, METH_NOARGS | METH_STATIC},
    {"supports_operator", supports_operator, METH_O | METH_STATIC},
    {NULL},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, tensorrt_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec tensorrt_spec = {"kilnrt._native.TensorRTObject", sizeof(TensorRTObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
