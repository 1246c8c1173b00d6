// Lowers elements of a group's nodes to steps, by following coordinates back through the views.
#include "fuse/formula_memo.h"
#include "fuse/views.h"

#include <limits.h>

void formula_provide(Formula *formula, const Node *node, Value value) {
    formula->memo->overrides[node->id] = (Override){.is_provided = true, .value = value};
    formula->memo->epoch++;
}

void formula_intercept(Formula *formula, const Node *node, FormulaReader read, void *argument) {
    formula->memo->overrides[node->id] = (Override){.read = read, .argument = argument};
    formula->memo->epoch++;
}

Dim port_index(const Port *port, const Dim *coordinates) {
    Dim address = dim_of(0);
    for (int axis = 0; axis < port->node->shape.rank; axis++)
        address = dim_add(address, dim_mul(coordinates[axis], port->strides[axis]));
    return dim_recombine(address);
}

static Dim is_within(Dim coordinate, Dim extent) {
    return dim_mul(dim_less_equal(dim_of(0), coordinate), dim_less(coordinate, extent));
}

static Value select_by(Formula *formula, DType dtype, Dim condition, Value if_true, Value if_false) {
    return formula_map(formula, MAP_SELECT, dtype,
                       (Value[]){formula_from_index(formula, KILN_BOOL, condition), if_true, if_false});
}

// An element that exists only where `condition` holds, and is `otherwise` elsewhere.
static Value value_if(Formula *formula, Dim condition, const Node *node, const Dim *coordinates, Value otherwise) {
    if (dim_is(condition, 0))
        return otherwise;
    Dim outer = formula->guard, inner = dim_mul(outer, condition);
    formula->guard = inner;
    Value value = formula_value(formula, node, coordinates);
    formula->guard = outer;

    const Step *step = &formula->steps.items[value], *fallback = &formula->steps.items[otherwise];
    if (step->kind == STEP_LOAD && dim_same(step->guard, inner) && fallback->kind == STEP_LITERAL &&
        !fallback->literal.u)
        return value; // a guarded load gives 0 by itself
    return select_by(formula, node->dtype, condition, value, otherwise);
}

Value formula_padded_value(Formula *formula, const Node *node, const Dim *coordinates, Axes padded, Value fill) {
    Dim inside = dim_of(1);
    for (int axis = 0; axis < node->shape.rank; axis++)
        if (padded >> axis & 1)
            inside = dim_mul(inside, is_within(coordinates[axis], node->shape.dims[axis]));
    return value_if(formula, inside, node, coordinates, fill);
}

static Value lower_pad(Formula *formula, const Node *node, const Dim *coordinates) {
    const Node *x = node->in[0];
    Dim in_source[MAX_RANK];
    Axes padded = 0;
    for (int axis = 0; axis < node->shape.rank; axis++) {
        in_source[axis] = dim_sub(coordinates[axis], node->attrs.before[axis]);
        padded |= (Axes) !(dim_same(x->shape.dims[axis], node->shape.dims[axis]) && dim_is(node->attrs.before[axis], 0))
                  << axis;
    }
    return formula_padded_value(formula, x, in_source, padded, formula_value(formula, node->in[1], coordinates));
}

static Value lower_concat(Formula *formula, const Node *node, const Dim *coordinates) {
    const int axis = node->attrs.axis;
    Dim in_piece[MAX_RANK];
    memcpy(in_piece, coordinates, (size_t)node->shape.rank * sizeof *coordinates);
    Value value = formula_literal(formula, node->dtype, (Scalar){0});
    for (int i = 0; i < node->n_in; i++) {
        Dim size = node->in[i]->shape.dims[axis], inside = dim_of(1);
        if (i > 0)
            inside = dim_less_equal(dim_of(0), in_piece[axis]);
        if (i < node->n_in - 1)
            inside = dim_mul(inside, dim_less(in_piece[axis], size));
        value = value_if(formula, inside, node->in[i], in_piece, value);
        in_piece[axis] = dim_sub(in_piece[axis], size);
    }
    return value;
}

// An index that depends on coordinates alone, as an expression over variables that stand for them; else NULL.
// Coordinates that are outside the node, and so guarded, would hide from the algebra that it is simple and in range.
static const Dim *index_pattern(Formula *formula, const Node *node) {
    IndexForm *known = &formula->memo->index_forms[node->id];
    if (!known->reads_nothing || known->is_probed)
        return known->pattern;
    known->is_probed = true;
    Formula *probe = formula_create(formula->arena, formula->group);
    Dim coordinates[MAX_RANK], pattern;
    for (int axis = 0; axis < node->shape.rank; axis++)
        coordinates[axis] = formula_variable(probe, "axis", node->shape.dims[axis]);
    if (formula_as_index(probe, formula_value(probe, node, coordinates), &pattern) &&
        dim_pool_variables(probe->dims) == node->shape.rank)
        known->pattern = arena_copy(formula->arena, &pattern, sizeof pattern);
    return known->pattern;
}

static Dim clamped(Dim index, Dim extent) {
    return dim_is(is_within(index, extent), 1) ? index : dim_max(dim_min(index, dim_plus(extent, -1)), dim_of(0));
}

