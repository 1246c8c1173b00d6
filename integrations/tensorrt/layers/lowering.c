#include "layers/lowering.h"

void layer_fail(const Lowering *l, const char *format, ...) {
    Text text = text_create(l->arena);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(&text, format, arguments);
    va_end(arguments);
    fail(KILN_BAD_MODEL, "layer \"%s\": %s", name_of(l->layer), text.data);
}

kiln_value *input(const Lowering *l, int index) { return index < l->layer->inputs.count ? l->in[index] : NULL; }

// A request for a float type, or for int8 in the place of one, is a precision. The build passes it on.
static kiln_value *with_output_type(const Lowering *l, kiln_value *y, int index) {
    const kiln_dtype asked = layer_output_type(l->layer, index);
    if (!asked || (dtype_is_float(dtype_of(y)) && (dtype_is_float(asked) || asked == KILN_INT8)))
        return y;
    return cast(l, y, asked);
}

void lower_layer(const Layer *layer) {
    Lowering l = {(Layer *)layer, arena_scratch(), layer->network->is_implicit};
    l.in = NEW_ARRAY(l.arena, kiln_value *, layer->inputs.count);
    for (int i = 0; i < layer->inputs.count; i++)
        l.in[i] = layer->inputs.items[i] ? layer->inputs.items[i]->value : NULL;
    if (l.lead && layer->kind->needs_explicit_batch)
        layer_fail(&l, "it needs a network with an explicit batch");
    l.layer->weights.count = 0;
    kiln_value *first = layer->kind->lower(&l);
    for (int i = 0; i < layer->outputs.count; i++) {
        kiln_value *y = with_output_type(&l, i ? l.second : first, i);
        // Each tensor has a value of its own, which takes its name.
        for (int j = 0; j < layer->inputs.count; j++)
            if (layer->inputs.items[j] && y == layer->inputs.items[j]->value)
                y = NODE(&l, "Identity", {y});
        require_success(kiln_value_set_name(y, name_of(layer->outputs.items[i])));
        info_of(y);
        layer->outputs.items[i]->value = y;
    }
    arena_destroy(l.arena);
}

// ---- Lists of integers ----

void ints_add(Ints *list, int64_t item) {
    if (list->count == COUNT(list->at))
        fail(KILN_UNSUPPORTED, "a layer has more than %d axes, which is Kiln's limit", KILN_MAX_RANK);
    list->at[list->count++] = item;
}

void ints_add_all(Ints *list, Ints more) {
    for (int i = 0; i < more.count; i++)
        ints_add(list, more.at[i]);
}

Ints ints_range(int from, int to) {
    Ints list = {0};
    for (int i = from; i < to; i++)
        ints_add(&list, i);
    return list;
}

Ints ints_repeat(int count, int64_t item) {
    Ints list = {0};
    for (int i = 0; i < count; i++)
        ints_add(&list, item);
    return list;
}

Ints sizes(const Lowering *l, const char *name, int count) {
    const Value value = setting(l, name);
    if (count >= 0 && value.count != count)
        layer_fail(l, "%s is %s, but needs %d items", name, dims_text(value.count, value.dims), count);
    Ints list = {0};
    for (int i = 0; i < value.count; i++)
        ints_add(&list, value.dims[i]);
    return list;
}

// ---- Values ----

const kiln_tensor_info *info_of(kiln_value *x) {
    const kiln_tensor_info *info;
    require_success(kiln_value_info(x, &info));
    return info;
}

int axis_setting(const Lowering *l, const char *name, int rank) {
    const int64_t axis = integer(l, name), own = rank - l->lead;
    if (axis < -own || axis >= own)
        layer_fail(l, "%s is %lld, but there are only %lld axes", name, (long long)axis, (long long)own);
    return (int)(axis < 0 ? axis + rank : axis + l->lead);
}

