// One narrow convolution from tiles in shared memory, with the maps, pools and views before it.
#include "cuda/conv/on_chip.h"

enum { MAX_COLUMNS = 128, MAX_PARTS = 4, MAX_WARPS = 16, MAX_TILE_PIXELS = 512, CANDIDATES = 5 };

static bool applies(const Device *device, const Group *conv, bool has_prologue) {
    if (!conv_fits_on_chip(device, conv))
        return false;
    const Shape *weights = &conv->anchor->in[1]->shape;
    const int64_t columns = weights->dims[0].constant;
    // Without taps to share or a copy to save, the products that stream their operands are as good.
    return columns <= MAX_COLUMNS &&
           (has_prologue || columns % CHUNK || !dim_is(shape_product(weights, 1, weights->rank - 1), 1));
}

static bool accepts(const void *device, const Group *group, const ChainParts *parts) {
    return parts->count ? group->kind == GROUP_MAP && group_only_feeds(group, parts->groups, 1)
                        : applies(device, group, true);
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    chains_search(schedule, &(ChainRule){2, MAX_PARTS, .accepts = accepts}, device, chains);
}

static double estimate_us(const Device *device, const OnChipPlan *plan) {
    const double load_latency = 900, warps_to_saturate = 7, weight_bytes_per_cycle = 100;
    const OnChipConfig *config = plan->config;
    const int64_t tiles = max_i64(dim_typical(shape_elements(&plan->items)), 1) * config->column_blocks;
    const int64_t each = divide_up(tiles, gpu_target(device)->multiprocessors);
    const int64_t at_once = min_i64(each, config->teams);
    const double busy = on_chip_cycles(plan);
    // A team by itself waits for its loads, and has too few warps to keep the tensor cores busy.
    const double alone = busy * fmax(1, warps_to_saturate / config->team_warps) + 2 * load_latency;
    const double cycles = fmax((double)each * busy, (double)divide_up(each, at_once) * alone) +
                          0.15 * (double)each * busy + (double)plan->teams_at / weight_bytes_per_cycle;
    // Part of a launch's cost is the wait for the first loads, which the cycles count already.
    const double counted_us = 0.6;
    return fmax(LAUNCH_US - counted_us + cycles / gpu_target(device)->cycles_per_us,
                group_memory_us(device, plan->group));
}

// Tiles that differ only in their outer proportions take about the same time. This is equal for those.
static int64_t kind_of_tile(const Config *opaque) {
    const OnChipConfig *config = &CONFIG_READ(OnChipConfig, opaque);
    int64_t pixels = 1, innermost = 0;
    for (int axis = 0; axis < MAX_SPATIAL_RANK && config->tile[axis]; axis++)
        pixels *= innermost = config->tile[axis];
    return (pixels * MAX_COLUMNS + config->column_blocks) * 2 + (innermost == CHUNK);
}

static double one_of_a_kind(const Config *config, const Config *kept, int n_kept) {
    for (int i = 0; i < n_kept; i++)
        if (kind_of_tile(&kept[i]) == kind_of_tile(config))
            return INFINITY;
    return 1;
}

// Adds the ways to divide a block for this tile.
static void propose_tile(const Device *device, const Group *group, OnChipConfig config, Proposals *proposals) {
    const GpuTarget *target = gpu_target(device);
    Arena *scratch = arena_scratch();
    for (config.team_warps = 4; config.team_warps <= 8; config.team_warps *= 2) {
        OnChipPlan plan = on_chip_plan(scratch, group, &config);
        const int64_t each = divide_up(max_i64(dim_typical(shape_elements(&plan.items)), 1) * config.column_blocks,
                                       target->multiprocessors);
        const int64_t room = (target->shared_per_block - plan.teams_at) / plan.team_bytes;
        config.teams = (int)min_i64(min_i64(room, each), MAX_WARPS / config.team_warps);
        if (config.teams > 0)
            PROPOSE(proposals, config, estimate_us(device, &plan));
    }
    arena_destroy(scratch);
}

// Tries powers of two for the tile's size along `axis` and the axes before it.
static void propose_tiles(const Device *device, const Group *group, OnChipConfig config, int axis, int pixels,
                          Proposals *proposals) {
    if (axis < 0) {
        if (pixels >= 4 * MMA_ROWS)
            propose_tile(device, group, config, proposals);
        return;
    }
    // The rows of one ldmatrix must be neighbours.
    const int smallest = pixels == 1 ? CHUNK : 1,
              largest = axis == 0 ? MAX_TILE_PIXELS / pixels : (int)min_i64(MAX_TILE_PIXELS / pixels, 32);
    for (int size = smallest; size <= largest; size *= 2) {
        config.tile[axis] = size;
        propose_tiles(device, group, config, axis - 1, pixels * size, proposals);
        if (size >= dim_upper_bound(group->domain.dims[1 + axis]) && (axis || pixels * size >= 4 * MMA_ROWS))
            break;
    }
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const Group *conv = group->kind == GROUP_CHAIN ? group->parts[group->n_parts - 1] : group;
    for (int i = 0; i < group->n_parts - 1; i++)
        if (group->parts[i]->kind != GROUP_MAP)
            return;
    if (!applies(device, conv, conv != group) || group->n_ports - group->n_inputs != conv->n_ports - conv->n_inputs)
        return;
    const int last = conv->domain.rank - 1;
    for (int blocks = 1; blocks == 1 || conv->domain.dims[last].constant / blocks >= 4LL * MMA_COLUMNS; blocks *= 2)
        propose_tiles(device, group, (OnChipConfig){.column_blocks = blocks}, last - 2, 1, proposals);
    proposals_keep_best(proposals, 0, CANDIDATES, one_of_a_kind);
}

const Tactic cuda_conv_direct = {.name = "conv.direct",
                                 .propose = propose,
                                 .build = on_chip_build,
                                 .load = on_chip_load,
                                 .pack = on_chip_pack,
                                 .enqueue = on_chip_enqueue,
                                 .find_chains = find_chains,
                                 .describe = on_chip_describe};
