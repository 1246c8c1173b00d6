#include "cuda/attention/attention.h"

#include "fuse/views.h"

enum { MOST_SHARES = 8, REVISITING_THREADS = 256 }; // of the kernel that goes back for hidden keys

static void find_bias_repeats(Attention *attention) {
    StridedView view;
    if (!attention->has_bias || !group_operand(attention->group, attention->node->in[BIAS], &view))
        return;
    attention->bias_is_by_head = dim_is(view.strides[2], 0) || dim_is(attention->queries, 1);
    attention->bias_is_by_key =
        attention->bias_is_by_head && (dim_is(view.strides[1], 0) || dim_same(attention->heads, attention->key_heads));
}

Attention gpu_attention_of(const Group *group) {
    const Group *part = group->n_parts ? group->parts[group->n_parts - 1] : group;
    const Node *node = group->n_parts ? chain_node(group, part, part->anchor) : group->anchor;
    const Dim *query = node->in[QUERY]->shape.dims, *value = node->in[VALUE]->shape.dims;
    Attention attention = {.group = group,
                           .part = part,
                           .node = node,
                           .batch = query[0],
                           .heads = query[1],
                           .key_heads = value[1],
                           .queries = query[2],
                           .keys = value[2],
                           .depth = query[3],
                           .value_depth = value[3],
                           .has_bias = node->n_in > BIAS};
    find_bias_repeats(&attention);
    return attention;
}

Attention gpu_attention_splitting(const Group *group) {
    Attention attention = gpu_attention_of(group);
    attention.is_split = attention.node->in[QUERY]->dtype == KILN_FLOAT32 && !attention.node->attrs.attention.tf32;
    return attention;
}

void attention_plan_bias(Arena *arena, Attention *attention, bool stages_tables) {
    if (attention->has_bias)
        attention->bias = bias_plan(arena, attention->group, attention->node->in[BIAS], stages_tables);
}

// A formula whose first three coordinates are the variables batch, head and query.
static Formula *formula_for_row(const Prelude *prelude, const Attention *attention, Dim *coordinates) {
    Formula *formula = bias_aware_formula(prelude->arena, attention->group, &attention->bias);
    coordinates[0] = formula_variable(formula, "batch", attention->batch);
    coordinates[1] = formula_variable(formula, "head", attention->heads);
    coordinates[2] = formula_variable(formula, "query", attention->queries);
    return formula;
}

static void define_finish(Prelude *prelude, const Attention *attention, int width) {
    Dim coordinates[4];
    Formula *formula = formula_for_row(prelude, attention, coordinates);
    const Dim run = formula_variable(formula, "run", dim_div(attention->value_depth, dim_of(width)));
    for (int i = 0; i < width; i++) {
        const char *result = arena_format(prelude->arena, "results[%d]", i);
        coordinates[3] = dim_plus(dim_times(run, width), i);
        formula_provide(formula, attention->node,
                        formula_given(formula, dtype_compute(attention->node->dtype), result));
        for (int port = attention->part->n_inputs; port < attention->part->n_ports; port++)
            formula_store_part_output(formula, attention->part, port, coordinates);
    }
    prelude_finish(prelude, "Index batch, Index head, Index query, Index run, const Value *results", formula);
}

// Once a scatter in place has been made, its result is its data.
static Value read_written(void *argument, Formula *formula, const Node *scatter, const Dim *coordinates) {
    (void)argument;
    return formula_value(formula, scatter->in[0], coordinates);
}

void attention_define_reader(Prelude *prelude, const Attention *attention, AttentionOperand operand) {
    static const char *const names[] = {"read_query", "read_key", "read_value", "read_bias"};
    static const char *const variables[] = {"batch", "head", "row", "column"};
    const Group *group = prelude->group;
    const Node *node = attention->node->in[operand];
    Formula *formula = bias_aware_formula(prelude->arena, group, &attention->bias);
    for (int i = 0; i < group->n_nodes; i++)
        if (group->nodes[i]->op == OP_SCATTER)
            formula_intercept(formula, group->nodes[i], read_written, NULL);
    Dim coordinates[COUNT(variables)];
    for (int axis = 0; axis < COUNT(variables); axis++)
        coordinates[axis] = formula_variable(formula, variables[axis], node->shape.dims[axis]);
    formula_yield(formula, "value", formula_value(formula, node, coordinates));
    prelude_formula(prelude, names[operand],
                    arena_format(prelude->arena, "Index batch, Index head, Index row, Index column, %s &value",
                                 operand == BIAS ? "Bias" : "Value"),
                    formula);
}

