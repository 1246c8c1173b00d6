#include "cli/formats/tensor_proto.h"

#include "base/onnx_fields.h"
#include "base/protobuf.h"
#include "cli/console.h"

typedef struct {
    kiln_dtype dtype;
    VEC(uint64_t) sizes, values;
    Bytes raw;
} TensorFields;

static void read_fields(Bytes file, TensorFields *fields) {
    Field field;
    FOR_EACH_FIELD(field, file) {
        uint32_t number = field.number;
        WireType type = number == FIELD_TENSOR_FLOATS    ? WIRE_FIXED32
                        : number == FIELD_TENSOR_DOUBLES ? WIRE_FIXED64
                                                         : WIRE_VARINT;
        if (number == FIELD_TENSOR_TYPE)
            fields->dtype = (kiln_dtype)field_int(&field);
        else if (number == FIELD_TENSOR_RAW)
            fields->raw = field_bytes(&field);
        else if (number == FIELD_TENSOR_DIMS || type != WIRE_VARINT || number == FIELD_TENSOR_INT32S ||
                 number == FIELD_TENSOR_INT64S || number == FIELD_TENSOR_UINT64S)
            for (Wire list = field_list(&field, type); list.at < list.end;)
                PUSH(*(number == FIELD_TENSOR_DIMS ? &fields->sizes : &fields->values), wire_word(&list, type));
    }
}

Tensor read_tensor_proto(Bytes file, const char *path) {
    TensorFields fields = {0};
    kiln_status status;
    CATCH(status, read_fields(file, &fields));
    bool is_damaged = kiln_status_code(status) == KILN_BAD_MODEL;
    if (is_damaged)
        kiln_status_free(status);
    else
        check(status);
    Tensor tensor = {.origin = path, .dtype = fields.dtype};
    tensor.element_size = kiln_dtype_size(tensor.dtype);
    if (is_damaged || !tensor.element_size || fields.sizes.count > KILN_MAX_RANK)
        die("%s is not an ONNX tensor, or is truncated", path);
    for (; tensor.shape.rank < fields.sizes.count; tensor.shape.rank++)
        tensor.shape.sizes[tensor.shape.rank] = (int64_t)fields.sizes.items[tensor.shape.rank];
    size_t size = tensor_size(&tensor),
           held = fields.raw.data ? fields.raw.size : (size_t)fields.values.count * tensor.element_size;
    if (held != size)
        die("%s holds %zu bytes, but %s of shape %s takes %zu", path, held, kiln_dtype_name(tensor.dtype),
            host_shape_text(tensor.shape), size);
    tensor.data = arena_alloc_raw(command_arena, size);
    if (fields.raw.data)
        memcpy(tensor.data, fields.raw.data, size);
    for (size_t i = 0; !fields.raw.data && i < (size_t)fields.values.count; i++)
        memcpy((char *)tensor.data + i * tensor.element_size, &fields.values.items[i], tensor.element_size);
    return tensor;
}
