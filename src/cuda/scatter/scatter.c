// The tactic of cuda/scatter/scatter.cu.
#include "cuda/codegen/dense_ports.h"

enum { THREADS = 256, COPIES = 4 };

typedef struct {
    Dim elements, updates;
    GpuFunction *copy_data, *apply_updates;
} Scatter;

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind != GROUP_SCATTER)
        return;
    const double elements =
        (double)dim_typical(dim_add(shape_elements(&group->anchor->shape), shape_elements(&group->domain)));
    const double moved_us = 2 * elements * dtype_size(group->anchor->dtype) / gpu_target(device)->bytes_per_us;
    VEC_PUSH(proposals->arena, &proposals->configs, (Config){.estimate_us = 2 * LAUNCH_US + moved_us});
}

static void define_copy(Prelude *prelude) {
    const Node *data = prelude->group->anchor->in[0];
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Dim at = formula_variable(formula, "at", shape_elements(&data->shape));
    Dim coordinates[MAX_RANK];
    index_split(data->shape.rank, data->shape.dims, at, coordinates);
    formula_store(formula, prelude->group->n_inputs, at, formula_value(formula, data, coordinates));
    prelude_formula(prelude, "copy_element", "Index at", formula);
}

static void define_update(Prelude *prelude) {
    const Node *scatter = prelude->group->anchor, *updates = scatter->in[1];
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Dim at = formula_variable(formula, "at", shape_elements(&updates->shape));
    Dim coordinates[MAX_RANK], target[MAX_RANK];
    index_split(updates->shape.rank, updates->shape.dims, at, coordinates);
    for (int axis = 0; axis < scatter->shape.rank; axis++)
        target[axis] = formula_index(formula, scatter, scatter->in[2 + axis], coordinates, scatter->shape.dims[axis]);
    const Dim place = index_flatten(scatter->shape.rank, scatter->shape.dims, target);
    if (scatter->attrs.indexed.combine == COMBINE_REPLACE) { // as a store, it is watched for overflow
        formula_store(formula, prelude->group->n_inputs, place, formula_value(formula, updates, coordinates));
        prelude_formula(prelude, "store_update", "Index at", formula);
        return;
    }
    formula_yield(formula, "target", formula_from_index(formula, KILN_INT64, place));
    formula_yield(formula, "update", formula_value(formula, updates, coordinates));
    prelude_formula(prelude, "read_update", "Index at, i64 &target, Value &update", formula);
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    (void)config;
    const DType dtype = group->anchor->dtype;
    const Combine combine = group->anchor->attrs.indexed.combine;
    const DType word = dtype_size(dtype) == 8 ? KILN_UINT64 : KILN_UINT32;
    Prelude prelude = prelude_create(arena, group);
    prelude_type(&prelude, "Stored", dtype);
    prelude_type(&prelude, "Word", word);
    prelude_type(&prelude, "Summand", dtype_is_float(dtype) ? dtype : word);
    prelude_combiner(&prelude, combine, dtype);
    define_copy(&prelude);
    define_update(&prelude);
    prelude_dim(&prelude, "ELEMENTS", shape_elements(&group->anchor->shape));
    prelude_dim(&prelude, "UPDATES", shape_elements(&group->domain));
    prelude_int(&prelude, "OUTPUT_PORT", group->n_inputs);
    prelude_int(&prelude, "REPLACES", combine == COMBINE_REPLACE);
    prelude_int(&prelude, "HAS_ATOMIC_SUM", combine == COMBINE_SUM && dtype_size(dtype) >= 4);
    prelude_int(&prelude, "THREADS", THREADS);
    prelude_int(&prelude, "COPIES", COPIES);
    return gpu_compile(device, arena, "scatter/scatter.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    GpuModule *module = gpu_load(kernel, built);
    Scatter *scatter = kernel->state = NEW(kernel->arena, Scatter);
    *scatter = (Scatter){shape_elements(&kernel->group->anchor->shape), shape_elements(&kernel->group->domain),
                         gpu_function(module, "copy_data", 0), gpu_function(module, "apply_updates", 0)};
    if (kernel->group->anchor->attrs.indexed.is_in_place)
        scatter->elements = dim_of(0);
    kernel->serves_any_length = !dim_has_lengths(scatter->elements) && !dim_has_lengths(scatter->updates);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const Scatter *scatter = kernel->state;
    GpuGrid grid = {.blocks = {divide_up(size_in(call, scatter->elements), (int64_t)THREADS * COPIES)},
                    .threads = THREADS};
    gpu_launch(kernel, call, scatter->copy_data, grid, NULL, 0);
    grid.blocks[0] = divide_up(size_in(call, scatter->updates), THREADS);
    gpu_launch(kernel, call, scatter->apply_updates, grid, NULL, 0);
}

const Tactic cuda_scatter = {
    .name = "scatter.generic", .generic = true, .propose = propose, .build = build, .load = load, .enqueue = enqueue};