void attention_define_readers(Prelude *prelude, const Attention *attention) {
    for (int operand = QUERY; operand < attention->node->n_in; operand++)
        attention_define_reader(prelude, attention, operand);
}

// A constant expression, if it is finite.
static void define_float(Prelude *prelude, const char *name, float value) {
    text_format(&prelude->text, "#define %s (%s)\n", name,
                isfinite(value) ? arena_format(prelude->arena, "%af", (double)value)
                                : cuda_literal(prelude->arena, KILN_FLOAT32, (Scalar){.f = value}));
}

static bool has_finite_fill(const Attention *attention) {
    return attention->node->attrs.attention.causal && isfinite(attention->node->attrs.attention.fill);
}

Prelude attention_prelude(Arena *arena, const Attention *attention, int width) {
    const Attrs *attrs = &attention->node->attrs;
    Prelude prelude = prelude_create(arena, attention->group);
    prelude_type(&prelude, "Value", dtype_compute(attention->node->dtype));
    prelude_type(&prelude, "Bias", dtype_compute(attention->node->in[attention->has_bias ? BIAS : QUERY]->dtype));
    define_finish(&prelude, attention, width);
    prelude_int(&prelude, "FINISH_WIDTH", width);
    prelude_dim(&prelude, "BATCH", attention->batch);
    prelude_dim(&prelude, "HEADS", attention->heads);
    prelude_dim(&prelude, "KEY_HEADS", attention->key_heads);
    prelude_dim(&prelude, "QUERIES", attention->queries);
    prelude_dim(&prelude, "KEYS", attention->keys);
    prelude_dim(&prelude, "DEPTH", attention->depth);
    prelude_dim(&prelude, "VALUE_DEPTH", attention->value_depth);
    prelude_dim(&prelude, "CAUSAL_OFFSET", attrs->attention.causal ? attrs->attention.causal_offset : dim_of(0));
    prelude_int(&prelude, "IS_CAUSAL", attrs->attention.causal);
    prelude_int(&prelude, "IS_SPLIT", attention->is_split);
    prelude_int(&prelude, "WINDOW", attrs->attention.window);
    prelude_int(&prelude, "IS_CAPPED", attrs->attention.cap > 0);
    prelude_int(&prelude, "APPROXIMATES", prelude.approximates);
    prelude_int(&prelude, "ZERO_EMPTY_ROWS", attrs->attention.zero_empty_rows);
    prelude_int(&prelude, "HAS_BIAS", attention->has_bias);
    prelude_int(&prelude, "ZERO_NAN_ROWS", attrs->attention.zero_nan_rows);
    prelude_int(&prelude, "ADDS_FILL", attrs->attention.adds_fill);
    prelude_int(&prelude, "FILL_IS_FINITE", has_finite_fill(attention));
    prelude_int(&prelude, "FILL_ABSORBS", has_finite_fill(attention) && attrs->attention.fill <= ABSORBING_FILL);
    prelude_dim(&prelude, "HIDDEN_KEYS_BYTES", hidden_keys_workspace(attention));
    prelude_int(&prelude, "MOST_SHARES", MOST_SHARES);
    prelude_int(&prelude, "REVISITING_THREADS", REVISITING_THREADS);
    define_float(&prelude, "FILL", attrs->attention.fill);
    define_float(&prelude, "QUERY_SCALE", attrs->attention.query_scale);
    define_float(&prelude, "SCORE_SCALE", attrs->attention.scale);
    define_float(&prelude, "SCALE", attention_whole_scale(attention->node));
    define_float(&prelude, "CAP", attrs->attention.cap);
    return prelude;
}

double attention_tiles_seen(const Attention *attention, int tile_queries, int tile_keys) {
    enum { MOST_SAMPLES = 64 };
    const Attrs *attrs = &attention->node->attrs;
    const int64_t keys = max_i64(dim_typical(attention->keys), 1),
                  queries = max_i64(dim_typical(attention->queries), 1);
    const int64_t offset = attrs->attention.causal ? dim_typical(attrs->attention.causal_offset) : keys;
    const int64_t step = tile_queries * divide_up(divide_up(queries, tile_queries), MOST_SAMPLES);
    double tiles = 0;
    for (int64_t first = 0; first < queries; first += step) {
        const int64_t start = attrs->attention.window ? max_i64(first + offset + 1 - attrs->attention.window, 0) : 0;
        const int64_t end = min_i64(min_i64(first + tile_queries, queries) + offset, keys);
        const int64_t own_tiles = divide_up(max_i64(end, 1), tile_keys) - start / tile_keys;
        tiles += (double)own_tiles;
    }
    return tiles / (double)divide_up(queries, step);
}

