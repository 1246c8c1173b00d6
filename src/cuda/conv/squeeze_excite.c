// Squeeze and excitation: an image's mean goes through two small layers, and the result scales the
// image. With the depthwise convolution that often makes the image, that is five kernels, which this runs as two.
#include "cuda/conv/pixel_tiles.h"
#include "cuda/tactics.h"
#include "fuse/gemm.h"
#include "fuse/views.h"

typedef struct {
    PixelTiling tiling; // of the first kernel
    // Of the second. A block scales a `slice` of the channels, in one of `shares` parts of the pixels.
    int32_t threads, slice, shares;
} SqueezeExciteConfig;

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

// Whether `group` multiplies a dense row for each sample by constant weights.
static bool is_dense_layer(const Group *group, Dim samples) {
    if (!group_is_gemm(group) || !has_one_plain_output(group) || !gemm_is_pointwise(group->anchor))
        return false;
    const Node *x = group->anchor->in[0];
    const Gemm gemm = gemm_of(group->anchor);
    StridedView left, right;
    if (!group_operand(group, x, &left) || !group_operand(group, group->anchor->in[1], &right))
        return false;
    const Port *input = &group->ports[left.port], *weights = &group->ports[right.port];
    const Dim elements = dim_mul(samples, gemm.k);
    return dim_is(gemm.batch, 1) && dim_same(gemm.m, samples) && dim_is_constant(gemm.n) && dim_is_constant(gemm.k) &&
           gemm.accumulator == KILN_FLOAT32 && dtype_size(weights->node->dtype) > 1 && weights->is_constant &&
           dim_same(x->shape.dims[x->shape.rank - 1], gemm.k) && layout_is_dense(&x->shape, left.strides) &&
           dim_same(shape_elements(&x->shape), elements) && dim_same(shape_elements(&input->node->shape), elements);
}

static const Port *output_of(const Group *part) { return &part->ports[part->n_inputs]; }

static bool is_operand_of(const Group *group, const Group *layer) {
    StridedView view;
    return group_operand(layer, layer->anchor->in[0], &view) &&
           layer->ports[view.port].source == output_of(group)->source;
}

// Whether the group can play the role that comes next.
static bool accepts(const void *device, const Group *group, const ChainParts *parts) {
    (void)device;
    if (parts->count == SCALE)
        return group->kind == GROUP_MAP && group->n_ports == group->n_inputs + 1 && group->domain.rank >= 3;
    const Shape *image = &parts->groups[SCALE]->domain;
    switch (parts->count) {
    case EXCITE:
        return is_dense_layer(group, image->dims[0]) &&
               dim_same(gemm_of(group->anchor).n, image->dims[image->rank - 1]);
    case SQUEEZE: return is_dense_layer(group, image->dims[0]) && is_operand_of(group, parts->groups[EXCITE]);
    case MEAN:
        return is_mean_of_pixels(group) && shape_same(&group->domain, image) &&
               is_operand_of(group, parts->groups[SQUEEZE]);
    default: // the convolution's result waits in the chain's output, where the second kernel scales it
        return group_is_depthwise(group) && has_one_plain_output(group) && shape_same(&group->domain, image) &&
               shape_same(&output_of(group)->node->shape, image) &&
               output_of(group)->node->dtype == output_of(parts->groups[SCALE])->node->dtype;
    }
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    chains_search(schedule, &(ChainRule){MEAN + 1, ROLES, .accepts = accepts}, device, chains);
}

// Without a `chain` if it is not one: other tactics' chains come here too.
static SqueezeExcite gate_of(const Group *chain) {
    if (chain->kind != GROUP_CHAIN || chain->n_parts <= MEAN || chain->n_parts > ROLES ||
        chain->n_ports != chain->n_inputs + 1)
        return (SqueezeExcite){0};
    SqueezeExcite gate = {chain, .image = &chain->domain};
    for (ChainParts parts = {0}; parts.count < chain->n_parts; parts.count++) {
        gate.parts[parts.count] = parts.groups[parts.count] = chain->parts[chain->n_parts - 1 - parts.count];
        if (!accepts(NULL, parts.groups[parts.count], &parts))
            return (SqueezeExcite){0};
    }
    gate.channels = gate.image->dims[gate.image->rank - 1].constant;
    gate.hidden = gemm_of(gate.parts[SQUEEZE]->anchor).n.constant;
    gate.width = dividing_width(dim_of(gate.channels), group_vector_width(gate.parts[SCALE]));
    return gate;
}

