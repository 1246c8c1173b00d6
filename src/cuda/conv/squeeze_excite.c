// A channel gate, or squeeze and excitation: an image's mean goes through two small layers, and the result scales the
// image. With the depthwise convolution that often makes the image, that is five kernels, which this runs as two.
#include "cuda/conv/conv_chains.h"
#include "cuda/conv/pixel_tiles.h"
#include "fuse/gemm.h"
#include "fuse/views.h"

// The parameters of the second kernel. A block scales a SLICE of the channels, in one of SHARES parts of the pixels.
enum { THREADS = TILE_PARAMETERS, SLICE, SHARES };

enum { VECTORS_PER_ROUND = 4, MAX_WEIGHT_REGISTERS = 92, MAX_CHANNELS = 4096, TILINGS = 3 };

// The parts of the chain, from the last.
enum { SCALE, EXCITE, SQUEEZE, MEAN, DEPTHWISE, ROLES };

typedef struct {
    const Group *chain;
    const Group *parts[ROLES];
    const Shape *image;
    int64_t channels, hidden;
    int width; // of the second kernel's vectors
} SqueezeExcite;

// ---- Recognising one ----

static bool has_one_plain_output(const Group *group) {
    const Port *output = &group->ports[group->n_inputs];
    for (int i = 0; i < output->n_views; i++)
        if (output->views[i]->op != OP_RESHAPE)
            return false;
    return group->n_ports == group->n_inputs + 1;
}

static bool is_mean_of_pixels(const Group *group) {
    const int rank = group->domain.rank;
    if (group->kind != GROUP_REDUCE || rank < 3 || !has_one_plain_output(group) ||
        !group->ports[group->n_inputs].per_row)
        return false;
    for (int i = 0; i < group->n_nodes; i++)
        if (group->nodes[i]->op == OP_REDUCE && group->nodes[i] != group->anchor)
            return false;
    const Node *sum = group->anchor;
    return sum->attrs.reduce.combine == COMBINE_SUM && sum->attrs.reduce.axes == (1U << (rank - 1)) - 2 &&
           dtype_compute(sum->dtype) == KILN_FLOAT32 && dim_is_constant(group->domain.dims[rank - 1]) &&
           group->domain.dims[rank - 1].constant <= MAX_CHANNELS;
}

// Whether `group` multiplies each sample's row of the output of `before` by constant weights.
static bool is_dense_layer(const Group *group, const Group *before, Dim samples) {
    if ((group->kind != GROUP_CONV && group->kind != GROUP_MATMUL) || !has_one_plain_output(group) ||
        !gemm_is_pointwise(group->anchor))
        return false;
    const Node *x = group->anchor->in[0];
    const Gemm product = gemm_of(group->anchor);
    StridedView left, right;
    if (!group_operand(group, x, &left) || !group_operand(group, group->anchor->in[1], &right))
        return false;
    const Port *input = &group->ports[left.port], *weights = &group->ports[right.port];
    const Dim elements = dim_mul(samples, product.depth);
    return dim_is(product.batch, 1) && dim_same(product.rows, samples) && dim_is_constant(product.columns) &&
           dim_is_constant(product.depth) && product.accumulator == KILN_FLOAT32 &&
           dtype_size(weights->node->dtype) > 1 && weights->is_constant &&
           dim_same(x->shape.dims[x->shape.rank - 1], product.depth) &&
           input->source == before->ports[before->n_inputs].source && layout_is_dense(&x->shape, left.strides) &&
           dim_same(shape_elements(&x->shape), elements) && dim_same(shape_elements(&input->node->shape), elements);
}