// ---- What a causal kernel has skipped ----

static bool may_revisit(const Attention *attention) {
    return attention->node->attrs.attention.causal || attention->is_split;
}

Dim hidden_keys_workspace(const Attention *attention) {
    Dim bytes = dim_of(0);
    const Dim of_head =
        dim_plus(dim_times(attention->queries, has_finite_fill(attention)), MOST_SHARES * sizeof(uint64_t));
    if (may_revisit(attention))
        workspace_take(&bytes, dim_mul(dim_mul(attention->batch, attention->heads), of_head));
    return bytes;
}

Dim hidden_keys_count(const Node *node) {
    if (!node->attrs.attention.causal)
        return dim_of(0);
    return dim_sub(node->in[KEY]->shape.dims[2], dim_plus(node->attrs.attention.causal_offset, 1));
}

Revisit hidden_keys_function(const Attention *attention, GpuModule *module) {
    return (Revisit){may_revisit(attention) ? gpu_function(module, "revisit_hidden_keys", 0) : NULL,
                     attention->is_split || attention->node->attrs.attention.window};
}

void hidden_keys_launch(const Kernel *kernel, const KernelArgs *call, Revisit revisit) {
    const Node *node = kernel->group->anchor;
    if (!revisit.function || (!revisit.is_always_due && size_in(call, hidden_keys_count(node)) <= 0))
        return;
    const int64_t heads = size_in(call, node->shape.dims[0]) * size_in(call, node->shape.dims[1]);
    const int64_t shares = min_i64(MOST_SHARES, divide_up(gpu_target(kernel->device)->multiprocessors, heads));
    gpu_launch(kernel, call, revisit.function, (GpuGrid){.blocks = {heads, shares}, .threads = REVISITING_THREADS},
               NULL, 0);
}

// ---- For the tensor cores ----

int attention_row_alignment(const Group *group, const StridedView *view, int64_t depth, int most) {
    const Port *port = &group->ports[view->port];
    int alignment = (int)min_i64(most, port->alignment);
    const Dim steps[] = {dim_of(depth), view->offset, view->strides[0], view->strides[1], view->strides[2]};
    for (int i = 0; i < COUNT(steps); i++) {
        while (dim_divisor(steps[i]) % alignment * dtype_size(port->node->dtype) % alignment != 0)
            alignment /= 2;
    }
    return alignment;
}

bool attention_is_tiny(const Node *node) {
    const double products_in_a_launch = 1 << 15;
    const double keys = (double)dim_upper_bound(node->in[VALUE]->shape.dims[2]);
    return keys * (double)dim_upper_bound(shape_elements(&node->shape)) <= products_in_a_launch;
}

bool attention_suits_tensor_cores(const GpuTarget *gpu, const Node *node) {
    const DType dtype = node->in[QUERY]->dtype;
    const bool is_taken =
        dtype == KILN_FLOAT32 ? node->attrs.attention.tf32 || target_splits_floats(gpu) : dtype_size(dtype) == 2;
    return is_taken && target_multiplies(gpu, dtype) && !attention_is_tiny(node) &&
           isnormal(attention_whole_scale(node)) && attention_whole_scale(node) > 0;
}

bool attention_core_operands(const GpuTarget *gpu, const Attention *attention, int widest, CoreOperands *operands) {
    const Node *node = attention->node;
    const DType dtype = node->in[QUERY]->dtype;
    if (!attention_suits_tensor_cores(gpu, node))
        return false;
    const Dim depths[] = {attention->depth, attention->depth, attention->value_depth};
    *operands = (CoreOperands){dtype, (int)attention->depth.constant, (int)attention->value_depth.constant,
                               .alignment = BUFFER_ALIGNMENT};
    for (AttentionOperand i = QUERY; i <= VALUE; i++) {
        StridedView *view = &operands->views[i];
        const int64_t depth = dim_is_constant(depths[i]) ? depths[i].constant : 0;
        if (depth == 0 || depth > widest || depth % 4 != 0 || node->in[i]->dtype != dtype ||
            !group_operand(attention->group, node->in[i], view) || !dim_is(view->strides[3], 1))
            return false;
        operands->alignment = attention_row_alignment(attention->group, view, depth, operands->alignment);
    }
    return operands->alignment >= 4;
}

