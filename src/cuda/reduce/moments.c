// The tactic of cuda/reduce/moments.cu.
#include "cuda/reduce/moments.h"

#include "cuda/tactics.h"

enum { BATCH = 4, BLOCK = 256, MAX_BLOCK = 1024, MAX_SHARED_MOMENTS = 2816 };
// A row that is shorter, and lies in one run, fits the generic tactic's registers.
enum { SHORTEST_PLAIN_ROW = 8192, PROPOSALS = 4 };

typedef struct {
    int32_t is_spread, slab_vectors, splits, pixel_threads;
} MomentsConfig;

static bool find_reductions(Norm *norm) {
    for (int i = 0; i < norm->group->n_nodes; i++) {
        const Node *node = norm->group->nodes[i];
        if (node->op != OP_REDUCE)
            continue;
        if (norm->squares || node->attrs.reduce.combine != COMBINE_SUM || dtype_compute(node->dtype) != KILN_FLOAT32)
            return false;
        *(norm->sum ? &norm->squares : &norm->sum) = node;
    }
    const Node *square = norm->squares ? norm->squares->in[0] : NULL;
    if (!square || !node_is_map(square, MAP_MUL) || square->in[0] != square->in[1])
        return false;
    const Node *centered = square->in[0];
    if (!node_is_map(centered, MAP_SUB) || centered->in[0] != norm->sum->in[0])
        return false;
    norm->center = centered->in[1];
    return norm->center->op == OP_BROADCAST && shape_same(&norm->center->in[0]->shape, &norm->sum->shape);
}

// The size of the run of kept or reduced axes that ends before *end, which moves to its start.
static Dim take_axes(const Norm *norm, int *end, bool is_reduced) {
    const Shape *shape = &norm->group->domain;
    Dim size = dim_of(1);
    while (*end > 0 && (dim_is(shape->dims[*end - 1], 1) || (norm->domain.axes >> (*end - 1) & 1) == is_reduced))
        size = dim_mul(size, shape->dims[--*end]);
    return size;
}

bool norm_of(const Group *group, Norm *norm) {
    *norm = (Norm){group};
    if (group->kind != GROUP_REDUCE || !find_reductions(norm))
        return false;
    norm->domain = rows_and_columns(group);
    int end = group->domain.rank;
    Dim inner = take_axes(norm, &end, true), groups = take_axes(norm, &end, false);
    norm->pixels = take_axes(norm, &end, true);
    norm->images = take_axes(norm, &end, false);
    if (dim_is(norm->pixels, 1)) { // each row is an image with one group, and each vector of it a pixel
        if (dim_typical(inner) < SHORTEST_PLAIN_ROW)
            return false;
        const Dim width = dim_of(dividing_width(inner, group_vector_width(group)));
        norm->images = groups;
        norm->pixels = dim_div(inner, width);
        groups = dim_of(1);
        inner = width;
    }
    if (end > 0 || !dim_is_constant(groups) || !dim_is_constant(inner) || dim_is(dim_mul(groups, inner), 0))
        return false;
    norm->groups = groups.constant;
    norm->inner = inner.constant;
    norm->width = dividing_width(dim_mul(groups, inner), group_vector_width(group));
    norm->part = dividing_width(inner, norm->width);
    return true;
}

static int64_t vectors_of(const Norm *norm) { return norm->groups * norm->inner / norm->width; }
static int64_t slabs_of(const Norm *norm, const MomentsConfig *config) {
    return vectors_of(norm) / config->slab_vectors;
}
static int64_t slab_groups(const Norm *norm, const MomentsConfig *config) {
    return norm->groups / slabs_of(norm, config);
}
static int threads_of(const MomentsConfig *config) {
    return (int)round_up((int64_t)config->slab_vectors * config->pixel_threads, WARP);
}

// ---- Formulas ----

typedef struct {
    const Norm *norm;
    Formula *formula;
    Dim image, vector;
} NormWriter;

static NormWriter norm_writer(Prelude *prelude, const Norm *norm) {
    Formula *formula = formula_create(prelude->arena, norm->group);
    const Dim image = formula_variable(formula, "image", norm->images);
    return (NormWriter){norm, formula, image, formula_variable(formula, "vector", dim_of(vectors_of(norm)))};
}

