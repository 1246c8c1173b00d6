// The tactic of cuda/gemm/wgmma.cu.
#include "cuda/gemm/wgmma.h"

#include "cuda/gemm/gemm_chains.h"
#include "cuda/gemm/packing.h"

enum { PROPOSALS = 7, PREFETCHERS = 8 };

typedef struct {
    WgmmaProblem problem;
    GpuFunction *function;
    GpuGrid grid;
    int resident_clusters;
} WgmmaState;

bool wgmma_problem_of(const Group *group, const GpuTarget *target, WgmmaProblem *problem) {
    GemmProblem *base = &problem->problem, layers[MAX_LAYERS];
    if (chain_layers(group, layers) == 1)
        *base = layers[0];
    else if (!problem_of(group, base))
        return false;
    if (!target_has(target, GPU_WGMMA) || !gemm_tensor_type(base->gemm.node, target) ||
        !tma_operand_of(base, LEFT, &problem->left) || problem->left.transposed)
        return false;
    problem->packed = weights_can_be_packed(base);
    problem->other = (TmaOperand){0};
    if (base->addend) {
        const GemmProblem addend = problem_addend(base);
        return problem->packed && gemm_tensor_type(base->addend, target) && weights_can_be_packed(&addend) &&
               tma_operand_of(&addend, LEFT, &problem->other) && !problem->other.transposed;
    }
    return problem->packed ||
           (tma_operand_of(base, RIGHT, &problem->other) && (!problem->other.transposed || base->element == 2));
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    WgmmaProblem problem;
    if (!wgmma_problem_of(group, gpu_target(device), &problem))
        return;
    Proposals all = {arena_scratch()};
    wgmma_list_configs(&problem, gpu_target(device), &all);
    proposals_keep_best(&all, 0, PROPOSALS, gemm_likeness);
    for (int i = 0; i < all.configs.count; i++)
        VEC_PUSH(proposals->arena, &proposals->configs, all.configs.items[i]);
    arena_destroy(all.arena);
}

void wgmma_define_threads(Prelude *prelude, WgmmaThreads threads, int blocks_per_sm) {
    prelude_int(prelude, "THREADS", threads.count);
    prelude_int(prelude, "BLOCKS_PER_SM", blocks_per_sm);
    prelude_int(prelude, "TEAM_REGISTERS", threads.producer_registers ? threads.registers : 0);
    prelude_int(prelude, "PRODUCER_REGISTERS", threads.producer_registers);
}

static void define_config(Prelude *prelude, const WgmmaConfig *config, const WgmmaLayout *layout) {
    prelude_int(prelude, "WARPGROUPS", config->warpgroups);
    prelude_int(prelude, "BLOCKS", config->rows / 64 / config->warpgroups);
    prelude_int(prelude, "TEAMS", config->teams);

    prelude_int(prelude, "ROW_BYTES", config->row_bytes);
    prelude_int(prelude, "SLICES_PER_STEP", config->slices_per_step);
    prelude_int(prelude, "STAGES", config->stages);
    prelude_int(prelude, "SPLIT", config->split);
    prelude_int(prelude, "SHARERS", config->sharers);
    prelude_int(prelude, "RESIDENT", config->resident);
    prelude_int(prelude, "LATE_TRIGGER", config->late_trigger);
    prelude_dim(prelude, "STEPS", layout->steps);
    wgmma_define_threads(prelude, layout->threads, config->blocks_per_sm);
    prelude_int(prelude, "SUMS_AT", layout->sums_at);
    prelude_int(prelude, "BARRIERS_AT", layout->barriers_at);
    prelude_int(prelude, "SHARED_BYTES", layout->shared_bytes);
    prelude_int(prelude, "PREFETCHERS", PREFETCHERS);
}

static void define_operands(Prelude *prelude, const WgmmaProblem *problem, const WgmmaConfig *config) {
    const GemmProblem *base = &problem->problem;
    const Gemm *gemm = &base->gemm;
    weights_define(prelude, base);
    tma_define(prelude, "Left", &problem->left, gemm->batch, gemm->rows, config->row_bytes);
    prelude_int(prelude, "RIGHT_TRANSPOSED", problem->other.transposed);
    if (!problem->packed)
        tma_define(prelude, "Right", &problem->other, gemm->batch, gemm->columns, config->row_bytes);
    prelude_int(prelude, "HAS_ADDEND", base->addend != NULL);
    prelude_dim(prelude, "OWN_STEPS",
                dim_div(tma_slices(&problem->left, config->row_bytes), dim_of(config->slices_per_step)));
    if (base->addend) {
        const GemmProblem addend = problem_addend(base);
        prelude_int(prelude, "ADDEND_PORT", weights_port(&addend));
        tma_define(prelude, "Addend", &problem->other, gemm->batch, gemm->rows, config->row_bytes);
    }
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, opaque);
    WgmmaProblem problem;
    wgmma_problem_of(group, gpu_target(device), &problem);
    const GemmProblem *base = &problem.problem;
    const WgmmaLayout layout = wgmma_layout(&problem, config);
    Prelude prelude = problem_prelude(arena, base, config->columns);
    text_format(&prelude.text, "typedef %s Operand;\n", gemm_tensor_type(group->anchor, gpu_target(device)));
    define_config(&prelude, config, &layout);
    // The larger operand is read once, and the smaller again from the L2 cache.
    prelude_int(&prelude, "ROWS_FIRST", !config->resident && base->right_bytes > base->left_bytes);
    // The rows of a large tensor that were written last are still in the cache. Wide and narrow tensors alternate in
    // most networks, so the product that reads a wide one starts at its end.
    prelude_int(&prelude, "BACKWARDS", base->left_bytes > base->epilogue_bytes);
    define_operands(&prelude, &problem, config);
    epilogue_define(&prelude, "Result", base, (EpilogueShape){config->run, config->early_fetches},
                    config->sharers * config->rows, config->columns);
    return gpu_compile(device, arena, "gemm/wgmma.cu", prelude.text.data);
}

