// Shape arithmetic: integer and bool tensors whose elements are expressions.
#include "ir/fold.h"

// Shapes, pads and the like are far smaller than this.
enum { MAX_SYMBOLIC_ELEMENTS = 128, MAX_KNOWN_ELEMENTS = 1 << 20 };

static bool is_small(const Shape *shape, int64_t limit) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        Dim size = shape->dims[axis];
        if (!dim_is_constant(size) || size.constant > limit || (count *= size.constant) > limit)
            return false;
    }
    return true;
}

static Dim dim_magnitude(Dim a) { return dim_max(a, dim_negated(a)); }
static Dim dim_differs(Dim a, Dim b) { return dim_not(dim_equals(a, b)); }

static Dim divide_truncating(Dim a, Dim b) {
    Dim quotient = dim_div(dim_magnitude(a), dim_magnitude(b));
    Dim opposite_signs = dim_differs(dim_less(a, dim_of(0)), dim_less(b, dim_of(0)));
    return dim_select(opposite_signs, dim_negated(quotient), quotient);
}

static bool map_dims(MapOp map, DType dtype, const Dim *x, Dim *result) {
    bool is_bool = dtype == KILN_BOOL;
    switch (map) {
    case MAP_COPY: *result = x[0]; return true;
    case MAP_CAST: *result = is_bool ? dim_differs(x[0], dim_of(0)) : x[0]; return true;
    case MAP_NEG: *result = dim_negated(x[0]); return true;
    case MAP_ABS: *result = dim_magnitude(x[0]); return true;
    case MAP_ADD: *result = dim_add(x[0], x[1]); return true;
    case MAP_SUB: *result = dim_sub(x[0], x[1]); return true;
    case MAP_MUL: *result = dim_mul(x[0], x[1]); return true;
    case MAP_DIV: *result = divide_truncating(x[0], x[1]); return true;
    case MAP_REM:
        *result = dim_lower_bound(x[0]) >= 0 ? dim_mod(x[0], dim_magnitude(x[1]))
                                             : dim_sub(x[0], dim_mul(divide_truncating(x[0], x[1]), x[1]));
        *result = dim_mul(*result, dim_differs(x[1], dim_of(0)));
        return true;
    case MAP_MIN: *result = dim_min(x[0], x[1]); return true;
    case MAP_MAX: *result = dim_max(x[0], x[1]); return true;
    case MAP_EQUAL: *result = dim_equals(x[0], x[1]); return true;
    case MAP_LESS: *result = dim_less(x[0], x[1]); return true;
    case MAP_LESS_EQUAL: *result = dim_less_equal(x[0], x[1]); return true;
    case MAP_SELECT: *result = dim_select(x[0], x[1], x[2]); return true;
    default: break;
    }
    if (!is_bool)
        return false;
    switch (map) {
    case MAP_NOT: *result = dim_not(x[0]); return true;
    case MAP_AND: *result = dim_mul(x[0], x[1]); return true;
    case MAP_OR: *result = dim_max(x[0], x[1]); return true;
    case MAP_XOR: *result = dim_differs(x[0], x[1]); return true;
    default: return false;
    }
}

// Whether the value is made as counts of elements are, and not as a hash is: from small multiples of low powers.
static bool is_like_a_size(Dim value, int64_t most_coefficient, int most_power) {
    for (int i = 0; value.poly && i < value.poly->n_terms; i++) {
        const Term *term = &value.poly->terms[i];
        if (term->coefficient < -most_coefficient || term->coefficient > most_coefficient)
            return false;
        for (int j = most_power; j < term->n_factors; j++)
            if (dim_same((Dim){0, term->factors[j]->alone}, (Dim){0, term->factors[j - most_power]->alone}))
                return false;
    }
    return true;
}

bool fits_without_wrapping(Graph *g, DType dtype, Dim value) {
    enum { INT32_COEFFICIENT = 1 << 12, INT32_OFFSET = 1 << 24, INT64_POWER = 3 };
    const int64_t lower = dim_lower_bound(value), upper = dim_upper_bound(value);
    if (dtype == KILN_BOOL)
        return !dim_is_constant(value) || value.constant == 0 || value.constant == 1;
    if (dtype == KILN_INT64 || dtype == KILN_UINT64)
        return (dtype == KILN_INT64 || lower >= 0) &&
               ((lower > INT64_MIN && upper < INT64_MAX) || is_like_a_size(value, INT32_MAX / 2, INT64_POWER));
    if (lower >= dtype_lowest(dtype).i && upper <= dtype_highest(dtype).i)
        return true;
    if (dtype != KILN_INT32 || value.constant < -INT32_OFFSET || value.constant > INT32_OFFSET ||
        !is_like_a_size(value, INT32_COEFFICIENT, 1))
        return false;
    // Some converters keep all sizes in int32. Those stay expressions, and each run checks that they did not wrap.
    const Dim limit = dim_of(INT32_MAX), magnitude = lower >= -INT32_MAX ? value : dim_magnitude(value);
    graph_require(g, dim_less_equal(magnitude, limit), "a size in int32 must be at most that type's largest value",
                  magnitude, limit);
    return true;
}

