// Making and changing a network, with the checks of what callers give.
#include "network/network.h"

#include "onnx/operators.h"

static void release_files(void *argument) {
    NetworkFiles *files = argument;
    if (atomic_fetch_sub(&files->references, 1) == 1)
        arena_destroy(files->source->arena);
}

void network_share_files(const kiln_network *network, Arena *arena) {
    atomic_fetch_add(&network->files->references, 1);
    arena_defer(arena, release_files, network->files);
}

kiln_network *network_create(Arena *arena, int opset, const EngineSource *plugins, Evaluator evaluate) {
    kiln_network *network = NEW(arena, kiln_network);
    *network = (kiln_network){arena, .onnx = {opset, true}, .values = table_create(arena), .evaluate = evaluate};
    Arena *shared = arena_scratch();
    EngineSource *source = engine_source_create(shared);
    if (plugins)
        engine_source_add_custom(source, plugins);
    network->files = arena_copy(shared, &(NetworkFiles){.source = source}, sizeof(NetworkFiles));
    arena_adopt(NULL, shared);
    network_share_files(network, arena);
    network->source = (OnnxSource){.open_external = engine_source_open_external,
                                   .argument = source,
                                   .custom = source->custom.items,
                                   .n_custom = source->custom.count};
    network->operators = (Import){model_create(arena, NULL, evaluate, 1), arena,
                                  (TensorReader){arena, &network->source, table_create(arena)}};
    onnx_index_operators(&network->operators, &network->onnx);
    network->main = network_add_graph(network, NULL);
    network->is_changed = true;
    network->generation = 1;
    return network;
}

const char *network_name(const kiln_network *network, const char *name) {
    if (name && strlen(name) > ONNX_MAX_NAME / 2)
        fail(KILN_UNSUPPORTED, "a name has %zu bytes; Kiln's limit is %d", strlen(name), ONNX_MAX_NAME / 2);
    return name ? arena_copy(network->arena, name, strlen(name) + 1) : "";
}

void network_set_metadata(kiln_network *network, const char *key, const char *value) {
    const Setting entry = {network_name(network, key), arena_format(network->arena, "%s", value)};
    int at = 0;
    while (at < network->metadata.count && strcmp(network->metadata.items[at].name, key) != 0)
        at++;
    if (at == network->metadata.count)
        VEC_PUSH(network->arena, &network->metadata, entry);
    network->metadata.items[at] = entry;
}

kiln_graph *network_add_graph(kiln_network *network, kiln_graph *outer) {
    const kiln_graph graph = {network, outer, outer ? outer->depth + 1 : 1};
    if (graph.depth > ONNX_MAX_NESTING)
        fail(KILN_UNSUPPORTED, "graphs nest more than %d deep, which is Kiln's limit", ONNX_MAX_NESTING);
    return arena_copy(network->arena, &graph, sizeof graph);
}

kiln_value *network_add_value(kiln_graph *graph, const char *name) {
    kiln_network *network = graph->network;
    kiln_value *value = NEW(network->arena, kiln_value);
    value->graph = graph;
    value->key = arena_format(network->arena, "%%%d", network->n_values++);
    value->name = name && *name ? name : value->key;
    table_put_string(network->values, value->key, value);
    return value;
}

// Returns the graph's network, which now differs from the model that it was loaded from.
static kiln_network *start_change(const kiln_graph *graph) {
    if (graph->is_attached)
        fail(KILN_INVALID_ARGUMENT, "a body cannot change once it belongs to a node");
    graph->network->is_changed = true;
    return graph->network;
}

static void check_visible(const kiln_graph *graph, const kiln_value *value) {
    while (graph && graph != value->graph)
        graph = graph->outer;
    if (!graph)
        fail(KILN_INVALID_ARGUMENT, "\"%s\" belongs neither to this graph nor to one around it", value->name);
}

// ---- Inputs and constants ----