static WeightOrder weight_order(const TmaOperand *left, const Config *opaque) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, opaque);
    return (WeightOrder){left->taps, tma_slices(left, config->row_bytes).constant, config->columns, config->row_bytes,
                         config->run};
}

static void load(Kernel *kernel, Bytes built) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, &kernel->config);
    const GpuTarget *target = gpu_target(kernel->device);
    WgmmaState *state = kernel->state = NEW(kernel->arena, WgmmaState);
    wgmma_problem_of(kernel->group, target, &state->problem);
    const WgmmaLayout layout = wgmma_layout(&state->problem, config);
    state->function = gpu_function(gpu_load(kernel, built), "gemm", layout.shared_bytes);
    state->grid = (GpuGrid){.threads = layout.threads.count,
                            .shared_bytes = layout.shared_bytes,
                            .cluster = config->split * config->sharers};
    state->resident_clusters = target->multiprocessors * config->blocks_per_sm / config->sharers;
    const WgmmaProblem *problem = &state->problem;
    if (problem->packed)
        weights_request(kernel, &problem->problem, weight_order(&problem->left, &kernel->config));
    if (problem->problem.addend) {
        const GemmProblem addend = problem_addend(&problem->problem);
        weights_request(kernel, &addend, weight_order(&problem->other, &kernel->config));
    }
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const WgmmaProblem *problem = &((const WgmmaState *)kernel->state)->problem;
    const bool is_own = port == weights_port(&problem->problem);
    const GemmProblem owner = is_own ? problem->problem : problem_addend(&problem->problem);
    weights_pack(&owner, weight_order(is_own ? &problem->left : &problem->other, &kernel->config), dense, packed);
}

int64_t wgmma_tiles(const Gemm *gemm, const KernelArgs *call, int tile_rows, int tile_columns) {
    const int64_t tiles = problem_tiles(gemm, call, tile_rows, tile_columns);
    const int64_t rows = dim_eval(gemm->rows, call->symbols, NULL),
                  columns = dim_eval(gemm->columns, call->symbols, NULL);
    if (max_i64(tiles, max_i64(rows + tile_rows, columns + tile_columns)) > INT32_MAX)
        fail(KILN_UNSUPPORTED, "a product of %lld rows by %lld columns is too large for one launch", (long long)rows,
             (long long)columns);
    return tiles;
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, &kernel->config);
    const WgmmaState *state = kernel->state;
    const WgmmaProblem *problem = &state->problem;
    const Gemm *gemm = &problem->problem.gemm;
    const int64_t tiles = wgmma_tiles(gemm, call, config->sharers * config->rows, config->columns);
    GpuGrid grid = state->grid;
    const int64_t unit = config->resident ? divide_up(gemm->columns.constant, config->columns) : 1;
    grid.blocks[0] =
        grid.cluster * (config->split > 1 ? tiles : min_i64(tiles, max_i64(state->resident_clusters / unit, 1) * unit));
    TensorMap left = tma_map(kernel->device, &problem->left, call, config->rows, config->row_bytes), other = {0};
    if (problem->other.rank)
        other = tma_map(kernel->device, &problem->other, call, problem->packed ? config->rows : config->columns,
                        config->row_bytes);
    Bytes weight_prefetch = gpu_weight_prefetch(call);
    gpu_launch(kernel, call, state->function, grid, (void *[]){&left, &other, &weight_prefetch}, 3);
}

static void describe(const Config *opaque, Text *text) {
    const WgmmaConfig *config = &CONFIG_READ(WgmmaConfig, opaque);
    text_format(text, "%dx%d, %dx%d warpgroups, %d stages of %dx%d bytes, %d per SM", config->rows, config->columns,
                config->teams, config->warpgroups, config->stages, config->slices_per_step, config->row_bytes,
                config->blocks_per_sm);
    if (config->split > 1)
        text_format(text, ", split %d", config->split);
    if (config->sharers > 1)
        text_format(text, ", %d share weights", config->sharers);
    text_format(text, "%s%s", config->resident ? ", resident" : "", config->late_trigger ? ", late" : "");
}

const Tactic cuda_gemm_wgmma = {
    .name = "gemm.wgmma",
    .propose = propose,
    .build = build,
    .load = load,
    .pack = pack,
    .enqueue = enqueue,
    .find_chains = find_sums_of_gemms,
    .describe = describe,
};
