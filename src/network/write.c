// Encodes a network as an ONNX model.
#include "network/network.h"

#include "base/onnx_fields.h"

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
    Message message = message_create(outer->text.arena);
    Field field;
    FOR_EACH_FIELD(field, tensor->message) {
        if (tensor->sparse && field.number == FIELD_SPARSE_VALUES)
            put_tensor(&message, FIELD_SPARSE_VALUES, &(OnnxTensor){tensor->name, field_bytes(&field)});
        else if (tensor->sparse || field.number != FIELD_TENSOR_NAME)
            message_put_field(&message, &field);
    }
    if (!tensor->sparse)
        message_put_string(&message, FIELD_TENSOR_NAME, tensor->name);
    if (tensor->raw.size)
        message_put_bytes(&message, FIELD_TENSOR_RAW, tensor->raw);
    message_put_message(outer, number, &message);
}

static Message wrap(uint32_t number, const Message *inner) {
    Message message = message_create(inner->text.arena);
    message_put_message(&message, number, inner);
    return message;
}

static void put_type(Message *outer, uint32_t number, const OnnxType *type) {
    Arena *arena = outer->text.arena;
    Message shape = message_create(arena), message = message_create(arena);
    for (const OnnxDim *dim = type->dims.items; dim < type->dims.items + type->dims.count; dim++) {
        Message size = message_create(arena);
        if (dim->value >= 0)
            message_put_int(&size, FIELD_DIM_VALUE, dim->value);
        else if (dim->name)
            message_put_string(&size, FIELD_DIM_NAME, dim->name);
        message_put_message(&shape, FIELD_SHAPE_DIM, &size);
    }
    message_put_int(&message, FIELD_CONTAINER_ELEMENT, type->element);
    if (type->has_shape)
        message_put_message(&message, FIELD_CONTAINER_SHAPE, &shape);
    message = wrap(FIELD_TYPE_TENSOR, &message);
    const uint32_t containers[] = {type->sequence ? FIELD_TYPE_SEQUENCE : 0, type->optional ? FIELD_TYPE_OPTIONAL : 0};
    for (int i = 0; i < COUNT(containers); i++)
        if (containers[i]) {
            message = wrap(FIELD_CONTAINER_ELEMENT, &message);
            message = wrap(containers[i], &message);
        }
    message_put_message(outer, number, &message);
}

static void put_declaration(Message *outer, uint32_t number, const OnnxDeclaration *declaration) {
    Message message = message_create(outer->text.arena);
    message_put_string(&message, FIELD_DECLARATION_NAME, declaration->name);
    if (declaration->type.element || declaration->type.has_shape)
        put_type(&message, FIELD_DECLARATION_TYPE, &declaration->type);
    message_put_message(outer, number, &message);
}

static void put_graph(Writer *w, Message *outer, uint32_t number, const OnnxGraph *graph, const char *name);

static void put_attribute(Writer *w, Message *outer, uint32_t number, const OnnxAttribute *a) {
    Message message = message_create(w->arena);
    message_put_string(&message, FIELD_ATTRIBUTE_NAME, a->name);
    if (a->kind == ATTRIBUTE_FLOAT)
        message_put_float(&message, FIELD_ATTRIBUTE_FLOAT, a->f);
    if (a->kind == ATTRIBUTE_INT)
        message_put_int(&message, FIELD_ATTRIBUTE_INT, a->i);
    if (a->kind == ATTRIBUTE_STRING)
        message_put_bytes(&message, FIELD_ATTRIBUTE_STRING, a->s);
    if (a->tensor)
        put_tensor(&message, a->tensor->sparse ? FIELD_ATTRIBUTE_SPARSE : FIELD_ATTRIBUTE_TENSOR, a->tensor);
    if (a->graph)
        put_graph(w, &message, FIELD_ATTRIBUTE_GRAPH, a->graph, a->name);
    if (a->type)
        put_type(&message, FIELD_ATTRIBUTE_TYPE, a->type);
    for (int i = 0; i < a->floats.count; i++)
        message_put_float(&message, FIELD_ATTRIBUTE_FLOATS, a->floats.items[i]);
    for (int i = 0; i < a->ints.count; i++)
        message_put_int(&message, FIELD_ATTRIBUTE_INTS, a->ints.items[i]);
    for (int i = 0; i < a->strings.count; i++)
        message_put_bytes(&message, FIELD_ATTRIBUTE_STRINGS, a->strings.items[i]);
    message_put_int(&message, FIELD_ATTRIBUTE_KIND, a->kind);
    message_put_message(outer, number, &message);
}

static void put_node(Writer *w, Message *outer, uint32_t number, const OnnxNode *node) {
    Message message = message_create(w->arena);
    put_names(&message, FIELD_NODE_INPUT, &node->inputs);
    put_names(&message, FIELD_NODE_OUTPUT, &node->outputs);
    message_put_string(&message, FIELD_NODE_NAME, node->name);
    message_put_string(&message, FIELD_NODE_OP_TYPE, node->op_type);
    for (int i = 0; i < node->attributes.count; i++)
        put_attribute(w, &message, FIELD_NODE_ATTRIBUTE, &node->attributes.items[i]);
    if (*node->domain)
        message_put_string(&message, FIELD_NODE_DOMAIN, node->domain);
    if (*node->overload)
        message_put_string(&message, FIELD_NODE_OVERLOAD, node->overload);
    if (*node->domain && !table_get_string(w->is_imported, node->domain)) {
        table_put_string(w->is_imported, node->domain, w);
        VEC_PUSH(w->arena, &w->domains, node->domain);
    }
    message_put_message(outer, number, &message);
}

