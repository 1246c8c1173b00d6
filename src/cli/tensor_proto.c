#include "tensor_proto.h"

#include "console.h"

#include <string.h>

enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };
enum { DIMS = 1, DATA_TYPE = 2, FLOATS = 4, INT32S = 5, INT64S = 7, RAW_DATA = 9, DOUBLES = 10, UINT64S = 11 };

typedef struct {
    Bytes rest;
    const char *path;
} Reader;

typedef LIST(uint64_t) Numbers;

_Noreturn static void die_of_format(const char *path) { die("%s is not an ONNX tensor, or is truncated", path); }

static Bytes take(Reader *reader, uint64_t size) {
    if (size > reader->rest.size)
        die_of_format(reader->path);
    Bytes taken = {reader->rest.data, size};
    reader->rest = (Bytes){taken.data + size, reader->rest.size - size};
    return taken;
}

static uint64_t take_number(Reader *reader, int wire) {
    uint64_t number = 0;
    if (wire == WIRE_32_BITS || wire == WIRE_64_BITS) {
        Bytes bytes = take(reader, wire == WIRE_32_BITS ? 4 : 8);
        memcpy(&number, bytes.data, bytes.size);
        return number;
    }
    for (int shift = 0; wire == WIRE_VARINT && shift < 64; shift += 7) {
        uint8_t byte = *take(reader, 1).data;
        number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return number;
    }
    die_of_format(reader->path);
}

// A repeated field comes one number at a time, or packed.
static void take_numbers(Reader *reader, uint64_t field, int wire, Numbers *numbers) {
    if (wire != WIRE_BYTES) {
        PUSH(*numbers, take_number(reader, wire));
        return;
    }
    Reader packed = {take(reader, take_number(reader, WIRE_VARINT)), reader->path};
    while (packed.rest.size)
        PUSH(*numbers, take_number(&packed, field == FLOATS    ? WIRE_32_BITS
                                            : field == DOUBLES ? WIRE_64_BITS
                                                               : WIRE_VARINT));
}

Tensor read_tensor_proto(Bytes file, const char *path) {
    Reader reader = {file, path};
    Numbers sizes = {0}, values = {0};
    Bytes raw = {0};
    Tensor tensor = {.origin = path};
    while (reader.rest.size) {
        uint64_t tag = take_number(&reader, WIRE_VARINT), field = tag >> 3;
        int wire = (int)(tag & 7);
        if (field == DIMS) {
            take_numbers(&reader, field, wire, &sizes);
        } else if (field == FLOATS || field == INT32S || field == INT64S || field == DOUBLES || field == UINT64S) {
            take_numbers(&reader, field, wire, &values);
        } else if (wire == WIRE_BYTES) {
            Bytes bytes = take(&reader, take_number(&reader, WIRE_VARINT));
            raw = field == RAW_DATA ? bytes : raw;
        } else {
            uint64_t number = take_number(&reader, wire);
            tensor.dtype = field == DATA_TYPE ? (kiln_dtype)number : tensor.dtype;
        }
    }
    tensor.element_size = kiln_dtype_size(tensor.dtype);
    if (!tensor.element_size || sizes.count > KILN_MAX_RANK)
        die_of_format(path);
    for (; tensor.shape.rank < sizes.count; tensor.shape.rank++)
        tensor.shape.sizes[tensor.shape.rank] = (int64_t)sizes.items[tensor.shape.rank];
    size_t size = tensor_size(&tensor), held = raw.data ? raw.size : (size_t)values.count * tensor.element_size;
    if (held != size)
        die("%s holds %zu bytes, but %s of shape %s takes %zu", path, held, kiln_dtype_name(tensor.dtype),
            shape_text(tensor.shape), size);
    tensor.data = allocate(size, 1);
    if (raw.data)
        memcpy(tensor.data, raw.data, size);
    for (size_t i = 0; !raw.data && i < (size_t)values.count; i++)
        memcpy((char *)tensor.data + i * tensor.element_size, &values.items[i], tensor.element_size);
    return tensor;
}
