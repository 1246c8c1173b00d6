// The tactic of cuda/gemm/wgmma.cu.
#include "cuda/gemm/wgmma.h"

#include "cuda/gemm/gemm_chains.h"
#include "cuda/gemm/packing.h"
#include "cuda/gemm/trailers.h"

enum { PROPOSALS = 7, PREFETCHERS = 8 };

typedef struct {
    WgmmaProblem problem;
    GpuFunction *function;
    GpuGrid grid;
    int resident_clusters;
    Dim steps;
    uint64_t token; // of gemm/stream_k.cuh
} WgmmaState;

bool wgmma_problem_of(const Group *group, const GpuTarget *target, WgmmaProblem *problem) {
    GemmProblem *base = &problem->problem;
    if (!target_has(target, GPU_WGMMA) || !layer_of(group, base) || !gemm_tensor_type(base->gemm.node, target) ||
        !tma_operand_of(base, SIDE_A, &problem->a) || problem->a.transposed)
        return false;
    problem->packed = weights_can_be_packed(base);
    problem->other = (TmaOperand){0};
    if (base->is_split)
        return problem->packed && !base->addend;
    if (base->addend) {
        const GemmProblem addend = problem_addend(base);
        return problem->packed && gemm_tensor_type(base->addend, target) && weights_can_be_packed(&addend) &&
               tma_operand_of(&addend, SIDE_A, &problem->other) && !problem->other.transposed;
    }
    return problem->packed || (!base->has_trailers && tma_operand_of(base, SIDE_B, &problem->other) &&
                               (!problem->other.transposed || base->element == 2));
}

static WeightOrder weight_order(const TmaOperand *a, const Config *opaque) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, opaque);
    return (WeightOrder){a->taps, tma_slices(a, config->row_bytes).constant, ONE_PANEL, config->row_bytes,
                         config->epilogue.run};
}

// What stream-K costs is the least certain, so it must not crowd out the others.
static double likeness(const Config *config, const Config *kept, int n_kept) {
    const double for_each_streaming = 1.05;
    double factor = gemm_likeness(config, kept, n_kept);
    for (int i = 0; i < n_kept && CONFIG_READ(WgmmaConfig, config).stream_k; i++)
        factor *= CONFIG_READ(WgmmaConfig, &kept[i]).stream_k ? for_each_streaming : 1;
    return factor;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    WgmmaProblem problem;
    if (!wgmma_problem_of(group, gpu_target(device), &problem))
        return;
    Proposals listed = {arena_scratch(), proposals->workspace_limit}, all = listed;
    wgmma_list_configs(&problem, gpu_target(device), &listed);
    for (Config *config = listed.configs.items; config < listed.configs.items + listed.configs.count; config++)
        if (!problem.packed || weights_fit(proposals, &problem.problem, weight_order(&problem.a, config),
                                           &((WgmmaConfig *)config->parameters)->epilogue.run))
            VEC_PUSH(all.arena, &all.configs, *config);
    proposals_keep_best(&all, 0, PROPOSALS, likeness);
    for (int i = 0; i < all.configs.count; i++)
        VEC_PUSH(proposals->arena, &proposals->configs, all.configs.items[i]);
    arena_destroy(all.arena);
}

void wgmma_define_threads(Prelude *prelude, WgmmaThreads threads, int blocks_per_sm) {
    prelude_int(prelude, "THREADS", threads.count);
    prelude_int(prelude, "BLOCKS_PER_SM", blocks_per_sm);
    prelude_int(prelude, "CONSUMER_REGISTERS", threads.producer_registers ? threads.registers : 0);
    prelude_int(prelude, "PRODUCER_REGISTERS", threads.producer_registers);
}

static void define_config(Prelude *prelude, const WgmmaConfig *config, const WgmmaLayout *layout) {
    prelude_int(prelude, "WARPGROUPS", config->warpgroups);
    prelude_int(prelude, "BLOCKS", config->tile_m / 64 / config->warpgroups);
    prelude_int(prelude, "PINGPONG_GROUPS", config->pingpong_groups);

    prelude_int(prelude, "ROW_BYTES", config->row_bytes);
    prelude_int(prelude, "SLICES_PER_STEP", config->slices_per_step);
    prelude_int(prelude, "STAGES", config->stages);
    prelude_int(prelude, "SPLIT_K", config->split_k);
    prelude_int(prelude, "STREAM_K", config->stream_k != 0);
    prelude_int(prelude, "MULTICAST", config->multicast);
    prelude_int(prelude, "RESIDENT", config->resident);
    prelude_int(prelude, "LATE_TRIGGER", config->late_trigger);
    prelude_dim(prelude, "STEPS", layout->steps);
    wgmma_define_threads(prelude, layout->threads, config->blocks_per_sm);
    prelude_int(prelude, "SUMS_AT", layout->sums_at);
    prelude_int(prelude, "STAGED_AT", layout->staged_at);
    prelude_int(prelude, "STAGED_BYTES", layout->staged_bytes);
    prelude_int(prelude, "BARRIERS_AT", layout->barriers_at);
    prelude_int(prelude, "SHARED_BYTES", layout->shared_bytes);
    prelude_int(prelude, "PREFETCHERS", PREFETCHERS);
}

