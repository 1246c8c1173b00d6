#include "onnx/advice.h"
#include "onnx/operators.h"
#include "onnx/ratio.h"

static Node *lower_constant(const OnnxCall *c) {
    const OnnxAttribute *value = attr_find(c, "value", ATTRIBUTE_TENSOR);
    if (!value)
        value = attr_find(c, "sparse_value", ATTRIBUTE_SPARSE_TENSOR);
    if (value) {
        if (!*value->tensor->name)
            value->tensor->name = c->origin->name;
        return import_constant(c->im, c->g, value->tensor, false);
    }
    if (attr_find(c, "value_float", ATTRIBUTE_FLOAT))
        return build_float(c->g, KILN_FLOAT32, attr_float(c, "value_float", 0));
    if (attr_find(c, "value_int", ATTRIBUTE_INT))
        return build_int(c->g, KILN_INT64, attr_int(c, "value_int", 0));
    if (attr_find(c, "value_floats", ATTRIBUTE_FLOATS)) {
        FloatList list = attr_floats(c, "value_floats");
        return emit_list(c->g, KILN_FLOAT32, list.items, list.count);
    }
    if (attr_find(c, "value_ints", ATTRIBUTE_INTS)) {
        IntList list = attr_ints(c, "value_ints");
        return emit_list(c->g, KILN_INT64, list.items, list.count);
    }
    if (attr_find(c, "value_string", ATTRIBUTE_STRING) || attr_find(c, "value_strings", ATTRIBUTE_STRINGS))
        graph_fail(c->g, KILN_UNSUPPORTED, "a string is not supported. " TEXT_ADVICE);
    call_fail(c, "it has no value");
}

static Node *lower_constant_of_shape(const OnnxCall *c) {
    const OnnxAttribute *value = attr_find(c, "value", ATTRIBUTE_TENSOR);
    Node *fill = value ? import_constant(c->im, c->g, value->tensor, false) : build_float(c->g, KILN_FLOAT32, 0);
    Shape shape = call_shape(c, call_values(c, 0, NULL, 0));
    return build_broadcast(c->g, emit_scalar(c->g, fill), &shape);
}

static Node *lower_eye_like(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 2, 2);
    Node *offset = build_sub(g, build_iota(g, &x->shape, 1), build_iota(g, &x->shape, 0));
    return build_cast(g, emit_equal(g, offset, build_int(g, KILN_INT64, attr_int(c, "k", 0))),
                      attr_dtype(c, "dtype", x->dtype));
}

static Dim range_length(const OnnxCall *c, Node *start, Node *limit, Node *delta) {
    Graph *g = c->g;
    Dim first, end, step;
    if (known_integer(g, start, 0, &first) && known_integer(g, limit, 0, &end) && known_integer(g, delta, 0, &step)) {
        Dim span = dim_sub(end, first);
        if (dim_is(step, 1) && dim_is(call_is_negative(c, span), 0))
            return span;
        graph_require(g, dim_not(dim_equals(step, dim_of(0))), "the step must differ from zero", step, dim_of(0));
        return dim_max(dim_div_up(span, step), dim_of(0));
    }
    DType wide = dtype_is_float(start->dtype) ? start->dtype : KILN_FLOAT64;
    Node *span = dtype_size(start->dtype) < (int)sizeof(int64_t)
                     ? build_sub(g, build_cast(g, limit, wide), build_cast(g, start, wide))
                     : build_cast(g, build_sub(g, limit, start), wide);
    Node *steps = build_div(g, span, build_cast(g, delta, wide));
    Node *length = build_binary_with(g, MAP_MAX, build_unary(g, MAP_CEIL, steps), 0);
    Node *stands = fold_to_dims(g, build_binary_with(g, MAP_EQUAL, delta, 0));
    // A length that follows from sizes is finite. Any other is measured together with what may be wrong with it.
    Node *is_finite = !length->is_constant && known_integer(g, length, 0, &end)
                          ? build_int(g, KILN_BOOL, 1)
                          : build_binary_with(g, MAP_LESS, length, (double)INT64_MAX);
    enum { LENGTH, STANDS, IS_FINITE, FACTS };
    Node *facts[FACTS] = {emit_where(g, is_finite, length, 0), stands, is_finite};
    for (int i = 0; i < FACTS; i++)
        facts[i] = build_cast(g, facts[i], KILN_INT64);
    const Dim *found = call_values_of(c, emit_stack(g, facts, FACTS, 0), 0).items;
    graph_require(g, dim_equals(found[STANDS], dim_of(0)), "the step must differ from zero", dim_of(0), dim_of(0));
    graph_require(g, dim_equals(found[IS_FINITE], dim_of(1)),
                  "the start, limit and step must give a finite length, so is_finite must equal true", found[IS_FINITE],
                  dim_of(1));
    return found[LENGTH];
}

static Node *lower_range(const OnnxCall *c) {
    Graph *g = c->g;
    DType dtype = dtype_compute(call_input(c, 0)->dtype);
    Node *start = call_scalar(c, 0, dtype, 0), *delta = call_scalar(c, 2, dtype, 1);
    Dim length = range_length(c, start, call_scalar(c, 1, dtype, 0), delta);
    Node *steps = build_cast(g, emit_positions(g, length, 0, 1), dtype);
    return call_narrow(c, build_add(g, build_mul(g, steps, delta), start));
}

static const OnnxRule rules[] = {
    {"Constant", 1, {0, 0}, lower_constant},
    {"ConstantOfShape", 9, {1, 1}, lower_constant_of_shape},
    {"EyeLike", 9, {1, 1}, lower_eye_like},
    {"Range", 11, {3, 3}, lower_range},
};

const OnnxFamily onnx_sources = {"Constants and ranges", rules, COUNT(rules)};
