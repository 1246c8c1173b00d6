#include "onnx/proto.h"

#include "base/onnx_fields.h"
#include "base/protobuf.h"

typedef struct {
    Arena *arena, *names;
    int depth;
    int64_t nodes, entries;
} Parser;

static void count_entry(Parser *p) {
    if (++p->entries > ONNX_MAX_ENTRIES)
        fail(KILN_UNSUPPORTED, "the model has more than %d names, attributes and list items, which is Kiln's limit",
             ONNX_MAX_ENTRIES);
}

static const char *parse_name(Parser *p, const Field *field) {
    Bytes bytes = field_bytes(field);
    count_entry(p);
    if (bytes.size == 0)
        return "";
    if (bytes.size > ONNX_MAX_NAME)
        fail(KILN_UNSUPPORTED, "a name in the model has %zu bytes; Kiln's limit is %d", bytes.size, ONNX_MAX_NAME);
    if (memchr(bytes.data, 0, bytes.size))
        fail(KILN_BAD_MODEL, "not a valid ONNX model: a name contains a zero byte");
    return memcpy(arena_alloc(p->names, bytes.size + 1, 1), bytes.data, bytes.size);
}

static const char *parse_domain(Parser *p, const Field *field) {
    const char *domain = parse_name(p, field);
    return strcmp(domain, "ai.onnx") == 0 ? "" : domain;
}

static void parse_name_into(Parser *p, const Field *field, NameList *list) {
    const char *name = parse_name(p, field);
    VEC_PUSH(p->arena, list, name);
}

static OnnxTensor *parse_tensor(Parser *p, Bytes message, bool sparse) {
    count_entry(p);
    OnnxTensor *tensor = NEW(p->arena, OnnxTensor);
    *tensor = (OnnxTensor){.name = "", .message = message, .sparse = sparse};
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (sparse && field.number == FIELD_SPARSE_VALUES)
            tensor->name = parse_tensor(p, field_bytes(&field), false)->name;
        else if (!sparse && field.number == FIELD_TENSOR_NAME)
            tensor->name = parse_name(p, &field);
    }
    return tensor;
}

static OnnxDim parse_dim(Parser *p, Bytes message) {
    count_entry(p);
    OnnxDim dim = {.value = -1};
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == FIELD_DIM_VALUE)
            dim.value = field_int(&field);
        else if (field.number == FIELD_DIM_NAME)
            dim.name = parse_name(p, &field);
    }
    return dim;
}

static void parse_shape(Parser *p, Bytes message, OnnxType *type) {
    type->has_shape = true;
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number != FIELD_SHAPE_DIM)
            continue;
        OnnxDim dim = parse_dim(p, field_bytes(&field));
        VEC_PUSH(p->arena, &type->dims, dim);
    }
}

static void parse_tensor_type(Parser *p, Bytes message, OnnxType *type) {
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == FIELD_CONTAINER_ELEMENT)
            type->element = field_int(&field);
        else if (field.number == FIELD_CONTAINER_SHAPE)
            parse_shape(p, field_bytes(&field), type);
    }
}

static void parse_type(Parser *p, Bytes message, OnnxType *type);

static void parse_wrapped_type(Parser *p, Bytes message, OnnxType *type) {
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == FIELD_CONTAINER_ELEMENT)
            parse_type(p, field_bytes(&field), type);
    }
}

static void parse_type(Parser *p, Bytes message, OnnxType *type) {
    Field field;
    FOR_EACH_FIELD(field, message) {
        switch (field.number) {
        case FIELD_TYPE_TENSOR: parse_tensor_type(p, field_bytes(&field), type); break;
        case FIELD_TYPE_MAP: type->unsupported = "a map"; break;
        case FIELD_TYPE_OPAQUE: type->unsupported = "an opaque value"; break;
        case FIELD_TYPE_SPARSE: type->unsupported = "a sparse tensor"; break;
        case FIELD_TYPE_SEQUENCE:
        case FIELD_TYPE_OPTIONAL:
            if (type->sequence || (type->optional && field.number == FIELD_TYPE_OPTIONAL)) {
                type->unsupported = "a nested sequence or optional";
                break;
            }
            *(field.number == FIELD_TYPE_SEQUENCE ? &type->sequence : &type->optional) = true;
            parse_wrapped_type(p, field_bytes(&field), type);
            break;
        default: break;
        }
    }
}

static OnnxDeclaration parse_declaration(Parser *p, Bytes message) {
    count_entry(p);
    OnnxDeclaration declaration = {.name = ""};
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == FIELD_DECLARATION_NAME)
            declaration.name = parse_name(p, &field);
        else if (field.number == FIELD_DECLARATION_TYPE)
            parse_type(p, field_bytes(&field), &declaration.type);
    }
    return declaration;
}

