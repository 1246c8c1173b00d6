// Tensors, attributes and nodes, between the public structures and those of the ONNX reader.
#include "network/network.h"

#include "base/onnx_fields.h"

#include <limits.h>

static size_t packed_size(const kiln_tensor *tensor, const char *name) {
    if (!dtype_is_valid(tensor->dtype))
        fail(KILN_INVALID_ARGUMENT, "constant \"%s\": %d is not an element type", name, (int)tensor->dtype);
    if (tensor->rank < 0 || tensor->rank > KILN_MAX_RANK || (tensor->rank && !tensor->shape))
        fail(KILN_INVALID_ARGUMENT, "constant \"%s\" needs a shape with a rank of at most %d", name, KILN_MAX_RANK);
    int64_t bits = tensor->dtype == KILN_BOOL ? CHAR_BIT : dtype_bits(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bits, tensor->shape[axis], &bits))
            fail(KILN_INVALID_ARGUMENT, "constant \"%s\" has a negative size, or its sizes overflow", name);
    return ((size_t)bits + CHAR_BIT - 1) / CHAR_BIT;
}

OnnxTensor *tensor_from_public(Arena *arena, const kiln_tensor *tensor, kiln_ownership ownership) {
    const char *name = tensor->name ? tensor->name : "";
    const size_t size = packed_size(tensor, name);
    if (tensor->size != size || (size && !tensor->data))
        fail(KILN_INVALID_ARGUMENT, "constant \"%s\" has %zu bytes of data, but its type and shape need %zu", name,
             tensor->data ? tensor->size : 0, size);
    Message header = message_create(arena);
    for (int axis = 0; axis < tensor->rank; axis++)
        message_put_int(&header, FIELD_TENSOR_DIMS, tensor->shape[axis]);
    message_put_int(&header, FIELD_TENSOR_TYPE, tensor->dtype);
    OnnxTensor *result = NEW(arena, OnnxTensor);
    *result = (OnnxTensor){"", {header.text.data, header.text.size}, .raw = {tensor->data, size}};
    if (size && ownership != KILN_BORROW)
        result->raw.data = arena_copy(arena, tensor->data, size);
    return result;
}

static const void *pack(Arena *arena, const uint8_t *elements, int64_t count, int bits, size_t size) {
    uint8_t *packed = arena_alloc(arena, size + 1, 1);
    for (int64_t i = 0; i < count; i++) {
        const unsigned window = (elements[i] & ((1U << bits) - 1)) << (i * bits % CHAR_BIT);
        packed[i * bits / CHAR_BIT] |= (uint8_t)window;
        packed[i * bits / CHAR_BIT + 1] |= (uint8_t)(window >> CHAR_BIT);
    }
    return packed;
}

const kiln_tensor *tensor_to_public(kiln_network *network, OnnxTensor *tensor, const char *name) {
    onnx_decode_tensor(&network->operators.tensors, tensor);
    kiln_tensor result = {name, tensor->dtype, tensor->dims.count, tensor->dims.items, tensor->data};
    result.size = packed_size(&result, name);
    int64_t count = 1;
    for (int axis = 0; axis < result.rank; axis++)
        count *= result.shape[axis];
    if (result.dtype != KILN_BOOL && dtype_bits(result.dtype) < CHAR_BIT && !tensor->is_packed)
        result.data = pack(network->arena, result.data, count, dtype_bits(result.dtype), result.size);
    return arena_copy(network->arena, &result, sizeof result);
}

static Bytes copy_bytes(Arena *arena, const void *data, size_t size) {
    return (Bytes){size ? arena_copy(arena, data, size) : "", size};
}

