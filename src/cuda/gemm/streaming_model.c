// The configs of cuda/gemm/streaming.cu, and their estimated times.
#include "cuda/gemm/streaming.h"

enum { PARTIAL_BYTES = 32 << 10, FRAGMENT_BYTES = 16, MOST_NORM_OCTETS = 16, MOST_STAGED_OCTETS = 64 };
enum { REGISTERS = 1 << 16, SCHEDULERS = 4 };
enum { STATIC_BYTES = 2048 }; // of shared memory, with what the GPU keeps for a block

StreamingLayout streaming_layout(const StreamingProblem *problem, const StreamingConfig *config) {
    const int warps = config->n_warps * config->k_warps, parts = config->split_k * config->k_warps;
    const int64_t slabs = divide_up(problem->gemm.n.constant, (int64_t)SLAB_COLUMNS * config->n_warps);
    StreamingLayout layout = {.threads = WARP * warps,
                              .row_threads = WARP * (warps % config->rows == 0 ? warps / config->rows : 1),
                              .steps = (int)divide_up(divide_up(problem->row_bytes, STEP_BYTES), parts),
                              .slabs_each = (int)divide_up(slabs, config->blocks / config->split_k)};
    layout.blocks = (int)divide_up(slabs, layout.slabs_each) * config->split_k;
    layout.staged = config->k_warps * layout.steps * STEP_BYTES * CHAR_BIT / problem->format.bits;
    layout.pitch = 2 * layout.staged + STEP_BYTES / 2; // two rows' reads then fall into different banks

    const int lanes = OCTET * (int)min_i64(divide_up(config->rows, 2), 4);
    const int fragments = config->n_warps * (int)divide_up(config->rows, OCTET); // of a slab
    const int slot_bytes = problem->n_matrices * parts * lanes * FRAGMENT_BYTES;
    int unit = 1; // a round that is not the last must end a lap of the steps in flight
    while (unit * layout.steps % config->depth)
        unit++;
    const int fitting = PARTIAL_BYTES / slot_bytes * config->split_k / fragments;
    layout.round =
        (int)min_i64(layout.slabs_each, fitting >= layout.slabs_each ? fitting : max_i64(fitting / unit, 1) * unit);
    layout.shared_bytes =
        config->rows * layout.pitch + (int)divide_up((int64_t)layout.round * fragments, config->split_k) * slot_bytes;
    return layout;
}

// The time for the weights to come from memory, and the busiest multiprocessor's path from the wait to its last store.
static double estimate_us(const StreamingProblem *problem, const GpuTarget *target, const StreamingConfig *config,
                          const StreamingLayout *layout) {
    const double link_bytes_per_cycle = 30, load_cycles = 900, cluster_barrier_cycles = 1200, part_cycles = 8;
    const double blocks = ceil((double)max_i64(dim_typical(problem->gemm.m), 1) / config->rows) * layout->blocks;
    // Blocks go where the previous kernel leaves room, so some multiprocessor gets two even if others get none.
    const double busiest =
        fmax(ceil(blocks / target_cluster_room(target, config->split_k)), fmin(blocks, RESIDENT_BLOCKS));
    const double warps = (double)layout->threads / WARP;
    const int fitting = target->shared_per_multiprocessor / (layout->shared_bytes + STATIC_BYTES);
    const double laps = ceil(busiest / (double)clamp_i64(fitting, 1, RESIDENT_BLOCKS + (warps <= SCHEDULERS)));
    const double steps = (double)layout->slabs_each * layout->steps;
    const double unpacking = problem->format.bits == 16 ? 4 : config->rows <= 2 ? 10 : 18, mma_cycles = 7;
    const double step_cycles =
        problem->n_matrices * 64.0 / problem->format.bits * (unpacking + mma_cycles * ceil(config->rows / 8.0));
    const double multiplying = steps * step_cycles * fmax(ceil(busiest * warps / SCHEDULERS), 2);
    // The share of the weights that is not in registers by the wait.
    const double later = 1 - config->depth / steps * fmin(target->multiprocessors / blocks, 1);
    const double fetching =
        later * busiest * steps * warps * problem->n_matrices * SLAB_COLUMNS * STEP_BYTES / link_bytes_per_cycle;
    const double loading = fmax(fetching, later * laps * steps / config->depth * load_cycles);
    const double octets = ceil((double)config->rows * layout->staged / OCTET / layout->threads);
    const double staging = fmax(busiest * 2 * config->rows * layout->staged / link_bytes_per_cycle,
                                laps * octets * (problem->norm ? 250 : 30));
    const double finishing =
        laps * ceil((double)layout->slabs_each / layout->round) *
        ((config->split_k > 1) * cluster_barrier_cycles + config->split_k * config->k_warps * part_cycles);
    const double memory_us =
        later * (double)(problem->n_matrices * problem->row_bytes * problem->gemm.n.constant) / target->bytes_per_us;
    // A block that leaves no room for the next kernel's has that start cold.
    const bool is_alone = fitting < RESIDENT_BLOCKS;
    return LAUNCH_US * (0.5 + is_alone) + (staging + finishing) / target->cycles_per_us +
           contended(memory_us, contended(loading, multiplying) / target->cycles_per_us);
}