// Without a `chain` if it is not one.
static SqueezeExcite gate_of(const Group *chain) {
    SqueezeExcite gate = {chain};
    if (chain->kind != GROUP_CHAIN || chain->n_parts < DEPTHWISE || chain->n_parts > ROLES ||
        chain->n_ports != chain->n_inputs + 1)
        return (SqueezeExcite){0};
    for (int role = 0; role < chain->n_parts; role++)
        gate.parts[role] = chain->parts[chain->n_parts - 1 - role];
    const Group *const *parts = gate.parts;
    gate.image = &parts[MEAN]->domain;
    if (!is_mean_of_pixels(parts[MEAN]) || !is_dense_layer(parts[SQUEEZE], parts[MEAN], gate.image->dims[0]) ||
        !is_dense_layer(parts[EXCITE], parts[SQUEEZE], gate.image->dims[0]) || parts[SCALE]->kind != GROUP_MAP ||
        !shape_same(&parts[SCALE]->domain, gate.image))
        return (SqueezeExcite){0};
    gate.channels = gate.image->dims[gate.image->rank - 1].constant;
    gate.hidden = gemm_of(parts[SQUEEZE]->anchor).columns.constant;
    gate.width = dividing_width(dim_of(gate.channels), group_vector_width(parts[SCALE]));
    if (!dim_is(gemm_of(parts[EXCITE]->anchor).columns, gate.channels))
        return (SqueezeExcite){0};
    // The convolution's result waits in the chain's output, where the second kernel scales it.
    const Group *head = parts[DEPTHWISE];
    if (head && !(group_is_depthwise(head) && has_one_plain_output(head) && shape_same(&head->domain, gate.image) &&
                  shape_same(&head->ports[head->n_inputs].node->shape, gate.image) &&
                  part_output(chain, head)->dtype == chain->ports[chain->n_inputs].node->dtype))
        return (SqueezeExcite){0};
    return gate;
}

// `parts` is filled from its end, up to `role`. Adds the longest gates that producers can extend it to.
static void find_from(const Schedule *schedule, Group **parts, int role, Chains *chains) {
    Group *producers[ROLES];
    const int count = (int)min_i64(group_producers(parts[ROLES - 1 - role], producers, ROLES), ROLES),
              before = chains->chains.count;
    for (int i = 0; role < DEPTHWISE && i < count; i++) {
        const GroupKind kind = producers[i]->kind;
        const bool fits = role + 1 == MEAN ? kind == GROUP_REDUCE : kind == GROUP_CONV || kind == GROUP_MATMUL;
        parts[ROLES - 2 - role] = producers[i];
        if (fits && group_only_feeds(producers[i], parts + ROLES - 1 - role, role + 1))
            find_from(schedule, parts, role + 1, chains);
    }
    if (role < MEAN || chains->chains.count > before)
        return;
    Group *chain = schedule_chain(schedule, parts + ROLES - 1 - role, role + 1);
    if (chain && gate_of(chain).chain)
        VEC_PUSH(chains->arena, &chains->chains, chain);
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    (void)device;
    for (int i = 0; i < schedule->groups.count; i++) {
        Group *parts[ROLES] = {[ROLES - 1] = schedule->groups.items[i]};
        if (parts[ROLES - 1]->kind == GROUP_MAP)
            find_from(schedule, parts, SCALE, chains);
    }
}

// ---- Formulas ----

static const Node *anchor_of(const SqueezeExcite *gate, int role) {
    return chain_node(gate->chain, gate->parts[role], gate->parts[role]->anchor);
}

static Value finish_pixel(const PixelWork *work, Formula *formula, const Dim *coordinates) {
    const SqueezeExcite *gate = work->argument;
    const int output = gate->chain->n_inputs;
    if (work->conv)
        formula_store(formula, output, port_index(&gate->chain->ports[output], coordinates),
                      formula_value(formula, part_output(gate->chain, gate->parts[DEPTHWISE]), coordinates));
    return formula_value(formula, anchor_of(gate, MEAN)->in[0], coordinates);
}

static PixelWork pixel_work(const SqueezeExcite *gate) {
    return (PixelWork){gate->chain,  gate->image, gate->parts[DEPTHWISE] ? anchor_of(gate, DEPTHWISE) : NULL,
                       finish_pixel, gate,        true};
}

