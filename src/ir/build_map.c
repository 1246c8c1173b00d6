// The builders of maps. A map is computed at the smallest shape that its operands need, and broadcast afterwards.
#include "ir/fold.h"

enum { MAX_OPERANDS = 3, FLOAT32_EXACT_BITS = 24, FLOAT64_EXACT_BITS = 53 };

// Whether every value of `from` is also one of `to`.
static bool holds_exactly(DType to, DType from) {
    if (from == KILN_BOOL)
        return to != KILN_FLOAT8_E8M0 && dtype_bits(to) > 2;
    if (to == KILN_FLOAT64)
        return dtype_is_float(from) || dtype_bits(from) <= FLOAT64_EXACT_BITS;
    if (to == KILN_FLOAT32)
        return dtype_is_float(from) ? from != KILN_FLOAT64 : dtype_bits(from) <= FLOAT32_EXACT_BITS;
    return dtype_is_integer(to) && dtype_is_integer(from) && dtype_bits(to) > dtype_bits(from) &&
           (dtype_is_unsigned(from) || !dtype_is_unsigned(to));
}

static Node *simplify_cast(Graph *g, DType dtype, Node *x) {
    if (x->dtype == dtype)
        return x;
    if (node_is_map(x, MAP_CAST) && holds_exactly(x->dtype, x->in[0]->dtype))
        return build_cast(g, x->in[0], dtype);
    if (x->op == OP_DIMS && !dtype_is_float(x->dtype) && (dtype == KILN_FLOAT32 || dtype == KILN_FLOAT64))
        return build_dims(g, dtype, &x->shape, x->attrs.values);
    return NULL;
}

// What a root must be taken of to agree with a power, which ignores the sign of a zero or an infinity.
static Node *radicand(Graph *g, Node *x) {
    Node *is_lowest = build_binary_with(g, MAP_EQUAL, x, -INFINITY);
    return build_add(g, build_select(g, is_lowest, build_float(g, x->dtype, INFINITY), x), build_float(g, x->dtype, 0));
}

static Node *simplify_power(Graph *g, DType dtype, Node *x, const Node *exponent) {
    if (constant_is(exponent, 1))
        return x;
    if (constant_is(exponent, 2))
        return build_map(g, MAP_MUL, dtype, (Node *[]){x, x});
    if (constant_is(exponent, 3))
        return build_map(g, MAP_MUL, dtype,
                         (Node *[]){build_map(g, MAP_MUL, dtype_compute(dtype), (Node *[]){x, x}), x});
    if (constant_is(exponent, 0.5) || constant_is(exponent, -0.5))
        return build_map(g, constant_is(exponent, 0.5) ? MAP_SQRT : MAP_RSQRT, dtype, (Node *[]){radicand(g, x)});
    return NULL;
}

// A scale or bias starts as 1 or 0, but does not stay so.
static bool always_is(const Node *node, double value) { return !node->is_refittable && constant_is(node, value); }

// Adding -0 changes nothing, and nor does subtracting +0. The other zero turns -0 into +0.
static bool is_neutral_zero(const Node *node, MapOp map) {
    Scalar value;
    return always_is(node, 0) && constant_uniform(node, &value) &&
           (!dtype_is_float(node->dtype) || (signbit(value.f) != 0) == (map == MAP_ADD));
}

static Node *other_than(Node *const *in, double value) {
    if (always_is(in[1], value))
        return in[0];
    return always_is(in[0], value) ? in[1] : NULL;
}

static Node *simplify_logic(Node *const *in, bool neutral) {
    for (int i = 0; i < 2; i++)
        if (constant_is(in[i], !neutral))
            return in[i];
    return in[0] == in[1] ? in[0] : other_than(in, neutral);
}

// A simpler node with the map's value, though perhaps not its type; or NULL.
static Node *simplify_map(Graph *g, MapOp map, DType dtype, Node *const *in) {
    switch (map) {
    case MAP_CAST: return simplify_cast(g, dtype, in[0]);
    case MAP_BITCAST: return in[0];
    case MAP_NEG:
    case MAP_NOT: return node_is_map(in[0], map) ? in[0]->in[0] : NULL;
    case MAP_FLOOR:
    case MAP_CEIL:
    case MAP_ROUND: return dtype_is_float(dtype) ? NULL : in[0];
    case MAP_ADD: return is_neutral_zero(in[1], map) ? in[0] : is_neutral_zero(in[0], map) ? in[1] : NULL;
    case MAP_MUL: return other_than(in, 1);
    case MAP_SUB: return is_neutral_zero(in[1], map) ? in[0] : NULL;
    case MAP_DIV:
        if (always_is(in[0], 1) && node_is_map(in[1], MAP_SQRT))
            return build_map(g, MAP_RSQRT, dtype, in[1]->in);
        return always_is(in[1], 1) ? in[0] : NULL;
    case MAP_POW: return simplify_power(g, dtype, in[0], in[1]);
    case MAP_MIN:
    case MAP_MAX: return in[0] == in[1] ? in[0] : NULL;
    case MAP_AND:
    case MAP_OR: return dtype == KILN_BOOL ? simplify_logic(in, map == MAP_AND) : NULL;
    case MAP_SELECT:
        if (in[1] == in[2] || constant_is(in[0], 1))
            return in[1];
        if (node_is_map(in[0], MAP_NOT))
            return build_map(g, MAP_SELECT, dtype, (Node *[]){in[0]->in[0], in[2], in[1]});
        return constant_is(in[0], 0) ? in[2] : NULL;
    default: return NULL;
    }
}

