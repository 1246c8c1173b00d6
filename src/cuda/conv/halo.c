// The tactic of cuda/conv/halo.cu.
#include "cuda/conv/halo_chains.h"
#include "cuda/gemm/packing.h"
#include "cuda/gemm/trailers.h"
#include "cuda/gemm/wgmma.h"

enum { X, Y, Z, AXES };
enum { PROPOSALS = 6, LONGEST_BOX = 256, STAGE_ALIGNMENT = 1024, STEP_BYTES = 16 << 10 };
enum { MOST_SLICE_STAGES = 8, MOST_WEIGHT_STAGES = 18 }; // whose barriers fit
enum { MAP_WARPS = 3, MAP_REGISTERS = 104, MERGE_THREADS = 1024 };

typedef struct {
    int32_t blocks, tile_n, warpgroups, pingpong_groups, blocks_per_sm, resident;
    int32_t row_bytes, step_taps, a_stages, b_stages, late_trigger;
    EpilogueShape epilogue;
} HaloConfig;

typedef struct {
    GemmProblem problem;
    TmaOperand image; // the axes that its window lacks have one pixel
    Dim images;
    Norm norm; // whose statistics it gathers, unless its group is NULL
} HaloProblem;

// What follows from a config.
typedef struct {
    int tile[AXES], halo[AXES], box_x;
    int64_t slices, a_stage, b_stage, barriers_at;
    WgmmaThreads threads;
} HaloLayout;

static bool halo_problem_of(const Group *group, const GpuTarget *target, HaloProblem *halo) {
    GemmProblem *problem = &halo->problem;
    halo->norm = (Norm){0};
    if (!target_has(target, GPU_WGMMA) || !group->anchor || group->anchor->op != OP_CONV ||
        (!problem_of(group, problem) && !problem_with_trailers(group, problem) &&
         !halo_chain_of(group, problem, &halo->norm)) ||
        !gemm_tensor_type(group->anchor, target) || problem->is_split || !dim_is(problem->gemm.batch, 1) ||
        !weights_can_be_packed(problem) || !tma_image_of(problem, &halo->image) || halo->image.taps == 1)
        return false;
    halo->images = group->anchor->shape.dims[0];
    for (int axis = 0; axis < AXES; axis++) {
        if (axis >= halo->image.window_rank)
            halo->image.window[axis] = (TmaWindow){1, 1, 1, 0, dim_of(1)};
        if (halo->image.window[axis].stride != 1 || halo->image.window[axis].size > LONGEST_BOX)
            return false;
    }
    return true;
}

static int sums_per_thread(const HaloConfig *config) { return config->blocks * config->tile_n / 2; }

static HaloLayout layout_of(const HaloProblem *halo, const HaloConfig *config) {
    const TmaOperand *image = &halo->image;
    const bool is_line = image->window_rank == 1;
    HaloLayout layout = {{is_line ? 64 * config->blocks * config->warpgroups : 8 * config->blocks,
                          is_line ? 1 : 8 * config->warpgroups, 1}};
    for (int axis = 0; axis < AXES; axis++)
        layout.halo[axis] = layout.tile[axis] + (int)((image->window[axis].size - 1) * image->window[axis].dilation);
    layout.box_x = layout.halo[X];
    if (is_line) {
        const int64_t boxes = divide_up(layout.halo[X], LONGEST_BOX);
        layout.box_x = (int)round_up(divide_up(layout.halo[X], boxes), 8);
        layout.halo[X] = (int)boxes * layout.box_x;
    }
    layout.slices = tma_slices(image, config->row_bytes).constant / image->taps;
    layout.a_stage =
        round_up((int64_t)layout.halo[X] * layout.halo[Y] * layout.halo[Z] * config->row_bytes, STAGE_ALIGNMENT);
    layout.b_stage = (int64_t)config->step_taps * config->tile_n * config->row_bytes;
    layout.barriers_at = config->a_stages * layout.a_stage + config->b_stages * layout.b_stage;
    const int warpgroups = config->pingpong_groups * config->warpgroups;
    const int wanted = 2 * sums_per_thread(config) + WORKING_REGISTERS;
    layout.threads = wgmma_threads(warpgroups, config->blocks_per_sm,
                                   wanted > wgmma_threads(warpgroups, config->blocks_per_sm, false).registers);
    // With at most two blocks, the second producer takes no registers from the others.
    layout.threads.count += layout.threads.producer_registers ? 0 : WARP;
    if (halo->problem.raw)
        layout.threads = wgmma_threads_beside(warpgroups, MAP_REGISTERS);
    return layout;
}