// Defines the function that takes a part from its anchor's sum to its output.
static void write_epilogue(Prelude *prelude, const SqueezeExcite *gate, int role, const char *name, int64_t columns) {
    Formula *formula = formula_create(prelude->arena, gate->chain);
    const Node *output = part_output(gate->chain, gate->parts[role]);
    const Dim sample = formula_variable(formula, "sample", gate->image->dims[0]);
    const Dim column = formula_variable(formula, "column", dim_of(columns));
    Dim coordinates[MAX_RANK];
    index_split(output->shape.rank, output->shape.dims, dim_add(dim_times(sample, columns), column), coordinates);
    formula_provide(formula, anchor_of(gate, role), formula_given(formula, KILN_FLOAT32, "sum"));
    formula_yield(formula, "result", formula_value(formula, output, coordinates));
    for (int i = 0; i < formula->steps.count; i++)
        if (formula->steps.items[i].kind == STEP_LOAD && !gate->chain->ports[formula->steps.items[i].port].is_constant)
            fail(KILN_UNSUPPORTED, "a gate's layers read more than constants");
    prelude_formula_staged(prelude, name, "Index sample, int column", "float sum, float &result", formula);
}

// The element that a thread is working on.
typedef struct {
    const SqueezeExcite *gate;
    Dim coordinates[MAX_RANK];
    Dim in_slice;
} Element;

static Value read_gate(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    const Element *element = argument;
    const Dim own = dim_add(dim_times(element->coordinates[0], element->gate->channels),
                            element->coordinates[element->gate->image->rank - 1]);
    if (!dim_same(index_flatten(node->shape.rank, node->shape.dims, coordinates), own))
        fail(KILN_UNSUPPORTED, "an element is scaled by another channel's gate");
    return formula_load_local(formula, KILN_FLOAT32, element->in_slice);
}

static Value read_in_place(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    const Element *element = argument;
    for (int axis = 0; axis < node->shape.rank; axis++)
        if (!dim_same(coordinates[axis], element->coordinates[axis]))
            fail(KILN_UNSUPPORTED, "a gate reads its convolution's result at another place");
    const int output = formula->group->n_inputs;
    return formula_load(formula, output, port_index(&formula->group->ports[output], coordinates));
}

// The vectors in one slice of one sample.
static Dim slice_vectors(const SqueezeExcite *gate, int slice) {
    return dim_times(shape_product(gate->image, 1, gate->image->rank - 1), slice / gate->width);
}

static Dim rounds_of(const SqueezeExcite *gate, const int32_t *parameters) {
    return dim_div_up(slice_vectors(gate, parameters[SLICE]), dim_of((int64_t)parameters[THREADS] * VECTORS_PER_ROUND));
}

static void write_scale(Prelude *prelude, const SqueezeExcite *gate, const int32_t *parameters) {
    const int last = gate->image->rank - 1;
    const Dim per_pixel = dim_of(parameters[SLICE] / gate->width);
    Formula *formula = formula_create(prelude->arena, gate->chain);
    Element element = {gate, {formula_variable(formula, "sample", gate->image->dims[0])}};
    const Dim slice = formula_variable(formula, "slice", dim_of(gate->channels / parameters[SLICE]));
    const Dim round = formula_variable(formula, "round", rounds_of(gate, parameters));
    const Dim thread = formula_variable(formula, "thread", dim_of(parameters[THREADS]));
    formula_intercept(formula, part_output(gate->chain, gate->parts[EXCITE]), read_gate, &element);
    if (gate->parts[DEPTHWISE])
        formula_intercept(formula, part_output(gate->chain, gate->parts[DEPTHWISE]), read_in_place, &element);

    for (int i = 0; i < VECTORS_PER_ROUND; i++) {
        const Dim vector =
            dim_add(dim_times(dim_plus(dim_times(round, VECTORS_PER_ROUND), i), parameters[THREADS]), thread);
        formula->guard = dim_less(vector, slice_vectors(gate, parameters[SLICE]));
        index_split(last - 1, gate->image->dims + 1, dim_div(vector, per_pixel), element.coordinates + 1);
        for (int lane = 0; lane < gate->width; lane++) {
            element.in_slice = dim_plus(dim_times(dim_mod(vector, per_pixel), gate->width), lane);
            element.coordinates[last] = dim_add(dim_times(slice, parameters[SLICE]), element.in_slice);
            formula_store_output(formula, gate->chain->n_inputs, element.coordinates);
        }
    }
    prelude_dim(prelude, "ROUNDS", rounds_of(gate, parameters));
    prelude_formula(prelude, "scale", "Index sample, int slice, Index round, int thread, float *local", formula);
}