static void split_position(const Shape *shape, int64_t position, int64_t *coordinates) {
    for (int axis = shape->rank; axis-- > 0;) {
        coordinates[axis] = position % shape->dims[axis].constant;
        position /= shape->dims[axis].constant;
    }
}

// -1 if the coordinates lie outside.
static int64_t join_position(const Shape *shape, const int64_t *coordinates) {
    int64_t position = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (coordinates[axis] < 0 || coordinates[axis] >= shape->dims[axis].constant)
            return -1;
        position = position * shape->dims[axis].constant + coordinates[axis];
    }
    return position;
}

static bool view_element(const Node *node, const Dim *const *in, int64_t position, Dim *result) {
    int64_t at[MAX_RANK] = {0}, from[MAX_RANK] = {0};
    split_position(&node->shape, position, at);
    int piece = 0;
    if (node->op == OP_CONCAT)
        for (int axis = node->attrs.axis; at[axis] >= node->in[piece]->shape.dims[axis].constant; piece++)
            at[axis] -= node->in[piece]->shape.dims[axis].constant;
    const Shape *source = &node->in[piece]->shape;
    for (int axis = 0; axis < source->rank; axis++) {
        Dim index = dim_of(at[axis]);
        if (node->op == OP_BROADCAST && dim_is(source->dims[axis], 1))
            index = dim_of(0);
        else if (node->op == OP_SLICE)
            index = dim_add(node->attrs.slice.start[axis], dim_times(index, node->attrs.slice.step[axis]));
        else if (node->op == OP_PAD)
            index = dim_sub(index, node->attrs.before[axis]);
        else if (node->op == OP_GATHER)
            index = in[1 + axis][position];
        if (!dim_is_constant(index))
            return false;
        if (node->op == OP_GATHER && index.constant < 0)
            index.constant += source->dims[axis].constant;
        from[node->op == OP_TRANSPOSE ? node->attrs.permutation[axis] : axis] = index.constant;
    }
    int64_t found = join_position(source, from);
    if (found < 0 && node->op != OP_PAD)
        return false;
    *result = found < 0 ? in[1][0] : in[piece][found];
    return true;
}

static bool reduced_element(const Node *node, const Dim *in, int64_t position, Dim *result) {
    const Shape *source = &node->in[0]->shape;
    bool started = false;
    for (int64_t i = 0, count = shape_elements(source).constant; i < count; i++) {
        int64_t at[MAX_RANK] = {0};
        split_position(source, i, at);
        for (int axis = 0; axis < source->rank; axis++)
            if (node->attrs.reduce.axes >> axis & 1)
                at[axis] = 0;
        if (join_position(&node->shape, at) != position)
            continue;
        if (started)
            map_dims(combine_map(node->attrs.reduce.combine), node->dtype, (Dim[3]){*result, in[i]}, result);
        else
            *result = in[i];
        started = true;
    }
    return started;
}

static bool element(const Node *node, const Dim *const *in, int64_t position, Dim *result) {
    switch (node->op) {
    case OP_IOTA: *result = dim_of(position); return true;
    case OP_RESHAPE: *result = in[0][position]; return true;
    case OP_REDUCE: return reduced_element(node, in[0], position, result);
    case OP_MAP: {
        Dim operands[3] = {0};
        for (int i = 0; i < node->n_in; i++)
            operands[i] = in[i][position];
        return map_dims(node->attrs.map, node->dtype, operands, result);
    }
    default: return view_element(node, in, position, result);
    }
}

// The others only pick among values that fit.
static bool may_wrap(const Node *node) {
    if (node->op != OP_MAP)
        return node->op == OP_REDUCE;
    const MapOp map = node->attrs.map;
    return map == MAP_CAST ? node->dtype != KILN_INT64 : map != MAP_SELECT && map != MAP_MIN && map != MAP_MAX;
}

static void fold_elements(Graph *g, const Node *node, const Dim **folded) {
    const Dim *in[MAX_SYMBOLIC_ELEMENTS];
    for (int i = 0; i < node->n_in; i++)
        if (!(in[i] = known_values(g, node->in[i])))
            return;
    int64_t count = shape_elements(&node->shape).constant;
    Dim *values = NEW_ARRAY(g->model->arena, Dim, count);
    for (int64_t i = 0; i < count; i++)
        if (!element(node, in, i, &values[i]) || (may_wrap(node) && !fits_without_wrapping(g, node->dtype, values[i])))
            return;
    *folded = values;
}

