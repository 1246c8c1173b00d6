// Finds a tensor's data: raw in the file, in a typed list, in an external file, or sparse.
#include "base/onnx_fields.h"
#include "base/protobuf.h"
#include "onnx/advice.h"
#include "onnx/proto.h"

#include <limits.h>

enum { ONNX_STRING = 8, ONNX_COMPLEX64 = 14, ONNX_COMPLEX128 = 15 };

// Where a tensor says that its data is.
typedef struct {
    Bytes raw, location, offset, length;
    bool external;
} Storage;

DType onnx_dtype(int64_t code, const char *what) {
    if (code == ONNX_STRING)
        fail(KILN_UNSUPPORTED, "%s has the type string, which is not supported. " TEXT_ADVICE, what);
    if (code == ONNX_COMPLEX64 || code == ONNX_COMPLEX128)
        fail(KILN_UNSUPPORTED, "%s has a complex type, which Kiln does not support", what);
    if (!dtype_is_valid(code))
        fail(KILN_BAD_MODEL, "%s has the unknown element type %lld", what, (long long)code);
    return (DType)code;
}

static _Noreturn void fail_tensor(const OnnxTensor *tensor, const char *cause) {
    fail(KILN_BAD_MODEL, "tensor \"%s\": %s", tensor->name, cause);
}

static void read_dims(Arena *arena, const Field *field, OnnxTensor *tensor) {
    for (Wire wire = field_list(field, WIRE_VARINT); wire.at != wire.end;) {
        if (tensor->dims.count == KILN_MAX_RANK)
            fail(KILN_UNSUPPORTED, "tensor \"%s\" has a rank above %d, which is Kiln's limit", tensor->name,
                 KILN_MAX_RANK);
        VEC_PUSH(arena, &tensor->dims, (int64_t)wire_word(&wire, WIRE_VARINT));
    }
}

static size_t count_elements(const OnnxTensor *tensor) {
    const int64_t most = INT64_MAX / 64; // so that a count of bits cannot overflow
    int64_t count = 1;
    for (int i = 0; i < tensor->dims.count; i++) {
        if (tensor->dims.items[i] < 0)
            fail_tensor(tensor, "a size is negative");
        if (__builtin_mul_overflow(count, tensor->dims.items[i], &count) || count > most)
            fail_tensor(tensor, "its sizes overflow");
    }
    return (size_t)count;
}

static bool bytes_are(Bytes bytes, const char *text) {
    return bytes.size == strlen(text) && memcmp(bytes.data, text, bytes.size) == 0;
}

static void read_external_entry(Bytes message, Storage *storage) {
    Bytes key = {0}, value = {0};
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == FIELD_ENTRY_KEY)
            key = field_bytes(&field);
        else if (field.number == FIELD_ENTRY_VALUE)
            value = field_bytes(&field);
    }
    if (bytes_are(key, "location"))
        storage->location = value;
    else if (bytes_are(key, "offset"))
        storage->offset = value;
    else if (bytes_are(key, "length"))
        storage->length = value;
}

static size_t parse_decimal(const OnnxTensor *tensor, Bytes text) {
    size_t value = 0;
    for (size_t i = 0; i < text.size; i++) {
        char digit = ((const char *)text.data)[i];
        if (digit < '0' || digit > '9' || __builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, digit - '0', &value))
            fail_tensor(tensor, "the offset or length of its external data is not a valid number");
    }
    return value;
}

static const Bytes *open_file(const TensorReader *reader, const OnnxTensor *tensor, const Storage *storage) {
    Bytes name = storage->location;
    if (name.size == 0 || name.size >= PATH_MAX || memchr(name.data, 0, name.size))
        fail_tensor(tensor, "its external data has no valid location");
    char location[PATH_MAX] = {0};
    memcpy(location, name.data, name.size);
    Bytes *file = table_get_string(reader->files, location);
    if (!file) {
        if (!reader->source->open_external)
            fail(KILN_BAD_MODEL, "tensor \"%s\" is in the external file \"%s\": give the model by its path",
                 tensor->name, location);
        Bytes opened = reader->source->open_external(reader->source->argument, location);
        file = arena_copy(reader->arena, &opened, sizeof opened);
        table_put_string(reader->files, location, file);
    }
    return file;
}

static Bytes external_bytes(const TensorReader *reader, const OnnxTensor *tensor, const Storage *storage, size_t size) {
    const Bytes *file = open_file(reader, tensor, storage);
    size_t offset = parse_decimal(tensor, storage->offset), length = parse_decimal(tensor, storage->length);
    if (length == 0)
        length = size;
    if (offset > file->size || length > file->size - offset)
        fail(KILN_BAD_MODEL,
             "tensor \"%s\" needs %zu bytes at offset %zu of \"%.*s\", which has only %zu; the file is truncated or "
             "belongs to another model",
             tensor->name, length, offset, (int)storage->location.size, (const char *)storage->location.data,
             file->size);
    return (Bytes){(const char *)file->data + offset, length};
}