void attention_define_rows(Prelude *prelude, const char *name, const StridedView *view) {
    prelude_dim(prelude, arena_format(prelude->arena, "%s_OFFSET", name), view->offset);
    for (int axis = 0; axis < 3; axis++)
        prelude_dim(prelude, arena_format(prelude->arena, "%s_STRIDE_%d", name, axis), view->strides[axis]);
    text_format(&prelude->text,
                "#define %s_ROW(batch, head, row) ((const Operand *)args.ports[%d] + (%s_OFFSET + (batch) * "
                "%s_STRIDE_0 + (head) * %s_STRIDE_1) + (i64)(row) * %s_STRIDE_2)\n",
                name, view->port, name, name, name, name);
}

// If the one output is the result itself with its rows in another order, defines RESULT_PORT and
// find_result_row(args, batch, head, query, start).
static bool define_plain_store(Prelude *prelude, const Attention *attention, DType dtype) {
    enum { STORED_AT_ONCE = 4 };
    const Group *group = attention->group;
    const Port *output = &group->ports[group->n_inputs];
    const Node *source = output->node;
    while (op_is_rearrangement(source->op))
        source = source->in[0];
    if (group->n_ports != group->n_inputs + 1 || source != attention->node || source->dtype != dtype ||
        dtype_size(dtype) != 2 || output->alignment < 2 * STORED_AT_ONCE)
        return false;
    Dim coordinates[4], in_output[MAX_RANK], start, stride;
    Formula *formula = formula_for_row(prelude, attention, coordinates);
    coordinates[3] = formula_variable(formula, "column", attention->value_depth);
    formula_output_coordinates(formula, group->n_inputs, coordinates, in_output);
    if (!dim_linear_in(port_index(output, in_output), coordinates[3], &start, &stride) || !dim_is(stride, 1) ||
        dim_divisor(start) % STORED_AT_ONCE != 0)
        return false;
    formula_yield(formula, "start", formula_from_index(formula, KILN_INT64, start));
    prelude_formula(prelude, "find_result_row", "Index batch, Index head, Index query, i64 &start", formula);
    prelude_int(prelude, "RESULT_PORT", group->n_inputs);
    return true;
}

Prelude attention_core_prelude(Arena *arena, const Attention *attention, const CoreOperands *operands, int tile_keys,
                               int warp_keys) {
    Prelude prelude = attention_prelude(arena, attention, 4);
    text_format(&prelude.text, "#include \"primitives/tiles.cuh\"\ntypedef %s Operand;\n",
                attention->is_split               ? "SplitFloat"
                : operands->dtype == KILN_FLOAT32 ? "Tf32"
                                                  : cuda_type_name(operands->dtype));
    prelude_int(&prelude, "HAS_RAGGED_KEYS", dim_divisor(attention->keys) % tile_keys != 0);
    prelude_int(&prelude, "BIAS_IS_BY_KEY", attention->bias_is_by_key);
    prelude_int(&prelude, "STORES_PLAINLY", define_plain_store(&prelude, attention, operands->dtype));
    prelude_int(&prelude, "TABLE_PITCH", attention->bias.table_pitch);
    attention_define_readers(&prelude, attention);
    if (attention->has_bias)
        bias_define_tiles(&prelude, attention->node->in[BIAS], &attention->bias, warp_keys);
    return prelude;
}

Dim attention_row_tiles(const Attention *attention, int tile_rows) {
    const Dim rows = dim_mul(attention->queries, dim_div(attention->heads, attention->key_heads));
    return dim_mul(dim_mul(attention->batch, attention->key_heads), dim_div_up(rows, dim_of(tile_rows)));
}

void attention_define_row_tiles(Prelude *prelude, const CoreOperands *operands, int threads, int tile_rows) {
    static const char *const names[] = {"QUERY", "KEY", "VALUE"};
    for (AttentionOperand i = QUERY; i <= VALUE; i++)
        attention_define_rows(prelude, names[i], &operands->views[i]);
    prelude_ints(prelude, "THREADS TILE_ROWS COPIED_ELEMENTS",
                 (int32_t[]){threads, tile_rows, operands->alignment / dtype_size(operands->dtype)});
}
