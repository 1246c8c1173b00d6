#include "translate.h"

#include <string.h>

static void end_translation(void *translation) { kiln_network_destroy(((Translation *)translation)->network); }

Translation *translation_create(const OrtGraph *graph, const Settings *settings, kiln_ownership ownership) {
    Translation *translation = SCRATCH(Translation, 1);
    *translation =
        (Translation){.settings = settings, .ownership = ownership, .rankless = table_create(arena_of_catch())};
    defer(end_translation, translation);
    require_success(kiln_network_create(graph_opset(graph), NULL, &translation->network));
    translation->main =
        (Scope){translation, NULL, kiln_network_graph(translation->network), table_create(arena_of_catch())};
    return translation;
}

// ---- Values ----

int64_t *open_shape(int rank) {
    int64_t *shape = SCRATCH(int64_t, rank > 0 ? (size_t)rank : 0);
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = -1;
    return shape;
}

static kiln_value *add_constant(Scope *scope, const OrtValueInfo *info) {
    const kiln_tensor tensor = value_initializer(info);
    kiln_value *value;
    require_success(kiln_graph_add_constant(scope->graph, &tensor, scope->translation->ownership, &value));
    table_put_string(scope->values, tensor.name, value);
    return value;
}

static kiln_value *add_input(Translation *translation, const OrtValueInfo *info) {
    const char *name = value_name(info);
    ValueType type = value_type(info);
    if (!type.dtype)
        fail(KILN_UNSUPPORTED, "\"%s\" is not a tensor of a type that Kiln takes", name);
    if (type.rank < 0) {
        type.rank = settings_input_rank(translation->settings, name);
        type.shape = open_shape(type.rank);
    }
    kiln_value *value;
    require_success(kiln_graph_add_input(translation->main.graph, name, type.dtype, type.rank, type.shape,
                                         type.size_names, &value));
    table_put_string(translation->main.values, name, value);
    table_put_string(translation->rankless, name, type.rank < 0 ? value : NULL);
    translation->lacks_ranks |= type.rank < 0;
    return value;
}

static kiln_value *resolve(Scope *scope, const OrtValueInfo *info) {
    Translation *translation = scope->translation;
    const char *name = value_name(info);
    if (!*name)
        return NULL;
    kiln_value *value = NULL;
    for (; scope && !value; scope = scope->outer)
        value = table_get_string(scope->values, name);
    if (!value)
        value = value_is_constant(info) ? add_constant(&translation->main, info) : add_input(translation, info);
    translation->reads_rankless |= table_get_string(translation->rankless, name) == value;
    return value;
}

static kiln_value **resolve_all(Scope *scope, Values infos) {
    kiln_value **values = SCRATCH(kiln_value *, infos.count);
    for (size_t i = 0; i < infos.count; i++)
        values[i] = resolve(scope, infos.items[i]);
    return values;
}

static void set_outputs(Scope *scope, Values outputs) {
    require_success(kiln_graph_set_outputs(scope->graph, (int)outputs.count, resolve_all(scope, outputs)));
}

void translation_set_outputs(Translation *translation, Values outputs) { set_outputs(&translation->main, outputs); }

// ---- Nodes ----

static kiln_node *add_node(Scope *scope, const OrtNode *node);

static kiln_graph *add_body(Scope *outer, const OrtGraph *body) {
    Scope *scope = SCRATCH(Scope, 1);
    *scope = (Scope){outer->translation, outer, .values = table_create(arena_of_catch())};
    require_success(kiln_graph_create(outer->graph, &scope->graph));
    const Values initializers = graph_initializers(body), inputs = graph_inputs(body);
    for (size_t i = 0; i < initializers.count; i++)
        add_constant(scope, initializers.items[i]);
    for (size_t i = 0; i < inputs.count; i++) {
        const char *name = value_name(inputs.items[i]);
        if (table_get_string(scope->values, name))
            continue; // old files list initializers as inputs too
        kiln_value *value;
        require_success(kiln_graph_add_input(scope->graph, name, 0, -1, NULL, NULL, &value));
        table_put_string(scope->values, name, value);
    }
    const Nodes nodes = graph_nodes(body);
    for (size_t i = 0; i < nodes.count; i++)
        add_node(scope, nodes.items[i]);
    set_outputs(scope, graph_outputs(body));
    return scope->graph;
}

