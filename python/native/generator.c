// The class Generator.
#include "native.h"

#include <kiln/generate.h>

typedef struct {
    PyObject ob_base;
    kiln_generator *generator;
    PyObject *options; // their callbacks serve its builds
    int64_t *tokens;   // one for each prompt
    int count;
} GeneratorObject;

static kiln_generator *handle(PyObject *self) { return ((GeneratorObject *)self)->generator; }

static PyObject *set(PyObject *self, PyObject *arguments) {
    const char *name, *value;
    if (!PyArg_ParseTuple(arguments, "sz", &name, &value))
        return NULL;
    return none_or_raise(kiln_generator_set(handle(self), name, value));
}

static PyObject *start(PyObject *object, PyObject *prompts) {
    GeneratorObject *self = (GeneratorObject *)object;
    TensorList list;
    if (tensor_list_parse(prompts, &list)) {
        int64_t *tokens = PyMem_Realloc(self->tokens, (size_t)list.count * sizeof *tokens);
        kiln_status status = NULL;
        if (tokens) {
            self->tokens = tokens;
            self->count = list.count;
            UNLOCKED(status = kiln_generator_start(self->generator, list.count, list.tensors));
        } else {
            PyErr_NoMemory();
        }
        succeeded(status);
    }
    tensor_list_clear(&list);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *next(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    const GeneratorObject *self = (GeneratorObject *)object;
    kiln_status status;
    int unfinished;
    UNLOCKED(status = kiln_generator_next(self->generator, self->tokens, &unfinished));
    return succeeded(status) ? Py_BuildValue("Ni", shape_to_tuple(self->count, self->tokens), unfinished) : NULL;
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    const kiln_engine *engine = kiln_generator_engine(handle(self));
    const char *json;
    if (!engine)
        return Py_NewRef(Py_None);
    return succeeded(kiln_engine_describe(engine, &json)) ? decode_text(json) : NULL;
}

static bool create(PyObject *given, const kiln_options *options, kiln_generator **generator) {
    Source source;
    if (!source_parse(given, &source))
        return false;
    kiln_status status;
    UNLOCKED(status = source.path ? kiln_generator_create(source.path, options, generator)
                                  : kiln_generator_create_from_memory(source.view.buf, (size_t)source.view.len, options,
                                                                      generator));
    PyBuffer_Release(&source.view);
    return succeeded(status);
}

static void generator_dealloc(PyObject *object) {
    GeneratorObject *self = (GeneratorObject *)object;
    UNLOCKED(kiln_generator_destroy(self->generator));
    PyMem_Free(self->tokens);
    Py_DECREF(self->options);
    free_object(object);
}

static PyObject *generator_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *options, *source;
    if (!PyArg_ParseTuple(arguments, "O!O", options_class, &options, &source))
        return NULL;
    GeneratorObject *self = (GeneratorObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->options = Py_NewRef(options);
    if (!create(source, options_handle(options), &self->generator))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"set", set, METH_VARARGS},
    {"start", start, METH_O},
    {"next", next, METH_NOARGS},
    {"describe", describe, METH_NOARGS},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, generator_new}, {Py_tp_dealloc, generator_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec generator_spec = {"kilnrt._native.Generator", sizeof(GeneratorObject), 0, Py_TPFLAGS_DEFAULT, slots};