static void parse_floats(Parser *p, const Field *field, FloatList *list) {
    for (Wire wire = field_list(field, WIRE_FIXED32); wire.at != wire.end;) {
        uint32_t bits = (uint32_t)wire_word(&wire, WIRE_FIXED32);
        float value;
        memcpy(&value, &bits, sizeof value);
        count_entry(p);
        VEC_PUSH(p->arena, list, value);
    }
}

static void parse_ints(Parser *p, const Field *field, IntList *list) {
    for (Wire wire = field_list(field, WIRE_VARINT); wire.at != wire.end;) {
        count_entry(p);
        VEC_PUSH(p->arena, list, (int64_t)wire_word(&wire, WIRE_VARINT));
    }
}

static OnnxGraph *parse_graph(Parser *p, Bytes message);

// Returns the kind of value that the field holds, or 0.
static AttributeKind parse_attribute_value(Parser *p, const Field *field, OnnxAttribute *attribute) {
    switch (field->number) {
    case FIELD_ATTRIBUTE_FLOAT: attribute->f = field_float(field); return ATTRIBUTE_FLOAT;
    case FIELD_ATTRIBUTE_INT: attribute->i = field_int(field); return ATTRIBUTE_INT;
    case FIELD_ATTRIBUTE_STRING: attribute->s = field_bytes(field); return ATTRIBUTE_STRING;
    case FIELD_ATTRIBUTE_TENSOR:
        attribute->tensor = parse_tensor(p, field_bytes(field), false);
        return ATTRIBUTE_TENSOR;
    case FIELD_ATTRIBUTE_SPARSE:
        attribute->tensor = parse_tensor(p, field_bytes(field), true);
        return ATTRIBUTE_SPARSE_TENSOR;
    case FIELD_ATTRIBUTE_GRAPH: attribute->graph = parse_graph(p, field_bytes(field)); return ATTRIBUTE_GRAPH;
    case FIELD_ATTRIBUTE_FLOATS: parse_floats(p, field, &attribute->floats); return ATTRIBUTE_FLOATS;
    case FIELD_ATTRIBUTE_INTS: parse_ints(p, field, &attribute->ints); return ATTRIBUTE_INTS;
    case FIELD_ATTRIBUTE_STRINGS:
        count_entry(p);
        VEC_PUSH(p->arena, &attribute->strings, field_bytes(field));
        return ATTRIBUTE_STRINGS;
    case FIELD_ATTRIBUTE_TYPE:
        count_entry(p);
        attribute->type = NEW(p->arena, OnnxType);
        parse_type(p, field_bytes(field), attribute->type);
        return ATTRIBUTE_TYPE;
    default: return 0;
    }
}

static void parse_attribute(Parser *p, Bytes message, AttributeList *list) {
    OnnxAttribute attribute = {0};
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == FIELD_ATTRIBUTE_NAME) {
            attribute.name = parse_name(p, &field);
        } else if (field.number == FIELD_ATTRIBUTE_KIND) {
            attribute.kind = field_int(&field);
        } else if (field.number == FIELD_ATTRIBUTE_REFERENCE) {
            const char *reference = parse_name(p, &field);
            attribute.reference = *reference ? reference : NULL;
        } else {
            AttributeKind held = parse_attribute_value(p, &field, &attribute);
            if (!attribute.kind) // the oldest files do not state it
                attribute.kind = held;
        }
    }
    if (!attribute.name)
        fail(KILN_BAD_MODEL, "not a valid ONNX model: an attribute has no name");
    VEC_PUSH(p->arena, list, attribute);
}

static void parse_node(Parser *p, Bytes message, OnnxGraph *graph) {
    if (++p->nodes > ONNX_MAX_NODES)
        fail(KILN_UNSUPPORTED, "the model has more than %d nodes, which is Kiln's limit", ONNX_MAX_NODES);
    OnnxNode *node = NEW(p->arena, OnnxNode);
    node->name = node->op_type = node->domain = node->overload = "";
    Field field;
    FOR_EACH_FIELD(field, message) {
        switch (field.number) {
        case FIELD_NODE_INPUT: parse_name_into(p, &field, &node->inputs); break;
        case FIELD_NODE_OUTPUT: parse_name_into(p, &field, &node->outputs); break;
        case FIELD_NODE_NAME: node->name = parse_name(p, &field); break;
        case FIELD_NODE_OP_TYPE: node->op_type = parse_name(p, &field); break;
        case FIELD_NODE_ATTRIBUTE: parse_attribute(p, field_bytes(&field), &node->attributes); break;
        case FIELD_NODE_DOMAIN: node->domain = parse_domain(p, &field); break;
        case FIELD_NODE_OVERLOAD: node->overload = parse_name(p, &field); break;
        default: break;
        }
    }
    // Messages call a node without a name by its first output.
    for (int i = 0; i < node->outputs.count && !*node->name; i++)
        node->name = node->outputs.items[i];
    VEC_PUSH(p->arena, &graph->nodes, node);
}