static OnnxType declare(const kiln_graph *graph, const char *name, const kiln_tensor_info *info) {
    if (!dtype_is_valid(info->dtype) && (info->dtype || !graph->outer))
        fail(KILN_INVALID_ARGUMENT, "input \"%s\": %d is not an element type", name, (int)info->dtype);
    if (info->rank < -1 || info->rank > KILN_MAX_RANK || (info->rank > 0 && !info->shape))
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" needs a shape with a rank of at most %d", name, KILN_MAX_RANK);
    OnnxType type = {.element = info->dtype, .has_shape = info->rank >= 0};
    for (int axis = 0; axis < info->rank; axis++) {
        if (info->shape[axis] < -1)
            fail(KILN_INVALID_ARGUMENT, "input \"%s\" has the size %lld; a dynamic size is -1", name,
                 (long long)info->shape[axis]);
        const char *size = info->shape[axis] < 0 && info->sizes ? info->sizes[axis] : NULL;
        const OnnxDim dim = {info->shape[axis], size ? network_name(graph->network, size) : NULL};
        VEC_PUSH(graph->network->arena, &type.dims, dim);
    }
    return type;
}

kiln_value *graph_add_input(kiln_graph *graph, const char *name, const kiln_tensor_info *type) {
    const kiln_network *network = start_change(graph);
    kiln_value *value = network_add_value(graph, network_name(network, name));
    value->type = declare(graph, value->name, type);
    VEC_PUSH(network->arena, &graph->inputs, value);
    return value;
}

void value_set_type(kiln_value *input, const kiln_tensor_info *type) {
    if (!value_is_input(input))
        fail(KILN_INVALID_ARGUMENT, "\"%s\" is not an input, so its type and shape follow from others", input->name);
    kiln_network *network = start_change(input->graph);
    input->type = declare(input->graph, input->name, type);
    network->is_rewired = true;
    network_forget_types(network);
}

kiln_value *graph_add_constant(kiln_graph *graph, const kiln_tensor *tensor, kiln_ownership ownership) {
    const kiln_network *network = start_change(graph);
    kiln_value *value = network_add_value(graph, network_name(network, tensor->name));
    value->constant = tensor_from_public(network->arena, tensor, ownership);
    value->constant->name = value->name;
    VEC_PUSH(network->arena, &graph->constants, value);
    return value;
}

// ---- Nodes ----

static void check_list(const void *items, int count, const char *what) {
    if (count < 0 || (count && !items))
        fail(KILN_INVALID_ARGUMENT, "the list of %s is NULL, or its count is negative", what);
}

void network_check_spec(kiln_network *network, const kiln_node_spec *spec) {
    if (!spec->op_type)
        fail(KILN_INVALID_ARGUMENT, "a node needs an op_type");
    check_list(spec->attributes, spec->attribute_count, "attributes");
    Import im = network->operators;
    im.arena = arena_scratch();
    const char *domain = spec->domain && strcmp(spec->domain, "ai.onnx") != 0 ? spec->domain : "";
    OnnxNode node = {spec->name ? spec->name : "", spec->op_type, domain, ""};
    for (int i = 0; i < spec->attribute_count; i++) {
        if (!spec->attributes[i].name)
            fail(KILN_INVALID_ARGUMENT, "node \"%s\" (%s): an attribute has no name", node.name, node.op_type);
        VEC_PUSH(im.arena, &node.attributes,
                 (OnnxAttribute){spec->attributes[i].name, .kind = spec->attributes[i].kind});
    }
    OnnxGraph graph = {.nodes = {&(OnnxNode *){&node}, 1}};
    onnx_check_operators(&im, &(OnnxModel){spec->opset ? spec->opset : network->onnx.opset, true, &graph});
}

static void add_attributes(kiln_node *node, const kiln_node_spec *spec) {
    Arena *arena = node->graph->network->arena;
    node->bodies = NEW_ARRAY(arena, kiln_graph *, spec->attribute_count);
    for (int i = 0; i < spec->attribute_count; i++) {
        const kiln_attribute *attribute = &spec->attributes[i];
        VEC_PUSH(arena, &node->onnx.attributes, attribute_from_public(arena, attribute));
        if (attribute->kind != KILN_ATTRIBUTE_GRAPH)
            continue;
        kiln_graph *body = (kiln_graph *)attribute->data;
        bool is_used = body->is_attached;
        for (int earlier = 0; earlier < i; earlier++)
            is_used |= node->bodies[earlier] == body;
        if (body->outer != node->graph || is_used)
            fail(KILN_INVALID_ARGUMENT, "attribute \"%s\" needs a body of its own, made for the node's graph",
                 attribute->name);
        node->bodies[i] = body;
        // A function cannot read the values around it. The operators with bodies have one meaning from opset 9 on.
        node->onnx.opset = 0;
    }
}

