#include "npy.h"

#include "console.h"
#include "zip.h"

#include <stdlib.h>
#include <string.h>

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_SIZE = sizeof MAGIC - 1, VERSION_SIZE = 2, HEADER_ALIGNMENT = 64 };

static const struct {
    const char *code;
    kiln_dtype dtype;
} numpy_types[] = {
    {"b1", KILN_BOOL},  {"f2", KILN_FLOAT16}, {"f4", KILN_FLOAT32}, {"f8", KILN_FLOAT64},
    {"i1", KILN_INT8},  {"i2", KILN_INT16},   {"i4", KILN_INT32},   {"i8", KILN_INT64},
    {"u1", KILN_UINT8}, {"u2", KILN_UINT16},  {"u4", KILN_UINT32},  {"u8", KILN_UINT64},
};

bool is_npy(Bytes file) { return file.size >= MAGIC_SIZE && memcmp(file.data, MAGIC, MAGIC_SIZE) == 0; }

// What follows a key in the header, which is a Python dict.
static const char *header_value(const char *header, const char *key, const char *origin) {
    const char *at = strstr(header, key);
    if (!at)
        die("%s is damaged: its header has no %s", origin, key);
    at += strlen(key);
    return at + strspn(at, "'\": ");
}

static void read_type(Tensor *tensor, const char *description) {
    const char *code = description + strspn(description, "<>|=");
    code = copy_text(code, code + strcspn(code, "'\""));
    for (int i = 0; i < COUNT(numpy_types); i++)
        if (equal(code, numpy_types[i].code))
            tensor->dtype = numpy_types[i].dtype;
    // This is all that NumPy records of the types from ml_dtypes.
    bool is_opaque = equal(code, "V1") || equal(code, "V2") || equal(code, "f1");
    if (!tensor->dtype && !is_opaque)
        die("%s holds %s, not numbers of a type that Kiln takes", tensor->origin,
            *code == 'O'   ? "Python objects"
            : *code == '[' ? "records"
                           : formatted("NumPy's type %s", code));
    tensor->element_size = (size_t)(code[1] - '0');
}

static Shape read_shape(const char *at, const char *origin) {
    Shape shape = {0};
    for (at += strspn(at, "( "); *at != ')'; at += strspn(at, "L, ")) {
        char *end;
        long long size = strtoll(at, &end, 10);
        if (end == at || size < 0 || shape.rank == KILN_MAX_RANK)
            die("%s has a damaged shape, or more than %d dimensions", origin, KILN_MAX_RANK);
        shape.sizes[shape.rank++] = size;
        at = end;
    }
    return shape;
}

static void copy_from_column_major(const Tensor *tensor, const uint8_t *source) {
    const Shape *shape = &tensor->shape;
    size_t count = element_count(*shape), size = tensor->element_size;
    for (size_t i = 0; i < count; i++) {
        size_t rest = i, place = 0;
        for (int axis = 0; axis < shape->rank; axis++) {
            place = place * (size_t)shape->sizes[axis] + rest % (size_t)shape->sizes[axis];
            rest /= (size_t)shape->sizes[axis];
        }
        memcpy((uint8_t *)tensor->data + place * size, source + i * size, size);
    }
}

static void swap_bytes(const Tensor *tensor) {
    uint8_t *end = (uint8_t *)tensor->data + tensor_size(tensor);
    for (uint8_t *element = tensor->data; element < end; element += tensor->element_size)
        for (uint8_t *low = element, *high = element + tensor->element_size - 1; low < high; low++, high--) {
            uint8_t byte = *low;
            *low = *high;
            *high = byte;
        }
}

Tensor read_npy(Bytes file, const char *origin) {
    if (!is_npy(file))
        die("%s is not a NumPy array", origin);
    const uint8_t *bytes = file.data;
    size_t start = MAGIC_SIZE + VERSION_SIZE, header_size = 0;
    size_t length_size = file.size > start && bytes[MAGIC_SIZE] == 1 ? 2 : 4;
    if (file.size >= start + length_size)
        memcpy(&header_size, bytes + start, length_size);
    start += length_size + header_size;
    if (file.size < start)
        die("%s is truncated", origin);
    const uint8_t *elements = bytes + start;
    const char *header = copy_text((const char *)elements - header_size, (const char *)elements);
    const char *description = header_value(header, "descr", origin);

    Tensor tensor = {.origin = origin, .shape = read_shape(header_value(header, "shape", origin), origin)};
    read_type(&tensor, description);
    size_t size = tensor_size(&tensor);
    if (file.size - start < size)
        die("%s is truncated: shape %s needs %zu bytes, and it has %zu", origin, shape_text(tensor.shape), size,
            file.size - start);
    bool column_major = starts_with(header_value(header, "fortran_order", origin), "True");
    tensor.data = (void *)elements;
    if (!column_major && *description != '>')
        return tensor;
    tensor.data = arena_alloc_raw(command_arena, size);
    if (column_major)
        copy_from_column_major(&tensor, elements);
    else
        memcpy(tensor.data, elements, size);
    if (*description == '>')
        swap_bytes(&tensor);
    return tensor;
}

Tensors read_npz(Bytes file, const char *path) {
    if (!is_zip(file))
        die("%s is not an .npz file%s", path, is_npy(file) ? " but a single array; give it with --input" : "");
    ZipEntries entries = read_zip(file, path);
    Tensors tensors = {0};
    for (int i = 0; i < entries.count; i++) {
        const char *name = entries.items[i].name;
        if (ends_with(name, "/data.pkl"))
            die("%s was saved by PyTorch; save the arrays with numpy.savez", path);
        Tensor tensor = read_npy(entries.items[i].body, formatted("%s (%s)", path, name));
        tensor.name = ends_with(name, ".npy") ? copy_text(name, strrchr(name, '.')) : name;
        tensor.origin = path;
        PUSH(tensors, tensor);
    }
    return tensors;
}

static Bytes make_header(const Tensor *tensor) {
    const char *code = formatted("|V%zu", tensor->element_size), *sizes = "";
    for (int i = 0; i < COUNT(numpy_types); i++)
        if (numpy_types[i].dtype == tensor->dtype)
            code = formatted("<%s", numpy_types[i].code);
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        sizes = formatted("%s%lld, ", sizes, (long long)tensor->shape.sizes[axis]);
    const char *text = formatted("{'descr': '%s', 'fortran_order': False, 'shape': (%s)}", code, sizes);
    int prefix_size = MAGIC_SIZE + VERSION_SIZE + 2;
    int size = (prefix_size + (int)strlen(text)) / HEADER_ALIGNMENT * HEADER_ALIGNMENT + HEADER_ALIGNMENT;
    int length = size - prefix_size;
    const char *header = formatted("%s%c%c%c%c%-*s\n", MAGIC, 1, 0, length & 0xff, length >> 8, length - 1, text);
    return (Bytes){header, (size_t)size};
}

void write_tensors(const char *path, Tensors tensors) {
    ZipEntries entries = {0};
    for (int i = 0; i < tensors.count; i++) {
        const Tensor *tensor = &tensors.items[i];
        PUSH(entries,
             ((ZipEntry){formatted("%s.npy", tensor->name), make_header(tensor), {tensor->data, tensor_size(tensor)}}));
    }
    bool single = ends_with(path, ".npy");
    if (single && entries.count != 1)
        die("%s can hold one output, and there are %d; name an .npz file", path, entries.count);
    write_file(path, single ? (Pieces){(Bytes[]){entries.items->head, entries.items->body}, 2} : zip_pieces(entries));
}