static void locate(const NormWriter *writer, Dim pixel, int lane, Dim *coordinates) {
    const Norm *norm = writer->norm;
    const Dim channel = dim_plus(dim_times(writer->vector, norm->width), lane), inner = dim_of(norm->inner);
    locate_in_rows(&norm->domain, dim_add(dim_times(writer->image, norm->groups), dim_div(channel, inner)),
                   dim_add(dim_mul(pixel, inner), dim_mod(channel, inner)), coordinates);
}

static Value arithmetic(Formula *formula, MapOp map, Value a, Value b) {
    return formula_map(formula, map, KILN_FLOAT32, (Value[]){a, b});
}

static const Node *own_node(const Formula *formula, const Norm *norm, const Node *node) {
    return formula->group == norm->group ? node : chain_node(formula->group, norm->group, node);
}

// The squares about any centre follow from those about the mean.
static void provide_moments(Formula *formula, const Norm *norm, int part, const Dim *coordinates) {
    const char *const fields[] = {"count", "sum", "mean", "squares"};
    enum { COUNT_FIELD, SUM, MEAN, SQUARES };
    Value given[COUNT(fields)];
    for (int i = 0; i < COUNT(fields); i++)
        given[i] =
            formula_given(formula, KILN_FLOAT32, arena_format(formula->arena, "moments[%d].%s", part, fields[i]));
    formula_provide(formula, own_node(formula, norm, norm->sum), given[SUM]);
    const Value distance = arithmetic(formula, MAP_SUB, given[MEAN],
                                      formula_value(formula, own_node(formula, norm, norm->center), coordinates));
    const Value further =
        arithmetic(formula, MAP_MUL, arithmetic(formula, MAP_MUL, given[COUNT_FIELD], distance), distance);
    formula_provide(formula, own_node(formula, norm, norm->squares),
                    arithmetic(formula, MAP_ADD, given[SQUARES], further));
}

static void define_read(Prelude *prelude, const Norm *norm) {
    const NormWriter writer = norm_writer(prelude, norm);
    const Dim pixel = formula_variable(writer.formula, "pixel", norm->pixels);
    for (int lane = 0; lane < norm->width; lane++) {
        Dim coordinates[MAX_RANK];
        locate(&writer, pixel, lane, coordinates);
        formula_yield(writer.formula, arena_format(prelude->arena, "values[%d]", lane),
                      formula_value(writer.formula, norm->sum->in[0], coordinates));
    }
    prelude_formula(prelude, "read_vector", "Index image, Index vector, Index pixel, float *values", writer.formula);
}

static void define_store_pixels(Prelude *prelude, const Norm *norm) {
    Arena *arena = prelude->arena;
    const NormWriter writer = norm_writer(prelude, norm);
    Text parameters = text_create(arena), arguments = text_create(arena);
    text_format(&parameters, "Index image, Index vector");
    Dim pixels[BATCH], exists[BATCH], coordinates[MAX_RANK];
    for (int i = 0; i < BATCH; i++) {
        pixels[i] = formula_variable(writer.formula, arena_format(arena, "pixel%d", i), norm->pixels);
        exists[i] = formula_variable(writer.formula, arena_format(arena, "exists%d", i), dim_of(2));
        text_format(&parameters, ", Index pixel%d, bool exists%d", i, i);
        text_format(&arguments, "%spixels.at[%d], pixels.exists[%d]", i ? ", " : "", i, i);
    }
    for (int lane = 0; lane < norm->width; lane++)
        for (int i = 0; i < BATCH; i++) {
            locate(&writer, pixels[i], lane, coordinates);
            if (i == 0 && lane % norm->part == 0)
                provide_moments(writer.formula, norm, lane / norm->part, coordinates);
            writer.formula->store_guard = exists[i];
            formula_store_outputs(writer.formula, coordinates, false);
        }
    text_format(&prelude->text, "#define EACH_PIXEL(pixels) %s\n", arguments.data);
    prelude_formula_staged(prelude, "store_pixels", parameters.data, "const Moments *moments", writer.formula);
}

