// The generic tactic for maps, reductions, scatters and products: each is one or two loop nests.
#include "cpu/interpreter/loop_nest.h"
#include "cpu/tactics.h"
#include "fuse/gemm.h"

// ---- Maps and reductions ----

static void store_elements(const LoopNestSpec *spec, Formula *formula, const Dim *at) {
    (void)spec;
    formula_store_outputs(formula, at, false);
}

static void store_rows(const LoopNestSpec *spec, Formula *formula, const Dim *at, Value result) {
    (void)spec, (void)result;
    formula_store_outputs(formula, at, true);
}

static Value reduced_term(const LoopNestSpec *spec, Formula *formula, const Dim *at, int fold) {
    return formula_value(formula, spec->folds[fold].node->in[0], at);
}

static LoopNestSpec elementwise_spec(Arena *arena, const Group *group) {
    LoopNestSpec spec = {.group = group, .domain = group->domain, .term = reduced_term, .combine = COMBINE_REPLACE};
    VEC(Fold) folds = {0};
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        if (node->op != OP_REDUCE)
            continue;
        VEC_PUSH(arena, &folds, (Fold){node->attrs.reduce.combine, dtype_compute(node->dtype), node});
        spec.reduced = node->attrs.reduce.axes;
    }
    spec.folds = folds.items;
    spec.n_folds = folds.count;
    for (int port = group->n_inputs; port < group->n_ports; port++) {
        if (group->ports[port].per_row)
            spec.store_folded = store_rows;
        else
            spec.store = store_elements;
    }
    return spec;
}

// ---- Products ----

enum { AXIS_BATCH, AXIS_ROW, AXIS_COLUMN, AXIS_DEPTH };

static Value widened(Formula *formula, DType dtype, Value value) {
    bool same = dtype_compute(formula->steps.items[value].dtype) == dtype;
    return same ? value : formula_map(formula, MAP_CAST, dtype, &value);
}

static Value product_term(const LoopNestSpec *spec, Formula *formula, const Dim *at, int fold) {
    const Gemm gemm = gemm_of(spec->group->anchor);
    const DType dtype = spec->folds[fold].dtype;
    Value factors[2];
    factors[0] = widened(formula, dtype, gemm_a(formula, &gemm, at[AXIS_BATCH], at[AXIS_ROW], at[AXIS_DEPTH]));
    factors[1] = widened(formula, dtype, gemm_b(formula, &gemm, at[AXIS_BATCH], at[AXIS_COLUMN], at[AXIS_DEPTH]));
    return formula_map(formula, MAP_MUL, dtype, factors);
}

static void store_product(const LoopNestSpec *spec, Formula *formula, const Dim *at, Value sum) {
    const Gemm gemm = gemm_of(spec->group->anchor);
    gemm_finish(formula, &gemm, at[AXIS_BATCH], at[AXIS_ROW], at[AXIS_COLUMN], sum);
}

static LoopNestSpec product_spec(Arena *arena, const Group *group) {
    const Gemm gemm = gemm_of(group->anchor);
    return (LoopNestSpec){
        .group = group,
        .domain = SHAPE(gemm.batch, gemm.m, gemm.n, gemm.k),
        .reduced = 1U << AXIS_DEPTH,
        .folds = arena_copy(arena, &(Fold){COMBINE_SUM, gemm.accumulator}, sizeof(Fold)),
        .n_folds = 1,
        .term = product_term,
        .store_folded = store_product,
        .combine = COMBINE_REPLACE,
    };
}

// ---- Scatters ----

enum { SCATTER_DATA, SCATTER_UPDATES, SCATTER_INDICES };

static void store_data(const LoopNestSpec *spec, Formula *formula, const Dim *at) {
    const Node *scatter = spec->group->anchor;
    Value value = formula_value(formula, scatter->in[SCATTER_DATA], at);
    formula_store(formula, spec->group->n_inputs, index_flatten(scatter->shape.rank, scatter->shape.dims, at), value);
}

static void store_update(const LoopNestSpec *spec, Formula *formula, const Dim *at) {
    const Node *scatter = spec->group->anchor;
    const Shape *shape = &scatter->shape;
    Dim target[MAX_RANK];
    for (int axis = 0; axis < shape->rank; axis++)
        target[axis] = formula_index(formula, scatter, scatter->in[SCATTER_INDICES + axis], at, shape->dims[axis]);
    Value value = formula_value(formula, scatter->in[SCATTER_UPDATES], at);
    formula_store(formula, spec->group->n_inputs, index_flatten(shape->rank, shape->dims, target), value);
}

// ---- The tactic ----

typedef VEC(const LoopNest *) LoopNests;

// For each element. For each tap, a pool finds an address and a guard, loads and combines.
static int64_t count_steps(const Group *group) {
    int64_t steps = group->n_nodes;
    for (int i = 0; i < group->n_nodes; i++) {
        const Window *window = node_window(group->nodes[i]);
        int64_t taps = window != NULL;
        for (int axis = 0; window && axis < window->rank; axis++)
            taps *= window->size[axis];
        steps += 4 * taps;
    }
    return steps;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    const double node_ns = 0.05;
    const double product_ns = 2;
    if (group_is_gemm(group))
        propose_time(proposals,
                     typical_elements(&group->domain) * (double)dim_typical(gemm_of(group->anchor).k) * product_ns);
    else if (group->kind == GROUP_MAP || group->kind == GROUP_REDUCE || group->kind == GROUP_SCATTER)
        propose_time(proposals, typical_elements(&group->domain) * (double)count_steps(group) * node_ns);
}

static void add_loop_nest(Kernel *kernel, LoopNestSpec spec) {
    const LoopNest *nest = loop_nest_create(kernel->arena, kernel->device, &spec);
    VEC_PUSH(kernel->arena, (LoopNests *)kernel->state, nest);
    kernel->workspace = dim_max(kernel->workspace, loop_nest_workspace(nest));
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Group *group = kernel->group;
    kernel->state = NEW(kernel->arena, LoopNests);
    kernel->workspace = dim_of(0);
    if (group->kind == GROUP_SCATTER) {
        if (!group->anchor->attrs.indexed.is_in_place)
            add_loop_nest(kernel,
                          (LoopNestSpec){group, group->anchor->shape, .store = store_data, .combine = COMBINE_REPLACE});
        add_loop_nest(kernel, (LoopNestSpec){group, group->domain, .store = store_update,
                                             .combine = group->anchor->attrs.indexed.combine, .may_collide = true});
    } else if (group_is_gemm(group)) {
        add_loop_nest(kernel, product_spec(kernel->arena, group));
    } else {
        add_loop_nest(kernel, elementwise_spec(kernel->arena, group));
    }
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const LoopNests *nests = kernel->state;
    for (int i = 0; i < nests->count; i++)
        loop_nest_run(nests->items[i], call);
}

const Tactic cpu_loop_nest = {
    .name = "loop_nest.generic", .generic = true, .propose = propose, .load = load, .enqueue = enqueue};