static WireType list_encoding(uint32_t field_number) {
    return field_number == FIELD_TENSOR_FLOATS    ? WIRE_FIXED32
           : field_number == FIELD_TENSOR_DOUBLES ? WIRE_FIXED64
                                                  : WIRE_VARINT;
}

static uint32_t list_field(DType dtype) {
    switch (dtype) {
    case KILN_FLOAT32: return FIELD_TENSOR_FLOATS;
    case KILN_FLOAT64: return FIELD_TENSOR_DOUBLES;
    case KILN_INT64: return FIELD_TENSOR_INT64S;
    case KILN_UINT32:
    case KILN_UINT64: return FIELD_TENSOR_UINT64S;
    default: return FIELD_TENSOR_INT32S;
    }
}

// The low bytes of each item of the typed list, which should come to `size` bytes.
static Bytes list_bytes(Arena *arena, const OnnxTensor *tensor, size_t size) {
    uint32_t number = list_field(tensor->dtype);
    WireType encoding = list_encoding(number);
    size_t item_size = (size_t)dtype_size(tensor->dtype), filled = 0;
    if (size / item_size > tensor->message.size)
        fail_tensor(tensor, "it holds fewer values than its shape needs");
    char *data = NULL;
    Field field;
    FOR_EACH_FIELD(field, tensor->message) {
        if (field.number != number)
            continue;
        if (encoding != WIRE_VARINT && field.bytes.size == size)
            return field.bytes;
        if (!data)
            data = arena_alloc_raw(arena, size);
        for (Wire wire = field_list(&field, encoding); wire.at != wire.end; filled += item_size) {
            uint64_t word = wire_word(&wire, encoding);
            if (filled == size)
                fail_tensor(tensor, "it holds more values than its shape needs");
            memcpy(data + filled, &word, item_size);
        }
    }
    return (Bytes){data, filled};
}

// Elements are packed from the lowest bit of each byte up.
static const uint8_t *unpack_bits(Arena *arena, const uint8_t *packed, size_t count, int bits) {
    uint8_t *data = arena_alloc_raw(arena, count);
    for (size_t i = 0; i < count; i++) {
        size_t at = i * (size_t)bits / CHAR_BIT;
        int shift = (int)(i * (size_t)bits % CHAR_BIT);
        unsigned window = packed[at] | (shift + bits > CHAR_BIT ? (unsigned)packed[at + 1] << CHAR_BIT : 0);
        data[i] = (uint8_t)((window >> shift) & ((1U << bits) - 1));
    }
    return data;
}

static const uint8_t *zeros_and_ones(Arena *arena, const uint8_t *bytes, size_t count) {
    uint8_t *data = arena_alloc_raw(arena, count);
    for (size_t i = 0; i < count; i++)
        data[i] = bytes[i] != 0;
    return data;
}

static Storage read_header(Arena *arena, OnnxTensor *tensor) {
    Storage storage = {tensor->raw};
    int64_t code = 0;
    Field field;
    FOR_EACH_FIELD(field, tensor->message) {
        switch (field.number) {
        case FIELD_TENSOR_DIMS: read_dims(arena, &field, tensor); break;
        case FIELD_TENSOR_TYPE: code = field_int(&field); break;
        case FIELD_TENSOR_RAW: storage.raw = field_bytes(&field); break;
        case FIELD_TENSOR_EXTERNAL: read_external_entry(field_bytes(&field), &storage); break;
        case FIELD_TENSOR_LOCATION: storage.external = field_int(&field) == 1; break;
        default: break;
        }
    }
    tensor->dtype =
        dtype_is_valid(code) ? (DType)code : onnx_dtype(code, arena_format(arena, "tensor \"%s\"", tensor->name));
    return storage;
}

void onnx_open_external_data(const TensorReader *reader, const OnnxTensor *tensor) {
    if (tensor->sparse)
        return;
    OnnxTensor header = {tensor->name, tensor->message};
    const Storage storage = read_header(reader->arena, &header);
    if (storage.external && count_elements(&header))
        open_file(reader, tensor, &storage);
}