void norm_define_store_group(Prelude *prelude, const Norm *norm) {
    text_format(&prelude->text, "#include \"reduce/moments.cuh\"\n");
    Formula *formula = formula_create(prelude->arena, prelude->group);
    Dim coordinates[MAX_RANK];
    locate_in_rows(&norm->domain, formula_variable(formula, "group", shape_elements(&norm->domain.kept)), dim_of(0),
                   coordinates);
    provide_moments(formula, norm, 0, coordinates);
    for (int port = norm->group->n_inputs; port < norm->group->n_ports; port++)
        if (norm->group->ports[port].per_row)
            formula_store_part_output(formula, norm->group, port, coordinates);
    prelude_formula(prelude, "store_group", "Index group, const Moments *moments", formula);
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const MomentsConfig *config = &CONFIG_READ(MomentsConfig, opaque);
    Norm norm;
    norm_of(group, &norm);
    Prelude prelude = prelude_create(arena, group);
    const int threads = threads_of(config);
    const int team_lanes = (int)min_i64(power_of_two_above(threads / slab_groups(&norm, config) + 1) / 2, WARP);
    prelude_ints(&prelude, "SPREAD SLAB_VECTORS SPLITS PIXEL_THREADS", opaque->parameters);
    prelude_ints(&prelude, "THREADS TEAM_LANES BATCH WIDTH PART",
                 (int32_t[]){threads, (int)max_i64(team_lanes, 1), BATCH, norm.width, norm.part});
    prelude_int(&prelude, "INNER", norm.inner);
    prelude_int(&prelude, "SLABS", slabs_of(&norm, config));
    prelude_dim(&prelude, "PIXELS", norm.pixels);
    prelude_dim(&prelude, "ALL_GROUPS", shape_elements(&norm.domain.kept));
    norm_define_store_group(&prelude, &norm);
    define_read(&prelude, &norm);
    define_store_pixels(&prelude, &norm);
    return gpu_compile(device, arena, "reduce/moments.cu", prelude.text.data);
}

// ---- Proposals ----

static double estimate_us(const Device *device, const Norm *norm, const MomentsConfig *config) {
    const double element_cycles = 0.22, batch_cycles = 500, merge_cycles = 600, sector_bytes = 32;
    const GpuTarget *target = gpu_target(device);
    const double pixels = fmax(1, (double)dim_typical(norm->pixels)), bytes = group_bytes(norm->group);
    const double blocks = fmax(1, (double)dim_typical(norm->images)) * (double)slabs_of(norm, config) * config->splits;
    // A slab's edges share their sectors with the next one.
    const double slab_bytes = config->slab_vectors * norm->width * 2;
    const double waste = slabs_of(norm, config) > 1 ? 1 + sector_bytes / 2 / slab_bytes : 1;
    if (config->is_spread)
        return 3 * LAUNCH_US + batch_cycles * 4 / target->cycles_per_us + cached_memory_us(1.3 * bytes * waste, target);
    // Once clusters take half of the multiprocessors, some of those get a block more than their share.
    const double share = blocks / target_cluster_room(target, config->splits);
    const double rounds = config->splits > 2 && share > 0.6 ? share + 0.8 : ceil(share);
    const double elements = pixels / config->splits * config->slab_vectors * norm->width;
    const double batches = ceil(pixels / config->splits / config->pixel_threads / BATCH);
    const double cycles = contended(rounds * elements * element_cycles * waste, batches * batch_cycles) +
                          merge_cycles * (config->splits > 1 ? 2 : 1);
    const double read_again = bytes > (double)target->l2_bytes ? 1.5 : 1;
    return LAUNCH_US + contended(cycles / target->cycles_per_us, cached_memory_us(read_again * bytes * waste, target));
}

// Gives it about `threads` threads, unless that leaves them without pixels, and adds it if it fits.
static void consider(const Device *device, const Norm *norm, MomentsConfig config, int threads, Proposals *proposals) {
    const int64_t for_groups = config.is_spread ? 0 : slab_groups(norm, &config) * (config.splits + 1);
    const int64_t room = (MAX_SHARED_MOMENTS - for_groups) / (norm->width / norm->part) / WARP * WARP;
    const int64_t pixels = divide_up(max_i64(dim_typical(norm->pixels), 1), config.splits);
    const int64_t most = min_i64(room, threads) / config.slab_vectors;
    if (most < 1)
        return;
    config.pixel_threads = (int)divide_up(pixels, divide_up(pixels, most * BATCH) * BATCH);
    PROPOSE(proposals, config, estimate_us(device, norm, &config));
}

