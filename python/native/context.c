// The class Context: the library's calls one by one, and a whole run on NumPy arrays in one call.
#include "native.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    PyObject ob_base;
    kiln_context *context;
    PyObject *engine;
    PyObject *inputs, *outputs; // tuples of (name, NumPy dtype, ...)
    PyObject *make_array;       // numpy.empty
    PyObject *dtype_attribute;
    Py_buffer *views; // of the inputs, during run_arrays
} ContextObject;

static kiln_context *handle(PyObject *self) { return ((ContextObject *)self)->context; }
static kiln_engine *engine_of(const ContextObject *self) { return ((EngineObject *)self->engine)->engine; }

// ---- Ctrl-C ----

// Python only notes a signal, for when it next runs. So while the main thread waits for a run, this handler stands in
// front of Python's and cancels the run too.
static _Atomic(kiln_context *) interruptible;
static struct sigaction python_action;
static volatile sig_atomic_t interrupted;

static void cancel_on_interrupt(int number) {
    kiln_context *context = interruptible;
    if (context && python_action.sa_handler != SIG_IGN) {
        interrupted = true;
        kiln_context_cancel(context);
    }
    if (python_action.sa_handler == SIG_IGN)
        return;
    (void)sigaction(number, &python_action, NULL);
    (void)raise(number);
}

static bool on_main_thread(void) {
    static _Thread_local enum { UNKNOWN, MAIN, OTHER } thread;
    if (thread == UNKNOWN)
        thread = syscall(SYS_gettid) == getpid() ? MAIN : OTHER;
    return thread == MAIN;
}

static kiln_status wait_interruptibly(kiln_context *context, kiln_status (*wait)(kiln_context *)) {
    const struct sigaction action = {.sa_handler = cancel_on_interrupt, .sa_flags = SA_ONSTACK};
    kiln_status status;
    interrupted = false;
    interruptible = context;
    (void)sigaction(SIGINT, &action, &python_action);
    UNLOCKED(status = wait(context));
    (void)sigaction(SIGINT, &python_action, NULL);
    interruptible = NULL;
    return status;
}

static bool wait_for(kiln_context *context, kiln_status (*wait)(kiln_context *)) {
    kiln_status status;
    if (!on_main_thread()) {
        UNLOCKED(status = wait(context));
        return succeeded(status);
    }
    status = wait_interruptibly(context, wait);
    if (interrupted && PyErr_CheckSignals() < 0) {
        kiln_status_free(status);
        return false;
    }
    return succeeded(status);
}

// ---- A run on NumPy arrays ----

// Holds the array's memory in `view` if the library can read it where it lies. Raises nothing.
static bool view_input(const ContextObject *self, PyObject *array, PyObject *dtype, Py_buffer *view) {
    PyObject *actual = PyObject_GetAttr(array, self->dtype_attribute);
    Py_XDECREF(actual);
    if (actual != dtype || PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS) < 0) {
        PyErr_Clear();
        return false;
    }
    if (view->ndim <= KILN_MAX_RANK && (uintptr_t)view->buf % (size_t)view->itemsize == 0)
        return true;
    PyBuffer_Release(view);
    return false;
}

static bool bind_inputs(const ContextObject *self, int count) {
    for (int i = 0; i < count; i++) {
        const char *name = kiln_engine_input(engine_of(self), i)->name;
        const Py_buffer *view = &self->views[i];
        int64_t shape[KILN_MAX_RANK];
        for (int axis = 0; axis < view->ndim; axis++)
            shape[axis] = view->shape[axis];
        if (!succeeded(kiln_context_set_shape(self->context, name, view->ndim, shape)) ||
            !succeeded(kiln_context_bind(self->context, name, view->buf, (size_t)view->len, KILN_MEMORY_HOST)))
            return false;
    }
    return true;
}

typedef kiln_status (*Attach)(kiln_context *, const char *name, void *data, size_t size, kiln_memory);

