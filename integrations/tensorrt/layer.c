// What all layers have, and keeping their ONNX nodes up to date.
#include "layers/lowering.h"

#define LAYER ((Layer *)object)

static const LayerKind *const *const families[] = {arithmetic_layers, indexing_layers, shape_layers, window_layers};

Layer *layer_create(Network *network, const LayerKind *kind, const char *name) {
    Arena *arena = network->object.arena;
    Layer *layer = NEW(arena, Layer);
    *layer = (Layer){{&kind->class, arena}, network, kind, kind->type};
    object_store(&layer->object, object_slot(&layer->object, "name", NULL, 0), text_value(name));
    return layer;
}

kiln_dtype layer_output_type(const Layer *layer, int index) {
    const Value type = object_load(&layer->object, object_slot(&layer->object, "output_type", NULL, index));
    return type.kind ? dtype_from_trt(type.integer) : 0;
}

// ---- Lowering ----

static void connect_parsed(const Layer *layer) {
    const kiln_node_spec *spec;
    require_success(kiln_node_describe(layer->node, &spec));
    for (int i = 0; i < layer->inputs.count; i++) {
        const Tensor *input = layer->inputs.items[i];
        if (input && input->value != spec->inputs[i])
            require_success(kiln_node_set_input(layer->node, i, input->value));
    }
}

static void lower_if_stale(Layer *layer) {
    const int64_t now = layer->network->edits;
    bool is_stale = !layer->lowered || layer->changed > layer->lowered;
    for (int i = 0; i < layer->inputs.count; i++)
        is_stale |= layer->inputs.items[i] && layer->inputs.items[i]->stamp > layer->lowered;
    if (is_stale) {
        (layer->node ? connect_parsed : lower_layer)(layer);
        layer->lowered = now;
        for (int i = 0; i < layer->outputs.count; i++)
            layer->outputs.items[i]->stamp = now;
    }
    layer->checked = now;
}

void layer_update(Layer *layer) {
    Network *network = layer->network;
    if (layer->checked == network->edits)
        return;
    typedef struct {
        Layer *layer;
        int next_input;
    } Step;
    Arena *scratch = arena_scratch();
    VEC(Step) stack = {0};
    layer->visit = ++network->visits;
    VEC_PUSH(scratch, &stack, (Step){layer});
    while (stack.count) {
        Step *top = &stack.items[stack.count - 1];
        if (top->next_input == top->layer->inputs.count) {
            lower_if_stale(top->layer);
            stack.count--;
            continue;
        }
        const Tensor *input = top->layer->inputs.items[top->next_input++];
        Layer *producer = input ? input->producer : NULL;
        if (!producer || producer->checked == network->edits)
            continue;
        if (producer->visit == network->visits)
            fail(KILN_BAD_MODEL, "the network has a cycle through tensor \"%s\"", name_of(input));
        producer->visit = network->visits;
        VEC_PUSH(scratch, &stack, (Step){producer});
    }
    arena_destroy(scratch);
}

// ---- Properties ----

static Tensor *own_tensor(const Network *network, const Object *object) {
    Tensor *tensor = object_as(object, &tensor_class);
    if (tensor->network != network)
        fail(KILN_INVALID_ARGUMENT, "tensor \"%s\" belongs to another network", name_of(tensor));
    return tensor;
}

static Value item(const TensorList *list, int index) {
    return object_value(index >= 0 && index < list->count ? list->items[index] : NULL);
}

static Value get_type(Object *object, Slot slot UNUSED) { return int_value(LAYER->type); }
static Value count_inputs(Object *object, Slot slot UNUSED) { return int_value(LAYER->inputs.count); }
static Value count_outputs(Object *object, Slot slot UNUSED) { return int_value(LAYER->outputs.count); }
static Value get_input(Object *object, Slot slot) { return item(&LAYER->inputs, slot.index); }
static Value get_output(Object *object, Slot slot) { return item(&LAYER->outputs, slot.index); }

static void set_input(Object *object, Slot slot, Value value) {
    Tensor *tensor = own_tensor(LAYER->network, value.data);
    const bool is_fixed = LAYER->node || LAYER->kind->inputs.max == ANY_NUMBER;
    if (slot.index < 0 || slot.index >= (is_fixed ? LAYER->inputs.count : LAYER->kind->inputs.max))
        fail(KILN_INVALID_ARGUMENT, "layer \"%s\" has no input %d", name_of(object), slot.index);
    while (LAYER->inputs.count <= slot.index)
        VEC_PUSH(object->arena, &LAYER->inputs, NULL);
    LAYER->inputs.items[slot.index] = tensor;
    LAYER->network->is_rewired |= LAYER->node != NULL;
}

