// The tactic of cuda/gemm/mma.cu, with its cost model.
#include "cuda/gemm/gemm_chains.h"
#include "cuda/gemm/packing.h"
#include "cuda/gemm/trailers.h"
#include "cuda/gemm/wgmma.h"

enum { PROPOSALS = 8, PROPOSALS_BESIDE_WGMMA = 1, MAX_PIECES = 40, MOST_STAGES = 6, FEWEST_SHARED_STEPS = 3 };

typedef struct {
    int32_t tile_m, tile_n;
    int32_t warps_m, warps_n, warps_k, split_k;
    int32_t row_bytes, stages, late_trigger;
    EpilogueShape epilogue;
} MmaConfig;

typedef struct {
    GemmProblem problem, addend; // the second is zeroed if there is none
    Dim depth;                   // of both
    bool packed;
    Piece pieces[2]; // by Side
} MmaProblem;

typedef struct {
    MmaProblem problem;
    GpuFunction *function;
    uint64_t token;
} MmaState;

// Its pieces must be like those of the product's own operand A.
static bool takes_addend(const GpuTarget *target, MmaProblem *problem) {
    const GemmProblem *addend = &problem->addend;
    problem->addend = problem_addend(&problem->problem);
    problem->depth = dim_add(problem->depth, addend->gemm.k);
    const Piece own = problem->pieces[SIDE_A], other = piece_of(addend, SIDE_A, own.count, false);
    return gemm_tensor_type(addend->gemm.node, target) && weights_can_be_packed(addend) && other.count == own.count &&
           other.across == own.across;
}

static bool mma_problem_of(const Group *group, const GpuTarget *target, MmaProblem *problem) {
    *problem = (MmaProblem){0};
    GemmProblem *base = &problem->problem;
    if (!layer_of(group, base) || !gemm_tensor_type(base->gemm.node, target))
        return false;
    problem->depth = base->gemm.k;
    problem->packed = !base->is_split && weights_can_be_packed(base); // both operands are split in registers
    for (Side side = SIDE_A; side <= SIDE_B; side++) {
        Piece *piece = &problem->pieces[side];
        *piece = piece_of(base, side, VECTOR_BYTES / base->element, false);
        if (piece->across && base->element != 2) // ldmatrix transposes only 16-bit values
            piece->count = 1;
    }
    if (problem->packed)
        problem->pieces[SIDE_B] = (Piece){SIDE_B, false, VECTOR_BYTES / base->element};
    return base->addend ? problem->packed && takes_addend(target, problem) : problem->packed || !base->has_trailers;
}

static int threads_of(const MmaConfig *config) { return WARP * config->warps_m * config->warps_n * config->warps_k; }

static int stage_bytes(const MmaConfig *config) {
    return config->warps_k * config->row_bytes * (config->tile_m + config->tile_n);
}

static int shared_bytes(const MmaConfig *config) {
    const int partial_sums = (config->warps_k - 1) * config->tile_m * config->tile_n * 4;
    return (int)max_i64((int64_t)config->stages * stage_bytes(config), partial_sums);
}

// In a thread, beside two units' operands.
static int most_sums(const GemmProblem *problem) { return problem->is_split ? 64 : 128; }

static bool fetches_late(const GemmProblem *problem, const MmaConfig *config) {
    return config->tile_m * config->tile_n / (config->warps_m * config->warps_n * WARP) > most_sums(problem) / 2;
}

// For the sums of all but each tile's last block, at the largest shape.
static double workspace_of(const GemmProblem *problem, const MmaConfig *config) {
    const Gemm *gemm = &problem->gemm;
    const int warps = config->warps_m * config->warps_n;
    return (double)dim_upper_bound(gemm->batch) * ceil((double)dim_upper_bound(gemm->m) / config->tile_m) *
           ceil((double)dim_upper_bound(gemm->n) / config->tile_n) * (config->split_k - 1) * warps *
           partial_sums_bytes(config->tile_m * config->tile_n / warps / WARP);
}

// How many pieces a block copies in a step.
static double pieces_per_step(const MmaProblem *problem, const MmaConfig *config) {
    return (double)config->warps_k * config->row_bytes / problem->problem.element *
           ((double)config->tile_m / problem->pieces[SIDE_A].count +
            (double)config->tile_n / problem->pieces[SIDE_B].count);
}