// Makes an array for an output, and binds it or reads into it. Gives None while the size awaits a run.
static PyObject *make_output(const ContextObject *self, int index, PyObject *dtype, Attach attach) {
    const kiln_tensor_info *info = kiln_engine_output(engine_of(self), index);
    int64_t shape[KILN_MAX_RANK];
    if (!succeeded(kiln_context_get_shape(self->context, info->name, shape)))
        return NULL;
    for (int axis = 0; axis < info->rank; axis++)
        if (shape[axis] < 0)
            return none_or_raise(kiln_context_unbind(self->context, info->name));
    PyObject *sizes = shape_to_tuple(info->rank, shape);
    PyObject *array = sizes ? PyObject_CallFunctionObjArgs(self->make_array, sizes, dtype, NULL) : NULL;
    Py_XDECREF(sizes);
    Py_buffer view;
    if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(array);
        return NULL;
    }
    if (!succeeded(attach(self->context, info->name, view.buf, (size_t)view.len, KILN_MEMORY_HOST)))
        Py_CLEAR(array);
    PyBuffer_Release(&view);
    return array;
}

// Gives an array to each output that has none in `results` yet: before the run to bind it, and after it to read it.
static bool fill_outputs(const ContextObject *self, PyObject *feeds, PyObject *results, Attach attach) {
    for (int i = 0; i < PyTuple_Size(self->outputs); i++) {
        PyObject *output = PyTuple_GetItem(self->outputs, i), *name = PyTuple_GetItem(output, 0);
        PyObject *known = PyDict_GetItem(results, name);
        if (known && known != Py_None)
            continue;
        bool name_is_taken = attach == kiln_context_bind && PyDict_GetItem(feeds, name);
        PyObject *array = name_is_taken ? Py_NewRef(Py_None) : make_output(self, i, PyTuple_GetItem(output, 1), attach);
        bool stored = array && PyDict_SetItem(results, name, array) == 0;
        Py_XDECREF(array);
        if (!stored)
            return false;
    }
    return true;
}

static PyObject *run_viewed(const ContextObject *self, PyObject *feeds, int input_count) {
    PyObject *results = PyDict_New();
    if (results &&
        !(bind_inputs(self, input_count) && fill_outputs(self, feeds, results, kiln_context_bind) &&
          wait_for(self->context, kiln_context_run) && fill_outputs(self, feeds, results, kiln_context_read)))
        Py_CLEAR(results);
    return results;
}

static PyObject *run_arrays(PyObject *object, PyObject *feeds) {
    const ContextObject *self = (ContextObject *)object;
    int count = (int)PyTuple_Size(self->inputs), viewed = 0;
    if (!PyDict_Check(feeds) || PyDict_Size(feeds) != count)
        Py_RETURN_NONE;
    for (; viewed < count; viewed++) {
        PyObject *input = PyTuple_GetItem(self->inputs, viewed);
        PyObject *array = PyDict_GetItem(feeds, PyTuple_GetItem(input, 0));
        if (!array || !view_input(self, array, PyTuple_GetItem(input, 1), &self->views[viewed]))
            break;
    }
    PyObject *results = viewed == count ? run_viewed(self, feeds, count) : Py_NewRef(Py_None);
    while (viewed > 0)
        PyBuffer_Release(&self->views[--viewed]);
    return results;
}

// ---- The library's calls ----

static PyObject *set(PyObject *self, PyObject *arguments) {
    const char *name, *value;
    if (!PyArg_ParseTuple(arguments, "ss", &name, &value))
        return NULL;
    return none_or_raise(kiln_context_set(handle(self), name, value));
}

static PyObject *set_shape(PyObject *self, PyObject *arguments) {
    const char *name;
    Shape shape;
    if (!PyArg_ParseTuple(arguments, "sO&", &name, parse_shape, &shape))
        return NULL;
    return none_or_raise(kiln_context_set_shape(handle(self), name, shape.rank, shape.sizes));
}