static void put_graph(Writer *w, Message *outer, uint32_t number, const OnnxGraph *graph, const char *name) {
    Message message = message_create(w->arena);
    for (int i = 0; i < graph->nodes.count; i++)
        put_node(w, &message, FIELD_GRAPH_NODE, graph->nodes.items[i]);
    message_put_string(&message, FIELD_GRAPH_NAME, name);
    for (int i = 0; i < graph->initializers.count; i++) {
        const OnnxTensor *tensor = graph->initializers.items[i];
        put_tensor(&message, tensor->sparse ? FIELD_GRAPH_SPARSE_INITIALIZER : FIELD_GRAPH_INITIALIZER, tensor);
    }
    for (int i = 0; i < graph->inputs.count; i++)
        put_declaration(&message, FIELD_GRAPH_INPUT, &graph->inputs.items[i]);
    for (int i = 0; i < graph->outputs.count; i++)
        put_declaration(&message, FIELD_GRAPH_OUTPUT, &graph->outputs.items[i]);
    message_put_message(outer, number, &message);
}

static void put_opset(Message *outer, uint32_t number, const char *domain, int64_t version) {
    Message message = message_create(outer->text.arena);
    message_put_string(&message, FIELD_OPSET_DOMAIN, domain);
    message_put_int(&message, FIELD_OPSET_VERSION, version);
    message_put_message(outer, number, &message);
}

static void put_function(Writer *w, Message *model, const OnnxFunction *function) {
    const OnnxGraph *body = &function->body;
    Message message = message_create(w->arena);
    message_put_string(&message, FIELD_FUNCTION_NAME, function->name);
    for (int i = 0; i < body->inputs.count; i++)
        message_put_string(&message, FIELD_FUNCTION_INPUT, body->inputs.items[i].name);
    for (int i = 0; i < body->outputs.count; i++)
        message_put_string(&message, FIELD_FUNCTION_OUTPUT, body->outputs.items[i].name);
    for (int i = 0; i < body->nodes.count; i++)
        put_node(w, &message, FIELD_FUNCTION_NODE, body->nodes.items[i]);
    put_opset(&message, FIELD_FUNCTION_OPSET, "", function->opset);
    message_put_string(&message, FIELD_FUNCTION_DOMAIN, function->domain);
    message_put_message(model, FIELD_MODEL_FUNCTION, &message);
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
    const Bytes own = entry_part(field_bytes(field), FIELD_ENTRY_KEY);
    return own.size == strlen(key) && !memcmp(own.data, key, own.size);
}

Bytes model_metadata(Bytes model, const char *key) {
    Bytes value = {0};
    Field field;
    FOR_EACH_FIELD(field, model) {
        if (field.number == FIELD_MODEL_METADATA && entry_is(&field, key))
            value = entry_part(field_bytes(&field), FIELD_ENTRY_VALUE);
    }
    return value;
}

// Everything of the loaded model that the network has not replaced.
static void put_loaded_fields(Writer *w, Message *model, const kiln_network *network) {
    Field field;
    FOR_EACH_FIELD(field, network->files->source->model) {
        bool is_replaced =
            network->is_changed && (field.number == FIELD_MODEL_VERSION || field.number == FIELD_MODEL_GRAPH);
        for (int i = 0; field.number == FIELD_MODEL_METADATA && i < network->metadata.count; i++)
            is_replaced |= entry_is(&field, network->metadata.items[i].name);
        if (field.number == FIELD_MODEL_OPSET) {
            const Bytes domain = entry_part(field_bytes(&field), FIELD_OPSET_DOMAIN);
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
        message_put_int(&model, FIELD_MODEL_VERSION, format_version(network->onnx.opset));
    put_loaded_fields(&w, &model, network);
    if (network->is_changed) {
        const OnnxModel onnx = network_export(arena, network);
        put_graph(&w, &model, FIELD_MODEL_GRAPH, onnx.graph, "main");
        for (int i = 0; i < onnx.functions.count; i++)
            put_function(&w, &model, onnx.functions.items[i]);
    }
    if (!network->files->source->model.size)
        put_opset(&model, FIELD_MODEL_OPSET, "", network->onnx.opset);
    for (int i = 0; i < w.domains.count; i++)
        put_opset(&model, FIELD_MODEL_OPSET, w.domains.items[i], 1);
    for (int i = 0; i < network->metadata.count; i++) {
        Message entry = message_create(arena);
        message_put_string(&entry, FIELD_ENTRY_KEY, network->metadata.items[i].name);
        message_put_string(&entry, FIELD_ENTRY_VALUE, network->metadata.items[i].value);
        message_put_message(&model, FIELD_MODEL_METADATA, &entry);
    }
    return model;
}
