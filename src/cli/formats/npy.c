#include "cli/formats/npy.h"

#include "cli/console.h"
#include "cli/formats/zip.h"

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_SIZE = sizeof MAGIC - 1, VERSION_SIZE = 2, HEADER_ALIGNMENT = 64, LARGEST_HEADER = 1 << 14 };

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

static HostShape read_shape(const char *at, const char *origin) {
    HostShape shape = {0};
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
    const HostShape *shape = &tensor->shape;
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

typedef struct {
    Tensor tensor; // without its data
    const char *text;
    size_t size; // of all that comes before the elements
} NpyHeader;

static NpyHeader read_header(Bytes file, const char *origin) {
    if (!is_npy(file))
        die("%s is not a NumPy array", origin);
    const char *bytes = file.data;
    size_t start = MAGIC_SIZE + VERSION_SIZE, text_size = 0;
    size_t length_size = file.size > start && bytes[MAGIC_SIZE] == 1 ? 2 : 4;
    if (file.size >= start + length_size)
        memcpy(&text_size, bytes + start, length_size);
    size_t size = start + length_size + text_size;
    if (size > LARGEST_HEADER)
        die("%s is damaged: its header claims %zu bytes, and the limit is %d", origin, size, LARGEST_HEADER);
    if (file.size < size)
        die("%s is truncated", origin);
    const char *text = copy_text(bytes + size - text_size, bytes + size);
    Tensor tensor = {.origin = origin, .shape = read_shape(header_value(text, "shape", origin), origin)};
    read_type(&tensor, header_value(text, "descr", origin));
    return (NpyHeader){tensor, text, size};
}

Tensor read_npy(Bytes file, const char *origin) {
    NpyHeader header = read_header(file, origin);
    Tensor tensor = header.tensor;
    const uint8_t *elements = (const uint8_t *)file.data + header.size;
    size_t size = tensor_size(&tensor);
    if (file.size - header.size < size)
        die("%s is truncated: shape %s needs %zu bytes, and it has %zu", origin, host_shape_text(tensor.shape), size,
            file.size - header.size);
    bool big_endian = *header_value(header.text, "descr", origin) == '>';
    bool column_major = starts_with(header_value(header.text, "fortran_order", origin), "True");
    tensor.data = (void *)elements;
    if (!column_major && !big_endian)
        return tensor;
    tensor.data = arena_alloc_raw(command_arena, size);
    if (column_major)
        copy_from_column_major(&tensor, elements);
    else
        memcpy(tensor.data, elements, size);
    if (big_endian)
        swap_bytes(&tensor);
    return tensor;
}

// The header says how much there is to unpack.
static Tensor read_entry(const ZipEntry *entry, const char *origin) {
    NpyHeader header = read_header(unpack_entry(entry, LARGEST_HEADER), origin);
    size_t size = header.size + tensor_size(&header.tensor);
    if (entry->size > size)
        die("%s is damaged: %zu bytes follow its array", origin, entry->size - size);
    return read_npy(unpack_entry(entry, size), origin);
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
        Tensor tensor = read_entry(&entries.items[i], formatted("%s (%s)", path, name));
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
    VEC(NewZipEntry) entries = {0};
    for (int i = 0; i < tensors.count; i++) {
        const Tensor *tensor = &tensors.items[i];
        PUSH(entries,
             ((NewZipEntry){
                 formatted("%s.npy", tensor->name), make_header(tensor), {tensor->data, tensor_size(tensor)}}));
    }
    bool single = ends_with(path, ".npy");
    if (single && entries.count != 1)
        die("%s can hold one output, and there are %d; name an .npz file", path, entries.count);
    write_file(path, single ? (Pieces){(Bytes[]){entries.items->head, entries.items->body}, 2}
                            : zip_pieces(entries.items, entries.count));
}