static const OrtGraph *body_named(const OrtNode *node, const char *name) {
    size_t count;
    check(ort.Node_GetNumSubgraphs(node, &count));
    const OrtGraph **bodies = SCRATCH(const OrtGraph *, count);
    const char **names = SCRATCH(const char *, count);
    check(ort.Node_GetSubgraphs(node, bodies, count, names));
    for (size_t i = 0; i < count; i++)
        if (!strcmp(names[i], name))
            return bodies[i];
    fail(KILN_UNSUPPORTED, "ONNX Runtime does not give the body \"%s\"", name);
}

static const kiln_attribute *translate_attributes(Scope *scope, const OrtNode *node, Attributes given) {
    kiln_attribute *attributes = SCRATCH(kiln_attribute, given.count);
    for (size_t i = 0; i < given.count; i++) {
        attributes[i] = attribute_read(given.items[i]);
        if (attributes[i].kind == KILN_ATTRIBUTE_GRAPH)
            attributes[i].data = add_body(scope, body_named(node, attributes[i].name));
    }
    return attributes;
}

static bool is_fixed(int rank, const int64_t *shape) {
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] < 0)
            return false;
    return rank >= 0;
}

// An engine's ranks are fixed, so it refuses a run in which such a Squeeze finds a dynamic size to be 1.
static void refuse_changing_rank(const Scope *scope, const kiln_node_spec *spec, Values inputs) {
    if (strcmp(spec->op_type, "Squeeze") != 0 || spec->attribute_count || (inputs.count > 1 && spec->inputs[1]))
        return;
    const ValueType stated = value_type(*inputs.items);
    if (is_fixed(stated.rank, stated.shape))
        return;
    const kiln_tensor_info *inferred = NULL;
    if (!scope->outer)
        kiln_status_free(kiln_value_info(*spec->inputs, &inferred));
    if (!inferred || !is_fixed(inferred->rank, inferred->shape))
        fail(KILN_UNSUPPORTED, "a Squeeze without axes may give another rank in each run");
}

static kiln_node *add_node(Scope *scope, const OrtNode *node) {
    const Values inputs = node_inputs(node), outputs = node_outputs(node);
    const Attributes attributes = node_attributes(node);
    const char **names = SCRATCH(const char *, outputs.count);
    for (size_t i = 0; i < outputs.count; i++)
        names[i] = value_name(outputs.items[i]);
    kiln_node_spec spec = {.op_type = node_op_type(node),
                           .domain = node_domain(node),
                           .name = node_name(node),
                           .input_count = (int)inputs.count,
                           .output_count = (int)outputs.count,
                           .output_names = names,
                           .attribute_count = (int)attributes.count};
    spec.inputs = resolve_all(scope, inputs);
    refuse_changing_rank(scope, &spec, inputs);
    spec.attributes = translate_attributes(scope, node, attributes);
    kiln_node *added;
    require_success(kiln_graph_add_node(scope->graph, &spec, &added));
    for (int i = 0; i < spec.output_count; i++) {
        kiln_value *value = kiln_node_output(added, i);
        table_put_string(scope->values, names[i], value);
        if (!scope->outer && scope->translation->reads_rankless)
            table_put_string(scope->translation->rankless, names[i], value);
    }
    return added;
}

kiln_node *translate_node(Translation *translation, const OrtNode *node) {
    translation->reads_rankless = false;
    return add_node(&translation->main, node);
}

void translation_drop(Translation *translation, const OrtNode *node) {
    const Values outputs = node_outputs(node);
    for (size_t i = 0; i < outputs.count; i++)
        table_put_string(translation->main.values, value_name(outputs.items[i]), NULL);
}
