#include "network.h"

#define TENSOR ((Tensor *)object)

Tensor *tensor_create(Network *network, Layer *producer, const char *name) {
    Arena *arena = network->object.arena;
    Tensor *tensor = NEW(arena, Tensor);
    *tensor = (Tensor){{&tensor_class, arena}, network, producer};
    object_store(&tensor->object, object_slot(&tensor->object, "name", NULL, 0), text_value(name));
    VEC_PUSH(arena, &network->tensors, tensor);
    return tensor;
}

static void declare(Tensor *input, const Value *own) {
    Network *network = input->network;
    const int lead = network->is_implicit, rank = lead + (int)own->count;
    int64_t shape[KILN_MAX_RANK + 1] = {-1};
    const char *names[KILN_MAX_RANK + 1] = {"batch"};
    for (int axis = 0; axis < own->count; axis++) {
        shape[lead + axis] = own->dims[axis];
        names[lead + axis] =
            object_load(&input->object, object_slot(&input->object, "dimension_name", NULL, axis)).data;
    }
    if (input->value)
        require_success(kiln_value_set_type(input->value, input->declared, rank, shape, names));
    else
        require_success(kiln_graph_add_input(graph_of(network), name_of(input), input->declared, rank, shape, names,
                                             &input->value));
    input->stamp = ++network->edits;
}

void tensor_declare(Tensor *input) {
    const Value shape = value_of(input, "shape");
    declare(input, &shape);
}

void tensor_mark_output(Tensor *tensor, bool is_output) {
    TensorList *outputs = &tensor->network->outputs;
    if (is_output && !tensor->is_output)
        VEC_PUSH(tensor->object.arena, outputs, tensor);
    if (!is_output && tensor->is_output) {
        int kept = 0;
        for (int i = 0; i < outputs->count; i++)
            if (outputs->items[i] != tensor)
                outputs->items[kept++] = outputs->items[i];
        outputs->count = kept;
    }
    tensor->is_output = is_output;
}

const kiln_tensor_info *tensor_info(Tensor *tensor) {
    if (tensor->producer)
        layer_update(tensor->producer);
    const kiln_tensor_info *info;
    require_success(kiln_value_info(tensor->value, &info));
    return info;
}

kiln_dtype tensor_own_dtype(Tensor *tensor) {
    if (tensor->imported && !tensor->network->is_rewired)
        return tensor->imported->dtype;
    return tensor->is_input ? tensor->declared : tensor_info(tensor)->dtype;
}

// ---- Properties ----

static void set_name(Object *object, Slot slot, Value name) {
    if (!*(const char *)name.data)
        fail(KILN_INVALID_ARGUMENT, "tensor \"%s\" cannot be given an empty name", name_of(object));
    if (TENSOR->value)
        require_success(kiln_value_set_name(TENSOR->value, name.data));
    object_store(object, slot, name);
}

static Value get_shape(Object *object, Slot slot) {
    if (TENSOR->is_input)
        return object_load(object, slot);
    const Network *network = TENSOR->network;
    const bool is_as_imported = TENSOR->imported && !network->is_reshaped && !network->is_rewired;
    const kiln_tensor_info *info = is_as_imported ? TENSOR->imported : tensor_info(TENSOR);
    const int lead = network->is_implicit;
    return dims_value(info->rank - lead, info->shape + lead);
}

static void set_shape(Object *object, Slot slot, Value shape) {
    if (!TENSOR->is_input)
        fail(KILN_INVALID_ARGUMENT, "\"%s\" is not an input, so its shape follows from others", name_of(object));
    declare(TENSOR, &shape);
    TENSOR->network->is_reshaped = TENSOR->network->is_parsed;
    object_store(object, slot, shape);
}

static void set_dimension_name(Object *object, Slot slot, Value name) {
    if (!TENSOR->is_input || slot.index < 0 || slot.index >= value_of(object, "shape").count)
        fail(KILN_INVALID_ARGUMENT, "\"%s\" is not an input with an axis %d", name_of(object), slot.index);
    object_store(object, slot, name);
    tensor_declare(TENSOR);
}

// TensorRT has no float64, and before version 10 no int64. A build converts such inputs and outputs.
static Value get_dtype(Object *object, Slot slot) {
    if (is_set(object, "dtype") && (TENSOR->is_input || TENSOR->is_output))
        return object_load(object, slot);
    const kiln_dtype dtype = tensor_own_dtype(TENSOR);
    if (dtype == KILN_INT64 && int_of(TENSOR->network, "has_no_int64"))
        return int_value(TRT_INT32);
    return int_value(dtype == KILN_FLOAT64 ? TRT_FLOAT : dtype_to_trt(dtype, name_of(object)));
}

static void set_dtype(Object *object, Slot slot, Value dtype) {
    object_store(object, slot, dtype);
    // An identity layer converts to it.
    if (TENSOR->producer)
        TENSOR->producer->changed = ++TENSOR->network->edits;
}

static void set_range(Object *object, Slot slot, Value range) {
    const float *ends = range.data;
    if (range.kind && (range.count != 2 || !isfinite(ends[0]) || !isfinite(ends[1]) || ends[0] > ends[1]))
        fail(KILN_INVALID_ARGUMENT, "the dynamic range of \"%s\" must be two finite numbers, the least first",
             name_of(object));
    object_store(object, slot, range);
}

static Value get_is_shape(Object *object, Slot slot UNUSED) { return int_value(tensor_is_shape_input(TENSOR)); }
static Value get_is_input(Object *object, Slot slot UNUSED) { return int_value(TENSOR->is_input); }
static Value get_is_output(Object *object, Slot slot UNUSED) { return int_value(TENSOR->is_output); }
static void set_is_output(Object *object, Slot slot UNUSED, Value value) { tensor_mark_output(TENSOR, value.integer); }

static const Property tensor_properties[] = {
    {"name", KILN_TRT_TEXT, .set = set_name},
    {"shape", KILN_TRT_DIMS, .get = get_shape, .set = set_shape},
    {"dtype", KILN_TRT_INT, .choices = TRT_TYPES, .get = get_dtype, .set = set_dtype},
    {"dimension_name", KILN_TRT_TEXT, INDEXED | OPTIONAL, .set = set_dimension_name},
    {"dynamic_range", KILN_TRT_FLOATS, OPTIONAL, .set = set_range},
    {"allowed_formats", KILN_TRT_INT, .fallback = 1},
    {"location", KILN_TRT_INT, .choices = 2},
    {"broadcast_across_batch", KILN_TRT_INT},
    {"is_network_input", KILN_TRT_INT, READ_ONLY, .get = get_is_input},
    {"is_network_output", KILN_TRT_INT, .get = get_is_output, .set = set_is_output},
    {"is_shape_tensor", KILN_TRT_INT, READ_ONLY, .get = get_is_shape},
    {"is_execution_tensor", KILN_TRT_INT, READ_ONLY, .fallback = 1},
    {0},
};

const Class tensor_class = {"a tensor", tensor_properties};
