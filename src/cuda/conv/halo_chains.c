#include "cuda/conv/halo_chains.h"

// ---- The map before ----

enum { MAP_BATCH = 2 };

typedef struct {
    const Node *raw;
    Dim index; // of the operand's element that is being computed
    Value value;
} RawReader;

static _Noreturn void refuse(void) { fail(KILN_UNSUPPORTED, "a map needs more than one pixel's own values"); }

static Value read_raw(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    const RawReader *reader = argument;
    const Dim index = index_flatten(node->shape.rank, node->shape.dims, coordinates);
    if (!dim_is(formula->guard, 1) || !dim_same(dim_recombine(index), reader->index))
        refuse();
    return reader->value;
}

// All but `raw` is loaded once for all of a tile's pixels.
static void refuse_other_uses(const Formula *formula, Dim coordinate) {
    for (const Step *step = formula->steps.items; step < formula->steps.items + formula->steps.count; step++)
        if (step->kind == STEP_BIND ||
            (dim_as_atom(coordinate) && (dim_uses(step->index, coordinate) || dim_uses(step->guard, coordinate))))
            refuse();
}

static Formula *map_formula(Arena *arena, const GemmProblem *problem) {
    const Node *operand = problem->gemm.node->in[SIDE_A];
    const int last = operand->shape.rank - 1, width = VECTOR_BYTES / problem->element;
    Formula *formula = formula_create(arena, problem->group);
    RawReader *reader = NEW(arena, RawReader);
    formula_intercept(formula, problem->raw, read_raw, reader);
    Dim at[MAX_RANK] = {formula_variable(formula, "image", operand->shape.dims[0])};
    const Dim vector = formula_variable(formula, "vector", dim_div(operand->shape.dims[last], dim_of(width)));
    for (int i = 0; i < MAP_BATCH; i++) {
        for (int axis = 1; axis < last; axis++)
            at[axis] = formula_variable(formula, "pixel", operand->shape.dims[axis]);
        const Dim place = formula_variable(formula, arena_format(arena, "places[%d]", i), dim_of(UINT16_MAX));
        formula->store_guard = formula_variable(formula, arena_format(arena, "exists[%d]", i), dim_of(2));
        for (int lane = 0; lane < width; lane++) {
            at[last] = dim_plus(dim_times(vector, width), lane);
            reader->index = dim_recombine(index_flatten(last + 1, operand->shape.dims, at));
            reader->value = formula_given(formula, KILN_FLOAT32, arena_format(arena, "raw[%d][%d]", i, lane));
            formula_store_local(formula, operand, dim_plus(dim_times(place, width), lane),
                                formula_value(formula, operand, at));
        }
        for (int axis = 1; axis < last; axis++)
            refuse_other_uses(formula, at[axis]);
    }
    return formula;
}

static void try_map(Arena *arena, const void *problem) { map_formula(arena, problem); }

// The one input of the map that is like the operand.
static bool find_raw(const Group *map, GemmProblem *problem) {
    const Group *chain = problem->group;
    const Node *operand = problem->gemm.node->in[SIDE_A];
    if (problem->element != 2 ||
        dim_divisor(operand->shape.dims[operand->shape.rank - 1]) % (VECTOR_BYTES / problem->element) ||
        map->n_ports != map->n_inputs + 1)
        return false;
    for (int port = chain->n_inputs; port < chain->n_ports; port++)
        if (chain->ports[port].node == chain_node(chain, map, map->ports[map->n_inputs].node))
            return false;
    for (int i = 0; i < map->n_inputs; i++) {
        const Port *port = &map->ports[i];
        if (port->is_constant || port->node->dtype != operand->dtype || !port_is_dense(port) ||
            !dim_same(shape_elements(&port->node->shape), shape_elements(&operand->shape)))
            continue;
        problem->raw = chain_node(chain, map, port->node);
        problem->a_bytes = typical_bytes(operand);
        problem->epilogue_bytes = fmax(problem->epilogue_bytes - problem->a_bytes, typical_bytes(problem->gemm.node));
        return problem->raw && problem->raw->op == OP_INPUT && chain_can_be_written(try_map, problem);
    }
    return false;
}

