// DLPack capsules, in the unversioned form that every array library reads and writes.
#include "dlpack.h"

#include <stdlib.h>

static const char CAPSULE_NAME[] = "dltensor";

// DLManagedTensor.
typedef struct ManagedTensor {
    DlpackTensor tensor;
    void *owner;
    void (*deleter)(struct ManagedTensor *);
} ManagedTensor;

bool dlpack_is_dense(const DlpackTensor *tensor) {
    bool dense = true;
    int64_t elements = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        dense &= !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == elements;
        elements *= tensor->shape[axis];
    }
    return dense || elements == 0;
}

// The capsule is not consumed, so it goes on owning the tensor.
PyObject *dlpack_read(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const DlpackTensor *tensor = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    if (!tensor)
        return NULL;
    unsigned long long address = (uintptr_t)tensor->data + tensor->byte_offset;
    return Py_BuildValue("KN(ii)N", address, shape_to_tuple(tensor->rank, tensor->shape), tensor->type_code,
                         tensor->bits * tensor->lanes, PyBool_FromLong(dlpack_is_dense(tensor)));
}

typedef struct {
    ManagedTensor managed;
    Shape shape;
    int64_t strides[KILN_MAX_RANK];
} Export;

// The consumer may call this from any thread, even while Python shuts down.
static void delete_export(ManagedTensor *tensor) {
    if (Py_IsInitialized()) {
        PyGILState_STATE lock = PyGILState_Ensure();
        Py_DECREF((PyObject *)tensor->owner);
        PyGILState_Release(lock);
    }
    free(tensor);
}

static void delete_unless_consumed(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, CAPSULE_NAME))
        delete_export(PyCapsule_GetPointer(capsule, CAPSULE_NAME));
}

PyObject *dlpack_wrap(PyObject *Py_UNUSED(module), PyObject *arguments) {
    DlpackTensor tensor = {.lanes = 1};
    Shape shape;
    PyObject *owner;
    if (!PyArg_ParseTuple(arguments, "OO&O&(bb)(ii)", &owner, parse_address, &tensor.data, parse_shape, &shape,
                          &tensor.type_code, &tensor.bits, &tensor.device_type, &tensor.device_id))
        return NULL;
    Export *export = malloc(sizeof *export);
    if (!export)
        return PyErr_NoMemory();
    tensor.rank = shape.rank;
    tensor.shape = export->shape.sizes;
    tensor.strides = export->strides;
    *export = (Export){{tensor, Py_NewRef(owner), delete_export}, shape};
    int64_t elements = 1;
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        export->strides[axis] = elements;
        elements *= shape.sizes[axis];
    }
    PyObject *capsule = PyCapsule_New(export, CAPSULE_NAME, delete_unless_consumed);
    if (!capsule)
        delete_export(&export->managed);
    return capsule;
}