// ---- Formulas ----

static const Node *part_output(const Group *chain, const Group *part) {
    return chain_node(chain, part, output_of(part)->node);
}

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

static Dim rounds_of(const SqueezeExcite *gate, const SqueezeExciteConfig *config) {
    return dim_div_up(slice_vectors(gate, config->slice), dim_of((int64_t)config->threads * VECTORS_PER_ROUND));
}

static void write_scale(Prelude *prelude, const SqueezeExcite *gate, const SqueezeExciteConfig *config) {
    const int last = gate->image->rank - 1;
    const Dim per_pixel = dim_of(config->slice / gate->width);
    Formula *formula = formula_create(prelude->arena, gate->chain);
    Element element = {gate, {formula_variable(formula, "sample", gate->image->dims[0])}};
    const Dim slice = formula_variable(formula, "slice", dim_of(gate->channels / config->slice));
    const Dim round = formula_variable(formula, "round", rounds_of(gate, config));
    const Dim thread = formula_variable(formula, "thread", dim_of(config->threads));
    formula_intercept(formula, part_output(gate->chain, gate->parts[EXCITE]), read_gate, &element);
    if (gate->parts[DEPTHWISE])
        formula_intercept(formula, part_output(gate->chain, gate->parts[DEPTHWISE]), read_in_place, &element);

    for (int i = 0; i < VECTORS_PER_ROUND; i++) {
        const Dim vector =
            dim_add(dim_times(dim_plus(dim_times(round, VECTORS_PER_ROUND), i), config->threads), thread);
        formula->guard = dim_less(vector, slice_vectors(gate, config->slice));
        index_split(last - 1, gate->image->dims + 1, dim_div(vector, per_pixel), element.coordinates + 1);
        for (int lane = 0; lane < gate->width; lane++) {
            element.in_slice = dim_plus(dim_times(dim_mod(vector, per_pixel), gate->width), lane);
            element.coordinates[last] = dim_add(dim_times(slice, config->slice), element.in_slice);
            formula_store_output(formula, gate->chain->n_inputs, element.coordinates);
        }
    }
    prelude_dim(prelude, "ROUNDS", rounds_of(gate, config));
    prelude_formula(prelude, "scale", "Index sample, int slice, Index round, int thread, float *local", formula);
}

static const Node *weights_of(const SqueezeExcite *gate, int role) { return anchor_of(gate, role)->in[1]; }

static int weight_width(const SqueezeExcite *gate, int role) {
    return dividing_width(gemm_of(gate->parts[role]->anchor).k,
                          BUFFER_ALIGNMENT / dtype_size(weights_of(gate, role)->dtype));
}

static void write_weights(Prelude *prelude, const SqueezeExcite *gate, int role, const char *prefix, const char *type) {
    StridedView view;
    group_operand(gate->chain, weights_of(gate, role), &view);
    prelude_type(prelude, type, weights_of(gate, role)->dtype);
    prelude_int(prelude, arena_format(prelude->arena, "%s_PORT", prefix), view.port);
    prelude_int(prelude, arena_format(prelude->arena, "%s_WIDTH", prefix), weight_width(gate, role));
}