static WeightOrder weight_order(const HaloProblem *halo, const HaloConfig *config) {
    return (WeightOrder){halo->image.taps, tma_slices(&halo->image, config->row_bytes).constant, ONE_PANEL,
                         config->row_bytes, config->epilogue.run};
}

static Dim tiles_of_image(const HaloProblem *halo, const HaloLayout *layout) {
    Dim tiles = dim_of(1);
    for (int axis = 0; axis < AXES; axis++)
        tiles = dim_mul(tiles, dim_div_up(halo->image.window[axis].outputs, dim_of(layout->tile[axis])));
    return tiles;
}

static Dim tiles_of(const HaloProblem *halo, const HaloConfig *config, const HaloLayout *layout) {
    return dim_times(dim_mul(halo->images, tiles_of_image(halo, layout)),
                     divide_up(halo->problem.gemm.n.constant, config->tile_n));
}

// The records of cuda/conv/halo_moments.cuh for one part of an image's channels.
static Dim part_records(const HaloProblem *halo, const HaloConfig *config, const HaloLayout *layout) {
    return dim_times(tiles_of_image(halo, layout), 4 * (int64_t)config->warpgroups);
}

static Dim workspace_of(const HaloProblem *halo, const HaloConfig *config, const HaloLayout *layout) {
    const int64_t parts = halo->norm.group ? halo->problem.gemm.n.constant / halo->norm.part : 0;
    return dim_times(dim_mul(halo->images, part_records(halo, config, layout)), parts * MOMENTS_BYTES);
}

// ---- Proposals ----

typedef struct {
    const HaloProblem *halo;
    const GpuTarget *target;
    EpilogueCost epilogue;
    Proposals *proposals;
} ConfigSearch;

static double estimate_us(const ConfigSearch *search, const HaloConfig *config, const HaloLayout *layout,
                          double tiles) {
    const double bytes_in = 40, bytes_out = 40, shared_bytes_in = 128, load_latency = 1100, tile_cycles = 300;
    const double bytes_mapped = 4.7, map_latency = 600, moments_instructions = search->halo->norm.group ? 5 : 0;
    const GemmProblem *problem = &search->halo->problem;
    const double rounds = ceil(tiles / search->target->multiprocessors),
                 at_once = fmin(rounds, config->pingpong_groups * config->blocks_per_sm);
    const double rows = 64.0 * config->blocks * config->warpgroups, columns = config->tile_n;
    const double depth_bytes = (double)(layout->slices * search->halo->image.taps * config->row_bytes);
    const double weight_bytes = depth_bytes * columns / (config->resident ? rounds / config->blocks_per_sm : 1);
    const double load_bytes = (double)(layout->slices * layout->a_stage) + weight_bytes;
    // Narrow tiles are bound by shared memory, which the loads need too.
    const double multiply = fmax(depth_bytes * rows * wgmma_cycles(columns),
                                 depth_bytes * rows * wgmma_shared_cycles(columns) + load_bytes / shared_bytes_in);
    const double steps = (double)(layout->slices * search->halo->image.taps) / config->step_taps;
    const double waits = fmax((double)layout->slices / fmax(config->a_stages - 1, 1),
                              config->resident ? 0 : steps / fmax(config->b_stages - 1, 1)) *
                         load_latency / config->blocks_per_sm;
    const double mapping =
        problem->raw ? (double)layout->slices * ((double)layout->a_stage / bytes_mapped + map_latency) : 0;
    const double gemms = contended(contended(contended(multiply, load_bytes / bytes_in), waits), mapping);
    const double elements = rows * columns;
    const double issue = elements / WARPGROUP * (search->epilogue.instructions + moments_instructions) *
                         (config->warpgroups * at_once > 1 ? 1.1 : 1.6);
    const double epilogue =
        contended(issue, elements * problem->epilogue_bytes / (problem->m * problem->n) / bytes_out) + tile_cycles;
    const double cycles =
        at_once > 1 ? (rounds - 1) * contended(gemms, epilogue) + gemms + epilogue : rounds * (gemms + epilogue);
    const double first_load = (double)layout->a_stage / bytes_in;
    return LAUNCH_US +
           contended((cycles + first_load) / search->target->cycles_per_us, problem_memory_us(problem, search->target));
}

