// The product tactics that use no tensor cores: cuda/gemm/simt.cu, which is the generic one, and skinny.cu.
#include "cuda/gemm/epilogue.h"

#include <math.h>

typedef struct {
    int32_t rows, columns;
} SimtConfig;

typedef struct {
    Gemm gemm;
    GpuFunction *function;
    GpuGrid grid;
} SimtState;

enum { SIMT_THREADS = 256, TILE_DEPTH = 16, TILE_PADDING = 4, SIMT_PIECE = 4 };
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
    grid.blocks[0] = problem_tiles(&state->gemm, call, tile.rows, tile.columns);
    gpu_launch(kernel, call, state->function, grid, NULL, 0);
}

static void describe(const Config *config, Text *text) {
    text_format(text, "%dx%d", CONFIG_READ(SimtConfig, config).rows, CONFIG_READ(SimtConfig, config).columns);
}

// ---- Tiled ----

static double simt_estimate(const GemmProblem *problem, const GpuTarget *target, SimtConfig tile) {
    const double lanes = 128, step_latency = 450, cycles_per_line = 0.6;
    const double tiles = problem->batch * ceil(problem->rows / tile.rows) * ceil(problem->columns / tile.columns);
    const double step =
        TILE_DEPTH * (tile.rows * tile.columns / lanes + (tile.rows + tile.columns) * cycles_per_line / 2);
    const double cycles =
        ceil(problem->depth / TILE_DEPTH) * fmax(ceil(tiles / target->multiprocessors) * step, step_latency);
    return LAUNCH_US + cycles / CYCLES_PER_US + problem_memory_us(problem, target);
}

static void simt_propose(Device *device, const Group *group, Proposals *proposals) {
    static const SimtConfig tiles[] = {{128, 128}, {128, 64}, {64, 64},  {128, 32},
                                       {32, 64},   {32, 32},  {128, 16}, {16, 16}};
    GemmProblem problem;
    if (!problem_of(group, &problem))
        return;
    const GpuTarget *target = gpu_target(device);
    const int largest = SIMT_THREADS * 256 / (int)max_i64(4, dtype_size(problem.gemm.accumulator)); // for registers
    for (int i = 0; i < COUNT(tiles); i++)
        if (tiles[i].rows * tiles[i].columns <= largest)
            PROPOSE(proposals, tiles[i], simt_estimate(&problem, target, tiles[i]));
    proposals_keep_best(proposals, 0, gemm_tensor_type(group->anchor, target) ? 1 : 2, gemm_likeness);
}

static Bytes simt_build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const SimtConfig tile = CONFIG_READ(SimtConfig, config);
    GemmProblem problem;
    problem_of(group, &problem);
    Prelude prelude = problem_prelude(arena, &problem, tile.columns);
    prelude_int(&prelude, "TILE_ROWS", tile.rows);
    prelude_int(&prelude, "TILE_DEPTH", TILE_DEPTH);
    piece_define_reader(&prelude, &problem, piece_of(&problem, LEFT, SIMT_PIECE, false));
    piece_define_reader(&prelude, &problem, piece_of(&problem, RIGHT, SIMT_PIECE, false));
    epilogue_define_plain(&prelude, &problem, (int)min_i64(SIMT_PIECE, tile.columns / 16));
    return gpu_compile(device, arena, "gemm/simt.cu", prelude.text.data);
}

static void simt_load(Kernel *kernel, Bytes built) {
    const SimtConfig tile = CONFIG_READ(SimtConfig, &kernel->config);
    const int sum_bytes = dtype_size(gemm_of(kernel->group->anchor).accumulator);
    load_kernel(kernel, built, SIMT_THREADS, TILE_DEPTH * (tile.rows + tile.columns + 2 * TILE_PADDING) * sum_bytes);
}

const Tactic cuda_gemm_simt = {
    .name = "gemm.simt",
    .generic = true,
    .propose = simt_propose,
    .build = simt_build,
    .load = simt_load,
    .enqueue = enqueue,
    .describe = describe,
};

// ---- Skinny ----

static void gemv_propose(Device *device, const Group *group, Proposals *proposals) {
    GemmProblem problem;
    if (!problem_of(group, &problem) || problem.gemm.accumulator != KILN_FLOAT32 ||
        (problem.rows > GEMV_ROWS && (problem.columns > GEMV_COLUMNS || problem.depth < WARP)) ||
        piece_of(&problem, RIGHT, 1, false).across)
        return;
    const SimtConfig tile = {(int32_t)fmin(problem.rows, GEMV_TILE_ROWS), GEMV_COLUMNS};
    const double passes = ceil(fmin(problem.rows, GEMV_ROWS) / tile.rows), depth_per_us = 4096;
    PROPOSE(proposals, tile,
            LAUNCH_US + passes * problem_memory_us(&problem, gpu_target(device)) + problem.depth / depth_per_us);
}

static Bytes gemv_build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const SimtConfig tile = CONFIG_READ(SimtConfig, config);
    GemmProblem problem;
    problem_of(group, &problem);
    Piece left = piece_of(&problem, LEFT, GEMV_PIECE, true), right = piece_of(&problem, RIGHT, GEMV_PIECE, true);
    while (right.count > 1 && right.count * WARP >= 2 * problem.depth)
        right.count /= 2;
    left.count = right.count;
    StridedView weights;
    const bool early =
        group_operand(group, group->anchor->in[RIGHT], &weights) && group->ports[weights.port].is_constant;
    const double pieces = ceil(problem.depth / (WARP * right.count));
    Prelude prelude = problem_prelude(arena, &problem, tile.columns);
    prelude_int(&prelude, "TILE_ROWS", tile.rows);
    prelude_int(&prelude, "WARPS", tile.columns);
    prelude_int(&prelude, "EARLY", early ? min_i64((int64_t)pieces, GEMV_EARLY_VALUES / max_i64(right.count, 4)) : 0);
    piece_define_reader(&prelude, &problem, left);
    piece_define_reader(&prelude, &problem, right);
    epilogue_define_plain(&prelude, &problem, 1);
    return gpu_compile(device, arena, "gemm/gemv.cu", prelude.text.data);
}

static void gemv_load(Kernel *kernel, Bytes built) { load_kernel(kernel, built, GEMV_COLUMNS * WARP, 0); }

const Tactic cuda_gemm_gemv = {
    .name = "gemm.gemv",
    .propose = gemv_propose,
    .build = gemv_build,
    .load = gemv_load,
    .enqueue = enqueue,
    .describe = describe,
};
