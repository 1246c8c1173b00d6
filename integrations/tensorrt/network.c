#include "network.h"

static void destroy_onnx(void *network) { kiln_network_destroy(((Network *)network)->onnx); }

void network_touch_layers(Network *network) {
    network->edits++;
    for (int i = 0; i < network->layers.count; i++)
        network->layers.items[i]->changed = network->edits;
}

void network_replace_onnx(Network *network, kiln_network *onnx) {
    destroy_onnx(network);
    network->onnx = onnx;
    network->notes.count = 0;
    for (int i = 0; i < network->tensors.count; i++)
        network->tensors.items[i]->value = NULL;
    network_touch_layers(network);
    for (int i = 0; i < network->inputs.count; i++)
        tensor_declare(network->inputs.items[i]);
}

bool network_may_be_implicit(const Network *network) {
    bool may_be = !(network->flags & (EXPLICIT_BATCH | STRONGLY_TYPED)) && !network->is_parsed;
    for (int i = 0; i < network->inputs.count && may_be; i++) {
        const Value shape = value_of(network->inputs.items[i], "shape");
        may_be = shape.count < KILN_MAX_RANK && !is_dynamic(shape);
    }
    return may_be;
}

void network_make_implicit(Network *network) {
    if (network->is_implicit)
        return;
    if (!network_may_be_implicit(network))
        fail(KILN_INVALID_ARGUMENT, "a network with flags, a parsed model or dynamic sizes has no implicit batch");
    network->is_implicit = true;
    network_touch_layers(network);
    for (int i = 0; i < network->inputs.count; i++)
        tensor_declare(network->inputs.items[i]);
}

// ---- Properties ----

#define NETWORK ((Network *)object)
#define LIST_PROPERTIES(list)                                                                              \
    static Value count_##list(Object *object, Slot slot UNUSED) { return int_value(NETWORK->list.count); } \
    static Value item_of_##list(Object *object, Slot slot) {                                               \
        const bool exists = slot.index >= 0 && slot.index < NETWORK->list.count;                           \
        return object_value(exists ? NETWORK->list.items[slot.index] : NULL);                              \
    }

LIST_PROPERTIES(inputs)
LIST_PROPERTIES(outputs)
LIST_PROPERTIES(layers)

static Value get_flags(Object *object, Slot slot UNUSED) { return int_value(NETWORK->flags); }
static Value get_implicit(Object *object, Slot slot UNUSED) { return int_value(NETWORK->is_implicit); }

static void set_implicit(Object *object, Slot slot UNUSED, Value value) {
    if (value.integer)
        network_make_implicit(NETWORK);
    else if (NETWORK->is_implicit)
        fail(KILN_INVALID_ARGUMENT, "a network cannot lose its implicit batch");
}

static void set_weights_name(Object *object, Slot slot, Value weights) {
    const Value earlier = object_load(object, slot);
    if (earlier.kind && !weights_are_same(earlier, weights))
        fail(KILN_INVALID_ARGUMENT, "other weights are called \"%s\" already", slot.key);
    object_store(object, slot, weights);
}

static const Property network_properties[] = {
    {"name", KILN_TRT_TEXT},
    {"flags", KILN_TRT_INT, READ_ONLY, .get = get_flags},
    {"has_implicit_batch_dimension", KILN_TRT_INT, .get = get_implicit, .set = set_implicit},
    // As in TensorRT 8: shapes are int32, and so are a model's int64 inputs and outputs.
    {"has_no_int64", KILN_TRT_INT},
    {"named_weights", KILN_TRT_WEIGHTS, KEYED | OPTIONAL, .set = set_weights_name},
    // A refittable engine's weights all are, whatever this says.
    {"are_weights_marked_refittable", KILN_TRT_INT, KEYED},
    {"num_inputs", KILN_TRT_INT, READ_ONLY, .get = count_inputs},
    {"num_outputs", KILN_TRT_INT, READ_ONLY, .get = count_outputs},
    {"num_layers", KILN_TRT_INT, READ_ONLY, .get = count_layers},
    {"input", KILN_TRT_OBJECT, READ_ONLY | INDEXED, .get = item_of_inputs},
    {"output", KILN_TRT_OBJECT, READ_ONLY | INDEXED, .get = item_of_outputs},
    {"layer", KILN_TRT_OBJECT, READ_ONLY | INDEXED, .get = item_of_layers},
    {0},
};

const Class network_class = {"a network", network_properties};

static Object *create_network(const kiln_trt_logger *logger, uint32_t flags) {
    Network *network = object_create(&network_class, sizeof *network);
    network->log = log_of(logger);
    network->flags = flags;
    network->edits = 1;
    arena_defer(network->object.arena, destroy_onnx, network);
    require_success(kiln_network_create(LAYER_OPSET, NULL, &network->onnx));
    return object_keep(network);
}

kiln_status kiln_trt_create_network(const kiln_trt_logger *logger, uint32_t flags, kiln_trt_object **network) {
    *network = NULL;
    RETURN_CAUGHT(*network = create_network(logger, flags));
}

static Object *add_input(Network *network, const char *name, int dtype, int rank, const int64_t *shape) {
    if (!name || !*name)
        fail(KILN_INVALID_ARGUMENT, "an input needs a name");
    if (rank < 0 || rank > KILN_MAX_RANK)
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" has the impossible rank %d", name, rank);
    for (int i = 0; i < network->inputs.count; i++)
        if (!strcmp(name_of(network->inputs.items[i]), name))
            fail(KILN_INVALID_ARGUMENT, "the network has an input \"%s\" already", name);
    Tensor *input = tensor_create(network, NULL, name);
    input->is_input = true;
    input->declared = dtype_from_trt(dtype);
    object_store(&input->object, object_slot(&input->object, "shape", NULL, 0), dims_value(rank, shape));
    tensor_declare(input);
    VEC_PUSH(network->object.arena, &network->inputs, input);
    return &input->object;
}

kiln_status kiln_trt_add_input(kiln_trt_object *network, const char *name, int dtype, int rank, const int64_t *shape,
                               kiln_trt_object **tensor) {
    *tensor = NULL;
    RETURN_CAUGHT(*tensor = add_input(object_as(network, &network_class), name, dtype, rank, shape));
}