// Builders fold as they go, so a value that is known is at most a broadcast away from a constant or an OP_DIMS.
static bool is_known(const Node *node) {
    const Node *source = node->op == OP_BROADCAST ? node->in[0] : node;
    return !dtype_is_float(node->dtype) && (source->is_constant || source->op == OP_DIMS);
}

const Dim *fold_symbolically(Graph *g, const Node *node) {
    bool can_fold = node->op == OP_IOTA || node->op == OP_MAP || node->op == OP_REDUCE || op_has(node->op, IS_VIEW);
    if (!can_fold || dtype_is_float(node->dtype) || node->n_in > MAX_SYMBOLIC_ELEMENTS ||
        !is_small(&node->shape, MAX_SYMBOLIC_ELEMENTS))
        return NULL;
    for (int i = 0; i < node->n_in; i++)
        if (!is_known(node->in[i]) || !is_small(&node->in[i]->shape, MAX_SYMBOLIC_ELEMENTS))
            return NULL;
    // Arithmetic that overflows, or grows too complex for a Dim, is left to the device.
    const Dim **folded = NEW(g->model->arena, const Dim *);
    kiln_status status;
    CATCH(status, fold_elements(g, node, folded));
    if (status && kiln_status_code(status) != KILN_UNSUPPORTED)
        fail_with(status);
    kiln_status_free(status);
    return *folded;
}

const Dim *known_values(Graph *g, const Node *node) {
    if (!is_known(node) || !is_small(&node->shape, MAX_KNOWN_ELEMENTS))
        return NULL;
    if (node->op == OP_DIMS)
        return node->attrs.values;
    const Dim *folded = fold_symbolically(g, node);
    if (folded || !node->is_constant)
        return folded;
    int64_t count = shape_elements(&node->shape).constant;
    const void *data = node->op == OP_CONSTANT ? node->attrs.data : constant_data(g, node);
    Dim *values = NEW_ARRAY(g->model->arena, Dim, count);
    for (int64_t i = 0; i < count; i++) {
        values[i] = dim_of(scalar_load(node->dtype, data, i).i);
        if (node->dtype == KILN_UINT64 && values[i].constant < 0)
            return NULL;
    }
    return values;
}

static Dim *measured_dims(Graph *g, const Node *measure) {
    Dim *values = NEW_ARRAY(g->model->arena, Dim, measure->attrs.measure.count);
    for (int i = 0; i < measure->attrs.measure.count; i++)
        values[i] = dim_symbol(g->model->dims, measure->attrs.measure.symbols[i]);
    return values;
}

const Dim *measure_values(Graph *g, Node *node, int64_t min, int64_t max, int64_t typical) {
    if (!is_small(&node->shape, MAX_KNOWN_ELEMENTS))
        graph_fail(g, KILN_UNSUPPORTED, "a tensor that gives sizes must have a small, fixed shape, but has %s",
                   shape_text(arena_scratch(), &node->shape));
    Arena *arena = g->model->arena;
    Node *source = build_cast(g, node, KILN_INT64);
    Node wanted = {.op = OP_MEASURE, .dtype = KILN_INT64, .in = &source, .n_in = 1};
    Node *measure = graph_find_equal(g, &wanted);
    if (measure && measure->attrs.measure.symbols[0]->min >= min)
        return measured_dims(g, measure);

    int count = (int)shape_elements(&node->shape).constant;
    Symbol **symbols = NEW_ARRAY(arena, Symbol *, count);
    measure = graph_insert(g, OP_MEASURE, KILN_INT64, &wanted.shape, &source, 1, (Attrs){.measure = {symbols, count}});
    const char *name = node->tensor_name ? node->tensor_name : g->origin ? g->origin->name : "size";
    for (int i = 0; i < count; i++) {
        symbols[i] =
            model_add_symbol(g->model, count > 1 ? arena_format(arena, "%s[%d]", name, i) : name, min, max, typical);
        symbols[i]->definer = measure;
    }
    if (count)
        graph_remember(g, &wanted, measure);
    return measured_dims(g, measure);
}

const Dim *build_values(Graph *g, Node *node, int64_t min) {
    enum { TYPICAL_SIZE = 8 };
    const Dim *known = known_values(g, build_cast(g, node, KILN_INT64));
    return known ? known : measure_values(g, node, min, INT64_MAX, min < 0 ? 1 : max_i64(min, TYPICAL_SIZE));
}
