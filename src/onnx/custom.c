#include "onnx/custom.h"

// What the plugin sees comes first, so that its callbacks can find the rest.
typedef struct {
    kiln_plugin_node node;
    const OnnxCall *call;
    kiln_status failure; // the first in a callback, which must not unwind through the plugin's code
} Configuring;

const kiln_plugin_operator *onnx_find_custom(const Import *im, const OnnxNode *node) {
    const OnnxSource *source = im->tensors.source;
    for (int i = 0; i < source->n_custom; i++) {
        const kiln_plugin_operator *custom = source->custom[i];
        if (!strcmp(custom->name, node->op_type) && (!custom->domain || !strcmp(custom->domain, node->domain)))
            return custom;
    }
    return NULL;
}

// ---- Sizes ----

static Dim dim_from(kiln_plugin_size size) { return (Dim){size.value, size.expression}; }

static kiln_plugin_size size_from(Dim dim) { return (kiln_plugin_size){dim.constant, dim.poly}; }

static Dim calculate(kiln_plugin_arithmetic how, Dim a, Dim b) {
    static Dim (*const functions[])(Dim, Dim) = {
        [KILN_PLUGIN_ADD] = dim_add,    [KILN_PLUGIN_SUBTRACT] = dim_sub, [KILN_PLUGIN_MULTIPLY] = dim_mul,
        [KILN_PLUGIN_DIVIDE] = dim_div, [KILN_PLUGIN_MIN] = dim_min,      [KILN_PLUGIN_MAX] = dim_max,
    };
    if ((unsigned)how >= (unsigned)COUNT(functions))
        fail(KILN_INVALID_ARGUMENT, "a plugin asked for the unknown arithmetic %d", (int)how);
    return functions[how](a, b);
}

static kiln_plugin_size compute(kiln_plugin_node *node, kiln_plugin_arithmetic how, kiln_plugin_size a,
                                kiln_plugin_size b) {
    Configuring *configuring = (Configuring *)node;
    Dim result = {0};
    if (!configuring->failure)
        CATCH(configuring->failure, result = calculate(how, dim_from(a), dim_from(b)));
    return size_from(result);
}

static void require_equal(kiln_plugin_node *node, kiln_plugin_size a, kiln_plugin_size b, const char *message) {
    Configuring *configuring = (Configuring *)node;
    const OnnxCall *c = configuring->call;
    if (!configuring->failure)
        CATCH(configuring->failure,
              call_require_equal(c, dim_from(a), dim_from(b), arena_format(c->im->model->arena, "%s", message)));
}

// ---- Attributes ----

static kiln_plugin_attribute convert_attribute(const OnnxCall *c, const OnnxAttribute *declared, Key *key) {
    Arena *arena = c->im->model->arena;
    kiln_plugin_attribute result = {.name = arena_format(arena, "%s", declared->name), .count = 1};
    const OnnxAttribute *value = attr_needed(c, declared->name, (AttributeKind)declared->kind);
    Bytes data;
    switch (declared->kind) {
    case ATTRIBUTE_INT: data = (Bytes){&value->i, sizeof value->i}; break;
    case ATTRIBUTE_INTS: data = (Bytes){value->ints.items, (size_t)value->ints.count * sizeof(int64_t)}; break;
    case ATTRIBUTE_FLOAT: data = (Bytes){&value->f, sizeof value->f}; break;
    case ATTRIBUTE_FLOATS: data = (Bytes){value->floats.items, (size_t)value->floats.count * sizeof(float)}; break;
    case ATTRIBUTE_STRING: data = value->s; break;
    default:
        graph_fail(c->g, KILN_UNSUPPORTED,
                   "a plugin takes only numbers, lists of numbers and strings as attributes, not \"%s\"",
                   declared->name);
    }
    void *copy = arena_alloc(arena, data.size + 1, 1);
    if (data.size)
        memcpy(copy, data.data, data.size);
    key_put_string(key, result.name);
    KEY_PUT(key, declared->kind);
    key_put_bytes(key, copy, data.size);
    if (declared->kind == ATTRIBUTE_STRING)
        return (kiln_plugin_attribute){result.name, (int64_t)data.size, .text = copy};
    if (declared->kind == ATTRIBUTE_INT || declared->kind == ATTRIBUTE_INTS)
        return (kiln_plugin_attribute){result.name, (int64_t)(data.size / sizeof(int64_t)), .integers = copy};
    return (kiln_plugin_attribute){result.name, (int64_t)(data.size / sizeof(float)), .floats = copy};
}

