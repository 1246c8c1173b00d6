#include "cuda/attention/decode.h"

#include "fuse/views.h"
#include "ir/build.h"

enum { BATCH, HEADS, LENGTH, WIDTH, RANK };
enum { SCATTER_DATA, SCATTER_UPDATES, SCATTER_INDICES };
enum { MOST_QUERY_NODES = 96 };

// Whether it writes one whole row of each head of a state, at a place that is the same for all the row's elements.
static bool writes_one_row(const Node *scatter) {
    const Shape *rows = &scatter->in[SCATTER_UPDATES]->shape;
    if (!scatter->attrs.indexed.is_in_place || scatter->shape.rank != RANK || rows->rank != RANK ||
        !dim_is(rows->dims[LENGTH], 1))
        return false;
    for (int axis = 0; axis < RANK; axis++) {
        Node *index = scatter->in[SCATTER_INDICES + axis];
        const bool counts = dim_is(rows->dims[axis], 1) ? constant_is(index, 0) : gather_passed_axis(index) == axis;
        if (axis == LENGTH ? !dim_is(unbroadcast(index)->shape.dims[WIDTH], 1)
                           : !counts || !dim_same(rows->dims[axis], scatter->shape.dims[axis]))
            return false;
    }
    return true;
}

static bool find_cache(const Group *group, const Node *operand, DecodeCache *cache) {
    const Node *base = operand;
    while (op_has(base->op, IS_STRIDED))
        base = base->in[0];
    *cache = (DecodeCache){0};
    if (base->op != OP_SCATTER)
        return group_operand(group, operand, &cache->view);
    StridedView whole;
    if (!group_operand(group, base->in[SCATTER_DATA], &whole))
        return false;
    *cache = (DecodeCache){whole, base};
    if (!view_layout(operand, base, &cache->view) || !dim_same(cache->view.offset, whole.offset))
        return false;
    for (int axis = 0; axis < RANK; axis++)
        if (!dim_is(operand->shape.dims[axis], 1) && !dim_same(cache->view.strides[axis], whole.strides[axis]))
            return false;
    return dim_same(operand->shape.dims[BATCH], base->shape.dims[BATCH]) &&
           dim_same(operand->shape.dims[HEADS], base->shape.dims[HEADS]) &&
           dim_same(operand->shape.dims[WIDTH], base->shape.dims[WIDTH]);
}

bool decode_problem_of(const Group *group, const GpuTarget *gpu, DecodeProblem *problem) {
    enum { LARGEST_DEPTH = 256 };
    const Group *last = group->n_parts ? group->parts[group->n_parts - 1] : group;
    if (last->kind != GROUP_ATTENTION)
        return false;
    const Attention *attention = &problem->attention;
    *problem = (DecodeProblem){gpu_attention_of(group)};
    const Node *node = attention->node;
    if (!dim_is(attention->queries, 1) || node->attrs.attention.causal || dtype_size(node->in[QUERY]->dtype) != 2 ||
        !attention_suits_tensor_cores(gpu, node) || !dim_is_constant(attention->heads) ||
        !dim_is_constant(attention->key_heads))
        return false;
    int scatters = 0;
    for (AttentionOperand i = KEY; i <= VALUE; i++) {
        DecodeCache *cache = &problem->caches[i - KEY];
        const Dim depth = node->in[i]->shape.dims[WIDTH];
        if (node->in[i]->dtype != node->in[QUERY]->dtype || !dim_is_constant(depth) || !depth.constant ||
            depth.constant > LARGEST_DEPTH || !find_cache(group, node->in[i], cache) ||
            !dim_is(cache->view.strides[WIDTH], 1) ||
            attention_row_alignment(group, &cache->view, depth.constant, VECTOR_BYTES) < VECTOR_BYTES)
            return false;
        scatters += cache->scatter != NULL;
    }
    problem->writes_cache = scatters == 2;
    int others = 0;
    for (int i = 0; i < group->n_parts - 1; i++) {
        const Group *part = group->parts[i];
        if (part->kind == GROUP_SCATTER ? !writes_one_row(part->anchor) : part->kind != GROUP_MAP)
            return false;
        others += part->kind == GROUP_SCATTER;
    }
    return scatters != 1 && others == scatters &&
           group->n_ports - group->n_inputs == last->n_ports - last->n_inputs + scatters;
}

// ---- Chains ----

static bool is_read_as(const Group *attention, AttentionOperand operand, const Group *producer) {
    StridedView view;
    return group_operand(attention, attention->anchor->in[operand], &view) &&
           attention->ports[view.port].buffer == producer->ports[producer->n_inputs].buffer;
}

static bool accepts(const void *gpu, const Group *group, const ChainParts *parts) {
    DecodeProblem problem;
    if (!parts->count)
        return decode_problem_of(group, gpu, &problem);
    const Group *attention = parts->groups[0];
    if (group->kind == GROUP_SCATTER)
        return writes_one_row(group->anchor) &&
               (is_read_as(attention, KEY, group) || is_read_as(attention, VALUE, group));
    return group->kind == GROUP_MAP && group->n_nodes <= MOST_QUERY_NODES && is_read_as(attention, QUERY, group);
}