static void define_operands(Prelude *prelude, const WgmmaProblem *problem, const WgmmaConfig *config) {
    const GemmProblem *base = &problem->problem;
    const Gemm *gemm = &base->gemm;
    weights_define(prelude, base, config->epilogue.run);
    tma_define(prelude, "OperandA", &problem->a, gemm->batch, gemm->m, config->row_bytes, config->multicast > 1);
    const bool skips_padding = config->stream_k == STREAMS_WITHOUT_PADDING;
    prelude_int(prelude, "SKIPS_PADDING", skips_padding);
    if (skips_padding) {
        prelude_int(prelude, "FEWEST_STEPS", MOST_BLOCKS_PER_TILE);
        tma_define_outer_axis(prelude, &problem->a);
    }
    prelude_int(prelude, "B_ROW_BYTES", packed_row_bytes(base->is_split, config->row_bytes));
    if (base->is_split) {
        prelude_int(prelude, "TAPS", problem->a.taps);
        piece_define_element(prelude, base, SIDE_A);
    }
    prelude_int(prelude, "B_TRANSPOSED", problem->other.transposed);
    if (!problem->packed)
        tma_define(prelude, "OperandB", &problem->other, gemm->batch, gemm->n, config->row_bytes, false);
    prelude_int(prelude, "HAS_ADDEND", base->addend != NULL);
    prelude_dim(prelude, "OWN_STEPS",
                dim_div(tma_slices(&problem->a, config->row_bytes), dim_of(config->slices_per_step)));
    if (base->addend) {
        const GemmProblem addend = problem_addend(base);
        prelude_int(prelude, "ADDEND_PORT", weights_port(&addend));
        tma_define(prelude, "Addend", &problem->other, gemm->batch, gemm->m, config->row_bytes, config->multicast > 1);
    }
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, opaque);
    WgmmaProblem problem;
    wgmma_problem_of(group, gpu_target(device), &problem);
    const GemmProblem *base = &problem.problem;
    problem.epilogue = epilogue_cost(base);
    const WgmmaLayout layout = wgmma_layout(&problem, config);
    Prelude prelude = problem_prelude(arena, base, config->tile_n);
    text_format(&prelude.text, "typedef %s Operand;\n", gemm_tensor_type(group->anchor, gpu_target(device)));
    define_config(&prelude, config, &layout);
    // The larger operand is read once, and the smaller again from the L2 cache.
    prelude_int(&prelude, "RASTER_ALONG_M", !config->resident && base->b_bytes > base->a_bytes);
    // The rows of a large tensor that were written last are still in the cache. Wide and narrow tensors alternate in
    // most networks, so the product that reads a wide one starts at its end.
    prelude_int(&prelude, "BACKWARDS", base->a_bytes > base->epilogue_bytes);
    define_operands(&prelude, &problem, config);
    epilogue_define(&prelude, "Result", base, config->epilogue, config->multicast * config->tile_m, config->tile_n);
    return gpu_compile(device, arena, "gemm/wgmma.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, &kernel->config);
    const GpuTarget *target = gpu_target(kernel->device);
    WgmmaState *state = kernel->state = NEW(kernel->arena, WgmmaState);
    wgmma_problem_of(kernel->group, target, &state->problem);
    state->problem.epilogue =
        config->epilogue.constants == CONSTANTS_STAGED ? epilogue_cost(&state->problem.problem) : (EpilogueCost){0};
    const WgmmaLayout layout = wgmma_layout(&state->problem, config);
    state->function = gpu_function(gpu_load(kernel, built), "gemm", target->shared_per_block);
    state->grid = (GpuGrid){.threads = layout.threads.count,
                            .shared_bytes = layout.shared_bytes,
                            .cluster = config->split_k * config->multicast};
    state->resident_clusters = target->multiprocessors * config->blocks_per_sm / config->multicast;
    kernel->workspace = dim_of(wgmma_workspace(config, target));
    state->steps = layout.steps;
    if (config->stream_k)
        state->token = partial_sums_token();
    const WgmmaProblem *problem = &state->problem;
    if (problem->packed)
        weights_request(kernel, &problem->problem, weight_order(&problem->a, &kernel->config));
    if (problem->problem.addend) {
        const GemmProblem addend = problem_addend(&problem->problem);
        weights_request(kernel, &addend, weight_order(&problem->other, &kernel->config));
    }
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const WgmmaProblem *problem = &((const WgmmaState *)kernel->state)->problem;
    const bool is_own = port == weights_port(&problem->problem);
    const GemmProblem owner = is_own ? problem->problem : problem_addend(&problem->problem);
    weights_pack(kernel, &owner, weight_order(is_own ? &problem->a : &problem->other, &kernel->config), dense, packed);
}

