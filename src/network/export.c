// From a network back to ONNX's form, in which nodes refer to values by name.
#include "network/network.h"

static const char OPSET_DOMAIN[] = "kiln.opset";

static NameList keys_of(Arena *arena, const ValueList *values) {
    NameList keys = {0};
    for (int i = 0; i < values->count; i++)
        VEC_PUSH(arena, &keys, values->items[i] ? values->items[i]->key : "");
    return keys;
}

static OnnxGraph *graph_export(Arena *arena, const kiln_graph *graph) {
    OnnxGraph *onnx = NEW(arena, OnnxGraph);
    for (int i = 0; i < graph->inputs.count; i++)
        VEC_PUSH(arena, &onnx->inputs, (OnnxDeclaration){graph->inputs.items[i]->key, graph->inputs.items[i]->type});
    for (int i = 0; i < graph->constants.count; i++) {
        OnnxTensor *tensor = arena_copy(arena, graph->constants.items[i]->constant, sizeof *tensor);
        tensor->name = graph->constants.items[i]->key;
        VEC_PUSH(arena, &onnx->initializers, tensor);
    }
    for (int i = 0; i < graph->nodes.count; i++)
        VEC_PUSH(arena, &onnx->nodes, node_export(arena, graph->nodes.items[i]));
    for (int i = 0; i < graph->outputs.count; i++) {
        const kiln_value *output = graph->outputs.items[i];
        const bool is_declared = value_is_input(output) || !graph->network->is_rewired;
        VEC_PUSH(arena, &onnx->outputs, (OnnxDeclaration){output->key, is_declared ? output->type : (OnnxType){0}});
    }
    onnx_order_graph(arena, onnx);
    return onnx;
}

OnnxNode *node_export(Arena *arena, const kiln_node *node) {
    OnnxNode *onnx = arena_copy(arena, &node->onnx, sizeof *onnx);
    onnx->inputs = keys_of(arena, &node->inputs);
    onnx->outputs = keys_of(arena, &node->outputs);
    for (int i = 0; i < node->outputs.count && !*onnx->name; i++)
        onnx->name = node->outputs.items[i] ? node->outputs.items[i]->name : "";
    onnx->attributes = (AttributeList){0};
    for (int i = 0; i < node->onnx.attributes.count; i++) {
        OnnxAttribute attribute = node->onnx.attributes.items[i];
        attribute.graph = node->bodies[i] ? graph_export(arena, node->bodies[i]) : NULL;
        VEC_PUSH(arena, &onnx->attributes, attribute);
    }
    return onnx;
}

// ---- Final names ----

typedef struct {
    Arena *arena;
    kiln_network *network;
    Table *names; // by key
    Table *taken; // by name: its value
    OnnxModel model;
} Export;

static const char *final_name(Export *e, const char *key) {
    const char *name = *key ? table_get_string(e->names, key) : "";
    if (name)
        return name;
    kiln_value *value = table_get_string(e->network->values, key);
    name = value->name;
    while (table_get_string(e->taken, name))
        name = arena_format(e->arena, "%s%s", name, key);
    table_put_string(e->taken, name, value);
    table_put_string(e->names, key, (void *)name);
    return name;
}

static void reserve_names(Export *e, const ValueList *edge) {
    for (int i = 0; i < edge->count; i++)
        if (strcmp(final_name(e, edge->items[i]->key), edge->items[i]->name) != 0)
            fail(KILN_BAD_MODEL, "two of the inputs and outputs are called \"%s\"", edge->items[i]->name);
}

static void rename_all(Export *e, const NameList *list) {
    for (int i = 0; i < list->count; i++)
        list->items[i] = final_name(e, list->items[i]);
}