static double estimate_us(const MmaProblem *mma, const GpuTarget *target, const EpilogueCost *epilogue,
                          const MmaConfig *config) {
    const GemmProblem *problem = &mma->problem;
    // For one multiprocessor in one cycle: bytes of depth multiplied for a pair of lines, bytes read from the L2 cache
    // and from shared memory, and instructions of threads.
    const double product_bytes = target->mma_bytes_per_cycle * 11 / 12, bytes_in = 40, bytes_shared = 128,
                 lanes = target->lanes;
    const double latency = 700, step_cycles = 80, piece_instructions = 12;
    const double tiles =
        problem->batch * ceil(problem->m / config->tile_m) * ceil(problem->n / config->tile_n) * config->split_k;
    const double step_bytes = config->warps_k * config->row_bytes, elements = config->tile_m * config->tile_n;
    const double steps = ceil((problem->k + mma->addend.k) * problem->element / step_bytes) / config->split_k,
                 rounds = ceil(tiles / target->multiprocessors);
    const double registers = threads_of(config) * 64 + elements * config->warps_k;
    const double at_once =
        fmin(rounds,
             fmax(1, floor(fmin((double)target->shared_per_multiprocessor / shared_bytes(config), 65536 / registers))));

    const double lines = config->tile_m * config->warps_n + config->tile_n * config->warps_m; // that warps read
    const double splitting = step_bytes * (lines * SPLIT_INSTRUCTIONS / 4 + elements / 24) / lanes;
    const double multiply = problem->is_split
                                ? contended(elements * step_bytes / product_bytes * SPLIT_PRODUCTS / 2, splitting)
                                : elements * step_bytes / product_bytes;
    const double read =
        step_bytes * (config->tile_m * (config->warps_n + 1) + config->tile_n * (config->warps_m + 1)) / bytes_shared;
    const double load = fmax(stage_bytes(config) / bytes_in, pieces_per_step(mma, config) * piece_instructions / lanes);
    const double step = fmax(fmax(multiply, read), load) + (multiply + read + load) / 8;
    const double wait = fmax(latency / (config->stages - 1) - step, step_cycles) / at_once;
    // Between two tiles the tensor cores are idle, unless another block has work for them.
    const double change = (2 * latency + elements * 2 / bytes_in) * (1 - 1 / rounds);
    const double finish =
        (elements * epilogue->instructions / lanes * 2 + change) / fmin(at_once, 2) + latency / at_once;
    const double joining =
        config->split_k > 1 ? latency + config->split_k * (latency / 2 + elements * 4 / bytes_in) : 0;
    const double busy_us =
                     (rounds * (steps * (step + wait) + finish / config->split_k) + joining) / target->cycles_per_us,
                 moving_us = problem_memory_us(problem, target);
    return LAUNCH_US + fmax(busy_us, moving_us) + fmin(busy_us, moving_us) / 4;
}

static WeightOrder weight_order(const GemmProblem *problem, const MmaConfig *config) {
    const int64_t slices = divide_up(problem->gemm.k.constant * problem->element, config->row_bytes);
    return (WeightOrder){1, slices, ONE_PANEL, config->row_bytes, config->epilogue.run};
}

typedef struct {
    const GpuTarget *target;
    MmaProblem problem;
    EpilogueCost epilogue;
    Proposals *proposals;
} MmaSearch;

