// The GEMM tactics that use no tensor cores: simt.cu, which is the generic one, and gemv.cu.
#include "cuda/gemm/epilogue.h"

typedef struct {
    int32_t tile_m, tile_n;
} SimtConfig;

typedef struct {
    Gemm gemm;
    GpuFunction *function;
    GpuGrid grid;
} SimtState;

enum { SIMT_THREADS = 256, TILE_K = 16, TILE_PADDING = 4, SIMT_PIECE = 4, REFERENCE_TILE = 64 * 64 };
enum { GEMV_ROWS = 8, GEMV_TILE_ROWS = 4, GEMV_COLUMNS = 4, GEMV_PIECE = 8, GEMV_EARLY_VALUES = 64 };

static void load_kernel(Kernel *kernel, Bytes built, int threads, int shared_bytes) {
    SimtState *state = kernel->state = NEW(kernel->arena, SimtState);
    state->gemm = gemm_of(kernel->group->anchor);
    state->function = gpu_function(gpu_load(kernel, built), "gemm", shared_bytes);
    state->grid = (GpuGrid){.threads = threads, .shared_bytes = shared_bytes};
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SimtState *state = kernel->state;
    const SimtConfig tile = CONFIG_READ(SimtConfig, &kernel->config);
    GpuGrid grid = state->grid;
    grid.blocks[0] = problem_tiles(&state->gemm, call, tile.tile_m, tile.tile_n);
    gpu_launch(kernel, call, state->function, grid, NULL, 0);
}

static void describe(const Config *config, Text *text) {
    text_format(text, "%dx%d", CONFIG_READ(SimtConfig, config).tile_m, CONFIG_READ(SimtConfig, config).tile_n);
}

// ---- SIMT ----

static double simt_estimate(const GemmProblem *problem, const GpuTarget *target, SimtConfig tile) {
    const double lanes = target->lanes, step_latency = 450, cycles_per_line = 0.6;
    const double tiles = problem->batch * ceil(problem->m / tile.tile_m) * ceil(problem->n / tile.tile_n);
    const double step =
        TILE_K * (tile.tile_m * tile.tile_n / lanes + (tile.tile_m + tile.tile_n) * cycles_per_line / 2);
    const double cycles = ceil(problem->k / TILE_K) * fmax(ceil(tiles / target->multiprocessors) * step, step_latency);
    return LAUNCH_US + cycles / target->cycles_per_us + problem_memory_us(problem, target);
}

static void simt_propose(Device *device, const Group *group, Proposals *proposals) {
    static const SimtConfig tiles[] = {{128, 128}, {128, 64}, {64, 64},  {128, 32},
                                       {32, 64},   {32, 32},  {128, 16}, {16, 16}};
    GemmProblem problem;
    if (!problem_of(group, &problem))
        return;
    const GpuTarget *target = gpu_target(device);
    // Beside tensor cores it is only the reference, and a small tile compiles in under half the time.
    const bool is_reference = gemm_tensor_type(group->anchor, target);
    const int largest =
        is_reference ? REFERENCE_TILE
                     : SIMT_THREADS * 256 / (int)max_i64(4, dtype_size(problem.gemm.accumulator)); // for registers
    for (int i = 0; i < COUNT(tiles); i++)
        if (tiles[i].tile_m * tiles[i].tile_n <= largest)
            PROPOSE(proposals, tiles[i], simt_estimate(&problem, target, tiles[i]));
    proposals_keep_best(proposals, 0, is_reference ? 1 : 2, gemm_likeness);
}

static Bytes simt_build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const SimtConfig tile = CONFIG_READ(SimtConfig, config);
    GemmProblem problem;
    problem_of(group, &problem);
    Prelude prelude = problem_prelude(arena, &problem, tile.tile_n);
    prelude_int(&prelude, "TILE_M", tile.tile_m);
    prelude_int(&prelude, "TILE_K", TILE_K);
    piece_define_reader(&prelude, &problem, piece_of(&problem, SIDE_A, SIMT_PIECE, false));
    piece_define_reader(&prelude, &problem, piece_of(&problem, SIDE_B, SIMT_PIECE, false));
    epilogue_define_plain(&prelude, &problem, (int)min_i64(SIMT_PIECE, tile.tile_n / 16));
    return gpu_compile(device, arena, "gemm/simt.cu", prelude.text.data);
}