// `full`, less the axes along which every operand repeats.
static Shape varying_shape(const Shape *full, Node *const *sources, int count) {
    Shape shape = *full;
    for (int axis = 0; axis < full->rank; axis++) {
        Dim size = dim_of(1);
        for (int i = 0; i < count; i++) {
            int own_axis = axis - (full->rank - sources[i]->shape.rank);
            Dim own = own_axis < 0 ? dim_of(1) : sources[i]->shape.dims[own_axis];
            if (!dim_is(own, 1) && !dim_same(own, size))
                size = dim_is(size, 1) ? own : full->dims[axis];
        }
        shape.dims[axis] = size;
    }
    return shape;
}

Node *build_map(Graph *g, MapOp map, DType dtype, Node *const *operands) {
    int count = map_inputs(map);
    Node *in[MAX_OPERANDS] = {0};
    Shape full = operands[0]->shape;
    for (int i = 0; i < count; i++) {
        full = build_common_shape(g, &full, &operands[i]->shape);
        in[i] = unbroadcast(operands[i]);
    }
    Shape shape = varying_shape(&full, in, count);
    for (int i = 0; i < count; i++)
        in[i] = build_broadcast(g, in[i], &shape);
    Node *result = simplify_map(g, map, dtype, in);
    if (!result || result->dtype != dtype)
        result = fold_or_insert(g, OP_MAP, dtype, &shape, in, count, (Attrs){.map = map});
    return build_broadcast(g, result, &full);
}

static bool is_literal(const Node *node) { return node->op == OP_CONSTANT && node->shape.rank == 0; }

static DType result_type(Graph *g, MapOp map, const Node *a, const Node *b) {
    if (dtype_compute(a->dtype) != dtype_compute(b->dtype))
        graph_fail(g, KILN_BAD_MODEL, "the operands of %s must have one type, but they are %s and %s", map_name(map),
                   dtype_name(a->dtype), dtype_name(b->dtype));
    if (map == MAP_EQUAL || map == MAP_LESS || map == MAP_LESS_EQUAL)
        return KILN_BOOL;
    // Of two literals, the wider one is from build_float.
    return is_literal(a) && (!is_literal(b) || dtype_bits(b->dtype) < dtype_bits(a->dtype)) ? b->dtype : a->dtype;
}

static void check_kind(Graph *g, MapOp map, DType dtype) {
    if (!map_has(map, dtype_is_float(dtype) ? TAKES_FLOATS : dtype == KILN_BOOL ? TAKES_BOOL : TAKES_INTEGERS))
        graph_fail(g, KILN_BAD_MODEL, "%s does not take %s", map_name(map), dtype_name(dtype));
}

Node *build_unary(Graph *g, MapOp map, Node *x) {
    check_kind(g, map, x->dtype);
    return build_map(g, map, map == MAP_IS_NAN ? KILN_BOOL : x->dtype, &x);
}

Node *build_binary(Graph *g, MapOp map, Node *a, Node *b) {
    check_kind(g, map, a->dtype);
    return build_map(g, map, result_type(g, map, a, b), (Node *[]){a, b});
}

Node *build_binary_with(Graph *g, MapOp map, Node *x, double value) {
    if (map == MAP_ADD && value == 0)
        return x;
    return build_binary(g, map, x, build_float(g, dtype_compute(x->dtype), value));
}

Node *build_select(Graph *g, Node *condition, Node *a, Node *b) {
    if (condition->dtype != KILN_BOOL)
        graph_fail(g, KILN_BAD_MODEL, "a condition must be bool, but is %s", dtype_name(condition->dtype));
    return build_map(g, MAP_SELECT, result_type(g, MAP_SELECT, a, b), (Node *[]){condition, a, b});
}

Node *build_cast(Graph *g, Node *x, DType dtype) { return x->dtype == dtype ? x : build_map(g, MAP_CAST, dtype, &x); }

Node *build_bitcast(Graph *g, Node *x, DType dtype) {
    if (dtype_size(dtype) != dtype_size(x->dtype))
        graph_fail(g, KILN_BAD_MODEL, "%s and %s differ in size", dtype_name(x->dtype), dtype_name(dtype));
    return build_map(g, MAP_BITCAST, dtype, &x);
}