int64_t wgmma_tiles(const Gemm *gemm, const KernelArgs *call, int tile_m, int tile_n) {
    const int64_t tiles = problem_tiles(gemm, call, tile_m, tile_n);
    const int64_t rows = size_in(call, gemm->m), columns = size_in(call, gemm->n);
    if (max_i64(tiles, max_i64(rows + tile_m, columns + tile_n)) > INT32_MAX)
        fail(KILN_UNSUPPORTED, "a product of %lld rows by %lld columns is too large for one launch", (long long)rows,
             (long long)columns);
    return tiles;
}

GpuGrid wgmma_spread(const Kernel *kernel, GpuGrid grid) {
    // A shorter kernel gains more by loading its weights beside its neighbours.
    const double short_us = 4.5;
    const GpuTarget *target = gpu_target(kernel->device);
    const int64_t share = divide_up(grid.blocks[0], (int64_t)target_cluster_room(target, grid.cluster));
    if (kernel->config.estimate_us > short_us && share > 0 && share < MOST_BLOCKS_PER_SM)
        grid.shared_bytes = (int)max_i64(grid.shared_bytes, wgmma_shared_room(target, (int)share + 1) + WIDEST_ROW);
    return grid;
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, &kernel->config);
    const WgmmaState *state = kernel->state;
    const WgmmaProblem *problem = &state->problem;
    const Gemm *gemm = &problem->problem.gemm;
    const int64_t tiles = wgmma_tiles(gemm, call, config->multicast * config->tile_m, config->tile_n);
    if (config->stream_k && tiles * size_in(call, state->steps) > UINT32_MAX)
        fail(KILN_UNSUPPORTED, "a product of %lld tiles is too large for one launch", (long long)tiles);
    GpuGrid grid = state->grid;
    const int64_t unit = config->resident ? divide_up(gemm->n.constant, config->tile_n) : 1;
    const int64_t busy = config->stream_k ? MOST_BLOCKS_PER_TILE * tiles : tiles;
    grid.blocks[0] = grid.cluster *
                     (config->split_k > 1 ? tiles : min_i64(busy, max_i64(state->resident_clusters / unit, 1) * unit));
    TensorMap a = tma_map(kernel->device, &problem->a, call, config->tile_m, config->row_bytes), other = {0};
    if (problem->other.rank)
        other = tma_map(kernel->device, &problem->other, call, problem->packed ? config->tile_m : config->tile_n,
                        config->row_bytes);
    Bytes weight_prefetch = gpu_weight_prefetch(call);
    LAUNCH_WITH(kernel, call, state->function, wgmma_spread(kernel, grid), &a, &other, &weight_prefetch,
                (void *)&state->token);
}

static void describe(const Config *opaque, Text *text) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, opaque);
    text_format(text, "%dx%d, %dx%d warpgroups, %d stages of %dx%d bytes, %d per SM", config->tile_m, config->tile_n,
                config->pingpong_groups, config->warpgroups, config->stages, config->slices_per_step, config->row_bytes,
                config->blocks_per_sm);
    if (config->split_k > 1)
        text_format(text, ", split-K %d", config->split_k);
    if (config->stream_k)
        text_format(text, ", stream-K%s", config->stream_k == STREAMS_WITHOUT_PADDING ? ", skips padding" : "");
    if (config->multicast > 1)
        text_format(text, ", multicast %d", config->multicast);
    text_format(text, "%s%s%s", config->pingpong_groups > 1 ? ", ping-pong" : "", config->resident ? ", resident" : "",
                config->late_trigger ? ", late" : "");
}

static bool takes_trailers(const Group *group, const GpuTarget *target) {
    WgmmaProblem problem;
    return wgmma_problem_of(group, target, &problem) && problem.packed;
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    if (!target_has(gpu_target(device), GPU_WGMMA))
        return;
    find_sums_of_gemms(schedule, chains);
    find_trailers(device, schedule, takes_trailers, chains);
}

const Tactic cuda_gemm_wgmma = {.name = "gemm.wgmma",
                                .propose = propose,
                                .build = build,
                                .load = load,
                                .pack = pack,
                                .enqueue = enqueue,
                                .find_chains = find_chains,
                                .describe = describe};