// Gives the config its stages and its epilogue, and adds it if it fits and is not pointless.
static void consider(const MmaSearch *search, MmaConfig config) {
    const GpuTarget *target = search->target;
    const MmaProblem *mma = &search->problem;
    const GemmProblem *problem = &mma->problem;
    const int64_t step = config.warps_k * config.row_bytes / problem->element,
                  steps = divide_up((int64_t)(problem->k + mma->addend.k), step);
    if (problem->addend && ((int64_t)problem->k % step || (int64_t)mma->addend.k % step))
        return;
    const double tiles = problem->batch * ceil(problem->m / config.tile_m) * ceil(problem->n / config.tile_n);
    if (config.split_k > 1 &&
        (!dim_is_constant(problem->gemm.k) || steps % config.split_k || steps / config.split_k < FEWEST_SHARED_STEPS ||
         tiles * config.split_k > 2 * target->multiprocessors ||
         workspace_of(problem, &config) > (double)min_i64(search->proposals->workspace_limit, target->l2_bytes)))
        return;
    const int room = target->shared_per_block / (config.tile_m * config.tile_n > 128 * 128 ? 1 : 2);
    const int64_t most_stages = target_has(target, GPU_ASYNC_COPY) ? MOST_STAGES : 2;
    config.stages =
        (int)max_i64(2, min_i64(min_i64(steps / config.split_k + 1, most_stages), room / stage_bytes(&config)));
    const int warp_n = config.tile_n / config.warps_n, sums = config.tile_m / config.warps_m * warp_n / WARP;
    if (shared_bytes(&config) > target->shared_per_block || sums > most_sums(problem) ||
        (problem->span && warp_n % problem->span) || pieces_per_step(mma, &config) > MAX_PIECES * threads_of(&config))
        return;
    config.epilogue = epilogue_shape(&search->epilogue, warp_n, fetches_late(problem, &config) ? 64 : 32, mma->packed);
    config.epilogue.early_fetches = (int)max_i64(config.epilogue.early_fetches, 1);
    if (mma->packed && !weights_fit(search->proposals, problem, weight_order(problem, &config), &config.epilogue.run))
        return;
    const double estimate = estimate_us(mma, target, &search->epilogue, &config);
    config.late_trigger = triggers_late(estimate);
    PROPOSE(search->proposals, config, estimate);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    static const MmaConfig tiles[] = {
        {256, 128, 4, 2, 1}, {128, 256, 2, 4, 1}, {128, 128, 2, 2, 1}, {128, 128, 4, 2, 1}, {128, 128, 4, 1, 1},
        {128, 192, 2, 4, 1}, {192, 128, 4, 2, 1}, {256, 64, 4, 1, 1},  {128, 96, 4, 1, 1},  {128, 64, 2, 2, 1},
        {128, 64, 4, 1, 1},  {64, 128, 2, 2, 1},  {64, 64, 2, 2, 1},   {64, 64, 2, 2, 2},   {128, 48, 4, 1, 1},
        {256, 32, 4, 1, 1},  {128, 32, 4, 1, 1},  {64, 32, 2, 1, 2},   {32, 64, 1, 2, 2},   {32, 32, 1, 1, 4},
        {32, 32, 2, 1, 4},   {128, 16, 4, 1, 1},  {64, 16, 4, 1, 1},   {16, 32, 1, 1, 4},   {16, 64, 1, 2, 2},
        {16, 16, 1, 1, 8},
    };
    static const int splits[] = {1, 2, 3, 4, 6};
    MmaSearch search = {gpu_target(device), .proposals = proposals};
    if (!mma_problem_of(group, search.target, &search.problem))
        return;
    search.epilogue = epilogue_cost(&search.problem.problem);
    for (int i = 0; i < COUNT(tiles) * COUNT(splits); i++) {
        MmaConfig config = tiles[i / COUNT(splits)];
        config.split_k = splits[i % COUNT(splits)];
        for (config.row_bytes = search.problem.problem.is_split ? 4 * SPLIT_DEPTH : 32; config.row_bytes <= WIDEST_ROW;
             config.row_bytes *= 2)
            consider(&search, config);
    }
    WgmmaProblem wgmma;
    proposals_keep_best(proposals, 0,
                        wgmma_problem_of(group, search.target, &wgmma) ? PROPOSALS_BESIDE_WGMMA : PROPOSALS,
                        gemm_likeness);
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const MmaConfig *config = &CONFIG_READ(MmaConfig, opaque);
    const GpuTarget *target = gpu_target(device);
    MmaProblem problem;
    mma_problem_of(group, target, &problem);
    const GemmProblem *base = &problem.problem;
    Prelude prelude = problem_prelude(arena, base, config->tile_n);
    text_format(&prelude.text, "typedef %s Operand;\n", gemm_tensor_type(base->gemm.node, target));
    prelude_int(&prelude, "TILE_M", config->tile_m);
    prelude_int(&prelude, "WARPS_M", config->warps_m);
    prelude_int(&prelude, "WARPS_N", config->warps_n);
    prelude_int(&prelude, "WARPS_K", config->warps_k);
    prelude_int(&prelude, "SPLIT_K", config->split_k);
    prelude_int(&prelude, "ROW_BYTES", config->row_bytes);
    prelude_int(&prelude, "THREADS", threads_of(config));
    prelude_dim(&prelude, "WHOLE_DEPTH", problem.depth);
    prelude_int(&prelude, "FETCHES_LATE", fetches_late(base, config));
    prelude_int(&prelude, "STAGES", config->stages);
    prelude_int(&prelude, "LATE_TRIGGER", config->late_trigger);
    prelude_int(&prelude, "HAS_ASYNC_COPY", target_has(target, GPU_ASYNC_COPY));
    prelude_int(&prelude, "RASTER_ALONG_M", base->b_bytes > base->a_bytes);
    piece_define_locator(&prelude, "OperandA", base, problem.pieces[SIDE_A]);
    prelude_int(&prelude, "HAS_ADDEND", base->addend != NULL);
    if (base->addend) {
        piece_define_locator(&prelude, "Addend", &problem.addend, problem.pieces[SIDE_A]);
        prelude_int(&prelude, "ADDEND_PORT", weights_port(&problem.addend));
    }
    if (!problem.packed)
        piece_define_locator(&prelude, "OperandB", base, problem.pieces[SIDE_B]);
    for (Side side = SIDE_A; side <= SIDE_B && base->is_split; side++)
        piece_define_element(&prelude, base, side);
    if (problem.packed)
        weights_define(&prelude, base, config->epilogue.run);
    else
        prelude_int(&prelude, "PACKED", false);
    epilogue_define(&prelude, "Result", base, config->epilogue, config->tile_m, config->tile_n);
    return gpu_compile(device, arena, "gemm/mma.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const MmaConfig *config = &CONFIG_READ(MmaConfig, &kernel->config);
    MmaState *state = kernel->state = NEW(kernel->arena, MmaState);
    mma_problem_of(kernel->group, gpu_target(kernel->device), &state->problem);
    state->function = gpu_function(gpu_load(kernel, built), "gemm", shared_bytes(config));
    if (config->split_k > 1) {
        kernel->workspace = dim_of((int64_t)workspace_of(&state->problem.problem, config));
        state->token = partial_sums_token();
    }
    if (state->problem.packed)
        weights_request(kernel, &state->problem.problem, weight_order(&state->problem.problem, config));
    if (state->problem.problem.addend)
        weights_request(kernel, &state->problem.addend, weight_order(&state->problem.addend, config));
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const MmaProblem *both = &((const MmaState *)kernel->state)->problem;
    const GemmProblem *problem = port == weights_port(&both->problem) ? &both->problem : &both->addend;
    weights_pack(kernel, problem, weight_order(problem, &CONFIG_READ(MmaConfig, &kernel->config)), dense, packed);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const MmaConfig *config = &CONFIG_READ(MmaConfig, &kernel->config);
    const MmaState *state = kernel->state;
    const int64_t tiles = problem_tiles(&state->problem.problem.gemm, call, config->tile_m, config->tile_n);
    const GpuGrid grid = {{tiles * config->split_k}, threads_of(config), shared_bytes(config)};
    Bytes weight_prefetch = gpu_weight_prefetch(call);
    LAUNCH_WITH(kernel, call, state->function, grid, &weight_prefetch, (void *)&state->token);
}

static void describe(const Config *opaque, Text *text) {
    const MmaConfig *config = &CONFIG_READ(MmaConfig, opaque);
    text_format(text, "%dx%d, %dx%dx%d warps, %d stages of %d bytes", config->tile_m, config->tile_n, config->warps_m,
                config->warps_n, config->warps_k, config->stages, config->row_bytes);
    if (config->split_k > 1)
        text_format(text, ", split-K %d", config->split_k);
}

static bool takes_trailers(const Group *group, const GpuTarget *target) {
    MmaProblem problem;
    return mma_problem_of(group, target, &problem) && problem.packed;
}

// On Hopper, gemm.wgmma finds them.
static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    if (!target_has(gpu_target(device), GPU_MMA) || target_has(gpu_target(device), GPU_WGMMA))
        return;
    find_sums_of_gemms(schedule, chains);
    find_trailers(device, schedule, takes_trailers, chains);
}

const Tactic cuda_gemm_mma = {.name = "gemm.mma",
                              .propose = propose,
                              .build = build,
                              .load = load,
                              .pack = pack,
                              .enqueue = enqueue,
                              .find_chains = find_chains,
                              .describe = describe};
