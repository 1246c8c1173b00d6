// Encodes a network as an ONNX model. Field numbers are those of onnx.proto.
#include "network/network.h"

enum { MODEL_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, MODEL_METADATA = 14, MODEL_FUNCTION = 25 };
// The first field of an opset import is its domain, and that of a metadata entry its key.
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2 };

typedef struct {
    Arena *arena;
    Table *is_imported; // by domain
    NameList domains;   // that the nodes use, and the loaded model does not import
} Writer;

static void put_names(Message *message, uint32_t number, const NameList *names) {
    for (int i = 0; i < names->count; i++)
        message_put_string(message, number, names->items[i]);
}

static void put_tensor(Message *outer, uint32_t number, const OnnxTensor *tensor) {
    enum { SPARSE_VALUES = 1, NAME = 8, RAW_DATA = 9 };
    Message message = message_create(outer->text.arena);
    Field field;
    FOR_EACH_FIELD(field, tensor->message) {
        if (tensor->sparse && field.number == SPARSE_VALUES)
            put_tensor(&message, SPARSE_VALUES, &(OnnxTensor){tensor->name, field_bytes(&field)});
        else if (tensor->sparse || field.number != NAME)
            message_put_field(&message, &field);
    }
    if (!tensor->sparse)
        message_put_string(&message, NAME, tensor->name);
    if (tensor->raw.size)
        message_put_bytes(&message, RAW_DATA, tensor->raw);
    message_put_message(outer, number, &message);
}

static Message wrap(uint32_t number, const Message *inner) {
    Message message = message_create(inner->text.arena);
    message_put_message(&message, number, inner);
    return message;
}

static void put_type(Message *outer, uint32_t number, const OnnxType *type) {
    enum { TENSOR = 1, SEQUENCE = 4, OPTIONAL = 9, ELEMENT = 1, SHAPE = 2, DIM = 1, DIM_VALUE = 1, DIM_NAME = 2 };
    Arena *arena = outer->text.arena;
    Message shape = message_create(arena), message = message_create(arena);
    for (const OnnxDim *dim = type->dims.items; dim < type->dims.items + type->dims.count; dim++) {
        Message size = message_create(arena);
        if (dim->value >= 0)
            message_put_int(&size, DIM_VALUE, dim->value);
        else if (dim->name)
            message_put_string(&size, DIM_NAME, dim->name);
        message_put_message(&shape, DIM, &size);
    }
    message_put_int(&message, ELEMENT, type->element);
    if (type->has_shape)
        message_put_message(&message, SHAPE, &shape);
    message = wrap(TENSOR, &message);
    const uint32_t containers[] = {type->sequence ? SEQUENCE : 0, type->optional ? OPTIONAL : 0};
    for (int i = 0; i < COUNT(containers); i++)
        if (containers[i]) {
            message = wrap(ELEMENT, &message);
            message = wrap(containers[i], &message);
        }
    message_put_message(outer, number, &message);
}

static void put_declaration(Message *outer, uint32_t number, const OnnxDeclaration *declaration) {
    enum { NAME = 1, TYPE = 2 };
    Message message = message_create(outer->text.arena);
    message_put_string(&message, NAME, declaration->name);
    if (declaration->type.element || declaration->type.has_shape)
        put_type(&message, TYPE, &declaration->type);
    message_put_message(outer, number, &message);
}

static void put_graph(Writer *w, Message *outer, uint32_t number, const OnnxGraph *graph, const char *name);

static void put_attribute(Writer *w, Message *outer, uint32_t number, const OnnxAttribute *a) {
    enum { NAME = 1, F = 2, I = 3, S = 4, T = 5, G = 6, FLOATS = 7, INTS = 8, STRINGS = 9 };
    enum { TYPE = 14, KIND = 20, SPARSE = 22 };
    Message message = message_create(w->arena);
    message_put_string(&message, NAME, a->name);
    if (a->kind == ATTRIBUTE_FLOAT)
        message_put_float(&message, F, a->f);
    if (a->kind == ATTRIBUTE_INT)
        message_put_int(&message, I, a->i);
    if (a->kind == ATTRIBUTE_STRING)
        message_put_bytes(&message, S, a->s);
    if (a->tensor)
        put_tensor(&message, a->tensor->sparse ? SPARSE : T, a->tensor);
    if (a->graph)
        put_graph(w, &message, G, a->graph, a->name);
    if (a->type)
        put_type(&message, TYPE, a->type);
    for (int i = 0; i < a->floats.count; i++)
        message_put_float(&message, FLOATS, a->floats.items[i]);
    for (int i = 0; i < a->ints.count; i++)
        message_put_int(&message, INTS, a->ints.items[i]);
    for (int i = 0; i < a->strings.count; i++)
        message_put_bytes(&message, STRINGS, a->strings.items[i]);
    message_put_int(&message, KIND, a->kind);
    message_put_message(outer, number, &message);
}

static void put_node(Writer *w, Message *outer, uint32_t number, const OnnxNode *node) {
    enum { INPUT = 1, OUTPUT = 2, NAME = 3, OP_TYPE = 4, ATTRIBUTE = 5, DOMAIN = 7, OVERLOAD = 8 };
    Message message = message_create(w->arena);
    put_names(&message, INPUT, &node->inputs);
    put_names(&message, OUTPUT, &node->outputs);
    message_put_string(&message, NAME, node->name);
    message_put_string(&message, OP_TYPE, node->op_type);
    for (int i = 0; i < node->attributes.count; i++)
        put_attribute(w, &message, ATTRIBUTE, &node->attributes.items[i]);
    if (*node->domain)
        message_put_string(&message, DOMAIN, node->domain);
    if (*node->overload)
        message_put_string(&message, OVERLOAD, node->overload);
    if (*node->domain && !table_get_string(w->is_imported, node->domain)) {
        table_put_string(w->is_imported, node->domain, w);
        VEC_PUSH(w->arena, &w->domains, node->domain);
    }
    message_put_message(outer, number, &message);
}

