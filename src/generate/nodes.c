#include "generate/nodes.h"

enum { OPSET = 18 };

kiln_value *add_op(kiln_graph *graph, const char *type, const Operands *operands) {
    kiln_attribute attributes[COUNT(operands->attributes)];
    kiln_node_spec spec = {type,
                           .opset = OPSET,
                           .name = arena_format(arena_scratch(), OWN("%s"), type),
                           .inputs = operands->inputs,
                           .output_count = strcmp(type, "TopK") != 0 ? 1 : 2,
                           .attributes = attributes};
    while (spec.input_count < COUNT(operands->inputs) && operands->inputs[spec.input_count])
        spec.input_count++;
    for (int i = 0; i < COUNT(attributes) && operands->attributes[i].name; i++)
        attributes[spec.attribute_count++] =
            (kiln_attribute){operands->attributes[i].name, KILN_ATTRIBUTE_INT, 1, &operands->attributes[i].value};
    kiln_node *node;
    require_success(kiln_graph_add_node(graph, &spec, &node));
    return kiln_node_output(node, 0);
}

kiln_value *add_constant(kiln_graph *graph, kiln_dtype dtype, int rank, const int64_t *shape, const void *data) {
    size_t size = kiln_dtype_size(dtype);
    for (int axis = 0; axis < rank; axis++)
        size *= (size_t)shape[axis];
    kiln_value *value;
    require_success(
        kiln_graph_add_constant(graph, &(kiln_tensor){NULL, dtype, rank, shape, data, size}, KILN_COPY, &value));
    return value;
}

kiln_value *add_int(kiln_graph *graph, int64_t value) { return add_constant(graph, KILN_INT64, 0, NULL, &value); }

kiln_value *add_float(kiln_graph *graph, float value) { return add_constant(graph, KILN_FLOAT32, 0, NULL, &value); }

kiln_value *add_cast(kiln_graph *graph, kiln_value *x, kiln_dtype dtype) {
    return OP(graph, "Cast", {x}, {{"to", dtype}});
}

kiln_value *add_reshape(kiln_graph *graph, kiln_value *x, kiln_value *shape) {
    return OP(graph, "Reshape", {x, shape});
}

kiln_value *add_size(kiln_graph *graph, kiln_value *x, int axis) {
    return OP(graph, "Shape", {x}, {{"start", axis}, {"end", axis + 1}});
}

kiln_value *add_range(kiln_graph *graph, kiln_value *start, kiln_value *end) {
    return OP(graph, "Range", {OP(graph, "Squeeze", {start}), OP(graph, "Squeeze", {end}), add_int(graph, 1)});
}

kiln_value *add_named(kiln_graph *graph, kiln_value *x, const char *name) {
    kiln_value *named = OP(graph, "Identity", {x});
    require_success(kiln_value_set_name(named, name));
    return named;
}

const kiln_tensor_info *info_of(kiln_value *value) {
    const kiln_tensor_info *info;
    require_success(kiln_value_info(value, &info));
    return info;
}
