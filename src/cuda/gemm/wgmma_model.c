// Which configs of cuda/gemm/wgmma.cu fit a multiprocessor, and about how long each takes.
#include "cuda/gemm/wgmma.h"

#include "cuda/gemm/packing.h"

enum {
    QUADRANT_REGISTERS = 512, // for each lane; a warp lives in one quadrant of the multiprocessor
    MAX_REGISTERS = 248,
    BLOCK_OVERHEAD_BYTES = 1024,
};

WgmmaThreads wgmma_threads(int warpgroups, int blocks_per_sm, bool greedy) {
    const int warps = 4 * warpgroups + 1;
    const int registers =
        (int)min_i64(QUADRANT_REGISTERS / divide_up((int64_t)warps * blocks_per_sm, 4) / 8 * 8, MAX_REGISTERS);
    if (!greedy || blocks_per_sm > 1 || warpgroups == 1)
        return (WgmmaThreads){warps * WARP, registers, 0};
    return wgmma_threads_beside(warpgroups, warpgroups == 2 ? 40 : 32);
}

WgmmaThreads wgmma_threads_beside(int warpgroups, int producer_registers) {
    const int count = (warpgroups + 1) * WARPGROUP, registers = QUADRANT_REGISTERS / (warpgroups + 1) / 8 * 8;
    if (warpgroups == 1 || producer_registers >= registers)
        return (WgmmaThreads){count, (int)min_i64(registers, MAX_REGISTERS), 0};
    return (WgmmaThreads){count, (registers * (warpgroups + 1) - producer_registers) / warpgroups / 8 * 8,
                          producer_registers};
}

int wgmma_shared_room(const GpuTarget *target, int blocks_per_sm) {
    return (int)min_i64(target->shared_per_multiprocessor / blocks_per_sm - BLOCK_OVERHEAD_BYTES,
                        target->shared_per_block);
}

// An instruction has 64 rows by 32 bytes.
double wgmma_shared_cycles(double columns) { return (18 + columns / 4) / (64 * 32); }
double wgmma_cycles(double columns) { return fmax(columns / 2 / (64 * 32), wgmma_shared_cycles(columns)); }

static int sums_per_thread(const WgmmaConfig *config) {
    return config->tile_m * config->tile_n / (config->warpgroups * WARPGROUP);
}

// Split floats have three sets of sums, and two fragments of A.
static int product_registers(const WgmmaProblem *problem, const WgmmaConfig *config) {
    return problem->problem.is_split ? 3 * sums_per_thread(config) + 2 * 4 * SPLIT_TERMS : sums_per_thread(config);
}

static int b_slice_bytes(const WgmmaProblem *problem, const WgmmaConfig *config) {
    return config->tile_n * (int)packed_row_bytes(problem->problem.is_split, config->row_bytes);
}

static int stage_bytes(const WgmmaProblem *problem, const WgmmaConfig *config) {
    return config->slices_per_step *
           (config->row_bytes * config->tile_m + (config->resident ? 0 : b_slice_bytes(problem, config)));
}

// As wgmma_cycles. A warpgroup's own instructions come partly between its products, unless another fills the gaps.
static double split_cycles(double columns, double warpgroups) {
    const double products = SPLIT_PRODUCTS * fmax(columns, 48), instructions = 180 + columns / 2; // for 32 depths
    return (contended(products, instructions) + instructions / 2 / (warpgroups * warpgroups)) / (64 * 128);
}

Dim wgmma_slices(const WgmmaProblem *problem, int row_bytes) {
    const Dim own = tma_slices(&problem->a, row_bytes);
    return problem->problem.addend ? dim_add(own, tma_slices(&problem->other, row_bytes)) : own;
}

WgmmaLayout wgmma_layout(const WgmmaProblem *problem, const WgmmaConfig *config) {
    const int warpgroups = config->pingpong_groups * config->warpgroups,
              wanted = product_registers(problem, config) + sums_per_thread(config) + WORKING_REGISTERS;
    const Dim slices = wgmma_slices(problem, config->row_bytes);
    WgmmaLayout layout = {
        .steps = dim_div(slices, dim_of((int64_t)config->split_k * config->slices_per_step)),
        .threads = wgmma_threads(warpgroups, config->blocks_per_sm,
                                 wanted > wgmma_threads(warpgroups, config->blocks_per_sm, false).registers),
    };
    const int64_t resident = config->resident ? slices.constant * b_slice_bytes(problem, config) : 0;
    const int64_t warp_sums = 16 * (int64_t)config->tile_n * 4;
    layout.sums_at = (int)min_i64((int64_t)config->stages * stage_bytes(problem, config) + resident, INT32_MAX / 2);
    layout.staged_at = layout.sums_at + (int)(divide_up(4 * (int64_t)config->warpgroups, config->split_k) *
                                              (config->split_k - 1) * warp_sums);
    layout.staged_bytes = epilogue_staged_bytes(&problem->epilogue, config->epilogue, config->tile_n);
    layout.barriers_at = layout.staged_at + layout.staged_bytes * config->pingpong_groups * (config->resident ? 1 : 2);
    layout.shared_bytes = layout.barriers_at + BARRIER_BYTES;
    return layout;
}