static PyObject *get_shape(PyObject *self, PyObject *arguments) {
    const char *name;
    Shape shape;
    if (!PyArg_ParseTuple(arguments, "si", &name, &shape.rank) ||
        !succeeded(kiln_context_get_shape(handle(self), name, shape.sizes)))
        return NULL;
    return shape_to_tuple(shape.rank, shape.sizes);
}

static PyObject *attach_buffer(PyObject *self, PyObject *arguments, Attach attach) {
    const char *name;
    void *data;
    Py_ssize_t size;
    int on_device;
    if (!PyArg_ParseTuple(arguments, "sO&np", &name, parse_address, &data, &size, &on_device))
        return NULL;
    kiln_status status;
    UNLOCKED(status =
                 attach(handle(self), name, data, (size_t)size, on_device ? KILN_MEMORY_DEVICE : KILN_MEMORY_HOST));
    return none_or_raise(status);
}

static PyObject *bind_buffer(PyObject *self, PyObject *arguments) {
    return attach_buffer(self, arguments, kiln_context_bind);
}

static PyObject *read_output(PyObject *self, PyObject *arguments) {
    return attach_buffer(self, arguments, kiln_context_read);
}

static PyObject *unbind(PyObject *self, PyObject *arguments) {
    const char *name;
    return PyArg_ParseTuple(arguments, "s", &name) ? none_or_raise(kiln_context_unbind(handle(self), name)) : NULL;
}

static PyObject *run(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return wait_for(handle(self), kiln_context_run) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *synchronize(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return wait_for(handle(self), kiln_context_synchronize) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *enqueue(PyObject *self, PyObject *arguments) {
    void *stream;
    if (!PyArg_ParseTuple(arguments, "O&", parse_address, &stream))
        return NULL;
    kiln_status status;
    UNLOCKED(status = kiln_context_enqueue(handle(self), stream));
    return none_or_raise(status);
}

static PyObject *cancel(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    kiln_context_cancel(handle(self));
    Py_RETURN_NONE;
}

// ---- Lifetime ----

static void context_dealloc(PyObject *object) {
    ContextObject *self = (ContextObject *)object;
    UNLOCKED(kiln_context_destroy(self->context));
    PyMem_Free(self->views);
    Py_XDECREF(self->dtype_attribute);
    Py_DECREF(self->make_array);
    Py_DECREF(self->outputs);
    Py_DECREF(self->inputs);
    Py_DECREF(self->engine);
    free_object(object);
}

static PyObject *context_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *engine, *inputs, *outputs, *make_array;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O", engine_class, &engine, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs,
                          &make_array))
        return NULL;
    ContextObject *self = (ContextObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->engine = Py_NewRef(engine);
    self->inputs = Py_NewRef(inputs);
    self->outputs = Py_NewRef(outputs);
    self->make_array = Py_NewRef(make_array);
    self->dtype_attribute = PyUnicode_InternFromString("dtype");
    self->views = PyMem_Calloc((size_t)PyTuple_Size(inputs), sizeof *self->views);
    if (!self->views || !self->dtype_attribute) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    kiln_status status;
    UNLOCKED(status = kiln_context_create(engine_of(self), &self->context));
    if (!succeeded(status))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"run_arrays", run_arrays, METH_O},     {"set", set, METH_VARARGS},
    {"set_shape", set_shape, METH_VARARGS}, {"get_shape", get_shape, METH_VARARGS},
    {"bind", bind_buffer, METH_VARARGS},    {"unbind", unbind, METH_VARARGS},
    {"read", read_output, METH_VARARGS},    {"run", run, METH_NOARGS},
    {"enqueue", enqueue, METH_VARARGS},     {"synchronize", synchronize, METH_NOARGS},
    {"cancel", cancel, METH_NOARGS},        {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, context_new}, {Py_tp_dealloc, context_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec context_spec = {"kilnrt._native.Context", sizeof(ContextObject), 0, Py_TPFLAGS_DEFAULT, slots};
