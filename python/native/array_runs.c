// Whole runs on arrays, in one call from Python each.
#include "context.h"

#include <string.h>

bool slots_create(ContextObject *self) {
    const kiln_engine *engine = ((EngineObject *)self->engine)->engine;
    self->n_inputs = kiln_engine_input_count(engine);
    int count = self->n_inputs + kiln_engine_output_count(engine);
    if (!(self->slots = PyMem_Calloc((size_t)count, sizeof *self->slots)))
        return PyErr_NoMemory();
    self->n_slots = count;
    for (int i = 0; i < count; i++) {
        Slot *slot = &self->slots[i];
        Tensor *tensor = &slot->tensor;
        tensor->info =
            i < self->n_inputs ? kiln_engine_input(engine, i) : kiln_engine_output(engine, i - self->n_inputs);
        PyObject *row = PyTuple_GetItem(self->tensors, i);
        int is_input_too;
        if (!row || !PyArg_ParseTuple(row, "OUO(bb)p", &tensor->description, &tensor->name, &tensor->dtype,
                                      &tensor->type_code, &tensor->bits, &is_input_too))
            return false;
        slot->is_input_too = is_input_too;
    }
    return true;
}

void slots_release_given(ContextObject *self) {
    for (int i = 0; i < self->n_slots; i++)
        view_release(&self->slots[i].given);
}

static void release_bound(ContextObject *self) {
    for (int i = 0; i < self->n_slots; i++)
        view_release(&self->slots[i].bound);
}

void slots_destroy(ContextObject *self) {
    slots_release_given(self);
    release_bound(self);
    PyMem_Free(self->slots);
}

// ---- Taking the caller's arrays ----

static bool is_dict_of(PyObject *arrays, const Slot *first, const Slot *end) {
    if (!PyDict_CheckExact(arrays))
        return false;
    Py_ssize_t known = 0;
    for (const Slot *slot = first; slot < end; slot++)
        known += PyDict_GetItem(arrays, slot->tensor.name) != NULL;
    return known == PyDict_Size(arrays);
}

// Views the inputs or the outputs in `arrays`, a mapping or None, as the bound arrays or as those of one run.
static bool take_side(ContextObject *self, PyObject *arrays, bool are_outputs, bool are_bound, void *stream) {
    if (arrays == Py_None)
        return true;
    Slot *first = self->slots + (are_outputs ? self->n_inputs : 0);
    const Slot *end = self->slots + (are_outputs ? self->n_slots : self->n_inputs);
    PyObject *dict = is_dict_of(arrays, first, end) ? Py_NewRef(arrays)
                                                    : PyObject_CallMethod(self->adapter, "as_dict", "sO",
                                                                          are_outputs ? "output" : "input", arrays);
    const Viewer viewer = {self->adapter, self->gpu, stream};
    const Role role = are_outputs ? ROLE_OUTPUT : are_bound ? ROLE_BOUND_INPUT : ROLE_INPUT;
    bool is_taken = dict;
    for (Slot *slot = first; is_taken && slot < end; slot++) {
        PyObject *array = PyDict_GetItem(dict, slot->tensor.name);
        if (array && slot->is_input_too)
            is_taken = PyErr_Format(error_class, "output \"%U\" is also an input, so it cannot be given a buffer",
                                    slot->tensor.name);
        else if (array)
            is_taken = view_take(are_bound ? &slot->bound : &slot->given, &viewer, &slot->tensor, array, role);
    }
    Py_XDECREF(dict);
    return is_taken;
}

static bool take(ContextObject *self, PyObject *inputs, PyObject *outputs, bool are_bound, void *stream) {
    return take_side(self, inputs, false, are_bound, stream) && take_side(self, outputs, true, are_bound, stream);
}

// NULL if the slot has no array.
static const View *view_of(const Slot *slot) {
    return slot->given.array ? &slot->given : slot->bound.array ? &slot->bound : NULL;
}

// ---- Handing them to the library ----

static kiln_memory memory_of(const View *view) { return view->on_device ? KILN_MEMORY_DEVICE : KILN_MEMORY_HOST; }

static bool attach(const ContextObject *self, const Slot *slot) {
    const View *view = view_of(slot);
    return succeeded(
        kiln_context_bind(self->context, slot->tensor.info->name, view->data, view->size, memory_of(view)));
}

static bool attach_inputs(const ContextObject *self, bool *any_on_device) {
    for (const Slot *slot = self->slots; slot < self->slots + self->n_inputs; slot++) {
        const View *view = view_of(slot);
        if (!view)
            return PyErr_Format(error_class, "input \"%U\" is missing", slot->tensor.name);
        if (!succeeded(
                kiln_context_set_shape(self->context, slot->tensor.info->name, view->shape.rank, view->shape.sizes)) ||
            !attach(self, slot))
            return false;
        *any_on_device |= view->on_device;
    }
    return true;
}

static bool read_shape(const ContextObject *self, const Slot *slot, Shape *shape) {
    shape->rank = slot->tensor.info->rank;
    return succeeded(kiln_context_get_shape(self->context, slot->tensor.info->name, shape->sizes));
}

