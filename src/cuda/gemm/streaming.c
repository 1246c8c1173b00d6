// The tactic of cuda/gemm/streaming.cu.
#include "cuda/gemm/streaming.h"

enum { PROPOSALS = 6, MOST_TILE_ROWS = 32, MOST_ROWS = 64, MOST_PACKED_ROWS = 256, MOST_ROW_TILES = 65535 };

typedef struct {
    Dim rows;
    GpuFunction *function;
    GpuGrid grid;
} StreamingState;

typedef struct {
    const GpuTarget *target;
    const StreamingProblem *problem;
    const StreamingConfig *config;
} PreludeTrial;

static void try_prelude(Arena *arena, const void *argument) {
    const PreludeTrial *trial = argument;
    streaming_prelude(arena, trial->target, trial->problem, trial->config);
}

// The model knows least about what splitting K costs, so the proposals should differ in that.
static double likeness(const Config *config, const Config *kept, int n_kept) {
    const StreamingConfig *own = &CONFIG_READ(StreamingConfig, config);
    double factor = 1;
    for (int i = 0; i < n_kept; i++) {
        const StreamingConfig *other = &CONFIG_READ(StreamingConfig, &kept[i]);
        factor *= own->split_k != other->split_k ? 1 : own->k_warps == other->k_warps ? 1.15 : 1.05;
    }
    return factor;
}

// Each tile of rows reads all the weights again, so a run with many more rows than usual would be slow. That risk is
// taken only for a model's step, and for packed weights outside a chain, where a size class can choose otherwise.
static bool has_few_rows(const StreamingProblem *problem) {
    const Gemm *gemm = &problem->gemm;
    const bool is_packed = problem->format.bits < 16;
    return dim_typical(gemm->m) <= (is_packed ? MOST_PACKED_ROWS : MOST_ROWS) &&
           (dim_upper_bound(gemm->m) <= MOST_PACKED_ROWS || gemm->node->attrs.gemm.shares_weights ||
            (is_packed && !problem->group->n_parts));
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const GpuTarget *target = gpu_target(device);
    StreamingProblem problem;
    if (!streaming_problem_of(group, target, &problem) || !has_few_rows(&problem))
        return;
    const int first = proposals->configs.count;
    for (int rows = (int)min_i64(power_of_two_above(dim_typical(problem.gemm.m)), MOST_TILE_ROWS);
         rows && proposals->configs.count == first; rows /= 2)
        streaming_list_configs(&problem, target, rows, proposals);
    proposals_keep_best(proposals, first, PROPOSALS, likeness);
    if (group->n_parts && proposals->configs.count > first &&
        !chain_can_be_written(
            try_prelude,
            &(PreludeTrial){target, &problem, &CONFIG_READ(StreamingConfig, &proposals->configs.items[first])}))
        proposals->configs.count = first;
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    StreamingProblem problem;
    streaming_problem_of(group, gpu_target(device), &problem);
    const Prelude prelude =
        streaming_prelude(arena, gpu_target(device), &problem, &CONFIG_READ(StreamingConfig, config));
    return gpu_compile(device, arena, "gemm/streaming.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const StreamingConfig *config = &CONFIG_READ(StreamingConfig, &kernel->config);
    StreamingProblem problem;
    streaming_problem_of(kernel->group, gpu_target(kernel->device), &problem);
    const StreamingLayout layout = streaming_layout(&problem, config);
    StreamingState *state = kernel->state = NEW(kernel->arena, StreamingState);
    *state = (StreamingState){problem.gemm.m,
                              gpu_function(gpu_load(kernel, built), "gemm", layout.shared_bytes),
                              {{layout.blocks}, layout.threads, layout.shared_bytes, config->split_k}};
    kernel->serves_any_length = !dim_has_lengths(state->rows);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const StreamingState *state = kernel->state;
    GpuGrid grid = state->grid;
    const int64_t tiles = divide_up(size_in(call, state->rows), CONFIG_READ(StreamingConfig, &kernel->config).rows);
    grid.blocks[2] = divide_up(tiles, MOST_ROW_TILES);
    grid.blocks[1] = divide_up(tiles, grid.blocks[2]);
    gpu_launch(kernel, call, state->function, grid, NULL, 0);
}

static void describe(const Config *opaque, Text *text) {
    const StreamingConfig *config = &CONFIG_READ(StreamingConfig, opaque);
    text_format(text, "%d rows, %d blocks of %dx%d warps, %d steps in flight", config->rows, config->blocks,
                config->n_warps, config->k_warps, config->depth);
    if (config->split_k > 1)
        text_format(text, ", split-K %d", config->split_k);
}

// Timed alone, it does not show its gain from loading weights while other kernels run.
const Tactic cuda_gemm_streaming = {.name = "gemm.streaming",
                                    .propose = propose,
                                    .build = build,
                                    .load = load,
                                    .enqueue = enqueue,
                                    .find_chains = streaming_find_chains,
                                    .describe = describe,
                                    .handicap = -0.15};
