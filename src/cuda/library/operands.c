#include "cuda/library/operands.h"

#include "fuse/formula.h"

static const LibraryOperand absent = {{NO_PORT}};

LibraryOperand operand_of_anchor(const Group *group, int index) {
    const Node *node = group->anchor->in[index];
    LibraryOperand operand = {.dtype = node->dtype};
    return group_operand(group, node, &operand.view) ? operand : absent;
}

int operand_alignment(const Group *group, const LibraryOperand *operand) {
    if (operand->view.port == RAW_RESULT)
        return BUFFER_ALIGNMENT;
    const Port *port = &group->ports[operand->view.port];
    const uint64_t multiples = (uint64_t)dim_divisor(operand->view.offset) * (uint64_t)dtype_size(operand->dtype) |
                               (uint64_t)port->alignment | BUFFER_ALIGNMENT;
    return (int)(multiples & -multiples);
}

bool operand_merges(const LibraryOperand *operand, const Shape *shape, int from, int to, Dim *stride) {
    bool is_first = true;
    Dim expected = *stride = dim_of(0);
    for (int axis = to - 1; axis >= from; axis--) {
        if (dim_is(shape->dims[axis], 1))
            continue;
        if (is_first)
            expected = *stride = operand->view.strides[axis];
        if (!dim_same(operand->view.strides[axis], expected))
            return false;
        expected = dim_mul(expected, shape->dims[axis]);
        is_first = false;
    }
    return true;
}

DType raw_dtype(const Group *group) {
    return (group->kind == GROUP_ATTENTION ? group->anchor->in[0] : group->anchor)->dtype;
}

LibraryEpilogue epilogue_raw(const Group *group) {
    LibraryEpilogue epilogue = {{{RAW_RESULT}, raw_dtype(group)}, absent, absent};
    shape_dense_strides(&group->domain, epilogue.result.view.strides);
    return epilogue;
}

// ---- Matching, on the formula for one element, where views have become index arithmetic ----

typedef struct {
    const Group *group;
    Formula *formula;
    Dim coordinates[MAX_RANK];
    LibraryEpilogue *epilogue;
} EpilogueMatch;

// Whether a load or store is always made, at an address that is linear in the coordinates.
static bool match_access(const EpilogueMatch *match, const Step *step, LibraryOperand *operand) {
    *operand = (LibraryOperand){{step->port, dim_recombine(step->index)}, step->dtype};
    StridedView *view = &operand->view;
    for (int axis = 0; axis < match->group->domain.rank; axis++)
        if (!dim_is_constant(match->coordinates[axis]) &&
            (!dim_linear_in(view->offset, match->coordinates[axis], &view->offset, &view->strides[axis]) ||
             dim_has_variables(view->strides[axis])))
            return false;
    return dim_is(step->guard, 1) && !dim_has_variables(view->offset);
}

// Libraries round once, at the end, so casts that keep at least the result's precision change nothing that matters.
static const Step *step_of(const EpilogueMatch *match, Value value) {
    const Step *step = &match->formula->steps.items[value];
    const DType result = match->epilogue->result.dtype;
    if (step->kind != STEP_MAP || (step->map != MAP_COPY && step->map != MAP_CAST))
        return step;
    const DType from = match->formula->steps.items[step->args[0]].dtype;
    const bool keeps_value = step->map == MAP_COPY || (dtype_is_float(from) && dtype_is_float(step->dtype) &&
                                                       (step->dtype == result || step->dtype == KILN_FLOAT32));
    return keeps_value ? step_of(match, step->args[0]) : step;
}

static bool is_map(const Step *step, MapOp map) { return step->kind == STEP_MAP && step->map == map; }

// ReLU is left to the generated epilogue: both libraries' own turns NaN into 0.
static const Step *match_activation(const EpilogueMatch *match, const Step *step) {
    match->epilogue->has_gelu_tanh = is_map(step, MAP_GELU_TANH);
    return match->epilogue->has_gelu_tanh ? step_of(match, step->args[0]) : step;
}

static bool match_addend(const EpilogueMatch *match, const Step *load) {
    const Group *group = match->group;
    LibraryEpilogue *epilogue = match->epilogue;
    const int last = group->domain.rank - 1;
    LibraryOperand operand;
    Dim outer_stride;
    if (!match_access(match, load, &operand))
        return false;
    const bool is_bias = !operand_exists(&epilogue->bias) &&
                         operand_merges(&operand, &group->domain, 0, last, &outer_stride) && dim_is(outer_stride, 0) &&
                         dim_is(operand.view.strides[last], 1);
    LibraryOperand *slot = is_bias ? &epilogue->bias : &epilogue->residual;
    if (operand_exists(slot))
        return false;
    if (is_bias && group->ports[load->port].is_constant && dtype_is_float(operand.dtype))
        operand.dtype = epilogue->result.dtype;
    *slot = operand;
    return operand.dtype == epilogue->result.dtype;
}

// Counts how often the anchor is among the terms; negative if there is a term that the libraries cannot add.
static int match_sum(const EpilogueMatch *match, const Step *step) {
    if (step->kind == STEP_GIVEN)
        return 1;
    if (step->kind == STEP_LOAD)
        return match_addend(match, step) ? 0 : -1;
    if (!is_map(step, MAP_ADD))
        return -1;
    const int left = match_sum(match, step_of(match, step->args[0]));
    const int right = left < 0 ? left : match_sum(match, step_of(match, step->args[1]));
    return right < 0 ? right : left + right;
}

// A port that is converted for the bias must serve nothing else.
static bool bias_is_alone(const Group *group, const LibraryEpilogue *epilogue) {
    const int port = epilogue->bias.view.port;
    bool is_shared = port == epilogue->residual.view.port;
    for (int i = 0; i < group->anchor->n_in; i++)
        is_shared |= port == operand_of_anchor(group, i).view.port;
    return port == NO_PORT || !is_shared;
}

static bool match_formula(EpilogueMatch *match) {
    const Group *group = match->group;
    Formula *formula = match->formula;
    for (int axis = 0; axis < group->domain.rank; axis++)
        match->coordinates[axis] = formula_variable(formula, "axis", group->domain.dims[axis]);
    formula_provide(formula, group->anchor, formula_given(formula, dtype_compute(group->anchor->dtype), NULL));
    formula_store_output(formula, group->n_inputs, match->coordinates);
    const Step *store = &formula->steps.items[formula->steps.count - 1];
    if (store->kind != STEP_STORE || !match_access(match, store, &match->epilogue->result))
        return false;
    const Step *value = step_of(match, store->args[0]);
    // A library would not report an overflow. Attention only averages values that are in range.
    if (store->node && !(group->kind == GROUP_ATTENTION && value->kind == STEP_GIVEN))
        return false;
    if (!dtype_is_float(group->anchor->dtype))
        return value->kind == STEP_GIVEN && store->dtype == group->anchor->dtype;
    return match_sum(match, match_activation(match, value)) == 1 && bias_is_alone(group, match->epilogue);
}

bool epilogue_match(Arena *arena, const Group *group, LibraryEpilogue *epilogue) {
    *epilogue = (LibraryEpilogue){absent, absent, absent};
    return group->n_ports == group->n_inputs + 1 &&
           match_formula(&(EpilogueMatch){group, formula_create(arena, group), .epilogue = epilogue});
}