static void simt_load(Kernel *kernel, Bytes built) {
    const SimtConfig tile = CONFIG_READ(SimtConfig, &kernel->config);
    const int sum_bytes = dtype_size(gemm_of(kernel->group->anchor).accumulator);
    load_kernel(kernel, built, SIMT_THREADS, TILE_K * (tile.tile_m + tile.tile_n + 2 * TILE_PADDING) * sum_bytes);
}

const Tactic cuda_gemm_simt = {.name = "gemm.simt",
                               .generic = true,
                               .propose = simt_propose,
                               .build = simt_build,
                               .load = simt_load,
                               .enqueue = enqueue,
                               .describe = describe};

// ---- GEMV ----

static void gemv_propose(Device *device, const Group *group, Proposals *proposals) {
    GemmProblem problem;
    if (!problem_of(group, &problem) || problem.gemm.accumulator != KILN_FLOAT32 ||
        (problem.m > GEMV_ROWS && (problem.n > GEMV_COLUMNS || problem.k < WARP)) ||
        piece_of(&problem, SIDE_B, 1, false).across)
        return;
    const SimtConfig tile = {(int32_t)fmin(problem.m, GEMV_TILE_ROWS), GEMV_COLUMNS};
    const double passes = ceil(fmin(problem.m, GEMV_ROWS) / tile.tile_m), depth_per_us = 4096;
    const GpuTarget *target = gpu_target(device);
    const double unpacked_per_us =
        5.0 * target->cycles_per_us * target->multiprocessors; // a formula takes one at a time
    const double unpacking_us =
        group->anchor->in[SIDE_B]->op == OP_DEQUANTIZE ? problem.n * problem.k / unpacked_per_us : 0;
    PROPOSE(proposals, tile,
            LAUNCH_US + passes * (problem_memory_us(&problem, target) + unpacking_us) + problem.k / depth_per_us);
}

static Bytes gemv_build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const SimtConfig tile = CONFIG_READ(SimtConfig, config);
    GemmProblem problem;
    problem_of(group, &problem);
    Piece a = piece_of(&problem, SIDE_A, GEMV_PIECE, true), b = piece_of(&problem, SIDE_B, GEMV_PIECE, true);
    while (b.count > 1 && b.count * WARP >= 2 * problem.k)
        b.count /= 2;
    a.count = b.count;
    StridedView weights;
    const bool early =
        group_operand(group, group->anchor->in[SIDE_B], &weights) && group->ports[weights.port].is_constant;
    const double pieces = ceil(problem.k / (WARP * b.count));
    Prelude prelude = problem_prelude(arena, &problem, tile.tile_n);
    prelude_int(&prelude, "TILE_M", tile.tile_m);
    prelude_int(&prelude, "WARPS", tile.tile_n);
    prelude_int(&prelude, "EARLY", early ? min_i64((int64_t)pieces, GEMV_EARLY_VALUES / max_i64(b.count, 4)) : 0);
    piece_define_reader(&prelude, &problem, a);
    piece_define_reader(&prelude, &problem, b);
    epilogue_define_plain(&prelude, &problem, 1);
    return gpu_compile(device, arena, "gemm/gemv.cu", prelude.text.data);
}

static void gemv_load(Kernel *kernel, Bytes built) { load_kernel(kernel, built, GEMV_COLUMNS * WARP, 0); }

const Tactic cuda_gemm_gemv = {.name = "gemm.gemv",
                               .propose = gemv_propose,
                               .build = gemv_build,
                               .load = gemv_load,
                               .enqueue = enqueue,
                               .describe = describe};