int64_t wgmma_workspace(const WgmmaConfig *config, const GpuTarget *target) {
    return (int64_t)(config->stream_k != 0) * target->multiprocessors * 4 * config->warpgroups *
           partial_sums_bytes(sums_per_thread(config));
}

typedef struct {
    const WgmmaProblem *problem;
    const GpuTarget *target;
    double memory_us;
    int64_t slices; // for the config's row_bytes
    Proposals *proposals;
} ConfigSearch;

static double tiles_of(const GemmProblem *problem, const WgmmaConfig *config) {
    return problem->batch * ceil(problem->m / config->tile_m / config->multicast) * config->multicast *
           ceil(problem->n / config->tile_n);
}

// Of all the tiles' steps.
static double share_computed(const WgmmaProblem *problem, const WgmmaConfig *config) {
    return config->stream_k == STREAMS_WITHOUT_PADDING
               ? tma_share_with_data(&problem->a, config->multicast * config->tile_m)
               : 1;
}

static double estimate_us(const ConfigSearch *search, const WgmmaConfig *config) {
    // Bytes that a multiprocessor takes in or sends out in a cycle, and that the L2 cache serves to all in a
    // microsecond. That is less where few blocks ask for the same lines at once.
    const double bytes_in = 64, bytes_out = 40,
                 l2_bytes_per_us = config->split_k > 2   ? 8e6
                                   : config->split_k > 1 ? 11e6
                                                         : 12e6;
    const GemmProblem *problem = &search->problem->problem;
    // Weights that are too many to be prefetched come from memory, unless many tiles share them.
    const bool is_cold = problem->b_bytes > (double)search->target->l2_bytes / 6 && problem->m <= 4 * config->tile_m;
    const double load_latency = is_cold ? 1300 : 800, step_cycles = 70, tile_cycles = 250;
    const double sms = target_cluster_room(search->target, config->split_k * config->multicast),
                 tiles = tiles_of(problem, config);
    const double slices = (double)search->slices / config->split_k, steps = slices / config->slices_per_step;
    const double rounds = ceil(tiles * config->split_k / sms),
                 at_once = fmin(rounds, config->pingpong_groups * config->blocks_per_sm);
    const double rows = config->tile_m, columns = config->tile_n, row_bytes = config->row_bytes;

    const double multiply =
        slices * row_bytes * rows *
        (problem->is_split ? split_cycles(columns, config->warpgroups * fmin(rounds, config->blocks_per_sm))
                           : wgmma_cycles(columns));
    const double early = rounds == 1 && config->blocks_per_sm > 1 ? fmin(1, config->stages / steps) : 0;
    const double weights = (config->resident ? 1 / rounds : 1 - 0.8 * early) * b_slice_bytes(search->problem, config) /
                           (columns * row_bytes);
    // The cache serves several multiprocessors at once if they ask for the same rows.
    const double unshared = 1 + 0.7 / ceil(problem->n / columns);
    const double sharers = config->split_k > 1 ? config->multicast : 1;
    const double load_bytes = slices * row_bytes * (fmin(rows, problem->m) * unshared + columns * weights / sharers);
    const double load = slices * (rows * fmax(row_bytes / bytes_in, 1.5) + columns * weights * row_bytes / bytes_in);
    const double blocks = fmin(rounds, config->blocks_per_sm);
    const double refills = rounds > blocks && !config->stream_k
                               ? steps * 1.25
                               : fmax(steps - config->stages, 0); // under load they are slower
    const double waits = fmax(steps * step_cycles, refills / fmax(config->stages - 1, 1) * load_latency) / blocks;
    const double gemms = contended(contended(multiply, load), waits);

    const double elements = rows * columns,
                 bytes = elements * problem->epilogue_bytes / (problem->batch * problem->m * problem->n);
    const double issue =
        elements / WARPGROUP * search->problem->epilogue.instructions * (config->warpgroups * at_once > 1 ? 1.1 : 1.6);
    const double narrow_runs =
        config->epilogue.run * search->problem->epilogue.narrowest_output < VECTOR_BYTES ? 1.4 : 1;
    const double epilogue =
        contended(issue, bytes / bytes_out * narrow_runs) / fmin(config->split_k, 2) + tile_cycles / at_once;
    const double exchange = config->split_k > 1 ? 350 + elements / 7 : 0;
    const double streamed = tiles / fmin(sms, MOST_BLOCKS_PER_TILE * tiles); // tiles' worth of steps for each block
    const double cycles = config->stream_k ? streamed * gemms * share_computed(search->problem, config) +
                                                 rounds * epilogue + 1500 + elements * 0.15 * (1 + ceil(1 / streamed))
                          : at_once > 1 ? (rounds - 1) * contended(gemms, epilogue) + gemms + epilogue
                                        : rounds * (gemms + epilogue);

    const double l2_us = tiles * config->split_k * load_bytes / l2_bytes_per_us;
    // A block that takes a whole multiprocessor keeps the neighbouring kernels from overlapping with it.
    const double crowding = config->blocks_per_sm == 1 && tiles * config->split_k > sms / 2 ? 0.5 : 0;
    return LAUNCH_US + crowding +
           contended(contended((cycles + rounds * exchange) / search->target->cycles_per_us, l2_us), search->memory_us);
}