OnnxAttribute attribute_from_public(Arena *arena, const kiln_attribute *attribute) {
    const kiln_attribute_kind kind = attribute->kind;
    const bool is_counted = kind == KILN_ATTRIBUTE_STRING || kind >= KILN_ATTRIBUTE_FLOATS;
    const int64_t count = is_counted ? attribute->count : 1;
    if (count < 0 || count > ONNX_MAX_ENTRIES || (count && !attribute->data))
        fail(KILN_INVALID_ARGUMENT, "attribute \"%s\" has no data, or a count outside 0 to %d", attribute->name,
             ONNX_MAX_ENTRIES);
    OnnxAttribute result = {arena_format(arena, "%s", attribute->name), .kind = kind};
    switch (kind) {
    case KILN_ATTRIBUTE_FLOAT: result.f = *(const float *)attribute->data; break;
    case KILN_ATTRIBUTE_INT: result.i = *(const int64_t *)attribute->data; break;
    case KILN_ATTRIBUTE_STRING: result.s = copy_bytes(arena, attribute->data, (size_t)count); break;
    case KILN_ATTRIBUTE_TENSOR: result.tensor = tensor_from_public(arena, attribute->data, KILN_COPY); break;
    case KILN_ATTRIBUTE_GRAPH: break;
    case KILN_ATTRIBUTE_FLOATS:
        for (int i = 0; i < count; i++)
            VEC_PUSH(arena, &result.floats, ((const float *)attribute->data)[i]);
        break;
    case KILN_ATTRIBUTE_INTS:
        for (int i = 0; i < count; i++)
            VEC_PUSH(arena, &result.ints, ((const int64_t *)attribute->data)[i]);
        break;
    case KILN_ATTRIBUTE_STRINGS:
        for (int i = 0; i < count; i++) {
            const char *item = ((const char *const *)attribute->data)[i];
            if (!item)
                fail(KILN_INVALID_ARGUMENT, "item %d of attribute \"%s\" is NULL", i, attribute->name);
            VEC_PUSH(arena, &result.strings, copy_bytes(arena, item, strlen(item)));
        }
        break;
    default: fail(KILN_INVALID_ARGUMENT, "attribute \"%s\" has the unknown kind %d", attribute->name, (int)kind);
    }
    return result;
}

static const char *terminated(Arena *arena, Bytes bytes) {
    return bytes.size ? memcpy(arena_alloc(arena, bytes.size + 1, 1), bytes.data, bytes.size) : "";
}

static kiln_attribute attribute_to_public(kiln_network *network, const OnnxAttribute *a, const kiln_graph *body) {
    const kiln_attribute_kind kind = (kiln_attribute_kind)a->kind;
    switch (a->kind) {
    case ATTRIBUTE_FLOAT: return (kiln_attribute){a->name, kind, 1, &a->f};
    case ATTRIBUTE_INT: return (kiln_attribute){a->name, kind, 1, &a->i};
    case ATTRIBUTE_STRING: return (kiln_attribute){a->name, kind, (int64_t)a->s.size, terminated(network->arena, a->s)};
    case ATTRIBUTE_TENSOR:
        return (kiln_attribute){a->name, kind, 1, a->tensor ? tensor_to_public(network, a->tensor, a->name) : NULL};
    case ATTRIBUTE_GRAPH: return (kiln_attribute){a->name, kind, 1, body};
    case ATTRIBUTE_FLOATS: return (kiln_attribute){a->name, kind, a->floats.count, a->floats.items};
    case ATTRIBUTE_INTS: return (kiln_attribute){a->name, kind, a->ints.count, a->ints.items};
    case ATTRIBUTE_STRINGS: {
        const char **items = NEW_ARRAY(network->arena, const char *, a->strings.count);
        for (int i = 0; i < a->strings.count; i++)
            items[i] = terminated(network->arena, a->strings.items[i]);
        return (kiln_attribute){a->name, kind, a->strings.count, items};
    }
    default: return (kiln_attribute){a->name, kind, 1, NULL};
    }
}

const kiln_node_spec *node_to_public(kiln_node *node) {
    kiln_network *network = node->graph->network;
    const OnnxNode *onnx = &node->onnx;
    const char **names = NEW_ARRAY(network->arena, const char *, node->outputs.count);
    for (int i = 0; i < node->outputs.count; i++)
        names[i] = node->outputs.items[i] ? node->outputs.items[i]->name : "";
    VEC(kiln_attribute) attributes = {0};
    for (int i = 0; i < onnx->attributes.count; i++) {
        const kiln_attribute attribute = attribute_to_public(network, &onnx->attributes.items[i], node->bodies[i]);
        if (attribute.data || !attribute.count)
            VEC_PUSH(network->arena, &attributes, attribute);
    }
    const kiln_node_spec spec = {.op_type = onnx->op_type,
                                 .domain = onnx->domain,
                                 .opset = onnx->opset,
                                 .name = onnx->name,
                                 .input_count = node->inputs.count,
                                 .inputs = node->inputs.items,
                                 .output_count = node->outputs.count,
                                 .output_names = names,
                                 .attribute_count = attributes.count,
                                 .attributes = attributes.items};
    return arena_copy(network->arena, &spec, sizeof spec);
}