// Estimates tell little between the two ways, so the best of each is tried.
static double one_spread(const Config *config, const Config *kept, int n_kept) {
    bool has_spread = false;
    for (int i = 0; i < n_kept; i++)
        has_spread |= CONFIG_READ(MomentsConfig, &kept[i]).is_spread;
    if (CONFIG_READ(MomentsConfig, config).is_spread)
        return has_spread ? INFINITY : 1;
    return n_kept == PROPOSALS - 1 && !has_spread ? INFINITY : 1;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    Norm norm;
    if (!norm_of(group, &norm) || dim_typical(shape_elements(&group->domain)) < SMALL_GROUP)
        return;
    const GpuTarget *target = gpu_target(device);
    const int most_splits = target_has(target, GPU_LARGE_CLUSTERS) ? 2 * PORTABLE_CLUSTER
                            : target_has(target, GPU_CLUSTERS)     ? PORTABLE_CLUSTER
                                                                   : 1;
    const int64_t unit = norm.inner / norm.part;
    for (int64_t vectors = unit; vectors <= min_i64(vectors_of(&norm), MAX_BLOCK); vectors += unit) {
        if (vectors_of(&norm) % vectors)
            continue;
        MomentsConfig config = {false, (int)vectors};
        for (config.splits = 1; config.splits <= most_splits; config.splits *= 2)
            for (int threads = BLOCK; threads <= 2 * BLOCK; threads *= 2)
                consider(device, &norm, config, threads, proposals);
        const int64_t columns = max_i64(dim_typical(norm.images), 1) * slabs_of(&norm, &config);
        const int64_t worth = divide_up(dim_typical(norm.pixels) * vectors, (int64_t)BLOCK * BATCH);
        config.is_spread = true;
        config.splits = (int)max_i64(min_i64(4 * (int64_t)target->multiprocessors / columns, worth), 1);
        consider(device, &norm, config, BLOCK, proposals);
    }
    proposals_keep_best(proposals, 0, PROPOSALS, one_spread);
}

// ---- Running ----

typedef struct {
    Norm norm;
    Dim all_groups;
    GpuFunction *first, *merge, *apply;
} MomentsState;

static void load(Kernel *kernel, Bytes built) {
    const MomentsConfig *config = &CONFIG_READ(MomentsConfig, &kernel->config);
    MomentsState *state = kernel->state = NEW(kernel->arena, MomentsState);
    norm_of(kernel->group, &state->norm);
    GpuModule *module = gpu_load(kernel, built);
    state->first = gpu_function(module, config->is_spread ? "gather" : "normalize", 0);
    if (!config->is_spread)
        return;
    state->all_groups = shape_elements(&state->norm.domain.kept);
    state->merge = gpu_function(module, "merge", 0);
    state->apply = has_whole_outputs(kernel->group) ? gpu_function(module, "apply", 0) : NULL;
    kernel->workspace = dim_times(state->all_groups, (int64_t)MOMENTS_BYTES * (config->splits + 1));
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const MomentsConfig *config = &CONFIG_READ(MomentsConfig, &kernel->config);
    const MomentsState *state = kernel->state;
    const int64_t slabs = size_in(call, state->norm.images) * slabs_of(&state->norm, config);
    GpuGrid grid = {{slabs * config->splits}, threads_of(config), .cluster = config->is_spread ? 1 : config->splits};
    gpu_launch(kernel, call, state->first, grid, NULL, 0);
    if (state->merge)
        gpu_launch(kernel, call, state->merge, (GpuGrid){{size_in(call, state->all_groups)}, WARP}, NULL, 0);
    grid.blocks[0] = slabs * divide_up(size_in(call, state->norm.pixels), (int64_t)BATCH * config->pixel_threads);
    if (state->apply)
        gpu_launch(kernel, call, state->apply, grid, NULL, 0);
}

static void describe(const Config *opaque, Text *text) {
    const MomentsConfig *config = &CONFIG_READ(MomentsConfig, opaque);
    text_format(text, "%dx%d threads, %s %d", config->pixel_threads, config->slab_vectors,
                config->is_spread ? "three kernels, split" : "clusters of", config->splits);
}

const Tactic cuda_reduce_moments = {.name = "reduce.moments",
                                    .propose = propose,
                                    .build = build,
                                    .load = load,
                                    .enqueue = enqueue,
                                    .describe = describe};