static void put_graph(Writer *w, Message *outer, uint32_t number, const OnnxGraph *graph, const char *name) {
    enum { NODE = 1, NAME = 2, INITIALIZER = 5, INPUT = 11, OUTPUT = 12, SPARSE_INITIALIZER = 15 };
    Message message = message_create(w->arena);
    for (int i = 0; i < graph->nodes.count; i++)
        put_node(w, &message, NODE, graph->nodes.items[i]);
    message_put_string(&message, NAME, name);
    for (int i = 0; i < graph->initializers.count; i++) {
        const OnnxTensor *tensor = graph->initializers.items[i];
        put_tensor(&message, tensor->sparse ? SPARSE_INITIALIZER : INITIALIZER, tensor);
    }
    for (int i = 0; i < graph->inputs.count; i++)
        put_declaration(&message, INPUT, &graph->inputs.items[i]);
    for (int i = 0; i < graph->outputs.count; i++)
        put_declaration(&message, OUTPUT, &graph->outputs.items[i]);
    message_put_message(outer, number, &message);
}

static void put_opset(Message *outer, uint32_t number, const char *domain, int64_t version) {
    Message message = message_create(outer->text.arena);
    message_put_string(&message, ENTRY_KEY, domain);
    message_put_int(&message, ENTRY_VALUE, version);
    message_put_message(outer, number, &message);
}

static void put_function(Writer *w, Message *model, const OnnxFunction *function) {
    enum { NAME = 1, INPUT = 4, OUTPUT = 5, NODE = 7, OPSET = 9, DOMAIN = 10 };
    const OnnxGraph *body = &function->body;
    Message message = message_create(w->arena);
    message_put_string(&message, NAME, function->name);
    for (int i = 0; i < body->inputs.count; i++)
        message_put_string(&message, INPUT, body->inputs.items[i].name);
    for (int i = 0; i < body->outputs.count; i++)
        message_put_string(&message, OUTPUT, body->outputs.items[i].name);
    for (int i = 0; i < body->nodes.count; i++)
        put_node(w, &message, NODE, body->nodes.items[i]);
    put_opset(&message, OPSET, "", function->opset);
    message_put_string(&message, DOMAIN, function->domain);
    message_put_message(model, MODEL_FUNCTION, &message);
}

static Bytes entry_part(Bytes entry, uint32_t number) {
    Bytes part = {"", 0};
    Field field;
    FOR_EACH_FIELD(field, entry) {
        if (field.number == number)
            part = field_bytes(&field);
    }
    return part;
}

static bool entry_is(const Field *field, const char *key) {
    const Bytes own = entry_part(field_bytes(field), ENTRY_KEY);
    return own.size == strlen(key) && !memcmp(own.data, key, own.size);
}

Bytes model_metadata(Bytes model, const char *key) {
    Bytes value = {0};
    Field field;
    FOR_EACH_FIELD(field, model) {
        if (field.number == MODEL_METADATA && entry_is(&field, key))
            value = entry_part(field_bytes(&field), ENTRY_VALUE);
    }
    return value;
}

// Everything of the loaded model that the network has not replaced.
static void put_loaded_fields(Writer *w, Message *model, const kiln_network *network) {
    Field field;
    FOR_EACH_FIELD(field, network->files->source->model) {
        bool is_replaced = network->is_changed && (field.number == MODEL_VERSION || field.number == MODEL_GRAPH);
        for (int i = 0; field.number == MODEL_METADATA && i < network->metadata.count; i++)
            is_replaced |= entry_is(&field, network->metadata.items[i].name);
        if (field.number == MODEL_OPSET) {
            const Bytes domain = entry_part(field_bytes(&field), ENTRY_KEY);
            table_put(w->is_imported, domain.data, domain.size, w);
        }
        if (!is_replaced)
            message_put_field(model, &field);
    }
}

// The version of the format that came with the opset; but at least 10, which has overloads and 4-bit types.
static int64_t format_version(int64_t opset) { return opset <= 22 ? 10 : min_i64(opset - 12, 13); }

Message network_write(Arena *arena, kiln_network *network) {
    Writer w = {arena, table_create(arena)};
    Message model = message_create(arena);
    if (network->is_changed)
        message_put_int(&model, MODEL_VERSION, format_version(network->onnx.opset));
    put_loaded_fields(&w, &model, network);
    if (network->is_changed) {
        const OnnxModel onnx = network_export(arena, network);
        put_graph(&w, &model, MODEL_GRAPH, onnx.graph, "main");
        for (int i = 0; i < onnx.functions.count; i++)
            put_function(&w, &model, onnx.functions.items[i]);
    }
    if (!network->files->source->model.size)
        put_opset(&model, MODEL_OPSET, "", network->onnx.opset);
    for (int i = 0; i < w.domains.count; i++)
        put_opset(&model, MODEL_OPSET, w.domains.items[i], 1);
    for (int i = 0; i < network->metadata.count; i++) {
        Message entry = message_create(arena);
        message_put_string(&entry, ENTRY_KEY, network->metadata.items[i].name);
        message_put_string(&entry, ENTRY_VALUE, network->metadata.items[i].value);
        message_put_message(&model, MODEL_METADATA, &entry);
    }
    return model;
}