static OnnxGraph *parse_graph(Parser *p, Bytes message) {
    if (++p->depth > ONNX_MAX_NESTING)
        fail(KILN_UNSUPPORTED, "the model nests graphs more than %d deep, which is Kiln's limit", ONNX_MAX_NESTING);
    count_entry(p);
    OnnxGraph *graph = NEW(p->arena, OnnxGraph);
    Field field;
    FOR_EACH_FIELD(field, message) {
        switch (field.number) {
        case FIELD_GRAPH_NODE: parse_node(p, field_bytes(&field), graph); break;
        case FIELD_GRAPH_INITIALIZER:
        case FIELD_GRAPH_SPARSE_INITIALIZER:
            VEC_PUSH(p->arena, &graph->initializers,
                     parse_tensor(p, field_bytes(&field), field.number == FIELD_GRAPH_SPARSE_INITIALIZER));
            break;
        case FIELD_GRAPH_INPUT: VEC_PUSH(p->arena, &graph->inputs, parse_declaration(p, field_bytes(&field))); break;
        case FIELD_GRAPH_OUTPUT: VEC_PUSH(p->arena, &graph->outputs, parse_declaration(p, field_bytes(&field))); break;
        default: break;
        }
    }
    p->depth--;
    onnx_order_graph(p->arena, graph);
    return graph;
}

// Sets `opset` if the import is of the default domain.
static void parse_opset(Parser *p, Bytes message, int64_t *opset) {
    const char *domain = "";
    int64_t version = 0;
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == FIELD_OPSET_DOMAIN)
            domain = parse_domain(p, &field);
        else if (field.number == FIELD_OPSET_VERSION)
            version = field_int(&field);
    }
    if (!*domain)
        *opset = max_i64(*opset, version);
}

static OnnxFunction *parse_function(Parser *p, Bytes message) {
    count_entry(p);
    OnnxFunction *function = NEW(p->arena, OnnxFunction);
    function->name = function->domain = function->overload = "";
    OnnxGraph *body = &function->body;
    Field field;
    FOR_EACH_FIELD(field, message) {
        switch (field.number) {
        case FIELD_FUNCTION_NAME: function->name = parse_name(p, &field); break;
        case FIELD_FUNCTION_INPUT: VEC_PUSH(p->arena, &body->inputs, (OnnxDeclaration){parse_name(p, &field)}); break;
        case FIELD_FUNCTION_OUTPUT: VEC_PUSH(p->arena, &body->outputs, (OnnxDeclaration){parse_name(p, &field)}); break;
        case FIELD_FUNCTION_NODE: parse_node(p, field_bytes(&field), body); break;
        case FIELD_FUNCTION_OPSET: parse_opset(p, field_bytes(&field), &function->opset); break;
        case FIELD_FUNCTION_DOMAIN: function->domain = parse_domain(p, &field); break;
        case FIELD_FUNCTION_DEFAULT: parse_attribute(p, field_bytes(&field), &function->defaults); break;
        case FIELD_FUNCTION_OVERLOAD: function->overload = parse_name(p, &field); break;
        default: break;
        }
    }
    onnx_order_graph(p->arena, body);
    return function;
}

OnnxModel *onnx_parse(Arena *arena, Arena *names, Bytes bytes) {
    Parser parser = {arena, names};
    OnnxModel *model = NEW(arena, OnnxModel);
    Field field;
    FOR_EACH_FIELD(field, bytes) {
        switch (field.number) {
        case FIELD_MODEL_VERSION:
            if (field.type == WIRE_BYTES) // a GraphDef has its nodes here
                fail(KILN_BAD_MODEL, "not an ONNX model; if it is a TensorFlow graph, convert it with tf2onnx");
            break;
        case FIELD_MODEL_GRAPH: model->graph = parse_graph(&parser, field_bytes(&field)); break;
        case FIELD_MODEL_OPSET:
            model->states_opsets = true;
            parse_opset(&parser, field_bytes(&field), &model->opset);
            break;
        case FIELD_MODEL_FUNCTION:
            VEC_PUSH(arena, &model->functions, parse_function(&parser, field_bytes(&field)));
            break;
        default: break;
        }
    }
    if (!model->graph)
        fail(KILN_BAD_MODEL, "the file is truncated, or is not an ONNX model: it holds no graph");
    return model;
}
