#include "cuda/codegen/dense_ports.h"

static const char *element_parameters(Arena *arena, DType dtype, const char *passing) {
    return arena_format(arena, "Index at, %s %svalue", cuda_type_name(dtype_compute(dtype)), passing);
}

void prelude_reader(Prelude *prelude, const char *name, const Node *node) {
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Dim at = formula_variable(formula, "at", shape_elements(&node->shape));
    Value value;
    if (node->op == OP_INPUT) {
        value = formula_load(formula, node->attrs.index, at);
    } else {
        Dim coordinates[MAX_RANK];
        index_split(node->shape.rank, node->shape.dims, at, coordinates);
        value = formula_value(formula, node, coordinates);
    }
    formula_yield(formula, "value", value);
    prelude_formula(prelude, name, element_parameters(prelude->arena, node->dtype, "&"), formula);
}

void prelude_writer(Prelude *prelude, const char *name, int port) {
    const Node *node = prelude->group->ports[port].node;
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Dim at = formula_variable(formula, "at", shape_elements(&node->shape));
    formula_store(formula, port, at, formula_given(formula, dtype_compute(node->dtype), "value"));
    prelude_formula(prelude, name, element_parameters(prelude->arena, node->dtype, ""), formula);
}

void prelude_combiner(Prelude *prelude, Combine combine, DType dtype) {
    const DType compute = dtype_compute(dtype);
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Value operands[] = {formula_given(formula, compute, "total"), formula_given(formula, compute, "next")};
    const bool replaces = combine == COMBINE_REPLACE;
    formula_yield(formula, "total",
                  replaces ? operands[1] : formula_map(formula, combine_map(combine), compute, operands));
    prelude_type(prelude, "Value", compute);
    prelude_formula(prelude, "combine_into", "Value &total, Value next", formula);
}