void halo_define_map(Prelude *prelude, const GemmProblem *problem) {
    prelude_int(prelude, "MAP_BATCH", MAP_BATCH);
    prelude_formula_loading_first(prelude, "map_channels", "Index image, Index vector",
                                  "const Packed<Operand, 8> *raw, const bool *exists, const int *places, char *local",
                                  map_formula(prelude->arena, problem));
}

// ---- The statistics after ----

static bool find_held(const Group *conv, const Group *reduce, GemmProblem *problem, Norm *norm) {
    const Shape *shape = &conv->anchor->shape;
    if (!norm_of(reduce, norm) || has_whole_outputs(reduce) || norm->part < MOMENTS_RUN / 2 ||
        !dim_same(norm->images, shape->dims[0]) || !dim_is(problem->gemm.n, norm->groups * norm->inner) ||
        !dim_same(norm->pixels, shape_product(shape, 1, shape->rank - 1)) || problem->gemm.n.constant % MOMENTS_RUN)
        return false;
    // They are of a result as it is stored, in the order of the sums.
    const Node *x = norm->sum->in[0];
    while (x->op == OP_RESHAPE)
        x = x->in[0];
    for (int i = 0; i < conv->n_nodes; i++)
        if (conv->follows_anchor[i] && conv->nodes[i]->op == OP_TRANSPOSE)
            return false;
    for (int port = conv->n_inputs; port < conv->n_ports; port++)
        if (x->op == OP_INPUT && conv->ports[port].source == reduce->sources[x->id])
            problem->held = chain_node(problem->group, conv, conv->ports[port].node);
    return problem->held && dtype_size(x->dtype) == 2;
}

bool halo_chain_of(const Group *chain, GemmProblem *problem, Norm *norm) {
    if (chain->kind != GROUP_CHAIN)
        return false;
    const int at = chain->parts[0]->kind == GROUP_MAP;
    const Group *conv = chain->parts[at], *after = at + 1 < chain->n_parts ? chain->parts[at + 1] : NULL;
    if (conv->kind != GROUP_CONV || chain->n_parts > at + 2 || group_has_gaps(conv))
        return false;
    *problem = problem_create(chain, chain->anchor, NULL);
    *norm = (Norm){0};
    return (!at || find_raw(chain->parts[0], problem)) && (!after || find_held(conv, after, problem, norm));
}

// ---- Finding them ----

typedef struct {
    Group *map, *reduce; // that make a convolution's operand, and read its result
} Neighbours;

static Neighbours *find_neighbours(Arena *arena, const Schedule *schedule) {
    Neighbours *neighbours = NEW_ARRAY(arena, Neighbours, schedule->groups.count);
    int *writers = NEW_ARRAY(arena, int, schedule->graph->next_id); // one more than their places
    for (int i = 0; i < schedule->groups.count; i++) {
        Group *group = schedule->groups.items[i];
        for (int port = 0; port < group->n_inputs; port++) {
            const int writer = writers[group->ports[port].source->id] - 1;
            StridedView a;
            if (writer >= 0 && group->kind == GROUP_REDUCE && !has_whole_outputs(group))
                neighbours[writer].reduce = group;
            if (writer >= 0 && group->kind == GROUP_CONV && schedule->groups.items[writer]->kind == GROUP_MAP &&
                group_operand(group, group->anchor->in[SIDE_A], &a) && a.port == port)
                neighbours[i].map = schedule->groups.items[writer];
        }
        for (int port = group->n_inputs; port < group->n_ports; port++)
            writers[group->ports[port].source->id] = i + 1;
    }
    return neighbours;
}

void find_halo_chains(Device *device, const Schedule *schedule, bool (*takes)(const Group *, const GpuTarget *),
                      Chains *chains) {
    const Neighbours *neighbours = find_neighbours(chains->arena, schedule);
    for (int i = 0; i < schedule->groups.count; i++) {
        Group *parts[] = {neighbours[i].map, schedule->groups.items[i], neighbours[i].reduce};
        // The statistics nearly always gain, so they are in each chain that can have them.
        for (int first = !parts[0]; first <= 1 && parts[1]->kind == GROUP_CONV; first++)
            for (int end = parts[2] ? 3 : 2; end >= first + 2; end--) {
                Group *chain = schedule_chain(schedule, parts + first, end - first);
                if (chain && takes(chain, gpu_target(device))) {
                    VEC_PUSH(chains->arena, &chains->chains, chain);
                    break;
                }
            }
    }
}
