// The class Context: its lifetime, and the library's calls one by one.
#include "context.h"

#include <kiln/state.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

static kiln_context *handle(PyObject *self) { return ((ContextObject *)self)->context; }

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

bool wait_for(kiln_context *context, kiln_status (*wait)(kiln_context *)) {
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

typedef kiln_status (*Attach)(kiln_context *, const char *name, void *data, size_t size, kiln_memory);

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

static PyObject *read_state(PyObject *self, PyObject *arguments) {
    return attach_buffer(self, arguments, kiln_context_read_state);
}

static PyObject *write_state(PyObject *self, PyObject *arguments) {
    const char *name;
    Shape shape;
    void *data;
    Py_ssize_t size;
    int on_device;
    if (!PyArg_ParseTuple(arguments, "sO&O&np", &name, parse_shape, &shape, parse_address, &data, &size, &on_device))
        return NULL;
    kiln_status status;
    UNLOCKED(status = kiln_context_write_state(handle(self), name, shape.rank, shape.sizes, data, (size_t)size,
                                               on_device ? KILN_MEMORY_DEVICE : KILN_MEMORY_HOST));
    return none_or_raise(status);
}

static PyObject *reset_state(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return none_or_raise(kiln_context_reset_state(handle(self)));
}

static PyObject *unbind(PyObject *self, PyObject *arguments) {
    const char *name;
    return PyArg_ParseTuple(arguments, "s", &name) ? none_or_raise(kiln_context_unbind(handle(self), name)) : NULL;
}

static PyObject *run(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return wait_for(handle(self), kiln_context_run) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *synchronize(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    if (!wait_for(handle(self), kiln_context_synchronize))
        return NULL;
    slots_release_given((ContextObject *)self);
    Py_RETURN_NONE;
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
    slots_destroy(self);
    Py_DECREF(self->makers);
    Py_DECREF(self->tensors);
    Py_DECREF(self->adapter);
    Py_DECREF(self->engine);
    free_object(object);
}

static PyObject *context_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *engine, *adapter, *tensors, *makers;
    int gpu;
    if (!PyArg_ParseTuple(arguments, "O!iOO!O!", engine_class, &engine, &gpu, &adapter, &PyTuple_Type, &tensors,
                          &PyTuple_Type, &makers))
        return NULL;
    ContextObject *self = (ContextObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->engine = Py_NewRef(engine);
    self->gpu = gpu;
    self->adapter = Py_NewRef(adapter);
    self->tensors = Py_NewRef(tensors);
    self->makers = Py_NewRef(makers);
    kiln_status status;
    UNLOCKED(status = kiln_context_create(((EngineObject *)engine)->engine, &self->context));
    if (!succeeded(status) || !slots_create(self))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"bind_arrays", bind_arrays, METH_VARARGS},
    {"run_arrays", run_arrays, METH_VARARGS},
    {"enqueue_arrays", enqueue_arrays, METH_VARARGS},
    {"set", set, METH_VARARGS},
    {"set_shape", set_shape, METH_VARARGS},
    {"get_shape", get_shape, METH_VARARGS},
    {"bind", bind_buffer, METH_VARARGS},
    {"unbind", unbind, METH_VARARGS},
    {"read", read_output, METH_VARARGS},
    {"read_state", read_state, METH_VARARGS},
    {"write_state", write_state, METH_VARARGS},
    {"reset_state", reset_state, METH_NOARGS},
    {"run", run, METH_NOARGS},
    {"enqueue", enqueue, METH_VARARGS},
    {"synchronize", synchronize, METH_NOARGS},
    {"cancel", cancel, METH_NOARGS},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, context_new}, {Py_tp_dealloc, context_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec context_spec = {"kilnrt._native.Context", sizeof(ContextObject), 0, Py_TPFLAGS_DEFAULT, slots};