// Gives `inner` a function's own names for the tensors of `outer`, which loses those that are left out.
static void pass_through(Arena *arena, NameList *outer, NameList *inner, char letter, OnnxGraph *body) {
    const NameList all = *outer;
    *outer = *inner = (NameList){0};
    for (int i = 0; i < all.count; i++) {
        const char *name = *all.items[i] ? arena_format(arena, "%c%d", letter, i) : "";
        VEC_PUSH(arena, inner, name);
        if (!*name)
            continue;
        VEC_PUSH(arena, outer, all.items[i]);
        VEC_PUSH(arena, letter == 'x' ? &body->inputs : &body->outputs, (OnnxDeclaration){name});
    }
}

// A model has one opset, but each function has its own.
static void move_into_function(Export *e, OnnxNode *node) {
    const int number = e->network->onnx.functions.count + e->model.functions.count;
    OnnxFunction *function = NEW(e->arena, OnnxFunction);
    *function = (OnnxFunction){arena_format(e->arena, "%s_%d", node->op_type, number), OPSET_DOMAIN, "", node->opset};
    OnnxNode *inner = arena_copy(e->arena, node, sizeof *node);
    inner->name = node->op_type;
    pass_through(e->arena, &node->inputs, &inner->inputs, 'x', &function->body);
    pass_through(e->arena, &node->outputs, &inner->outputs, 'y', &function->body);
    VEC_PUSH(e->arena, &function->body.nodes, inner);
    VEC_PUSH(e->arena, &e->model.functions, function);
    *node = (OnnxNode){node->name, function->name, OPSET_DOMAIN, "", node->inputs, node->outputs};
}

// Outer graphs have the first choice of names.
static void finish_graph(Export *e, OnnxGraph *graph) {
    for (int i = 0; i < graph->inputs.count; i++)
        graph->inputs.items[i].name = final_name(e, graph->inputs.items[i].name);
    for (int i = 0; i < graph->outputs.count; i++)
        graph->outputs.items[i].name = final_name(e, graph->outputs.items[i].name);
    for (int i = 0; i < graph->nodes.count; i++) {
        OnnxNode *node = graph->nodes.items[i];
        rename_all(e, &node->inputs);
        rename_all(e, &node->outputs);
        if (node->opset)
            move_into_function(e, node);
    }
    for (int i = 0; i < graph->nodes.count; i++) {
        const AttributeList *attributes = &graph->nodes.items[i]->attributes;
        for (int j = 0; j < attributes->count; j++)
            if (attributes->items[j].graph)
                finish_graph(e, attributes->items[j].graph);
    }
    // Only those that are read have been given a name.
    int kept = 0;
    for (int i = 0; i < graph->initializers.count; i++) {
        OnnxTensor *tensor = graph->initializers.items[i];
        tensor->name = table_get_string(e->names, tensor->name);
        if (tensor->name)
            graph->initializers.items[kept++] = tensor;
    }
    graph->initializers.count = kept;
}

// Other readers of ONNX need an output's type. Where inference fails, a build says why, or knows better.
static void declare_output(Arena *arena, kiln_value *output, OnnxType *type) {
    const kiln_tensor_info *volatile info = NULL;
    kiln_status status;
    CATCH(status, info = value_infer(output));
    if (kiln_status_code(status) == KILN_OUT_OF_MEMORY)
        fail_with(status);
    kiln_status_free(status);
    if (!info)
        return;
    *type = (OnnxType){.element = info->dtype, .has_shape = true};
    for (int axis = 0; axis < info->rank; axis++)
        VEC_PUSH(arena, &type->dims, (OnnxDim){info->shape[axis]});
}

OnnxModel network_export(Arena *arena, kiln_network *network) {
    const kiln_graph *main = network->main;
    Export e = {arena, network, table_create(arena), table_create(arena), {network->onnx.opset, true}};
    reserve_names(&e, &main->inputs);
    reserve_names(&e, &main->outputs);
    e.model.graph = graph_export(arena, main);
    finish_graph(&e, e.model.graph);
    for (int i = 0; i < main->outputs.count; i++)
        if (!e.model.graph->outputs.items[i].type.element)
            declare_output(arena, main->outputs.items[i], &e.model.graph->outputs.items[i].type);
    return e.model;
}