// The tensor's bytes, and the bits that each element has there.
static Bytes stored_bytes(const TensorReader *reader, const OnnxTensor *tensor, const Storage *storage, int *bits) {
    bool listed = !storage->external && storage->raw.size == 0;
    *bits = tensor->dtype == KILN_BOOL ? CHAR_BIT : dtype_bits(tensor->dtype);
    if (listed && *bits < CHAR_BIT && CHAR_BIT % *bits != 0) // a list has a 6-bit value in each item
        *bits = CHAR_BIT;
    size_t size = (count_elements(tensor) * (size_t)*bits + CHAR_BIT - 1) / CHAR_BIT;
    Bytes bytes = storage->external ? external_bytes(reader, tensor, storage, size)
                  : listed          ? list_bytes(reader->arena, tensor, size)
                                    : storage->raw;
    if (bytes.size != size)
        fail(KILN_BAD_MODEL, "tensor \"%s\" has %zu bytes of data, but its type and shape need %zu", tensor->name,
             bytes.size, size);
    return bytes;
}

Bytes onnx_raw_data(const TensorReader *reader, OnnxTensor *tensor) {
    const Storage storage = read_header(reader->arena, tensor);
    if (!count_elements(tensor))
        return (Bytes){0};
    int bits;
    const Bytes bytes = stored_bytes(reader, tensor, &storage, &bits);
    return tensor->dtype == KILN_BOOL || bits == dtype_bits(tensor->dtype) ? bytes : (Bytes){0};
}

static void decode_dense(const TensorReader *reader, OnnxTensor *tensor, bool may_stay_packed) {
    enum { LEAST_PACKED_ELEMENTS = 1 << 12 };
    Storage storage = read_header(reader->arena, tensor);
    size_t count = count_elements(tensor);
    if (count == 0) {
        tensor->data = arena_alloc(reader->arena, 1, 1);
        return;
    }
    int bits;
    const Bytes bytes = stored_bytes(reader, tensor, &storage, &bits);
    tensor->is_packed = may_stay_packed && (tensor->dtype == KILN_INT4 || tensor->dtype == KILN_UINT4) &&
                        count >= LEAST_PACKED_ELEMENTS && count % 2 == 0;
    tensor->data = bits < CHAR_BIT && !tensor->is_packed ? unpack_bits(reader->arena, bytes.data, count, bits)
                   : tensor->dtype == KILN_BOOL          ? zeros_and_ones(reader->arena, bytes.data, count)
                                                         : bytes.data;
}

// A sparse tensor's indices are positions, or else rows of coordinates.
static size_t sparse_position(const OnnxTensor *tensor, const OnnxTensor *indices, size_t item, size_t count) {
    int width = indices->dims.count == 1 ? 1 : tensor->dims.count;
    int64_t position = 0;
    for (int axis = 0; axis < width; axis++) {
        int64_t index, size = indices->dims.count == 1 ? (int64_t)count : tensor->dims.items[axis];
        memcpy(&index, (const char *)indices->data + (item * (size_t)width + (size_t)axis) * sizeof index,
               sizeof index);
        if (index < 0 || index >= size)
            fail_tensor(tensor, "a sparse index is out of range");
        position = position * size + index;
    }
    return (size_t)position;
}

static void decode_sparse(const TensorReader *reader, OnnxTensor *tensor) {
    OnnxTensor values = {tensor->name}, indices = {tensor->name};
    Field field;
    FOR_EACH_FIELD(field, tensor->message) {
        if (field.number == FIELD_SPARSE_VALUES)
            values.message = field_bytes(&field);
        else if (field.number == FIELD_SPARSE_INDICES)
            indices.message = field_bytes(&field);
        else if (field.number == FIELD_SPARSE_DIMS)
            read_dims(reader->arena, &field, tensor);
    }
    decode_dense(reader, &values, false);
    size_t count = count_elements(tensor), given = count_elements(&values), size = (size_t)dtype_size(values.dtype);
    if (count * size > ONNX_MAX_SPARSE_BYTES)
        fail(KILN_UNSUPPORTED, "sparse tensor \"%s\" takes %zu bytes when dense; Kiln's limit is %d", tensor->name,
             count * size, ONNX_MAX_SPARSE_BYTES);
    if (given > 0) {
        decode_dense(reader, &indices, false);
        size_t width = indices.dims.count == 1 ? 1 : (size_t)tensor->dims.count;
        if (indices.dtype != KILN_INT64 || count_elements(&indices) != given * width)
            fail_tensor(tensor, "its sparse indices do not match its values");
    }
    char *data = arena_alloc(reader->arena, count + 1, size);
    for (size_t i = 0; i < given; i++)
        memcpy(data + sparse_position(tensor, &indices, i, count) * size, (const char *)values.data + i * size, size);
    tensor->dtype = values.dtype;
    tensor->data = data;
}

void onnx_decode_tensor(const TensorReader *reader, OnnxTensor *tensor) {
    if (tensor->data)
        return;
    tensor->dims.count = 0;
    if (tensor->sparse)
        decode_sparse(reader, tensor);
    else
        decode_dense(reader, tensor, true);
}