// The steps that a warp has registers for.
static int depth_for(const StreamingProblem *problem, const StreamingConfig *config, int steps) {
    enum { WORKING_REGISTERS = 40, MOST_DEPTH = 4, VECTORS = 4, FRAGMENT_REGISTERS = 4 };
    const StreamedMatrix *matrix = problem->matrices;
    const int warps = (int)round_up((int64_t)config->n_warps * config->k_warps, SCHEDULERS);
    const int sums = (int)divide_up(config->rows, OCTET) * problem->n_matrices * FRAGMENT_REGISTERS;
    const int for_step =
        problem->n_matrices * VECTORS * (FRAGMENT_REGISTERS + (matrix->scales >= 0) + (matrix->zeros >= 0));
    const int spare = REGISTERS / RESIDENT_BLOCKS / (WARP * warps) - WORKING_REGISTERS - sums;
    const int depth = (int)clamp_i64(spare / for_step, 1, min_i64(steps, MOST_DEPTH));
    return depth == 3 && steps > 3 ? 2 : depth;
}

static void consider(const StreamingProblem *problem, const GpuTarget *target, StreamingConfig config,
                     Proposals *proposals) {
    // Blocks of few warps have registers for a third, which lets their clusters find room.
    const double room = config.n_warps * config.k_warps <= SCHEDULERS ? target->multiprocessors
                                                                      : target_cluster_room(target, config.split_k);
    config.blocks = (int)(RESIDENT_BLOCKS * room) / config.split_k * config.split_k;
    config.depth = 1;
    if (!config.blocks)
        return;
    StreamingLayout layout = streaming_layout(problem, &config);
    config.blocks = layout.blocks;
    config.depth = depth_for(problem, &config, layout.slabs_each * layout.steps);
    layout = streaming_layout(problem, &config);
    const int64_t octets = divide_up(layout.staged / OCTET, layout.row_threads);
    const bool leaves_warps_idle =
        (int64_t)(config.split_k * config.k_warps - 1) * layout.steps * STEP_BYTES >= problem->row_bytes;
    if (layout.shared_bytes + STATIC_BYTES <= target->shared_per_block && !leaves_warps_idle &&
        octets <= (problem->norm ? MOST_NORM_OCTETS : MOST_STAGED_OCTETS))
        PROPOSE(proposals, config, estimate_us(problem, target, &config, &layout));
}

void streaming_list_configs(const StreamingProblem *problem, const GpuTarget *target, int rows, Proposals *proposals) {
    enum { MOST_WARPS = 12, MOST_N_WARPS = 8, MOST_SPLIT = 8 };
    const int most_split = problem->norm || !target_has(target, GPU_CLUSTERS) ? 1 : MOST_SPLIT;
    for (int split_k = 1; split_k <= most_split; split_k *= 2)
        for (int n_warps = 1; n_warps <= MOST_N_WARPS; n_warps++)
            for (int k_warps = 1; k_warps * n_warps <= MOST_WARPS; k_warps++)
                consider(problem, target, (StreamingConfig){rows, split_k, n_warps, k_warps}, proposals);
}