static void set_name(Object *object, Slot slot, Value name) {
    if (!*(const char *)name.data)
        fail(KILN_INVALID_ARGUMENT, "layer \"%s\" cannot be given an empty name", name_of(object));
    if (LAYER->node)
        require_success(kiln_node_set_name(LAYER->node, name.data));
    object_store(object, slot, name);
}

static void set_output_type(Object *object, Slot slot, Value type) {
    if (slot.index < 0 || slot.index >= LAYER->outputs.count)
        fail(KILN_INVALID_ARGUMENT, "layer \"%s\" has no output %d", name_of(object), slot.index);
    object_store(object, slot, type);
}

static void on_set(Object *object, Slot slot) {
    TensorList *inputs = &LAYER->inputs;
    if (slot.property->input && slot.property->input < inputs->count)
        inputs->items[slot.property->input] = NULL;
    while (!LAYER->node && inputs->count && !inputs->items[inputs->count - 1])
        inputs->count--;
    if (LAYER->lowered)
        LAYER->changed = ++LAYER->network->edits;
}

static const Property layer_properties[] = {
    {"name", KILN_TRT_TEXT, .set = set_name},
    {"type", KILN_TRT_INT, READ_ONLY, .get = get_type},
    {"op_type", KILN_TRT_TEXT, READ_ONLY | OPTIONAL},
    {"metadata", KILN_TRT_TEXT},
    {"precision", KILN_TRT_INT, OPTIONAL, .choices = TRT_TYPES},
    {"output_type", KILN_TRT_INT, INDEXED | OPTIONAL, .choices = TRT_TYPES, .set = set_output_type},
    {"num_inputs", KILN_TRT_INT, READ_ONLY, .get = count_inputs},
    {"num_outputs", KILN_TRT_INT, READ_ONLY, .get = count_outputs},
    {"input", KILN_TRT_OBJECT, INDEXED, .get = get_input, .set = set_input},
    {"output", KILN_TRT_OBJECT, INDEXED | READ_ONLY, .get = get_output},
    {0},
};

const Class layer_class = {"a layer", layer_properties, .on_set = on_set};

// ---- Adding ----

static const LayerKind *find_kind(int type) {
    for (int i = 0; i < COUNT(families); i++)
        for (const LayerKind *const *kind = families[i]; *kind; kind++)
            if ((*kind)->type == type)
                return *kind;
    fail(KILN_UNSUPPORTED,
         "Kiln has no layer of type %d: it lacks plugins, loops, conditionals, assertions and dynamic quantization",
         type);
}

static Object *add_layer(Network *network, int type, int count, Object *const *inputs) {
    const LayerKind *kind = find_kind(type);
    if (count < kind->inputs.min || count > kind->inputs.max || (count && !inputs))
        fail(KILN_INVALID_ARGUMENT, "a %s layer cannot have %d inputs", kind->class.name, count);
    Arena *arena = network->object.arena, *scratch = arena_scratch();
    // Calibration caches know tensors by these names.
    const char *name = arena_format(scratch, "(Unnamed Layer* %d) [%s]", network->layers.count, kind->class.name);
    Layer *layer = layer_create(network, kind, name);
    for (int i = 0; i < count; i++)
        VEC_PUSH(arena, &layer->inputs, own_tensor(network, inputs[i]));
    for (int i = 0; i <= kind->has_second_output; i++) {
        const char *suffix = kind->has_second_output ? (i ? "_2" : "_1") : "";
        VEC_PUSH(arena, &layer->outputs,
                 tensor_create(network, layer, arena_format(scratch, "%s_output%s", name, suffix)));
    }
    if (type == KILN_TRT_FULLY_CONNECTED && network_may_be_implicit(network))
        network_make_implicit(network);
    VEC_PUSH(arena, &network->layers, layer);
    return &layer->object;
}

kiln_status kiln_trt_add_layer(kiln_trt_object *network, int type, int input_count, kiln_trt_object *const *inputs,
                               kiln_trt_object **layer) {
    *layer = NULL;
    RETURN_CAUGHT(*layer = add_layer(object_as(network, &network_class), type, input_count, inputs));
}