static const Node *weights_of(const SqueezeExcite *gate, int role) { return anchor_of(gate, role)->in[1]; }

static int weight_width(const SqueezeExcite *gate, int role) {
    return dividing_width(gemm_of(gate->parts[role]->anchor).depth,
                          BUFFER_ALIGNMENT / dtype_size(weights_of(gate, role)->dtype));
}

static void write_weights(Prelude *prelude, const SqueezeExcite *gate, int role, const char *prefix, const char *type) {
    StridedView view;
    group_operand(gate->chain, weights_of(gate, role), &view);
    prelude_type(prelude, type, weights_of(gate, role)->dtype);
    prelude_int(prelude, arena_format(prelude->arena, "%s_PORT", prefix), view.port);
    prelude_int(prelude, arena_format(prelude->arena, "%s_WIDTH", prefix), weight_width(gate, role));
}

static void write_second_kernel(Prelude *prelude, const SqueezeExcite *gate, const int32_t *parameters) {
    prelude_int(prelude, "GATE_THREADS", parameters[THREADS]);
    prelude_int(prelude, "SLICE", parameters[SLICE]);
    prelude_int(prelude, "SHARES", parameters[SHARES]);
    prelude_int(prelude, "CHANNELS", gate->channels);
    prelude_int(prelude, "HIDDEN", gate->hidden);
    write_weights(prelude, gate, SQUEEZE, "SQUEEZE", "SqueezeWeight");
    write_weights(prelude, gate, EXCITE, "EXCITE", "ExciteWeight");
    write_epilogue(prelude, gate, MEAN, "pooled_value", gate->channels);
    write_epilogue(prelude, gate, SQUEEZE, "hidden_value", gate->hidden);
    write_epilogue(prelude, gate, EXCITE, "gate_value", gate->channels);
    write_scale(prelude, gate, parameters);
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const SqueezeExcite gate = gate_of(group);
    const PixelWork work = pixel_work(&gate);
    Prelude prelude = prelude_create(arena, group);
    pixel_tiles_write(&prelude, &work, config->parameters);
    write_second_kernel(&prelude, &gate, config->parameters);
    return gpu_compile(device, arena, "conv/squeeze_excite.cu", prelude.text.data);
}

// ---- Proposals ----

static int64_t weight_registers(const SqueezeExcite *gate, int threads) {
    const int64_t squeeze = divide_up(gate->hidden, threads / WARP) *
                            round_up(gate->channels, (int64_t)WARP * weight_width(gate, SQUEEZE)) / WARP;
    return (squeeze * dtype_size(weights_of(gate, SQUEEZE)->dtype) +
            gate->hidden * dtype_size(weights_of(gate, EXCITE)->dtype)) /
           4;
}

// Divides a sample among about `wanted` blocks: by channels where that saves weights, and else by pixels.
static void divide_sample(const SqueezeExcite *gate, int64_t wanted, int32_t *parameters) {
    enum { NARROWEST_SLICE = 48 };
    const int64_t widest = min_i64(parameters[THREADS], max_i64(gate->channels / wanted, NARROWEST_SLICE));
    parameters[SLICE] = gate->channels <= parameters[THREADS] / 2 ? (int)gate->channels : gate->width;
    for (int slice = parameters[SLICE]; slice <= widest; slice += gate->width)
        if (gate->channels % slice == 0)
            parameters[SLICE] = slice;
    const int64_t rounds = max_i64(dim_typical(rounds_of(gate, parameters)), 1);
    parameters[SHARES] =
        (int)divide_up(rounds, divide_up(rounds, max_i64(wanted * parameters[SLICE] / gate->channels, 1)));
}