Ints axes_setting(const Lowering *l, const char *name, int rank) {
    const uint64_t mask = (uint64_t)integer(l, name);
    if (mask >> (rank - l->lead))
        layer_fail(l, "%s is the mask %#llx, but there are only %d axes", name, (long long)mask, rank - l->lead);
    Ints axes = {0};
    for (int axis = l->lead; axis < rank; axis++)
        if (mask >> (axis - l->lead) & 1)
            ints_add(&axes, axis);
    return axes;
}

int single_axis_setting(const Lowering *l, const char *name, int rank) {
    const Ints axes = axes_setting(l, name, rank);
    if (axes.count != 1)
        layer_fail(l, "%s must be a mask with one bit, but it has %d", name, axes.count);
    return (int)axes.at[0];
}

int64_t channel_axis_of(Object *layer) {
    return max_i64(value_of(((Layer *)layer)->inputs.items[0], "shape").count - 3, 0);
}

void require_equal_ranks(const Lowering *l, int count, kiln_value *const *values) {
    for (int i = 1; i < count; i++)
        if (rank_of(values[i]) != rank_of(values[0]))
            layer_fail(l, "its inputs must have one rank, but they have %d and %d", rank_of(values[0]) - l->lead,
                       rank_of(values[i]) - l->lead);
}

// ---- Nodes ----

// All of a layer's nodes have its name, by which reports and precisions then know them.
kiln_value *emit(const Lowering *l, const NodeCall *call) {
    kiln_node_spec spec = {.op_type = call->op_type,
                           .opset = LAYER_OPSET,
                           .name = name_of(l->layer),
                           .input_count = call->count,
                           .inputs = call->list ? call->list : call->in,
                           .output_count = call->second ? 2 : 1,
                           .attributes = call->attributes};
    for (int i = 0; i < COUNT(call->in); i++)
        spec.input_count = call->in[i] ? i + 1 : spec.input_count;
    while (spec.attribute_count < COUNT(call->attributes) && call->attributes[spec.attribute_count].name)
        spec.attribute_count++;
    kiln_node *node;
    require_success(kiln_graph_add_node(graph_of(l->layer->network), &spec, &node));
    if (call->second)
        *call->second = kiln_node_output(node, 1);
    return kiln_node_output(node, 0);
}

static kiln_value *constant(const Lowering *l, kiln_tensor tensor, kiln_ownership ownership) {
    kiln_value *value;
    require_success(kiln_graph_add_constant(graph_of(l->layer->network), &tensor, ownership, &value));
    return value;
}

kiln_value *vector(const Lowering *l, Ints items) {
    const int64_t count = items.count;
    return constant(l, (kiln_tensor){NULL, KILN_INT64, 1, &count, items.at, count * sizeof(int64_t)}, KILN_COPY);
}

kiln_value *index_number(const Lowering *l, int64_t value) {
    return constant(l, (kiln_tensor){NULL, KILN_INT64, 0, NULL, &value, sizeof value}, KILN_COPY);
}

kiln_value *number(const Lowering *l, kiln_dtype dtype, double value) {
    int64_t data;
    scalar_store(dtype, &data, 0, scalar_from_double(dtype, value));
    return constant(l, (kiln_tensor){NULL, dtype, 0, NULL, &data, kiln_dtype_size(dtype)}, KILN_COPY);
}

kiln_value *weights(const Lowering *l, const char *name, Ints shape) {
    const Value given = setting(l, name);
    int64_t count = 1;
    bool is_valid = true;
    for (int axis = 0; axis < shape.count; axis++)
        is_valid &= shape.at[axis] >= 0 && !__builtin_mul_overflow(count, shape.at[axis], &count);
    if (!given.count && count)
        return NULL;
    if (!is_valid || given.count != count)
        layer_fail(l, "%s has %lld values, which do not make the shape %s", name, (long long)given.count,
                   dims_text(shape.count, shape.at));
    const kiln_dtype dtype = dtype_from_trt(given.integer);
    const kiln_tensor tensor = {NULL, dtype, shape.count, shape.at, given.data, weights_size(dtype, count)};
    kiln_value *value = constant(l, tensor, KILN_BORROW);
    VEC_PUSH(l->layer->object.arena, &l->layer->weights, (LayerWeights){name, value});
    return value;
}

