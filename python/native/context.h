// The class Context. context.c has the library's calls one by one, and array_runs.c whole runs on arrays.
#pragma once

#include "views.h"

typedef struct {
    Tensor tensor;
    bool is_input_too; // an output that has the name of an input, and so cannot be bound
    View given;        // the array of the present run
    View bound;        // the array of the runs that give none
} Slot;

typedef struct {
    PyObject ob_base;
    kiln_context *context;
    PyObject *engine, *adapter;
    PyObject *tensors; // what the slots borrow from
    PyObject *makers;  // of a new array on the host, and on the GPU
    int gpu;           // or -1
    int n_inputs, n_slots;
    Slot *slots; // the inputs, then the outputs
} ContextObject;

// Calls `wait` without the GIL, and so that Ctrl-C cancels it.
bool wait_for(kiln_context *context, kiln_status (*wait)(kiln_context *));

// Even if this fails, `slots_destroy` follows.
bool slots_create(ContextObject *self);
void slots_destroy(ContextObject *self);
void slots_release_given(ContextObject *self);

PyObject *bind_arrays(PyObject *object, PyObject *arguments);
PyObject *run_arrays(PyObject *object, PyObject *arguments);
PyObject *enqueue_arrays(PyObject *object, PyObject *arguments);