kiln_node *graph_add_node(kiln_graph *graph, const kiln_node_spec *spec) {
    kiln_network *network = start_change(graph);
    Arena *arena = network->arena;
    network_check_spec(network, spec);
    check_list(spec->inputs, spec->input_count, "inputs");
    if (spec->output_count < 1)
        fail(KILN_INVALID_ARGUMENT, "a node needs at least one output");
    kiln_node *node = NEW(arena, kiln_node);
    node->graph = graph;
    const bool is_standard = !spec->domain || !*spec->domain || !strcmp(spec->domain, "ai.onnx");
    node->onnx = (OnnxNode){network_name(network, spec->name), network_name(network, spec->op_type),
                            is_standard ? "" : network_name(network, spec->domain), "",
                            .opset = is_standard && spec->opset != network->onnx.opset ? spec->opset : 0};
    add_attributes(node, spec);
    for (int i = 0; i < spec->input_count; i++) {
        if (spec->inputs[i])
            check_visible(graph, spec->inputs[i]);
        VEC_PUSH(arena, &node->inputs, spec->inputs[i]);
    }
    for (int i = 0; i < spec->output_count; i++) {
        const char *name = spec->output_names ? spec->output_names[i] : NULL;
        kiln_value *value = name && !*name ? NULL : network_add_value(graph, network_name(network, name));
        if (value)
            value->producer = node;
        VEC_PUSH(arena, &node->outputs, value);
    }
    VEC_PUSH(arena, &graph->nodes, node);
    for (int i = 0; i < spec->attribute_count; i++)
        if (node->bodies[i])
            node->bodies[i]->is_attached = true;
    return node;
}

void node_set_input(kiln_node *node, int index, kiln_value *value) {
    if (index < 0 || index >= node->inputs.count)
        fail(KILN_INVALID_ARGUMENT, "node \"%s\" (%s) has no input %d", node->onnx.name, node->onnx.op_type, index);
    if (value)
        check_visible(node->graph, value);
    kiln_network *network = start_change(node->graph);
    node->inputs.items[index] = value;
    network->is_rewired = true;
    network_forget_types(network);
}

static void replace_in_list(const ValueList *list, const kiln_value *value, kiln_value *with) {
    for (int i = 0; i < list->count; i++)
        list->items[i] = list->items[i] == value ? with : list->items[i];
}

static void replace_in_graph(const kiln_graph *graph, const kiln_value *value, kiln_value *with) {
    replace_in_list(&graph->outputs, value, with);
    for (int i = 0; i < graph->nodes.count; i++) {
        const kiln_node *node = graph->nodes.items[i];
        replace_in_list(&node->inputs, value, with);
        for (int j = 0; j < node->onnx.attributes.count; j++)
            if (node->bodies[j])
                replace_in_graph(node->bodies[j], value, with);
    }
}

void value_replace(kiln_value *value, kiln_value *with) {
    kiln_graph *graph = value->graph;
    if (graph->outer || with->graph != graph || with == value)
        fail(KILN_INVALID_ARGUMENT, "\"%s\" and \"%s\" must be two values of one main graph", value->name, with->name);
    kiln_network *network = start_change(graph);
    replace_in_graph(graph, value, with);
    int kept = 0;
    for (int i = 0; i < graph->inputs.count; i++)
        if (graph->inputs.items[i] != value)
            graph->inputs.items[kept++] = graph->inputs.items[i];
    graph->inputs.count = kept;
    network->is_rewired = true;
    network_forget_types(network);
}

void graph_set_outputs(kiln_graph *graph, int count, kiln_value *const *outputs) {
    check_list(outputs, count, "outputs");
    if (count == graph->outputs.count && (!count || !memcmp(outputs, graph->outputs.items, count * sizeof *outputs)))
        return;
    const kiln_network *network = start_change(graph);
    ValueList list = {0};
    for (int i = 0; i < count; i++) {
        if (!outputs[i])
            fail(KILN_INVALID_ARGUMENT, "output %d is NULL", i);
        check_visible(graph, outputs[i]);
        VEC_PUSH(network->arena, &list, outputs[i]);
    }
    graph->outputs = list;
}