Dim formula_index(Formula *formula, const Node *user, const Node *node, const Dim *coordinates, Dim extent) {
    const IndexMode mode = user->attrs.indexed.mode;
    const Dim *pattern = index_pattern(formula, node);
    if (pattern && (mode == INDEX_TRUSTED || dim_is(is_within(*pattern, extent), 1)))
        return dim_at(clamped(*pattern, extent), coordinates);
    Value value = formula_value(formula, node, coordinates);
    Step bind = {STEP_BIND,        KILN_INT64,   .args = {value}, .n_args = 1, .guard = formula->guard,
                 .extent = extent, .mode = mode, .node = user};
    value = formula_add_step(formula, bind);
    return formula->steps.items[value].index;
}

static Value lower_gather(Formula *formula, const Node *node, const Dim *coordinates) {
    const Node *data = node->in[0];
    Dim in_data[MAX_RANK], exists = dim_of(1);
    for (int axis = 0; axis < data->shape.rank; axis++) {
        Dim extent = data->shape.dims[axis];
        in_data[axis] = formula_index(formula, node, node->in[1 + axis], coordinates, extent);
        // No index is safe on an empty axis, but if the result has that size too, nothing is read.
        bool is_result_size = false;
        for (int i = 0; i < node->shape.rank; i++)
            is_result_size |= dim_same(extent, node->shape.dims[i]);
        if (!is_result_size)
            exists = dim_mul(exists, dim_less(dim_of(0), extent));
    }
    return value_if(formula, exists, data, in_data, formula_literal(formula, node->dtype, (Scalar){0}));
}

static Value lower_pool(Formula *formula, const Node *node, const Dim *coordinates) {
    const Window *window = node->attrs.pool.window;
    const Combine combine = node->attrs.pool.combine;
    const Value identity = formula_literal(formula, node->dtype, combine_identity(combine, dtype_compute(node->dtype)));
    int64_t taps = 1;
    for (int axis = 0; axis < window->rank; axis++)
        taps *= window->size[axis];

    Value result = identity;
    for (int64_t tap = 0; tap < taps; tap++) {
        Dim in_source[MAX_RANK];
        memcpy(in_source, coordinates, (size_t)node->shape.rank * sizeof *coordinates);
        int64_t rest = tap;
        for (int axis = window->rank - 1; axis >= 0; rest /= window->size[axis--])
            in_source[1 + axis] =
                window_position(window, axis, coordinates[1 + axis], dim_of(rest % window->size[axis]));
        Value value = formula_padded_value(formula, node->in[0], in_source, window_axes(window), identity);
        result = tap ? formula_map(formula, combine_map(combine), node->dtype, (Value[]){result, value}) : value;
    }
    return result;
}

static Value as_float(Formula *formula, const Node *node, const Dim *coordinates) {
    const Value value = formula_value(formula, node, coordinates);
    return dtype_compute(node->dtype) == KILN_FLOAT32 ? value : formula_map(formula, MAP_CAST, KILN_FLOAT32, &value);
}

static Value lower_dequantize(Formula *formula, const Node *node, const Dim *coordinates) {
    const BlockFormat *format = &node->attrs.format;
    const Dim row = coordinates[0], depth = coordinates[1], per_byte = dim_of(CHAR_BIT / format->bits);
    Value code = formula_value(formula, node->in[DEQUANTIZE_CODES], (Dim[]){row, dim_div(depth, per_byte)});
    if (format->bits < CHAR_BIT) {
        const Value shift = formula_from_index(formula, KILN_UINT8, dim_times(dim_mod(depth, per_byte), format->bits));
        const Value mask = formula_literal(formula, KILN_UINT8, scalar_from_int(KILN_UINT8, (1 << format->bits) - 1));
        code = formula_map(formula, MAP_SHIFT_RIGHT, KILN_UINT8, (Value[]){code, shift});
        code = formula_map(formula, MAP_AND, KILN_UINT8, (Value[]){code, mask});
    }
    code = formula_map(formula, MAP_CAST, KILN_FLOAT32, &code);
    const Dim block[] = {row, dim_div(depth, dim_of(format->block))};
    const Value zero = node->n_in > DEQUANTIZE_ZEROS
                           ? as_float(formula, node->in[DEQUANTIZE_ZEROS], block)
                           : formula_literal(formula, KILN_FLOAT32, (Scalar){.f = format->zero});
    const Value steps = formula_map(formula, MAP_SUB, KILN_FLOAT32, (Value[]){code, zero});
    return formula_map(formula, MAP_MUL, KILN_FLOAT32,
                       (Value[]){steps, as_float(formula, node->in[DEQUANTIZE_SCALES], block)});
}

static Value lower_dims(Formula *formula, const Node *node, const Dim *coordinates) {
    Dim flat = index_flatten(node->shape.rank, node->shape.dims, coordinates);
    Value value = formula_from_index(formula, node->dtype, node->attrs.values[0]);
    for (int64_t i = 1; i < shape_elements(&node->shape).constant; i++)
        value = select_by(formula, node->dtype, dim_equals(flat, dim_of(i)),
                          formula_from_index(formula, node->dtype, node->attrs.values[i]), value);
    return value;
}