// Shares out the room among the stages. Returns whether there are enough.
static bool choose_stages(const ConfigSearch *search, HaloConfig *config, double rounds) {
    const HaloLayout layout = layout_of(search->halo, config);
    const int64_t room = wgmma_shared_room(search->target, config->blocks_per_sm) - BARRIER_BYTES;
    const int64_t steps = layout.slices * search->halo->image.taps / config->step_taps;
    const int64_t useful = (int64_t)fmin((double)layout.slices * rounds, MOST_SLICE_STAGES);
    // One stage more is being mapped.
    const int64_t fewest = (layout.slices > 1 || rounds > 1 ? 2 : 1) + (search->halo->problem.raw != NULL);
    const int64_t for_weights = config->resident ? steps * layout.b_stage : max_i64(4 * layout.b_stage, room / 3);
    config->a_stages = (int32_t)min_i64(useful, max_i64((room - for_weights) / layout.a_stage, fewest));
    const int64_t left = (room - config->a_stages * layout.a_stage) / layout.b_stage;
    config->b_stages = (int32_t)(config->resident ? steps : min_i64(left, MOST_WEIGHT_STAGES));
    return left >= (config->resident ? steps : 3);
}

static void consider(const ConfigSearch *search, HaloConfig config) {
    const GemmProblem *problem = &search->halo->problem;
    const int multiprocessors = search->target->multiprocessors;
    const HaloLayout layout = layout_of(search->halo, &config);
    const double tiles = fmax(1, (double)dim_typical(tiles_of(search->halo, &config, &layout)));
    const double rounds = ceil(tiles / (multiprocessors * config.blocks_per_sm));
    const int first_registers =
        wgmma_threads(config.pingpong_groups * config.warpgroups, config.blocks_per_sm, false).registers;
    if (config.pingpong_groups > rounds || (config.resident && problem->n > multiprocessors * config.tile_n / 8.0) ||
        max_i64(layout.box_x, max_i64(layout.halo[Y], layout.halo[Z])) > LONGEST_BOX ||
        config.tile_n / 2 + WGMMA_OTHER_REGISTERS > first_registers || (problem->raw && config.blocks_per_sm > 1) ||
        dim_typical(workspace_of(search->halo, &config, &layout)) > search->proposals->workspace_limit)
        return;
    config.epilogue = epilogue_shape(&search->epilogue, config.tile_n,
                                     layout.threads.registers - sums_per_thread(&config) - WORKING_REGISTERS, true);
    const double most_rounds = dim_is_constant(problem->gemm.m) ? rounds : fmax(rounds, 3);
    if ((search->halo->norm.group && config.epilogue.run != MOMENTS_RUN) || !config.epilogue.early_fetches ||
        !choose_stages(search, &config, most_rounds))
        return;
    const double estimate = estimate_us(search, &config, &layout, tiles);
    config.late_trigger = triggers_late(estimate);
    PROPOSE(search->proposals, config, estimate);
}

static void vary_schedule(const ConfigSearch *search, HaloConfig config) {
    const int row_taps = (int)search->halo->image.window[X].size;
    for (config.resident = 0; config.resident <= 1; config.resident++) {
        config.step_taps = config.resident || row_taps * config.tile_n * config.row_bytes <= STEP_BYTES ? row_taps : 1;
        for (config.blocks = 1; config.blocks <= 4; config.blocks++)
            for (config.warpgroups = 1; config.warpgroups <= 3; config.warpgroups++)
                for (config.blocks_per_sm = 1; config.blocks_per_sm <= 2; config.blocks_per_sm++)
                    for (config.pingpong_groups = 1; config.pingpong_groups * config.blocks_per_sm <= 2 &&
                                                     config.pingpong_groups * config.warpgroups <= 4;
                         config.pingpong_groups++)
                        consider(search, config);
    }
}

static void list_configs(const ConfigSearch *search) {
    const GemmProblem *problem = &search->halo->problem;
    const int64_t bytes = search->halo->image.channels.constant * problem->element;
    const int narrowest = problem->span ? problem->span : dtype_is_float(problem->gemm.accumulator) ? 8 : 16;
    for (int row_bytes = WIDEST_ROW; row_bytes >= 32; row_bytes /= 2) {
        if (round_up(bytes, row_bytes) > round_up(bytes, 32) * 9 / 8 || (row_bytes == 32 && bytes % 64 == 0))
            continue;
        for (int tile_n = narrowest; tile_n <= 256; tile_n += problem->span ? problem->span : tile_n < 32 ? tile_n : 32)
            if (round_up((int64_t)problem->n, tile_n) <
                (int64_t)(problem->n * 1.1) + min_i64(tile_n / 2 + narrowest, 32))
                vary_schedule(search, (HaloConfig){.tile_n = tile_n, .row_bytes = row_bytes});
    }
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    HaloProblem halo;
    if (!halo_problem_of(group, gpu_target(device), &halo))
        return;
    Proposals listed = {arena_scratch(), proposals->workspace_limit};
    list_configs(&(ConfigSearch){&halo, gpu_target(device), epilogue_cost(&halo.problem), &listed});
    for (Config *config = listed.configs.items; config < listed.configs.items + listed.configs.count; config++) {
        HaloConfig *own = (HaloConfig *)config->parameters;
        if (weights_fit(proposals, &halo.problem, weight_order(&halo, own), &own->epilogue.run) &&
            (!halo.norm.group || own->epilogue.run == MOMENTS_RUN))
            VEC_PUSH(proposals->arena, &proposals->configs, *config);
    }
    arena_destroy(listed.arena);
    proposals_keep_best(proposals, 0, PROPOSALS, gemm_likeness);
}

