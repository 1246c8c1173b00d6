#include "views.h"

#include "dlpack.h"

static PyObject *dtype_attribute, *exchange_attribute, *adapter_methods[3];

bool views_initialize(void) {
    return (dtype_attribute = PyUnicode_InternFromString("dtype")) &&
           (exchange_attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__")) &&
           (adapter_methods[ROLE_INPUT] = PyUnicode_InternFromString("input")) &&
           (adapter_methods[ROLE_BOUND_INPUT] = PyUnicode_InternFromString("bound_input")) &&
           (adapter_methods[ROLE_OUTPUT] = PyUnicode_InternFromString("output"));
}

// Takes a dense NumPy array of the tensor's type.
static bool take_numpy(View *view, const Tensor *tensor, PyObject *array, Role role) {
    PyObject *dtype = PyObject_GetAttr(array, dtype_attribute);
    Py_XDECREF(dtype);
    Py_buffer *buffer = &view->buffer;
    if (dtype != tensor->dtype ||
        PyObject_GetBuffer(array, buffer, PyBUF_C_CONTIGUOUS | (role == ROLE_OUTPUT ? PyBUF_WRITABLE : 0)) < 0)
        return false;
    if (buffer->ndim > KILN_MAX_RANK || (uintptr_t)buffer->buf % (size_t)buffer->itemsize) {
        PyBuffer_Release(buffer);
        return false;
    }
    view->data = buffer->buf;
    view->on_device = false;
    view->shape.rank = buffer->ndim;
    for (int axis = 0; axis < buffer->ndim; axis++)
        view->shape.sizes[axis] = buffer->shape[axis];
    return true;
}

// The table lives as long as the process.
static const DlpackExchange *exchange_of(PyObject *array) {
    PyObject *capsule = PyObject_GetAttr((PyObject *)Py_TYPE(array), exchange_attribute);
    const DlpackExchange *exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    return exchange && exchange->major_version == 1 && exchange->describe ? exchange : NULL;
}

// Whether the run can use the memory without waiting for another stream.
static bool is_ready(const DlpackExchange *exchange, const DlpackTensor *found, const Viewer *viewer) {
    void *stream;
    return found->device_type == DLPACK_CPU ||
           (found->device_type == DLPACK_CUDA && found->device_id == viewer->gpu &&
            exchange->current_stream(DLPACK_CUDA, viewer->gpu, &stream) == 0 && stream == viewer->stream);
}

// Takes a dense array of the tensor's type through DLPack's C functions, which PyTorch has.
static bool take_exchanged(View *view, const Viewer *viewer, const Tensor *tensor, PyObject *array) {
    const DlpackExchange *exchange = exchange_of(array);
    DlpackTensor found;
    if (!exchange || exchange->describe(array, &found) != 0 || found.type_code != tensor->type_code ||
        found.bits != tensor->bits || found.lanes != 1 || found.rank > KILN_MAX_RANK || !dlpack_is_dense(&found))
        return false;
    view->data = (void *)((uintptr_t)found.data + found.byte_offset);
    view->on_device = found.device_type == DLPACK_CUDA;
    view->shape.rank = found.rank;
    for (int axis = 0; axis < found.rank; axis++)
        view->shape.sizes[axis] = found.shape[axis];
    return is_ready(exchange, &found, viewer);
}

static bool take_adapted(View *view, const Viewer *viewer, const Tensor *tensor, PyObject *array, Role role) {
    PyObject *stream = PyLong_FromVoidPtr(viewer->stream);
    if (!stream)
        return false;
    view->owner =
        PyObject_CallMethodObjArgs(viewer->adapter, adapter_methods[role], array, tensor->description, stream, NULL);
    Py_DECREF(stream);
    PyObject *unused;
    int on_device = false;
    if (view->owner && !PyArg_ParseTuple(view->owner, "O&O&OpO", parse_address, &view->data, parse_shape, &view->shape,
                                         &unused, &on_device, &unused))
        Py_CLEAR(view->owner);
    view->on_device = on_device;
    return view->owner;
}

bool view_take(View *view, const Viewer *viewer, const Tensor *tensor, PyObject *array, Role role) {
    Py_INCREF(array);
    if (!(PyObject_CheckBuffer(array) ? take_numpy(view, tensor, array, role)
                                      : take_exchanged(view, viewer, tensor, array))) {
        PyErr_Clear();
        if (!take_adapted(view, viewer, tensor, array, role)) {
            Py_DECREF(array);
            return false;
        }
    }
    view->array = array;
    view->size = kiln_dtype_size(tensor->info->dtype);
    for (int axis = 0; axis < view->shape.rank; axis++)
        view->size *= (size_t)view->shape.sizes[axis];
    return true;
}

void view_release(View *view) {
    PyBuffer_Release(&view->buffer);
    Py_CLEAR(view->owner);
    Py_CLEAR(view->array);
}