// Multicast halves the weights' traffic. Without split-K that saves power rather than cycles, so the estimate only
// gives it a place.
static const double MULTICAST_GAIN = 0.98;
enum { FEWEST_MULTICAST_STEPS = 4, FEWEST_STREAMED_STEPS = 3 * MOST_BLOCKS_PER_TILE, MOST_STREAMED_SUMS = 128 };
// Stream-K is for tiles that fill less than this share of their rounds.
static const double FULL_ENOUGH = 0.92;
// It skips the padding where less than this share of the steps has data.
static const double WORTH_SKIPPING = 0.95;

// Gives the config its stages and its epilogue, and adds it if it fits and is not pointless.
static void consider(const ConfigSearch *search, WgmmaConfig config) {
    const GemmProblem *problem = &search->problem->problem;
    const GpuTarget *target = search->target;
    const double blocks = tiles_of(problem, &config) * config.split_k;
    const double rounds = ceil(blocks / (target->multiprocessors * config.blocks_per_sm));
    const bool is_static = dim_is_constant(problem->gemm.m) && dim_is_constant(problem->gemm.batch);
    if ((config.split_k > 1 && rounds > 1) || (config.pingpong_groups > rounds) ||
        (config.resident && (rounds == 1 || problem->n > target->multiprocessors * config.tile_n / 8.0)) ||
        (config.blocks_per_sm > 2 && blocks <= (config.blocks_per_sm - 2) * target->multiprocessors))
        return;
    if (config.stream_k &&
        (search->slices / config.slices_per_step < FEWEST_STREAMED_STEPS ||
         sums_per_thread(&config) > MOST_STREAMED_SUMS ||
         blocks * share_computed(search->problem, &config) > FULL_ENOUGH * rounds * target->multiprocessors ||
         wgmma_workspace(&config, target) > search->proposals->workspace_limit))
        return;
    // An instruction must fit the registers that the threads start with, even if they take more later.
    if (config.tile_n / 2 + WGMMA_OTHER_REGISTERS >
        wgmma_threads(config.pingpong_groups * config.warpgroups, config.blocks_per_sm, false).registers)
        return;
    WgmmaLayout layout = wgmma_layout(search->problem, &config);
    const int spare = layout.threads.registers - product_registers(search->problem, &config) - WORKING_REGISTERS;
    config.epilogue =
        epilogue_shape_staging(&search->problem->epilogue, config.tile_n, config.tile_m / 64 / config.warpgroups, spare,
                               search->problem->packed, config.resident);
    layout = wgmma_layout(search->problem, &config);
    const int room = wgmma_shared_room(target, config.blocks_per_sm);
    const int64_t steps = search->slices / config.split_k / config.slices_per_step;
    const double useful = fmax((double)steps * rounds, is_static && dim_is_constant(layout.steps) ? 1 : 3);
    config.stages = (int)fmin(fmin(useful, MAX_STAGES),
                              floor((double)(room - layout.shared_bytes) / stage_bytes(search->problem, &config)));
    if (config.epilogue.early_fetches == 0 || config.stages < fmin(useful, 3))
        return;
    layout = wgmma_layout(search->problem, &config);
    if (config.blocks_per_sm == 1 && rounds == 1 && !config.stream_k && layout.shared_bytes < room / 2 &&
        spare > layout.threads.registers / 2 + 16)
        return; // the same as with two blocks
    const double estimate = estimate_us(search, &config);
    config.late_trigger = triggers_late(estimate);
    PROPOSE(search->proposals, config, estimate);
    config.multicast = 2;
    if (search->problem->packed && !config.resident && config.split_k * config.multicast <= PORTABLE_CLUSTER &&
        config.blocks_per_sm == 1 && config.late_trigger && steps >= FEWEST_MULTICAST_STEPS)
        PROPOSE(search->proposals, config, estimate_us(search, &config) * MULTICAST_GAIN);
}

