// What the files of the extension module kilnrt._native share. python/kilnrt/_native.pyi describes the module.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <kiln/precision.h>
#include <stdbool.h>

typedef struct {
    PyObject ob_base;
    kiln_engine *engine;
    PyObject *log; // the library may call it for as long as the engine lives
} EngineObject;

extern PyObject *error_class;
extern PyTypeObject *engine_class, *network_class, *options_class, *tensorrt_class;
extern PyType_Spec options_spec, engine_spec, context_spec, network_spec, generator_spec, tensorrt_spec;

// Runs a library call without the GIL.
#define UNLOCKED(statement)                          \
    do {                                             \
        PyThreadState *saved_ = PyEval_SaveThread(); \
        statement;                                   \
        PyEval_RestoreThread(saved_);                \
    } while (0)

// Frees `status`, and turns a failure into kilnrt.Error unless an exception is on its way already.
bool succeeded(kiln_status status);
PyObject *none_or_raise(kiln_status status);
// Names come from the model, so they need not be valid UTF-8.
PyObject *decode_text(const char *text);
void free_object(PyObject *object);

typedef struct {
    int rank;
    int64_t sizes[KILN_MAX_RANK];
} Shape;

// Converters for "O&".
int parse_address(PyObject *number, void *pointer);
int parse_shape(PyObject *tuple, void *result);
int parse_dtype(PyObject *text, void *result);
PyObject *shape_to_tuple(int rank, const int64_t *sizes);
PyObject *to_tuple(const void *items, int64_t count, PyObject *(*convert)(const void *items, int64_t index));
PyObject *text_item(const void *items, int64_t index);

// Memory for one call. `*scratch` starts as NULL, and the caller releases it. Both do nothing once an exception is set.
void *scratch_allocate(PyObject **scratch, Py_ssize_t count, size_t size);
// The items of a tuple, each converted to a pointer.
void *parse_pointers(PyObject **scratch, PyObject *tuple, int (*parse)(PyObject *, void *));

kiln_options *options_handle(PyObject *self);
// May leave an exception set instead of returning a failure.
kiln_status network_build(PyObject *self, const kiln_options *options, kiln_engine **engine);

// The tensors in a list of (name, type, shape, address, size, owner).
typedef struct {
    int count;
    kiln_tensor *tensors;
    Shape *shapes;
    PyObject *items;
} TensorList;

// The list is to be cleared even if this fails.
bool tensor_list_parse(PyObject *items, TensorList *list);
void tensor_list_clear(TensorList *list);

// A model, given as a path or as bytes. Its view is to be released.
typedef struct {
    const char *path; // NULL for bytes
    Py_buffer view;
} Source;

bool source_parse(PyObject *given, Source *source);

// Hands the message to the Python callable `log`.
void forward_log(void *log, kiln_log_level level, const char *message);
// Hands the bytes to the Python callable `write`.
int forward_bytes(void *write, const void *data, size_t size);

PyObject *dlpack_read(PyObject *module, PyObject *capsule);
PyObject *dlpack_wrap(PyObject *module, PyObject *arguments);