static Value lower_map(Formula *formula, const Node *node, const Dim *coordinates) {
    Value args[3];
    for (int i = 0; i < node->n_in; i++)
        args[i] = formula_value(formula, node->in[i], coordinates);
    // A narrowing cast leaves the rounding to the store, which can then tell an overflow from an infinity.
    return formula_map(formula, node->attrs.map, node->overflow_check ? dtype_compute(node->dtype) : node->dtype, args);
}

static Value lower_strided(Formula *formula, const Node *node, const Dim *coordinates) {
    Dim in_source[MAX_RANK];
    view_source_coordinates(node, coordinates, in_source);
    return formula_value(formula, node->in[0], in_source);
}

Value formula_lower(Formula *formula, const Node *node, const Dim *coordinates) {
    for (int axis = 0; axis < node->shape.rank; axis++)
        if (dim_is(node->shape.dims[axis], 0))
            return formula_literal(formula, node->dtype, (Scalar){0});
    switch (node->op) {
    case OP_INPUT:
        return formula_load(formula, node->attrs.index,
                            port_index(&formula->group->ports[node->attrs.index], coordinates));
    case OP_CONSTANT: return formula_literal(formula, node->dtype, scalar_load(node->dtype, node->attrs.data, 0));
    case OP_DIMS: return lower_dims(formula, node, coordinates);
    case OP_IOTA: return formula_from_index(formula, node->dtype, coordinates[0]);
    case OP_MAP: return lower_map(formula, node, coordinates);
    case OP_PAD: return lower_pad(formula, node, coordinates);
    case OP_CONCAT: return lower_concat(formula, node, coordinates);
    case OP_GATHER: return lower_gather(formula, node, coordinates);
    case OP_DEQUANTIZE: return lower_dequantize(formula, node, coordinates);
    case OP_POOL: return lower_pool(formula, node, coordinates);
    default:
        if (!op_has(node->op, IS_STRIDED))
            fail(KILN_INTERNAL, "a formula reads a %s that its tactic has not provided", op_name(node->op));
        return lower_strided(formula, node, coordinates);
    }
}

Value formula_value(Formula *formula, const Node *node, const Dim *coordinates) {
    const Override *override = &formula->memo->overrides[node->id];
    if (override->is_provided)
        return override->value;
    if (override->read)
        return override->read(override->argument, formula, node, coordinates);

    Key key = {0};
    KEY_PUT(&key, node->id, (int64_t)formula->memo->epoch);
    key_put_dim(&key, formula->guard);
    for (int axis = 0; axis < node->shape.rank; axis++)
        key_put_dim(&key, coordinates[axis]);
    const Value *known = table_get(formula->memo->elements, key_data(&key), key_size(&key));
    const Value value = known ? *known : formula_lower(formula, node, coordinates);
    if (!known)
        table_put(formula->memo->elements, key_data(&key), key_size(&key),
                  arena_copy(formula->arena, &value, sizeof value));
    key_end(&key);
    return value;
}

void formula_output_coordinates(const Formula *formula, int port, const Dim *in_domain, Dim *coordinates) {
    const Group *group = formula->group;
    const Port *output = &group->ports[port];
    const int rank = (output->n_views ? output->views[0]->in[0] : output->node)->shape.rank;
    Dim current[MAX_RANK] = {{0}};
    for (int axis = 0; axis < rank; axis++)
        if (!output->per_row || !(group->anchor->attrs.reduce.axes >> axis & 1))
            current[axis] = in_domain[axis];
    for (int i = 0; i < output->n_views; i++) {
        Dim next[MAX_RANK] = {{0}};
        view_result_coordinates(output->views[i], current, next);
        memcpy(current, next, sizeof current);
    }
    memcpy(coordinates, current, (size_t)output->node->shape.rank * sizeof *coordinates);
}

void formula_store_output(Formula *formula, int port, const Dim *in_domain) {
    const Port *output = &formula->group->ports[port];
    Dim coordinates[MAX_RANK];
    formula_output_coordinates(formula, port, in_domain, coordinates);
    Value value = formula_value(formula, output->node, coordinates);
    formula_store(formula, port, port_index(output, coordinates), value);
}

void formula_store_outputs(Formula *formula, const Dim *in_domain, bool per_row) {
    for (int port = formula->group->n_inputs; port < formula->group->n_ports; port++)
        if (formula->group->ports[port].per_row == per_row)
            formula_store_output(formula, port, in_domain);
}

void formula_store_part_output(Formula *formula, const Group *part, int output, const Dim *in_domain) {
    const Group *group = formula->group;
    if (part == group) {
        formula_store_output(formula, output, in_domain);
        return;
    }
    const Node *node = chain_node(group, part, part->ports[output].node);
    Dim coordinates[MAX_RANK];
    formula_output_coordinates(&(Formula){.group = part}, output, in_domain, coordinates);
    for (int port = group->n_inputs; port < group->n_ports; port++)
        if (group->ports[port].node == node)
            formula_store_output(formula, port, coordinates);
}