static void vary_schedule(const ConfigSearch *search, WgmmaConfig config) {
    static const int splits[] = {1, 2, 3, 4, 6, 8};
    const WgmmaProblem *problem = search->problem;
    const bool fixed_depth = dim_is_constant(problem->problem.gemm.k);
    for (int i = 0; i < COUNT(splits); i++) {
        config.split_k = splits[i];
        if (config.split_k > 1 &&
            (!fixed_depth || search->slices % config.split_k || config.tile_m != 64 * config.warpgroups))
            continue;
        // A step should have enough work to pay for its barriers.
        const int step_bytes = problem->problem.is_split ? WIDEST_ROW : 3 * WIDEST_ROW / 2;
        config.slices_per_step = problem->packed ? step_bytes / config.row_bytes : 1;
        while (search->slices / config.split_k % config.slices_per_step ||
               tma_slices(&problem->a, config.row_bytes).constant % config.slices_per_step)
            config.slices_per_step--;
        const bool may_stay = problem->packed && config.split_k == 1 && dim_is(problem->problem.gemm.batch, 1);
        for (config.resident = 0; config.resident <= may_stay; config.resident++)
            for (config.blocks_per_sm = 1; config.blocks_per_sm <= MOST_BLOCKS_PER_SM; config.blocks_per_sm++)
                for (config.pingpong_groups = 1; config.pingpong_groups * config.warpgroups <= 4;
                     config.pingpong_groups++)
                    if (config.pingpong_groups == 1 || (config.split_k == 1 && config.blocks_per_sm == 1))
                        consider(search, config);
        if (config.split_k == 1 && fixed_depth) {
            WgmmaConfig streaming = config;
            streaming.resident = false;
            streaming.blocks_per_sm = streaming.pingpong_groups = 1;
            const bool skips =
                !problem->problem.addend && tma_share_with_data(&problem->a, config.tile_m) < WORTH_SKIPPING;
            streaming.stream_k = skips ? STREAMS_WITHOUT_PADDING : STREAMS_ALL_STEPS;
            consider(search, streaming);
        }
    }
}

// Whether tiles of this width cover `size` with none to spare, and no narrower ones of `unit` do so with as few.
static bool covers_well(double size, int width, int unit) {
    return width == unit || ceil(size / (width - unit)) > ceil(size / width);
}

static void vary_tile(const ConfigSearch *search, WgmmaConfig config) {
    static const struct {
        int rows, warpgroups;
    } heights[] = {{64, 1}, {128, 1}, {128, 2}, {192, 3}, {256, 2}, {256, 4}};
    const GemmProblem *problem = &search->problem->problem;
    for (config.tile_n = 16; config.tile_n <= 256; config.tile_n += 16) {
        const int unit = problem->span                       ? problem->span
                         : search->problem->other.transposed ? PANEL_COLUMNS
                         : config.tile_n % 32                ? 16
                                                             : 32;
        if (config.tile_n % unit || !covers_well(problem->n, config.tile_n, unit))
            continue;
        for (int i = 0; i < COUNT(heights); i++) {
            config.tile_m = heights[i].rows;
            config.warpgroups = heights[i].warpgroups;
            if (covers_well(problem->m, config.tile_m, 64) &&
                (!problem->is_split || config.tile_m == 64 * config.warpgroups))
                vary_schedule(search, config);
        }
    }
}

void wgmma_list_configs(WgmmaProblem *problem, const GpuTarget *target, Proposals *proposals) {
    problem->epilogue = epilogue_cost(&problem->problem);
    ConfigSearch search = {problem, target, problem_memory_us(&problem->problem, target), 0, proposals};
    int64_t least_bytes = INT64_MAX;
    const int narrowest_row = !problem->packed ? WIDEST_ROW : problem->problem.is_split ? 4 * SPLIT_DEPTH : 32;
    for (int row_bytes = WIDEST_ROW; row_bytes >= narrowest_row; row_bytes /= 2) {
        search.slices = max_i64(dim_typical(wgmma_slices(problem, row_bytes)), 1);
        // Narrow rows load slowly, so they must save much padding.
        if (search.slices * row_bytes * 5 / 4 >= least_bytes)
            continue;
        least_bytes = search.slices * row_bytes;
        vary_tile(&search, (WgmmaConfig){.row_bytes = row_bytes, .multicast = 1});
    }
}