kiln_value *cast(const Lowering *l, kiln_value *x, kiln_dtype dtype) {
    return dtype_of(x) == dtype ? x : NODE(l, "Cast", {x}, {INT("to", dtype)});
}

static kiln_dtype wider(kiln_dtype a, kiln_dtype b) {
    if (!a || a == b)
        return b;
    if (dtype_is_float(a) != dtype_is_float(b))
        return dtype_is_float(a) ? a : b;
    if (dtype_bits(a) == dtype_bits(b))
        return dtype_is_float(a) ? KILN_FLOAT32 : KILN_INT64;
    return dtype_bits(a) > dtype_bits(b) ? a : b;
}

void promote(const Lowering *l, int count, kiln_value **values) {
    kiln_dtype widest = 0;
    for (int i = 0; i < count; i++)
        widest = values[i] ? wider(widest, dtype_of(values[i])) : widest;
    for (int i = 0; i < count; i++)
        values[i] = values[i] ? cast(l, values[i], widest) : NULL;
}

kiln_value *binary(const Lowering *l, const char *op_type, kiln_value *a, kiln_value *b) {
    kiln_value *operands[] = {a, b};
    promote(l, COUNT(operands), operands);
    return NODE(l, op_type, {operands[0], operands[1]});
}

kiln_value *reshape(const Lowering *l, kiln_value *x, Ints shape) { return NODE(l, "Reshape", {x, vector(l, shape)}); }

kiln_value *reshape_to(const Lowering *l, kiln_value *x, kiln_value *shape) {
    return NODE(l, "Reshape", {x, shape}, {INT("allowzero", 1)});
}

kiln_value *transpose(const Lowering *l, kiln_value *x, Ints order) {
    return order.count ? NODE(l, "Transpose", {x}, {INTS("perm", order)}) : x;
}

kiln_value *move_axis(const Lowering *l, kiln_value *x, int from, int to) {
    Ints order = {0};
    for (int place = 0, next = 0; place < rank_of(x); place++) {
        next += next == from;
        ints_add(&order, place == to ? from : next++);
    }
    return from == to ? x : transpose(l, x, order);
}

kiln_value *unsqueeze(const Lowering *l, kiln_value *x, Ints axes) {
    return axes.count ? NODE(l, "Unsqueeze", {x, vector(l, axes)}) : x;
}

kiln_value *extent(const Lowering *l, kiln_value *x, int axis) {
    return NODE(l, "Shape", {x}, {INT("start", axis), INT("end", axis + 1)});
}

kiln_value *iota(const Lowering *l, kiln_value *count) {
    return NODE(l, "Range", {index_number(l, 0), reshape(l, count, (Ints){0}), index_number(l, 1)});
}

kiln_value *along(const Lowering *l, kiln_value *x, int axis, int rank) {
    Ints others = ints_range(0, axis);
    ints_add_all(&others, ints_range(axis + 1, rank));
    return unsqueeze(l, x, others);
}

kiln_value *expand_first(const Lowering *l, kiln_value *x, kiln_value *like) {
    kiln_value *ones = vector(l, ints_repeat(rank_of(x) - 1, 1));
    return NODE(l, "Expand", {x, NODE(l, "Concat", {extent(l, like, 0), ones}, {INT("axis", 0)})});
}

kiln_value *index_input(const Lowering *l, int index) {
    kiln_value *x = input(l, index);
    if (!x)
        return NULL;
    if (!dtype_is_integer(dtype_of(x)))
        layer_fail(l, "input %d must hold integers, not %s", index, kiln_dtype_name(dtype_of(x)));
    if (l->lead)
        layer_fail(l, "input %d needs a network with an explicit batch", index);
    return cast(l, x, KILN_INT64);
}
