// Where the caller's arrays lie in memory. The usual ones are read here, in a fraction of a microsecond; those that
// need a conversion, a wait or an error message go through kilnrt._arrays.Adapter.
#pragma once

#include "native.h"

// An input or output of the engine. The Python objects are borrowed.
typedef struct {
    const kiln_tensor_info *info;
    PyObject *description; // its TensorInfo
    PyObject *name, *dtype;
    uint8_t type_code, bits; // DLPack's; 0 bits if it has no such type
} Tensor;

typedef struct {
    PyObject *array; // NULL if the view is empty
    PyObject *owner; // what else keeps the memory alive
    Py_buffer buffer;
    void *data;
    size_t size;
    bool on_device;
    Shape shape;
} View;

// An input of one run may be converted into a copy, but one that is bound has to be read where it lies.
typedef enum { ROLE_INPUT, ROLE_BOUND_INPUT, ROLE_OUTPUT } Role;

typedef struct {
    PyObject *adapter;
    int gpu;      // the engine's, or -1
    void *stream; // on which the array has to be ready
} Viewer;

bool views_initialize(void);
// Fills an empty view, or raises and leaves it empty.
bool view_take(View *view, const Viewer *viewer, const Tensor *tensor, PyObject *array, Role role);
void view_release(View *view);