static PluginUse *describe_use(const OnnxCall *c, const kiln_plugin_operator *custom) {
    Arena *arena = c->im->model->arena;
    const AttributeList *declared = &c->node->attributes;
    kiln_plugin_attribute *attributes = NEW_ARRAY(arena, kiln_plugin_attribute, declared->count);
    PluginUse *use = NEW(arena, PluginUse);
    *use = (PluginUse){custom, attributes, 0, c->n_out};
    Key key = {0};
    KEY_PUT(&key, c->n_out);
    key_put_string(&key, c->node->domain);
    key_put_string(&key, custom->name);
    for (int i = 0; i < declared->count; i++) {
        const OnnxAttribute *attribute = &declared->items[i];
        // In a function, it may refer to one that the caller leaves out.
        if (attr_find(c, attribute->name, (AttributeKind)attribute->kind))
            attributes[use->n_attributes++] = convert_attribute(c, attribute, &key);
    }
    use->digest = key_digest(&key);
    return use;
}

// ---- The node ----

static void add_output(const OnnxCall *c, Node *plugin, const kiln_plugin_type *type, int index) {
    if (!dtype_is_valid(type->dtype) || type->rank < 0 || type->rank > KILN_MAX_RANK)
        call_fail(c, "the plugin gave output %d no valid type and rank", index);
    Shape shape = {.rank = type->rank};
    for (int axis = 0; axis < type->rank; axis++) {
        shape.dims[axis] = dim_from(type->shape[axis]);
        graph_require(c->g, dim_less_equal(dim_of(0), shape.dims[axis]), "the plugin's sizes must be at least 0",
                      shape.dims[axis], dim_of(0));
    }
    build_result(c->g, plugin, type->dtype, &shape);
}

void onnx_lower_custom(const OnnxCall *c, const kiln_plugin_operator *custom) {
    if (c->n_in < 1 || c->n_out < 1 || c->n_in + c->n_out > MAX_PLUGIN_TENSORS)
        graph_fail(c->g, KILN_UNSUPPORTED, "a plugin needs an input and an output, and takes at most %d in all",
                   MAX_PLUGIN_TENSORS);
    Node *in[MAX_PLUGIN_TENSORS];
    kiln_plugin_type *types = NEW_ARRAY(c->im->arena, kiln_plugin_type, c->n_in + c->n_out);
    for (int i = 0; i < c->n_in; i++) {
        in[i] = call_ranked(c, i, 0, KILN_MAX_RANK);
        types[i] = (kiln_plugin_type){in[i]->dtype, in[i]->shape.rank};
        for (int axis = 0; axis < types[i].rank; axis++)
            types[i].shape[axis] = size_from(in[i]->shape.dims[axis]);
    }
    PluginUse *use = describe_use(c, custom);
    Configuring configuring = {
        {use->n_attributes, c->n_in, c->n_out, use->attributes, types, types + c->n_in, {0}, compute, require_equal},
        c};
    const char *refusal = custom->configure(&configuring.node);
    if (configuring.failure)
        fail_with(configuring.failure);
    if (refusal)
        call_fail(c, "the plugin refused it: %s", refusal);

    Node *plugin = graph_insert(c->g, OP_PLUGIN, in[0]->dtype, &(Shape){0}, in, c->n_in, (Attrs){.plugin = use});
    for (int i = 0; i < c->n_out; i++) {
        add_output(c, plugin, &types[c->n_in + i], i);
        call_give(c, i, plugin->results[i]);
    }
    if (!dim_is(dim_from(configuring.node.workspace), 0))
        add_output(c, plugin, &(kiln_plugin_type){KILN_UINT8, 1, {configuring.node.workspace}}, c->n_out);
}