// The first kernel has each result of the convolution only at its own place, so the mean may not see it rearranged.
static void try_mean(Arena *arena, const SqueezeExcite *gate) {
    Formula *formula = formula_create(arena, gate->chain);
    Element element = {gate};
    for (int axis = 0; axis < gate->image->rank; axis++)
        element.coordinates[axis] = formula_variable(formula, "axis", gate->image->dims[axis]);
    formula_intercept(formula, part_output(gate->chain, gate->parts[DEPTHWISE]), read_in_place, &element);
    formula_value(formula, anchor_of(gate, MEAN)->in[0], element.coordinates);
}

static void try_formulas(Arena *arena, const void *argument) {
    const SqueezeExcite *gate = argument;
    if (gate->parts[DEPTHWISE])
        try_mean(arena, gate);
    Prelude prelude = prelude_create(arena, gate->chain);
    write_second_kernel(&prelude, gate,
                        (int32_t[CONFIG_PARAMETERS]){[THREADS] = WARP, [SLICE] = gate->width, [SHARES] = 1});
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const SqueezeExcite gate = gate_of(group);
    if (!gate.chain || !can_write(try_formulas, &gate))
        return;
    const int threads = weight_registers(&gate, 256) <= MAX_WEIGHT_REGISTERS / 3 ? 256 : 512;
    if (weight_registers(&gate, threads) > MAX_WEIGHT_REGISTERS || gate.hidden > threads)
        return;
    const PixelWork work = pixel_work(&gate);
    const int first = proposals->configs.count;
    const int64_t blocks =
        max_i64(gpu_target(device)->multiprocessors / max_i64(dim_typical(gate.image->dims[0]), 1), 1);
    pixel_tiles_propose(device, &work, proposals, TILINGS);
    for (int i = first, end = proposals->configs.count; i < end; i++) {
        Config *config = &proposals->configs.items[i];
        config->estimate_us += group_memory_us(device, gate.parts[SCALE]);
        config->parameters[THREADS] = threads;
        divide_sample(&gate, blocks * (threads == 256 ? 4 : 1), config->parameters);
    }
    Config other = proposals->configs.items[first];
    divide_sample(&gate, blocks * 2, other.parameters);
    proposals_add_distinct(proposals, other);
}

// ---- Running ----

typedef struct {
    GpuFunction *pixel_tiles, *gate;
    Dim tile_blocks, gate_blocks;
} SqueezeExciteState;

static void load(Kernel *kernel, Bytes built) {
    const SqueezeExcite gate = gate_of(kernel->group);
    const int32_t *parameters = kernel->config.parameters;
    const Dim samples = gate.image->dims[0];
    GpuModule *module = gpu_load(kernel, built);
    SqueezeExciteState *state = kernel->state = NEW(kernel->arena, SqueezeExciteState);
    *state = (SqueezeExciteState){gpu_function(module, "pixel_tiles", 0), gpu_function(module, "gate", 0),
                                  pixel_tiles_blocks(gate.image, parameters),
                                  dim_times(samples, gate.channels / parameters[SLICE] * parameters[SHARES])};
    kernel->workspace =
        dim_times(dim_mul(samples, pixel_tiles_parts(gate.image, parameters)), gate.channels * (int64_t)sizeof(float));
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SqueezeExciteState *state = kernel->state;
    const int32_t *parameters = kernel->config.parameters;
    gpu_launch(kernel, call, state->pixel_tiles,
               (GpuGrid){{size_in(call, state->tile_blocks)}, pixel_tiles_threads(parameters)}, NULL, 0);
    gpu_launch(kernel, call, state->gate, (GpuGrid){{size_in(call, state->gate_blocks)}, parameters[THREADS]}, NULL, 0);
}

static void describe(const Config *config, Text *text) {
    pixel_tiles_describe(config, text);
    text_format(text, "; slices of %d, in %d shares", config->parameters[SLICE], config->parameters[SHARES]);
}

const Tactic cuda_gate_tactic = {"gate", false, propose, build, load, NULL, enqueue, find_chains, describe};