static void write_second_kernel(Prelude *prelude, const SqueezeExcite *gate, const SqueezeExciteConfig *config) {
    prelude_int(prelude, "GATE_THREADS", config->threads);
    prelude_int(prelude, "SLICE", config->slice);
    prelude_int(prelude, "SHARES", config->shares);
    prelude_int(prelude, "CHANNELS", gate->channels);
    prelude_int(prelude, "HIDDEN", gate->hidden);
    write_weights(prelude, gate, SQUEEZE, "SQUEEZE", "SqueezeWeight");
    write_weights(prelude, gate, EXCITE, "EXCITE", "ExciteWeight");
    write_epilogue(prelude, gate, MEAN, "pooled_value", gate->channels);
    write_epilogue(prelude, gate, SQUEEZE, "hidden_value", gate->hidden);
    write_epilogue(prelude, gate, EXCITE, "gate_value", gate->channels);
    write_scale(prelude, gate, config);
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const SqueezeExciteConfig *config = &CONFIG_READ(SqueezeExciteConfig, opaque);
    const SqueezeExcite gate = gate_of(group);
    const PixelWork work = pixel_work(&gate);
    Prelude prelude = prelude_create(arena, group);
    pixel_tiles_write(&prelude, &work, &config->tiling);
    write_second_kernel(&prelude, &gate, config);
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
static void divide_sample(const SqueezeExcite *gate, int64_t wanted, SqueezeExciteConfig *config) {
    enum { NARROWEST_SLICE = 48 };
    const int64_t widest = min_i64(config->threads, max_i64(gate->channels / wanted, NARROWEST_SLICE));
    config->slice = gate->channels <= config->threads / 2 ? (int)gate->channels : gate->width;
    for (int slice = config->slice; slice <= widest; slice += gate->width)
        if (gate->channels % slice == 0)
            config->slice = slice;
    const int64_t rounds = max_i64(dim_typical(rounds_of(gate, config)), 1);
    config->shares = (int)divide_up(rounds, divide_up(rounds, max_i64(wanted * config->slice / gate->channels, 1)));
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
    write_second_kernel(&prelude, gate, &(SqueezeExciteConfig){.threads = WARP, .slice = gate->width, .shares = 1});
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const SqueezeExcite gate = gate_of(group);
    if (!gate.chain || !chain_can_be_written(try_formulas, &gate))
        return;
    const int threads = weight_registers(&gate, 256) <= MAX_WEIGHT_REGISTERS / 3 ? 256 : 512;
    if (weight_registers(&gate, threads) > MAX_WEIGHT_REGISTERS || gate.hidden > threads)
        return;
    const PixelWork work = pixel_work(&gate);
    const int64_t blocks =
        max_i64(gpu_target(device)->multiprocessors / max_i64(dim_typical(gate.image->dims[0]), 1), 1);
    Proposals tilings = {proposals->arena};
    pixel_tiles_propose(device, &work, &tilings, TILINGS);
    // After each tiling, the best one again with another number of blocks.
    for (int i = 0, count = tilings.configs.count; i <= count; i++) {
        const Config *tiling = &tilings.configs.items[i % count];
        SqueezeExciteConfig config = {CONFIG_READ(PixelTiling, tiling), threads};
        divide_sample(&gate, blocks * (i == count ? 2 : threads == 256 ? 4 : 1), &config);
        PROPOSE(proposals, config, tiling->estimate_us + group_memory_us(device, gate.parts[SCALE]));
    }
}

// ---- Running ----

typedef struct {
    GpuFunction *pixel_tiles, *gate;
    Dim tile_blocks, gate_blocks;
} SqueezeExciteState;

static void load(Kernel *kernel, Bytes built) {
    const SqueezeExciteConfig *config = &CONFIG_READ(SqueezeExciteConfig, &kernel->config);
    const SqueezeExcite gate = gate_of(kernel->group);
    const Dim samples = gate.image->dims[0];
    GpuModule *module = gpu_load(kernel, built);
    SqueezeExciteState *state = kernel->state = NEW(kernel->arena, SqueezeExciteState);
    *state = (SqueezeExciteState){gpu_function(module, "pixel_tiles", 0), gpu_function(module, "gate", 0),
                                  pixel_tiles_blocks(gate.image, &config->tiling),
                                  dim_times(samples, gate.channels / config->slice * config->shares)};
    kernel->workspace = dim_times(dim_mul(samples, pixel_tiles_parts(gate.image, &config->tiling)),
                                  gate.channels * (int64_t)sizeof(float));
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SqueezeExciteConfig *config = &CONFIG_READ(SqueezeExciteConfig, &kernel->config);
    const SqueezeExciteState *state = kernel->state;
    gpu_launch(kernel, call, state->pixel_tiles,
               (GpuGrid){{size_in(call, state->tile_blocks)}, pixel_tiles_threads(&config->tiling)}, NULL, 0);
    gpu_launch(kernel, call, state->gate, (GpuGrid){{size_in(call, state->gate_blocks)}, config->threads}, NULL, 0);
}

static void describe(const Config *opaque, Text *text) {
    const SqueezeExciteConfig *config = &CONFIG_READ(SqueezeExciteConfig, opaque);
    pixel_tiles_describe(opaque, text);
    text_format(text, "; slices of %d, in %d shares", config->slice, config->shares);
}

const Tactic cuda_conv_squeeze_excite = {.name = "conv.squeeze_excite",
                                         .propose = propose,
                                         .build = build,
                                         .load = load,
                                         .enqueue = enqueue,
                                         .find_chains = find_chains,
                                         .describe = describe};