// ---- Building and running ----

static void define_axes(Prelude *prelude, const HaloProblem *halo, const HaloLayout *layout) {
    for (int axis = 0; axis < AXES; axis++) {
        const TmaWindow *window = &halo->image.window[axis];
        const struct {
            const char *name;
            int64_t value;
        } facts[] = {{"WINDOW", window->size},     {"DILATION", window->dilation},
                     {"BEFORE", window->before},   {"TILE", layout->tile[axis]},
                     {"HALO", layout->halo[axis]}, {"WHOLE", dim_divisor(window->outputs) % layout->tile[axis] == 0}};
        for (int i = 0; i < COUNT(facts); i++)
            prelude_int(prelude, arena_format(prelude->arena, "%s_%c", facts[i].name, 'X' + axis), facts[i].value);
        prelude_dim(prelude, arena_format(prelude->arena, "SIZE_%c", 'X' + axis), window->outputs);
        prelude_dim(prelude, arena_format(prelude->arena, "INPUT_%c", 'X' + axis),
                    axis < halo->image.window_rank ? halo->image.sizes[axis + 1] : dim_of(1));
    }
    prelude_dim(prelude, "IMAGES", halo->images);
    prelude_int(prelude, "BOX_X", layout->box_x);
    prelude_int(prelude, "SPATIAL_RANK", halo->image.window_rank);
}

static void define_chain(Prelude *prelude, const HaloProblem *halo, const HaloConfig *config,
                         const HaloLayout *layout) {
    const Norm *norm = &halo->norm;
    prelude_int(prelude, "MAP_WARPS", halo->problem.raw ? MAP_WARPS : 0);
    if (halo->problem.raw) {
        prelude_dim(prelude, "CHANNELS", halo->image.channels);
        halo_define_map(prelude, &halo->problem);
    }
    prelude_int(prelude, "GATHERS_MOMENTS", norm->group != NULL);
    if (!norm->group)
        return;
    prelude_type(prelude, "Held", halo->problem.held->dtype);
    prelude_int(prelude, "PART", norm->part);
    prelude_int(prelude, "MERGE_THREADS", MERGE_THREADS);
    prelude_dim(prelude, "GROUP_RECORDS", dim_times(part_records(halo, config, layout), norm->inner / norm->part));
    norm_define_store_group(prelude, norm);
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const HaloConfig *config = &CONFIG_READ(HaloConfig, opaque);
    HaloProblem halo;
    halo_problem_of(group, gpu_target(device), &halo);
    const HaloLayout layout = layout_of(&halo, config);
    Prelude prelude = problem_prelude(arena, &halo.problem, config->tile_n);
    text_format(&prelude.text, "typedef %s Operand;\n", gemm_tensor_type(group->anchor, gpu_target(device)));
    prelude_int(&prelude, "BLOCKS", config->blocks);
    prelude_int(&prelude, "WARPGROUPS", config->warpgroups);
    prelude_int(&prelude, "PINGPONG_GROUPS", config->pingpong_groups);
    prelude_ints(&prelude, "RESIDENT ROW_BYTES STEP_TAPS A_STAGES B_STAGES LATE_TRIGGER", &config->resident);
    wgmma_define_threads(&prelude, layout.threads, config->blocks_per_sm);
    define_axes(&prelude, &halo, &layout);
    prelude_int(&prelude, "SLICES", layout.slices);
    prelude_int(&prelude, "A_STAGE", layout.a_stage);
    prelude_int(&prelude, "BARRIERS_AT", layout.barriers_at);
    prelude_int(&prelude, "SHARED_BYTES", layout.barriers_at + BARRIER_BYTES);
    weights_define(&prelude, &halo.problem, config->epilogue.run);
    define_chain(&prelude, &halo, config, &layout);
    epilogue_define(&prelude, "Result", &halo.problem, config->epilogue, 0, config->tile_n);
    return gpu_compile(device, arena, "conv/halo.cu", prelude.text.data);
}