static bool read_shape_before_run(const ContextObject *self, const Slot *slot, Shape *shape) {
    if (self->n_inputs)
        return read_shape(self, slot, shape);
    // Without an input to bind, the library would give the last run's sizes.
    shape->rank = slot->tensor.info->rank;
    for (int axis = 0; axis < shape->rank; axis++)
        shape->sizes[axis] = slot->tensor.info->shape[axis];
    return true;
}

static bool depends_on_data(const Shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->sizes[axis] < 0)
            return true;
    return false;
}

static bool require_shape(const ContextObject *self, const Slot *slot, const Shape *needed) {
    const Shape *given = &view_of(slot)->shape;
    if (given->rank == needed->rank && !memcmp(given->sizes, needed->sizes, (size_t)given->rank * sizeof(int64_t)))
        return true;
    Py_XDECREF(PyObject_CallMethod(self->adapter, "refuse_shape", "ONN", slot->tensor.name,
                                   shape_to_tuple(given->rank, given->sizes),
                                   shape_to_tuple(needed->rank, needed->sizes)));
    return false;
}

static bool make_output(const ContextObject *self, Slot *slot, const Shape *shape, bool on_device) {
    PyObject *sizes = shape_to_tuple(shape->rank, shape->sizes);
    PyObject *make = PyTuple_GetItem(self->makers, on_device);
    PyObject *array = sizes ? PyObject_CallFunctionObjArgs(make, sizes, slot->tensor.dtype, NULL) : NULL;
    bool is_made =
        array && view_take(&slot->given, &(Viewer){self->adapter, self->gpu}, &slot->tensor, array, ROLE_OUTPUT);
    Py_XDECREF(array);
    Py_XDECREF(sizes);
    return is_made;
}

// Makes an array for each output that has none, unless only the run will tell its size.
static bool attach_outputs(const ContextObject *self, bool on_device) {
    for (Slot *slot = self->slots + self->n_inputs; slot < self->slots + self->n_slots; slot++) {
        if (slot->is_input_too)
            continue;
        Shape shape;
        if (!read_shape_before_run(self, slot, &shape))
            return false;
        bool is_attached;
        if (view_of(slot))
            is_attached = require_shape(self, slot, &shape) && attach(self, slot);
        else if (depends_on_data(&shape))
            is_attached = succeeded(kiln_context_unbind(self->context, slot->tensor.info->name));
        else
            is_attached = make_output(self, slot, &shape, on_device) && attach(self, slot);
        if (!is_attached)
            return false;
    }
    return true;
}

// ---- The calls ----

static bool read_output(const ContextObject *self, Slot *slot, bool on_device) {
    Shape shape;
    if (!read_shape(self, slot, &shape) || !make_output(self, slot, &shape, on_device))
        return false;
    const View *view = &slot->given;
    kiln_status status;
    UNLOCKED(status =
                 kiln_context_read(self->context, slot->tensor.info->name, view->data, view->size, memory_of(view)));
    return succeeded(status);
}

static PyObject *collect_results(const ContextObject *self, bool on_device) {
    PyObject *results = PyDict_New();
    for (Slot *slot = self->slots + self->n_inputs; results && slot < self->slots + self->n_slots; slot++)
        if ((!view_of(slot) && !read_output(self, slot, on_device)) ||
            PyDict_SetItem(results, slot->tensor.name, view_of(slot)->array) < 0)
            Py_CLEAR(results);
    return results;
}

PyObject *bind_arrays(PyObject *object, PyObject *arguments) {
    ContextObject *self = (ContextObject *)object;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(arguments, "OO", &inputs, &outputs))
        return NULL;
    release_bound(self);
    if (take(self, inputs, outputs, true, NULL))
        Py_RETURN_NONE;
    release_bound(self);
    return NULL;
}

PyObject *run_arrays(PyObject *object, PyObject *arguments) {
    ContextObject *self = (ContextObject *)object;
    PyObject *inputs, *outputs, *results = NULL;
    if (!PyArg_ParseTuple(arguments, "OO", &inputs, &outputs))
        return NULL;
    slots_release_given(self);
    // The arrays are made ready on the default stream, which a run follows.
    bool on_device = false;
    if (take(self, inputs, outputs, false, NULL) && attach_inputs(self, &on_device) &&
        attach_outputs(self, on_device) && wait_for(self->context, kiln_context_run))
        results = collect_results(self, on_device);
    slots_release_given(self);
    return results;
}

static bool require_outputs(const ContextObject *self) {
    for (const Slot *slot = self->slots + self->n_inputs; slot < self->slots + self->n_slots; slot++)
        if (!view_of(slot) && !slot->is_input_too)
            return PyErr_Format(error_class, "enqueue needs a buffer for output \"%U\"", slot->tensor.name);
    return true;
}

// The views stay until the next call, since a converted input has no other owner.
PyObject *enqueue_arrays(PyObject *object, PyObject *arguments) {
    ContextObject *self = (ContextObject *)object;
    PyObject *inputs, *outputs;
    void *stream;
    if (!PyArg_ParseTuple(arguments, "OOO&", &inputs, &outputs, parse_address, &stream))
        return NULL;
    slots_release_given(self);
    bool on_device = false;
    if (!take(self, inputs, outputs, false, stream) || !require_outputs(self) || !attach_inputs(self, &on_device) ||
        !attach_outputs(self, on_device))
        return NULL;
    kiln_status status;
    UNLOCKED(status = kiln_context_enqueue(self->context, stream));
    return none_or_raise(status);
}