void decode_find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    chains_search(schedule, &(ChainRule){2, 4, .accepts = accepts, .takes_state_writers = true}, gpu_target(device),
                  chains);
}

// ---- The prelude ----

// A formula for an octet of one row, whose first coordinates it fills.
static Formula *octet_formula(const Prelude *prelude, const Node *node, Dim *coordinates, Dim *first) {
    Formula *formula = formula_create(prelude->arena, prelude->group);
    coordinates[BATCH] = formula_variable(formula, "batch", node->shape.dims[BATCH]);
    coordinates[HEADS] = formula_variable(formula, "head", node->shape.dims[HEADS]);
    coordinates[LENGTH] = dim_of(0);
    *first = dim_times(formula_variable(formula, "octet", dim_div(node->shape.dims[WIDTH], dim_of(OCTET))), OCTET);
    return formula;
}

static void define_stage_query(Prelude *prelude, const Node *query) {
    Dim coordinates[RANK], first;
    Formula *formula = octet_formula(prelude, query, coordinates, &first);
    const Node *stored = query;
    while (op_has(stored->op, IS_STRIDED))
        stored = stored->in[0];
    for (int i = 0; i < OCTET; i++) {
        coordinates[WIDTH] = dim_plus(first, i);
        formula_store_local(formula, stored, dim_of(i), formula_value(formula, query, coordinates));
    }
    prelude_formula(prelude, "stage_query", "Index batch, Index head, int octet, char *local", formula);
}

static Dim position_of(Formula *formula, const Node *scatter, Dim batch, Dim head) {
    return formula_index(formula, scatter, scatter->in[SCATTER_INDICES + LENGTH],
                         (Dim[]){batch, head, dim_of(0), dim_of(0)}, scatter->shape.dims[LENGTH]);
}

static void define_stage_row(Prelude *prelude, const char *name, const Node *scatter) {
    const Group *group = prelude->group;
    const Node *rows = scatter->in[SCATTER_UPDATES], *stored = rows;
    int port = group->n_inputs;
    while (group->ports[port].node != scatter)
        port++;
    while (op_has(stored->op, IS_STRIDED))
        stored = stored->in[0];
    Dim coordinates[RANK], first;
    Formula *formula = octet_formula(prelude, rows, coordinates, &first);
    const Dim writes = formula_variable(formula, "writes", dim_of(2));
    const Dim position = position_of(formula, scatter, coordinates[BATCH], coordinates[HEADS]);
    for (int i = 0; i < OCTET; i++) {
        coordinates[WIDTH] = dim_plus(first, i);
        const Value value = formula_value(formula, rows, coordinates);
        formula->store_guard = dim_of(1);
        formula_store_local(formula, stored->dtype == scatter->dtype ? stored : scatter, dim_of(i), value);
        formula->store_guard = writes;
        formula_store(formula, port,
                      port_index(&group->ports[port],
                                 (Dim[]){coordinates[BATCH], coordinates[HEADS], position, coordinates[WIDTH]}),
                      value);
    }
    prelude_formula(prelude, name, "Index batch, Index head, int octet, char *local, bool writes", formula);
}

static void define_positions(Prelude *prelude, const DecodeProblem *problem) {
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Dim batch = formula_variable(formula, "batch", problem->attention.batch);
    const Dim head = formula_variable(formula, "head", problem->attention.key_heads);
    for (int i = 0; i < COUNT(problem->caches); i++)
        formula_yield(
            formula, i ? "value_at" : "key_at",
            formula_from_index(formula, KILN_INT64, position_of(formula, problem->caches[i].scatter, batch, head)));
    prelude_formula(prelude, "read_positions", "Index batch, Index head, Index &key_at, Index &value_at", formula);
}

Prelude decode_prelude(Arena *arena, const GpuTarget *gpu, const DecodeProblem *problem) {
    const Attention *attention = &problem->attention;
    const Node *node = attention->node;
    Prelude prelude = attention_prelude(arena, attention, 4);
    text_format(&prelude.text, "#include \"ptx/%s.cuh\"\n", target_has(gpu, GPU_CLUSTERS) ? "hopper" : "mma");
    prelude_type(&prelude, "Operand", node->in[QUERY]->dtype);
    prelude_need_type(&prelude, KILN_INT64);
    prelude_with_lengths(&prelude);
    prelude_int(&prelude, "WRITES_CACHE", problem->writes_cache);
    prelude_int(&prelude, "SKIPS_HIDDEN", node->attrs.attention.skips_hidden && attention->bias_is_by_key);
    attention_define_rows(&prelude, "KEY", &problem->caches[0].view);
    attention_define_rows(&prelude, "VALUE", &problem->caches[1].view);
    attention_define_reader(&prelude, attention, VALUE);
    if (attention->has_bias)
        attention_define_reader(&prelude, attention, BIAS);
    define_stage_query(&prelude, node->in[QUERY]);
    if (problem->writes_cache) {
        define_stage_row(&prelude, "stage_key", problem->caches[0].scatter);
        define_stage_row(&prelude, "stage_value", problem->caches[1].scatter);
        define_positions(&prelude, problem);
    }
    return prelude;
}