typedef struct {
    HaloProblem halo;
    HaloLayout layout;
    Dim tiles;
    GpuFunction *function, *merge;
} HaloState;

static void load(Kernel *kernel, Bytes built) {
    const HaloConfig *config = &CONFIG_READ(HaloConfig, &kernel->config);
    HaloState *state = kernel->state = NEW(kernel->arena, HaloState);
    halo_problem_of(kernel->group, gpu_target(kernel->device), &state->halo);
    state->layout = layout_of(&state->halo, config);
    state->tiles = tiles_of(&state->halo, config, &state->layout);
    GpuModule *module = gpu_load(kernel, built);
    state->function = gpu_function(module, "convolve", gpu_target(kernel->device)->shared_per_block);
    state->merge = state->halo.norm.group ? gpu_function(module, "merge", 0) : NULL;
    kernel->workspace = workspace_of(&state->halo, config, &state->layout);
    weights_request(kernel, &state->halo.problem, weight_order(&state->halo, config));
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    (void)port;
    const HaloProblem *halo = &((const HaloState *)kernel->state)->halo;
    weights_pack(kernel, &halo->problem, weight_order(halo, &CONFIG_READ(HaloConfig, &kernel->config)), dense, packed);
}

static void convolve(const Kernel *kernel, const KernelArgs *call) {
    const HaloConfig *config = &CONFIG_READ(HaloConfig, &kernel->config);
    const HaloState *state = kernel->state;
    const HaloLayout *layout = &state->layout;
    const TmaOperand *image = &state->halo.image;
    const int64_t tiles = size_in(call, state->tiles);
    if (tiles > INT32_MAX || size_in(call, image->window[X].outputs) > INT32_MAX / 2)
        fail(KILN_UNSUPPORTED, "a convolution of %lld tiles is too large for one launch", (long long)tiles);
    const int64_t unit = config->resident ? divide_up(state->halo.problem.gemm.n.constant, config->tile_n) : 1;
    const int64_t room = (int64_t)gpu_target(kernel->device)->multiprocessors * config->blocks_per_sm;
    const GpuGrid grid = {{min_i64(tiles, max_i64(room / unit, 1) * unit)},
                          layout->threads.count,
                          (int)layout->barriers_at + BARRIER_BYTES};
    const TensorLayout tensor = tma_layout(image, call, config->row_bytes);
    const int box[] = {config->row_bytes / state->halo.problem.element, layout->box_x, layout->halo[Y], layout->halo[Z],
                       1};
    TensorMap map = gpu_tiled_map(kernel->device, &tensor, box);
    Bytes weight_prefetch = gpu_weight_prefetch(call);
    LAUNCH_WITH(kernel, call, state->function, wgmma_spread(kernel, grid), &map, &weight_prefetch);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const HaloState *state = kernel->state;
    if (size_in(call, state->tiles)) // an image without pixels still has statistics
        convolve(kernel, call);
    if (state->merge)
        gpu_launch(kernel, call, state->merge,
                   (GpuGrid){{size_in(call, state->halo.images) * state->halo.norm.groups}, MERGE_THREADS}, NULL, 0);
}

static void describe(const Config *opaque, Text *text) {
    const HaloConfig *config = &CONFIG_READ(HaloConfig, opaque);
    text_format(text, "%dx%d, %dx%d warpgroups, %d stages of %d bytes, %d per SM%s%s",
                64 * config->blocks * config->warpgroups, config->tile_n, config->pingpong_groups, config->warpgroups,
                config->a_stages, config->row_bytes, config->blocks_per_sm,
                config->pingpong_groups > 1 ? ", ping-pong" : "", config->resident ? ", resident" : "");
}

static bool takes(const Group *group, const GpuTarget *target) {
    HaloProblem halo;
    return halo_problem_of(group, target, &halo);
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    if (target_has(gpu_target(device), GPU_WGMMA))
        find_halo_chains(device, schedule, takes, chains);
}

const Tactic cuda_conv_halo = {.name = "conv.halo",
                               .propose = propose,
                               .build = build,
                               .load = load,
                               .pack = pack,
                               .enqueue = enqueue,
                               .find_chains = find_chains,
                               .describe = describe};
