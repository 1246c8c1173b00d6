// Inputs whose values decide sizes. Kiln reads them like any others, but TensorRT's programs ask which they are, and
// expect the sizes that follow from them before a run.
#include "config.h"
#include "layers/lowering.h"

// ---- Which they are ----

// A mask of the layer's inputs whose values decide the sizes of its outputs.
static unsigned sizing_inputs(const Layer *layer) {
    const char *op_type = text_of((Layer *)layer, "op_type");
    if (op_type && (!strcmp(op_type, "Range") || !strcmp(op_type, "ConstantOfShape")))
        return 0x7;
    switch (layer->type) {
    case LAYER_FILL: return op_type ? 0 : 0x1;
    case LAYER_ONE_HOT: return op_type ? 0x2 : 0x4;
    case LAYER_RESIZE: return op_type ? 0xC : 0x2;
    case LAYER_SHUFFLE:
    case LAYER_TOPK: return 0x2;
    case LAYER_SLICE: return !op_type ? 0xE : !strcmp(op_type, "Slice") ? 0x1E : 0x2;
    default: return 0;
    }
}

bool tensor_is_shape_input(Tensor *input) {
    const Value shape = input->is_input ? value_of(input, "shape") : (Value){KILN_TRT_NONE};
    if (!shape.kind || (input->declared != KILN_INT32 && input->declared != KILN_INT64) || shape.count > 1 ||
        (shape.count && (shape.dims[0] < 0 || shape.dims[0] > KILN_MAX_RANK)))
        return false;
    Network *network = input->network;
    Arena *scratch = arena_scratch();
    TensorList open = {0};
    for (int i = 0; i < network->layers.count; i++) {
        const Layer *layer = network->layers.items[i];
        for (unsigned mask = sizing_inputs(layer), j = 0; mask && (int)j < layer->inputs.count; mask >>= 1, j++)
            if (mask & 1)
                VEC_PUSH(scratch, &open, layer->inputs.items[j]);
    }
    network->visits++;
    while (open.count && open.items[open.count - 1] != input) {
        const Tensor *tensor = open.items[--open.count];
        Layer *producer = tensor ? tensor->producer : NULL;
        // A shape layer reads no values.
        if (!producer || producer->visit == network->visits || producer->type == LAYER_SHAPE)
            continue;
        producer->visit = network->visits;
        for (int i = 0; i < producer->inputs.count; i++)
            VEC_PUSH(scratch, &open, producer->inputs.items[i]);
    }
    const bool is_reached = open.count > 0;
    arena_destroy(scratch);
    return is_reached;
}

// ---- What follows from them ----

// Makes the input what is usual in the profile: a constant if it has values there, and else of a fixed shape.
static void assume_usual(Tensor *input, const Object *profile) {
    const Value values = profile_item(profile, values_properties[USUAL], name_of(input));
    const Value usual = profile_item(profile, shape_properties[USUAL], name_of(input));
    const Value shape = usual.kind ? usual : value_of(input, "shape");
    input->stamp = ++input->network->edits;
    if (!values.kind) {
        require_success(kiln_value_set_type(input->value, input->declared, (int)shape.count, shape.dims, NULL));
        return;
    }
    int64_t data[KILN_MAX_RANK];
    for (int i = 0; i < values.count; i++)
        scalar_store(input->declared, data, i, scalar_from_double(input->declared, (double)values.dims[i]));
    const size_t size = (size_t)values.count * kiln_dtype_size(input->declared);
    const kiln_tensor tensor = {NULL, input->declared, (int)shape.count, shape.dims, data, size};
    kiln_value *constant;
    require_success(kiln_graph_add_constant(graph_of(input->network), &tensor, KILN_COPY, &constant));
    input->value = constant;
}

static void find_sized(Network *network, const Object *profile, bool *is_sized) {
    for (int i = 0; i < network->inputs.count; i++)
        assume_usual(network->inputs.items[i], profile);
    for (int i = 0; i < network->outputs.count; i++) {
        const kiln_tensor_info *info = tensor_info(network->outputs.items[i]);
        is_sized[i] = !is_dynamic(dims_value(info->rank, info->shape));
    }
}

const bool *outputs_sized_by_shape_inputs(Network *network, const Object *profile) {
    Arena *scratch = arena_scratch();
    bool *is_sized = NEW_ARRAY(scratch, bool, network->outputs.count), has_values = false;
    kiln_value **own = NEW_ARRAY(scratch, kiln_value *, network->inputs.count);
    for (int i = 0; i < network->inputs.count; i++) {
        own[i] = network->inputs.items[i]->value;
        has_values |=
            profile && profile_item(profile, values_properties[USUAL], name_of(network->inputs.items[i])).kind;
    }
    if (!has_values)
        return is_sized;
    // Values that the network cannot take, such as Polygraphy's default of ones, show nothing.
    kiln_status status;
    CATCH(status, find_sized(network, profile, is_sized));
    kiln_status_free(status);
    for (int i = 0; i < network->inputs.count; i++) {
        network->inputs.items[i]->value = own[i];
        tensor_declare(network->inputs.items[i]);
    }
    return is_sized;
}
