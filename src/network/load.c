// From a parsed model to a network: names become references.
#include "network/network.h"

#include "onnx/operators.h"

typedef struct Names {
    const struct Names *outer;
    kiln_graph *graph;
    Table *values, *initializers;
} Names;

// An initializer becomes a value when it is first read, so that the data of unused ones may be absent.
static kiln_value *look_up(const Names *names, const char *name) {
    for (; names; names = names->outer) {
        kiln_value *value = table_get_string(names->values, name);
        OnnxTensor *initializer = table_get_string(names->initializers, name);
        if (!value && initializer) {
            kiln_network *network = names->graph->network;
            onnx_open_external_data(&network->operators.tensors, initializer);
            value = network_add_value(names->graph, name);
            value->constant = initializer;
            VEC_PUSH(network->arena, &names->graph->constants, value);
            table_put_string(names->values, name, value);
        }
        if (value)
            return value;
    }
    fail(KILN_BAD_MODEL, "tensor \"%s\" is not an input, an initializer or the output of a node", name);
}

static kiln_value *define(const Names *names, const char *name) {
    kiln_value *value = network_add_value(names->graph, name);
    table_put_string(names->values, name, value);
    return value;
}

static void load_graph(kiln_graph *graph, const OnnxGraph *onnx, const Names *outer);

static void load_node(const Names *names, const OnnxNode *onnx) {
    kiln_network *network = names->graph->network;
    Arena *arena = network->arena;
    kiln_node *node = NEW(arena, kiln_node);
    *node = (kiln_node){names->graph, *onnx, NEW_ARRAY(arena, kiln_graph *, onnx->attributes.count)};
    node->onnx.inputs = node->onnx.outputs = (NameList){0};
    for (int i = 0; i < onnx->inputs.count; i++)
        VEC_PUSH(arena, &node->inputs, *onnx->inputs.items[i] ? look_up(names, onnx->inputs.items[i]) : NULL);
    for (int i = 0; i < onnx->attributes.count; i++) {
        OnnxAttribute *attribute = &node->onnx.attributes.items[i];
        if (attribute->tensor)
            onnx_open_external_data(&network->operators.tensors, attribute->tensor);
        if (!attribute->graph)
            continue;
        node->bodies[i] = network_add_graph(network, names->graph);
        load_graph(node->bodies[i], attribute->graph, names);
        node->bodies[i]->is_attached = true;
        attribute->graph = NULL;
    }
    for (int i = 0; i < onnx->outputs.count; i++) {
        kiln_value *value = *onnx->outputs.items[i] ? define(names, onnx->outputs.items[i]) : NULL;
        if (value)
            value->producer = node;
        VEC_PUSH(arena, &node->outputs, value);
    }
    VEC_PUSH(arena, &names->graph->nodes, node);
}

static void load_graph(kiln_graph *graph, const OnnxGraph *onnx, const Names *outer) {
    Arena *arena = graph->network->arena, *scratch = arena_scratch();
    const Names names = {outer, graph, table_create(scratch), table_create(scratch)};
    for (int i = onnx->initializers.count - 1; i >= 0; i--)
        table_put_string(names.initializers, onnx->initializers.items[i]->name, onnx->initializers.items[i]);
    for (const OnnxDeclaration *input = onnx->inputs.items; input < onnx->inputs.items + onnx->inputs.count; input++) {
        if (input->is_weight)
            continue;
        if (input->type.unsupported)
            fail(KILN_UNSUPPORTED, "input \"%s\" is %s, which Kiln does not support", input->name,
                 input->type.unsupported);
        kiln_value *value = define(&names, input->name);
        value->type = input->type;
        VEC_PUSH(arena, &graph->inputs, value);
    }
    for (int i = 0; i < onnx->nodes.count; i++)
        load_node(&names, onnx->nodes.items[i]);
    for (int i = 0; i < onnx->outputs.count; i++) {
        kiln_value *value = look_up(&names, onnx->outputs.items[i].name);
        if (value->producer && value->graph == graph)
            value->type = onnx->outputs.items[i].type;
        VEC_PUSH(arena, &graph->outputs, value);
    }
    arena_destroy(scratch);
}

void network_load(kiln_network *network) {
    network->onnx = *onnx_parse(network->arena, network->arena, network->files->source->model);
    onnx_index_operators(&network->operators, &network->onnx);
    onnx_check_operators(&network->operators, &network->onnx);
    load_graph(network->main, network->onnx.graph, NULL);
    network->is_changed = false;
}
